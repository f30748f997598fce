//! The settings with which a job starts UCX. A `UCX_` variable wins over all of them but one.

use allcomm_net::interface::Interface;
use allcomm_types::Result;
use allcomm_ucx_sys::{Config, rdma};

/// The most bytes that TCP sends or reads at a time. UCX's own 8 KiB costs a long transfer a system call every few
/// microseconds.
const SEGMENT: &str = "256k";

/// Over TCP a longer transfer waits for its receive. A shorter one fits one segment, and saves that round trip.
const TCP_RENDEZVOUS: &str = "255k";

/// The settings for a rank whose TCP goes through the `interface`.
pub(super) fn config(interface: &Interface) -> Result<Config> {
    let mut config = Config::read()?;
    let mut devices = rdma::active_ports();
    let has_rdma = !devices.is_empty();
    devices.push(interface.name.clone());
    config.suggest("NET_DEVICES", &devices.join(","))?;
    config.allow_bridge(&interface.name)?;
    if interface.address.is_ipv6() {
        config.suggest("TCP_AF_PRIO", "inet6")?;
    }
    // UCX's shared memory can't report a peer's failure, and the engine has its own. Device arrays never come here.
    config.suggest("TLS", if has_rdma { "ib,tcp,self" } else { "tcp,self" })?;
    // A build without RDMA would complain of the ports that are listed above.
    config.suggest("WARN_INVALID_CONFIG", "n")?;
    config.suggest("ADAPTIVE_PROGRESS", "n")?;
    config.suggest("MEMTYPE_CACHE", "n")?;

    // The lifelines do the work of both keep-alives, with a limit that the user can set.
    config.suggest("KEEPALIVE_INTERVAL", "inf")?;
    config.suggest("TCP_KEEPIDLE", "inf")?;
    config.suggest("TCP_CONN_NB", "y")?;
    // A PUT over TCP still lands after its endpoint has been closed, when the buffer may be the program's again.
    config.set("TCP_PUT_ENABLE", "n")?;
    // If a write fails in the middle of a send with no copy, UCX completes that send twice, and Debian's build then aborts.
    config.suggest("TCP_MAX_IOV", "0")?;

    // What arrives before its receive is kept in a buffer of one of these sizes, or else of a whole segment.
    config.suggest("RX_MPOOL_SIZES", "64,1k,8k,64k")?;
    let segments = ["TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE"];
    // One must not be longer than the other, so a user who sets either is left both.
    if !segments.into_iter().any(Config::is_given) {
        for name in segments {
            config.set(name, SEGMENT)?;
        }
        if !has_rdma {
            config.suggest("RNDV_THRESH", TCP_RENDEZVOUS)?;
        }
    }
    if !has_rdma {
        config.do_without_registration_cache()?;
    }
    Ok(config)
}
