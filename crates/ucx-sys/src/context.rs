//! UCX's settings, and the context that is started with them.

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use allcomm_types::{Error, Result};

use crate::bindings::*;
use crate::library::{load, release_of, ucp};
use crate::status::check;

/// From this release on, the name of a transport's setting has the transport's prefix. Before it, the name has none.
const PREFIXES_FROM: [u32; 2] = [1, 17];

/// UCX's settings, until it is started. Their names are those of its variables without `UCX_`.
#[derive(Debug)]
pub struct Config(*mut ucp_config_t);

/// How a context's workers learn that they have something to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waking {
    /// They are polled, which lets UCX use every transport.
    Polled,
    /// They can also be [armed](crate::Worker::arm), and slept on.
    ByDescriptor,
}

impl Config {
    /// Loads UCX, and reads its variables and files.
    pub fn read() -> Result<Self> {
        let mut config = ptr::null_mut();
        // SAFETY: the prefix and the file may be null, and `config` can be written.
        let status = unsafe { load()?.ucp_config_read(ptr::null(), ptr::null(), &mut config) };
        check(status, "reading UCX's variables")?;
        Ok(Self(config))
    }

    /// Whether the user has given the setting of that `name` in the environment.
    pub fn is_given(name: &str) -> bool {
        std::env::var_os(format!("UCX_{name}")).is_some()
    }

    /// Sets a setting, unless its variable [is given](Self::is_given).
    pub fn suggest(&mut self, name: &str, value: &str) -> Result<()> {
        if Self::is_given(name) { Ok(()) } else { self.set(name, value) }
    }

    /// Sets a setting, whatever its variable says.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let doing = format!("setting UCX's {name} to {value:?}");
        let name = match name.strip_prefix("TCP_") {
            Some(bare) if release_of(ucp()) < PREFIXES_FROM => bare,
            _ => name,
        };
        let has_nul = |_| Error::invalid(format!("{doing}: it has a NUL"));
        let name = CString::new(name).map_err(has_nul)?;
        let value = CString::new(value).map_err(has_nul)?;
        // SAFETY: the configuration is live, and both texts are C strings.
        check(unsafe { ucp().ucp_config_modify(self.0, name.as_ptr(), value.as_ptr()) }, &doing)
    }

    /// Has TCP use the `interface` of that name, which UCX would pass over if it is a bridge.
    pub fn allow_bridge(&mut self, interface: &str) -> Result<()> {
        const SETTING_FROM: [u32; 2] = [1, 16];
        let is_bridge =
            std::path::Path::new("/sys/class/net").join(interface).join("bridge").exists();
        if is_bridge && release_of(ucp()) >= SETTING_FROM {
            self.suggest("TCP_BRIDGE_ENABLE", "y")?;
        }
        Ok(())
    }

    /// Turns off the cache of registered memory, which only RDMA needs, and for which UCX patches `mmap` and `munmap`.
    pub fn do_without_registration_cache(&mut self) -> Result<()> {
        const SETTING_FROM: [u32; 2] = [1, 13];
        if release_of(ucp()) >= SETTING_FROM { self.suggest("RCACHE_ENABLE", "n") } else { Ok(()) }
    }

    /// Lets endpoints that report failures connect in one host, with no interface but loopback.
    ///
    /// Release 1.20 takes its host's id for the loopback interface's address, and finds no route to that. There they use
    /// shared memory.
    pub fn allow_loopback(&mut self) -> Result<()> {
        const AFFECTED: std::ops::Range<[u32; 2]> = [1, 20]..[1, 22];
        if AFFECTED.contains(&release_of(ucp())) {
            self.suggest("MM_ERROR_HANDLING", "y")?;
        }
        Ok(())
    }

    /// Starts UCX, for tagged transfers with about so many `peers`.
    pub fn start(self, waking: Waking, peers: usize) -> Result<Arc<Context>> {
        let fields = UCP_PARAM_FIELD_FEATURES
            | UCP_PARAM_FIELD_MT_WORKERS_SHARED
            | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
        let features = match waking {
            Waking::Polled => UCP_FEATURE_TAG,
            Waking::ByDescriptor => UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
        };
        let params = ucp_params_t {
            field_mask: fields.into(),
            features: features.into(),
            mt_workers_shared: 1,
            estimated_num_eps: peers,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // A release before that of the declarations would warn of them, though it has all that we use.
        let [_, minor] = release_of(ucp());
        // SAFETY: the configuration is live, and `handle` can be written.
        let status = unsafe {
            ucp().ucp_init_version(
                UCP_API_MAJOR,
                UCP_API_MINOR.min(minor),
                &params,
                self.0,
                &mut handle,
            )
        };
        check(status, "starting UCX")?;
        Ok(Arc::new(Context(handle as usize)))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and a context keeps no pointer to it.
        unsafe { ucp().ucp_config_release(self.0) };
    }
}

/// UCX's context, which its workers keep alive. Workers on different threads may share it.
#[derive(Debug)]
pub struct Context(usize);

impl Context {
    pub(crate) fn handle(&self) -> ucp_context_h {
        self.0 as _
    }

    /// Whether its transports take a GPU's memory as it is.
    pub fn takes_cuda_memory(&self) -> Result<bool> {
        let field_mask = UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is live, and the attributes can be written.
        check(unsafe { ucp().ucp_context_query(self.handle(), &mut attributes) }, "querying UCX")?;
        Ok(attributes.memory_types & (1 << UCS_MEMORY_TYPE_CUDA) != 0)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each worker holds the context, so none is left.
        unsafe { ucp().ucp_cleanup(self.handle()) };
    }
}
