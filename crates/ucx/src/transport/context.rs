//! The process's UCX context.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;

use allcomm_device::Device;
use allcomm_types::{Error, Result};

use crate::model::options::Options;
use crate::sys::{self, check, process::stop_threads_at_exit, ucp};

/// Makes the GPU, if there is one, current on this thread until the result is dropped.
pub(crate) fn make_current(device: &Option<Device>) -> Result<Option<impl Sized>> {
    device.as_ref().map(Device::make_current).transpose()
}

/// UCX's context, which lives as long as the process.
#[derive(Debug)]
pub(crate) struct Context {
    handle: usize,
    /// The settings that UCX was started with.
    pub transport: BTreeMap<String, String>,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
}

/// UCX's configuration, until it has started.
struct Config(*mut sys::ucp_config_t);

impl Config {
    /// Reads UCX's environment variables. UCX must be loaded.
    fn read() -> Result<Self> {
        let mut config = ptr::null_mut();
        // SAFETY: the prefix and the file may be null, and `config` can be written.
        let status = unsafe { ucp().ucp_config_read(ptr::null(), ptr::null(), &mut config) };
        check(status, "reading UCX's variables")?;
        Ok(Self(config))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let doing = format!("setting UCX's {name} to {value:?}");
        let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) else {
            return Err(Error::invalid(format!("{doing}: it has a NUL")));
        };
        // SAFETY: the configuration is live, and both texts are C strings.
        let status = unsafe { ucp().ucp_config_modify(self.0, name.as_ptr(), value.as_ptr()) };
        check(status, &doing)
    }

    /// Starts UCX.
    fn start(self) -> Result<sys::ucp_context_h> {
        let fields = sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED;
        let params = sys::ucp_params_t {
            field_mask: fields.into(),
            features: (sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP).into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let major = sys::UCP_API_MAJOR;
        let minor = sys::UCP_API_MINOR;
        let mut handle = ptr::null_mut();
        // SAFETY: the configuration is live, and `handle` can be written.
        let status = unsafe { ucp().ucp_init_version(major, minor, &params, self.0, &mut handle) };
        check(status, "starting UCX")?;
        Ok(handle)
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and a context keeps no pointer to it.
        unsafe { ucp().ucp_config_release(self.0) };
    }
}

impl Context {
    pub fn new(options: &Options) -> Result<Self> {
        // UCX's CUDA transports look for a context as they start.
        let _current = make_current(&options.device)?;
        sys::load()?;
        let mut config = Config::read()?;
        for (name, value) in &options.transport {
            if std::env::var_os(format!("UCX_{name}")).is_none() {
                config.set(name, value)?;
            }
        }
        let handle = config.start()?;
        let field_mask = sys::UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context has just been made, and the attributes can be written.
        check(unsafe { ucp().ucp_context_query(handle, &mut attributes) }, "querying UCX")?;
        stop_threads_at_exit();
        let takes_cuda = attributes.memory_types & (1 << sys::UCS_MEMORY_TYPE_CUDA) != 0;
        let direct = if takes_cuda { options.device.clone() } else { None };
        Ok(Self { handle: handle as usize, transport: options.transport.clone(), direct })
    }

    pub fn handle(&self) -> sys::ucp_context_h {
        self.handle as _
    }
}
