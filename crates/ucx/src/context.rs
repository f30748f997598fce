//! The process's UCX context.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ptr;
use std::sync::{Arc, Mutex};

use allcomm_device::Device;
use allcomm_types::{Error, Result};

use crate::assertions::warn_if_exposed;
use crate::driver::{check_process, stop_threads_at_exit};
use crate::sys::{self, check};
use crate::wire::Peer;
use crate::worker::Worker;
use crate::{Endpoint, Listener, Options, lock};

/// Lives as long as the process.
#[derive(Debug)]
pub(crate) struct Context {
    handle: usize,
    transport: BTreeMap<String, String>,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
}

impl Context {
    fn new(options: &Options) -> Result<Self> {
        // UCX's CUDA transports look for a context as they start.
        let _current = options.device.as_ref().map(Device::make_current).transpose()?;
        let (ucp, mut config, mut handle) = (sys::load()?, ptr::null_mut(), ptr::null_mut());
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
                    let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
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

/// A handle on UCX, from which listeners and endpoints are made. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Ucx {
    pub(crate) context: &'static Context,
    pub(crate) options: Arc<Options>,
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    check_process()?;
    let all =
        address.to_socket_addrs().map_err(|error| Error::io("resolving the address", error))?;
    Ok(all.collect())
}

fn no_address() -> Error {
    Error::invalid("the address resolves to nothing")
}

impl Ucx {
    /// Loads and starts UCX, which happens once a process. A later call must give the same transport
    /// options or none, and can't bring a GPU whose memory UCX takes directly; all else may differ.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable), naming the library, if UCX is not installed.
    /// `InvalidArgument` in a forked child of a process that has called this.
    pub fn init(options: Options) -> Result<Self> {
        static CONTEXT: Mutex<Option<&'static Context>> = Mutex::new(None);
        check_process()?;
        let context = match &mut *lock(&CONTEXT) {
            Some(context) => *context,
            none => *none.insert(Box::leak(Box::new(Context::new(&options)?))),
        };
        if !options.transport.is_empty() && options.transport != context.transport {
            let first = &context.transport;
            return Err(Error::invalid(format!(
                "UCX has already been started, with the options {first:?}"
            )));
        }
        Ok(Self { context, options: Arc::new(options) })
    }

    /// The library's version, such as `1.13.1`.
    pub fn version(&self) -> String {
        // SAFETY: it returns static text.
        unsafe { CStr::from_ptr(sys::ucp().ucp_get_version_string()) }.to_string_lossy().into()
    }

    /// Whether device frames go straight to UCX, rather than through pinned memory.
    pub fn is_device_direct(&self) -> bool {
        self.context.direct.is_some()
    }

    /// Listens on `address`. Port 0 picks a free one.
    ///
    /// If UCX was built with assertions, stray bytes at the port can abort the process. The first listener
    /// that is not on loopback then prints a warning.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let &address = resolve(address)?.first().ok_or_else(no_address)?;
        Listener::new(self, address)
            .inspect(|listener| warn_if_exposed(listener.local_addr()))
            .map_err(|error| error.during(format!("listening on {address}")))
    }

    /// Connects to a listener, trying each address of a name in turn. Looking a name up blocks the thread.
    ///
    /// # Errors
    /// `Unavailable` if the connection is refused, and `Timeout` if no listener answers within
    /// [`Options::connect_timeout`].
    pub fn connect<A: ToSocketAddrs>(
        &self,
        address: A,
    ) -> impl Future<Output = Result<Endpoint>> + use<A> {
        let (ucx, addresses) = (self.clone(), resolve(address));
        async move {
            let mut failure = no_address();
            for address in addresses? {
                match ucx.connect_to(address).await {
                    Ok(endpoint) => return Ok(endpoint),
                    Err(error) => failure = error.during(format!("connecting to {address}")),
                }
            }
            Err(failure)
        }
    }

    async fn connect_to(&self, address: SocketAddr) -> Result<Endpoint> {
        check_process()?;
        let endpoint = Endpoint::new(self, Worker::new(self.context)?, Peer::At(address))?;
        endpoint.connected().await.map(|()| endpoint)
    }
}
