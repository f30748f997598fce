//! The process's UCX contexts.
//!
//! Given a worker's address, UCX picks among all its devices, and takes any two interfaces to reach each other, even
//! Docker's bridges on two hosts. Only a whole context can be kept from a device. So there is one for each interface that a
//! lifeline has used, unless the user has chosen the devices.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use allcomm_device::Device;
use allcomm_net::interface::Interface;
use allcomm_types::units::normalize;
use allcomm_types::{Result, lock};
use allcomm_ucx_sys::{Config, Context, Waking, rdma};

use crate::model::options::Options;
use crate::sys::process::stop_threads_at_exit;

/// Each worker has one endpoint.
const PEERS: usize = 1;

/// Makes the GPU, if there is one, current on this thread until the result is dropped.
pub(crate) fn make_current(device: &Option<Device>) -> Result<Option<impl Sized>> {
    device.as_ref().map(Device::make_current).transpose()
}

/// UCX's contexts, which live as long as the process.
#[derive(Debug)]
pub(crate) struct Contexts {
    /// The settings that UCX was started with.
    pub transport: BTreeMap<String, String>,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
    /// This has the devices that the user has chosen, or else all.
    general: Arc<Context>,
    /// Each of these has the RDMA ports, and for TCP only the interface with that name and address.
    by_interface: Mutex<BTreeMap<String, Arc<Context>>>,
}

impl Contexts {
    pub fn new(options: &Options) -> Result<Self> {
        // UCX's CUDA transports look for a context as they start.
        let _current = make_current(&options.device)?;
        let general = configure(&options.transport)?.start(Waking::ByDescriptor, PEERS)?;
        stop_threads_at_exit();
        let direct = if general.takes_cuda_memory()? { options.device.clone() } else { None };
        let transport = options.transport.clone();
        Ok(Self { transport, direct, general, by_interface: Mutex::default() })
    }

    /// Returns the context for a connection whose lifeline has the `local` address. The GPU must be current.
    pub fn for_lifeline(&self, local: IpAddr) -> Result<Arc<Context>> {
        if chosen(&self.transport, "NET_DEVICES").is_some() {
            return Ok(self.general.clone());
        }
        let interface = Interface::with_address(local)?;
        let mut started = lock(&self.by_interface);
        if let Some(context) = started.get(&interface.to_string()) {
            return Ok(context.clone());
        }
        let context = self.start_on(&interface)?;
        started.insert(interface.to_string(), context.clone());
        Ok(context)
    }

    fn start_on(&self, interface: &Interface) -> Result<Arc<Context>> {
        let mut config = configure(&self.transport)?;
        let mut devices = rdma::active_ports();
        devices.push(interface.name.clone());
        config.set("NET_DEVICES", &devices.join(","))?;
        // A build without RDMA would complain of those ports. The general context has reported the user's own mistakes.
        config.suggest("WARN_INVALID_CONFIG", "n")?;
        if interface.address.is_loopback() {
            config.allow_loopback()?;
        }
        if allows_tcp(chosen(&self.transport, "TLS")) {
            config.allow_bridge(&interface.name)?;
            if interface.address.is_ipv6() && !self.transport.contains_key("TCP_AF_PRIO") {
                config.suggest("TCP_AF_PRIO", "inet6,inet")?;
            }
        }
        config.start(Waking::ByDescriptor, PEERS)
    }
}

/// Returns our settings, overridden by the user's `transport` options, and those by UCX's variables.
fn configure(transport: &BTreeMap<String, String>) -> Result<Config> {
    // The lifeline does the work of UCX's keep-alives. Without them UCX would pair the two ends only at some later send.
    let mut settings =
        BTreeMap::from([("KEEPALIVE_INTERVAL", "inf"), ("RESOLVE_REMOTE_EP_ID", "y")]);
    // UCX warns of a setting whose transport is not in use.
    if allows_tcp(chosen(transport, "TLS")) {
        // A blocking connect would hold its thread for minutes where a firewall drops it.
        settings.extend([("TCP_KEEPIDLE", "inf"), ("TCP_CONN_NB", "y")]);
    }
    for (name, value) in transport {
        settings.insert(name, value);
    }
    let mut config = Config::read()?;
    for (name, value) in settings {
        config.suggest(name, value)?;
    }
    Ok(config)
}

/// Returns the list that the user has given for the setting of that `name`, unless it is `all`.
fn chosen(transport: &BTreeMap<String, String>, name: &str) -> Option<String> {
    let list =
        std::env::var(format!("UCX_{name}")).ok().or_else(|| transport.get(name).cloned())?;
    Some(normalize(&list)).filter(|list| list != "all")
}

/// Whether the user's list of `transports` leaves TCP in. A list that starts with `^` names those to leave out.
fn allows_tcp(transports: Option<String>) -> bool {
    let Some(transports) = transports else { return true };
    let has_tcp = |list: &str| list.split(',').any(|name| name == "tcp");
    match transports.strip_prefix('^') {
        Some(left_out) => !has_tcp(left_out),
        None => has_tcp(&transports),
    }
}
