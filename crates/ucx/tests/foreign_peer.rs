//! Peers that are not this crate.

mod common;

use std::net::TcpListener;
use std::time::Duration;

use allcomm_ucx::ErrorKind::Timeout;
use allcomm_ucx::Options;
use common::{fails, run, start};

#[test]
fn connecting_to_a_silent_port_times_out() {
    run(20, async {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let ucx = start(Options::new().connect_timeout(Duration::from_millis(300)));
        fails(ucx.connect(silent.local_addr().unwrap()).await, Timeout, "connect_timeout");

        // The deadline is only for connecting, and may be endless.
        for timeout in [Duration::from_secs(2), Duration::MAX] {
            let ucx = start(Options::new().connect_timeout(timeout));
            let listener = ucx.listen("127.0.0.1:0").unwrap();
            let client = ucx.connect(listener.local_addr()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(2100)).await;
            client.close().await.unwrap();
        }
    });
}
