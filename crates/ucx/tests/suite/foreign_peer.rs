//! Peers that are not this crate: a plain TCP port, and a UCX client that writes the wire by hand.

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../../src/sys/bindings.rs"]
mod sys;

use std::net::{SocketAddr, TcpListener};
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use allcomm_ucx::ErrorKind::{PeerFailed, Timeout};
use allcomm_ucx::Options;
use rustix::net::SocketAddrAny;

use crate::common::{fails, run, start};

/// These are the tags of the three kinds of transfer.
const PACKET: u64 = 0;
const PIECE: u64 = 1;
const CLOSE_NOTICE: u64 = 2;

/// A header of one frame is four words: the flag and the protocol, the count of frames, their device flags,
/// and the size. This message has a frame of 8 bytes, which holds the number 7.
const WHOLE_MESSAGE: [u64; 5] = [0, 1, 0, 8, 7];

/// A client that stays connected until the process ends.
struct RawClient {
    ucp: sys::Ucp,
    worker: sys::ucp_worker_h,
    endpoint: sys::ucp_ep_h,
}

impl RawClient {
    fn connect(address: SocketAddr) -> Self {
        let address = SocketAddrAny::from(address);
        let mut config = null_mut();
        let mut context = null_mut();
        let mut worker = null_mut();
        let mut endpoint = null_mut();
        let features = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: (sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        let params = sys::ucp_ep_params_t {
            field_mask: (sys::UCP_EP_PARAM_FIELD_SOCK_ADDR
                | sys::UCP_EP_PARAM_FIELD_FLAGS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
                .into(),
            flags: sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            sockaddr: sys::ucs_sock_addr_t {
                addr: address.as_ptr().cast(),
                addrlen: address.addr_len(),
            },
            ..Default::default()
        };
        // SAFETY: each call gets the handle that the one before it made, and none is ever freed.
        unsafe {
            let ucp = sys::Ucp::new("libucp.so.0").unwrap();
            assert_eq!(ucp.ucp_config_read(null(), null(), &mut config), 0);
            assert_eq!(ucp.ucp_config_modify(config, c"NET_DEVICES".as_ptr(), c"lo".as_ptr()), 0);
            assert_eq!(ucp.ucp_init_version(1, 13, &features, config, &mut context), 0);
            assert_eq!(ucp.ucp_worker_create(context, &Default::default(), &mut worker), 0);
            assert_eq!(ucp.ucp_ep_create(worker, &params, &mut endpoint), 0);
            Self { ucp, worker, endpoint }
        }
    }

    fn send(&self, tag: u64, words: &[u64]) {
        let Self { ucp, worker, endpoint } = self;
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())).leak();
        let op_attr_mask = sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        let start = Instant::now();
        let params = sys::ucp_request_param_t { op_attr_mask, ..Default::default() };
        // SAFETY: the handles and the bytes are never freed, and the request is checked to be one.
        unsafe {
            let request =
                ucp.ucp_tag_send_nbx(*endpoint, bytes.as_ptr().cast(), bytes.len(), tag, &params);
            assert!(request as isize > 0);
            while ucp.ucp_request_check_status(request) == sys::UCS_INPROGRESS {
                assert!(start.elapsed() < Duration::from_secs(30));
                ucp.ucp_worker_progress(*worker);
                std::thread::yield_now();
            }
        }
    }
}

#[test]
fn a_close_in_mid_message_is_an_error() {
    let table: [&[(u64, &[u64])]; 7] = [
        // In the header's prefix, in its table, and in a short frame.
        &[(PACKET, &[0]), (CLOSE_NOTICE, &[])],
        &[(PACKET, &[0, 1, 0]), (CLOSE_NOTICE, &[])],
        &[(PACKET, &[0, 1, 0, 64, 5]), (CLOSE_NOTICE, &[])],
        // Before a long frame, and between two.
        &[(PACKET, &[0, 1, 0, 8 << 20]), (CLOSE_NOTICE, &[])],
        &[(PACKET, &[0, 2, 0, 4104, 4104]), (PIECE, &[5; 513]), (CLOSE_NOTICE, &[])],
        // With no closing header, and with bytes of its own.
        &[(CLOSE_NOTICE, &[])],
        &[(PACKET, &[0, 1, 0]), (CLOSE_NOTICE, &[5])],
    ];
    run(60, async {
        let listener = start(Options::new()).listen("127.0.0.1:0").unwrap();
        for transfers in table {
            let client = RawClient::connect(listener.local_addr());
            client.send(PACKET, &WHOLE_MESSAGE);
            for &(tag, words) in transfers {
                client.send(tag, words);
            }
            let server = listener.accept().await.unwrap();
            assert_eq!(server.receive().await.unwrap().unwrap()[0].to_vec::<u64>().unwrap(), [7]);
            fails(server.receive().await, PeerFailed, "closed in the middle of a message");
            fails(server.receive().await, PeerFailed, "closed in the middle of a message");
        }
    });
}

#[test]
fn a_peer_of_another_protocol_is_refused() {
    run(60, async {
        let listener = start(Options::new()).listen("127.0.0.1:0").unwrap();
        let client = RawClient::connect(listener.local_addr());
        let mut message = WHOLE_MESSAGE;
        message[0] = u64::from_le_bytes([0, 9, 0, 0, 0, 0, 0, 0]);
        client.send(PACKET, &message);
        let server = listener.accept().await.unwrap();
        fails(server.receive().await, PeerFailed, "it is of protocol 9");
    });
}

#[test]
fn connecting_to_a_silent_port_times_out() {
    run(20, async {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let ucx = start(Options::new().connect_timeout(Duration::from_millis(300)));
        fails(ucx.connect(silent.local_addr().unwrap()).await, Timeout, "connect_timeout");

        // The deadline is only for connecting, and may be endless.
        let outlast = async |timeout| {
            let ucx = start(Options::new().connect_timeout(timeout));
            let listener = ucx.listen("127.0.0.1:0").unwrap();
            let client = ucx.connect(listener.local_addr()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(2100)).await;
            client.close().await.unwrap();
        };
        tokio::join!(outlast(Duration::from_secs(2)), outlast(Duration::MAX));
    });
}
