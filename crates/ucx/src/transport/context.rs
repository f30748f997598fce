//! The process's UCX context.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;

use allcomm_device::Device;
use allcomm_types::{Error, Result};

use crate::model::options::Options;
use crate::sys::{self, check, process::stop_threads_at_exit};

/// Makes the GPU, if there is one, current on this thread until the result is dropped.
pub(crate) fn make_current(device: &Option<Device>) -> Result<Option<impl Sized>> {
    device.as_ref().map(Device::make_current).transpose()
}

/// Lives as long as the process.
#[derive(Debug)]
pub(crate) struct Context {
    handle: usize,
    pub transport: BTreeMap<String, String>,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
}

impl Context {
    pub fn new(options: &Options) -> Result<Self> {
        // UCX's CUDA transports look for a context as they start.
        let _current = make_current(&options.device)?;
        let ucp = sys::load()?;
        let mut config = ptr::null_mut();
        let mut handle = ptr::null_mut();
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
                .into(),
            features: (sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP).into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let field_mask = sys::UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: every output can be written, and the configuration is live until its release.
        unsafe {
            check(
                ucp.ucp_config_read(ptr::null(), ptr::null(), &mut config),
                "reading UCX's variables",
            )?;
            let set = |(name, value): (&String, &String)| {
                let doing = format!("setting UCX's {name} to {value:?}");
                let (Ok(name), Ok(value)) = (CString::new(&**name), CString::new(&**value)) else {
                    return Err(Error::invalid(format!("{doing}: it has a NUL")));
                };
                check(ucp.ucp_config_modify(config, name.as_ptr(), value.as_ptr()), &doing)
            };
            let is_unset =
                |(name, _): &(&String, _)| std::env::var_os(format!("UCX_{name}")).is_none();
            let started =
                options.transport.iter().filter(is_unset).try_for_each(set).and_then(|()| {
                    let major = sys::UCP_API_MAJOR;
                    let minor = sys::UCP_API_MINOR;
                    check(
                        ucp.ucp_init_version(major, minor, &params, config, &mut handle),
                        "starting UCX",
                    )
                });
            ucp.ucp_config_release(config);
            started.and_then(|()| {
                check(ucp.ucp_context_query(handle, &mut attributes), "querying UCX")
            })?;
        }
        stop_threads_at_exit();
        let has_cuda = attributes.memory_types >> sys::UCS_MEMORY_TYPE_CUDA & 1 == 1;
        let direct = options.device.clone().filter(|_| has_cuda);
        Ok(Self { handle: handle as usize, transport: options.transport.clone(), direct })
    }

    pub fn handle(&self) -> sys::ucp_context_h {
        self.handle as _
    }
}
