//! Peers that are not this crate: a plain TCP port, and others that write the wire by hand.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use allcomm_net::frame::{self, Fields};
use allcomm_net::{Dial, Door, NotInherited, Secret};
use allcomm_ucx::ErrorKind::{PeerFailed, PeerLeft, Timeout, Unavailable};
use allcomm_ucx::Options;
use allcomm_ucx_sys::{Config, Endpoint, Request, Started, Waking, Worker, bindings as sys, ucp};
use tokio::time::{sleep, timeout};

use crate::common::{MOMENT, fails, is_alone, run, start};

const TOKEN: &str = "a foreign peer's";
const PROTOCOL: u8 = 1;
const PATIENCE: Duration = Duration::from_secs(30);

/// These are the kinds of transfer, which are XORed with the connection's key.
const PACKET: u64 = 0;
const PIECE: u64 = 1;
const CLOSE_NOTICE: u64 = 2;
const HELLO: u64 = 3;

/// A header of one frame is four words: the flag, the count of frames, their device flags, and the size.
/// This message has a frame of 8 bytes, which holds the number 7.
const WHOLE_MESSAGE: [u64; 5] = [0, 1, 0, 8, 7];

/// The number by which our clients name their connections.
const ID: u64 = 5;

fn secret() -> Secret {
    Secret::from_token(TOKEN).unwrap()
}

/// Returns a connection that has proved the token, and blocks.
fn dial(address: SocketAddr) -> NotInherited<TcpStream> {
    let stream = Dial::start(address, ID).unwrap().finish(&secret(), PATIENCE).unwrap();
    stream.set_nonblocking(false).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn new_worker() -> Worker {
    let mut config = Config::read().unwrap();
    config.set("NET_DEVICES", "lo").unwrap();
    config.allow_loopback().unwrap();
    // A piece waits for its receive, and then for this worker to progress.
    config.set("TLS", "^cma").unwrap();
    config.set("RNDV_THRESH", "8k").unwrap();
    Worker::new(&config.start(Waking::ByDescriptor, 1).unwrap()).unwrap()
}

struct RawClient {
    worker: Worker,
    endpoint: Endpoint,
    key: u64,
    lifeline: NotInherited<TcpStream>,
}

impl RawClient {
    fn connect(address: SocketAddr) -> Self {
        let lifeline = dial(address);
        let mut worker = new_worker();
        frame::send(&lifeline, &[vec![PROTOCOL], worker.address().unwrap()]).unwrap();
        let introduction = frame::receive(&lifeline).unwrap();
        // SAFETY: that field of a listener's introduction is its worker's address.
        let endpoint =
            unsafe { worker.connect(&introduction[1], Some(Default::default())) }.unwrap();
        let key = secret().derive(&[&ID.to_le_bytes()]).number("an endpoint's tags");
        let mut client = Self { worker, endpoint, key, lifeline };
        client.send(HELLO, &[]);
        client.progress_until(|worker| worker.probe(key ^ HELLO, u64::MAX).is_some());
        client
    }

    fn progress_until(&mut self, mut is_done: impl FnMut(&mut Worker) -> bool) {
        let start = Instant::now();
        while !is_done(&mut self.worker) {
            assert!(start.elapsed() < PATIENCE);
            self.worker.progress();
            thread::yield_now();
        }
    }

    fn start_send(&mut self, kind: u64, words: &[u64]) -> Request {
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())).leak();
        let op_attr_mask = sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        let params = sys::ucp_request_param_t { op_attr_mask, ..Default::default() };
        let endpoint = self.endpoint.as_ptr();
        let tag = self.key ^ kind;
        // SAFETY: the endpoint is live, and the bytes are never freed.
        let started = Started::of(unsafe {
            ucp().ucp_tag_send_nbx(endpoint, bytes.as_ptr().cast(), bytes.len(), tag, &params)
        });
        let Started::UnderWay(request) = started else { panic!("{started:?}") };
        request
    }

    fn send(&mut self, kind: u64, words: &[u64]) {
        let request = self.start_send(kind, words);
        // SAFETY: the request is live until it is freed below.
        let status = || unsafe { ucp().ucp_request_check_status(request.as_ptr()) };
        self.progress_until(|_| status() != sys::UCS_INPROGRESS);
        // SAFETY: the request has ended, and is not used again.
        unsafe { ucp().ucp_request_free(request.as_ptr()) };
    }
}

/// Starts a listener that answers one client with an `introduction`, and then does nothing more.
fn raw_listener(introduction: Fields) -> (SocketAddr, JoinHandle<NotInherited<TcpStream>>) {
    let mut door = Door::open(([127, 0, 0, 1], 0).into()).unwrap();
    let address = door.address();
    let answer = move || {
        let start = Instant::now();
        loop {
            if let Some(visitor) = door.admit(&secret()).unwrap() {
                frame::send(&visitor.stream, &introduction).unwrap();
                return visitor.stream;
            }
            assert!(start.elapsed() < PATIENCE);
            door.wait(PATIENCE);
        }
    };
    (address, thread::spawn(answer))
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
        let listener = start(Options::new().token(TOKEN)).listen("127.0.0.1:0").unwrap();
        for transfers in table {
            let mut client = RawClient::connect(listener.local_addr());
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
fn a_transfer_without_the_key_is_not_received() {
    run(60, async {
        let listener = start(Options::new().token(TOKEN)).listen("127.0.0.1:0").unwrap();
        let mut client = RawClient::connect(listener.local_addr());
        // The two keys cancel out, which leaves the bare tag.
        client.send(client.key ^ PACKET, &[0, 1, 0, 8, 666]);
        client.send(PACKET, &WHOLE_MESSAGE);
        let server = listener.accept().await.unwrap();
        assert_eq!(server.receive().await.unwrap().unwrap()[0].to_vec::<u64>().unwrap(), [7]);
    });
}

#[test]
fn a_farewell_fails_a_receive_that_waits_for_its_piece() {
    const WORDS: usize = 8 << 10;
    run(60, async {
        let listener = start(Options::new().token(TOKEN)).listen("127.0.0.1:0").unwrap();
        let mut client = RawClient::connect(listener.local_addr());
        let server = listener.accept().await.unwrap();
        // The client offers a piece, and says farewell after the server has told it where to put that.
        client.send(PACKET, &[0, 1, 0, 8 * WORDS as u64]);
        let farewell = async {
            sleep(MOMENT).await;
            client.start_send(PIECE, &[u64::MAX; WORDS]);
            sleep(MOMENT).await;
            frame::send(&client.lifeline, &Fields::new()).unwrap();
        };
        let (received, ()) = tokio::join!(server.receive(), farewell);
        fails(received, PeerLeft, "has ended the connection");
        // UCX would warn of the send that has not ended.
        std::mem::forget(client);
    });
}

#[test]
fn a_peer_of_another_protocol_is_refused() {
    run(60, async {
        let ucx = start(Options::new().token(TOKEN));
        let (address, _answering) = raw_listener(vec![vec![9], vec![0; 64]]);
        fails(ucx.connect(address).await, PeerFailed, "protocol 9, and this side speaks 1");
        let (address, _answering) = raw_listener(vec![b"GET".to_vec()]);
        fails(ucx.connect(address).await, PeerFailed, "no endpoint of allcomm-ucx");

        // A listener names its protocol to such a client, and hangs up.
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let client = dial(listener.local_addr());
        frame::send(&client, &[vec![9], vec![0; 64]]).unwrap();
        assert_eq!(frame::receive(&client).unwrap()[0], [PROTOCOL]);
        assert_eq!(frame::receive(&client).unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
        assert!(timeout(MOMENT, listener.accept()).await.is_err());

        let other = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = other.local_addr().unwrap();
        thread::spawn(move || other.accept()?.0.write_all(b"220 this is some other server\r\n"));
        fails(ucx.connect(address).await, Unavailable, "not allcomm");
    });
}

/// The test is alone so that UCX's warnings are seen.
#[test]
fn a_handshake_that_stalls_is_given_up_at_either_end() {
    if !is_alone() {
        return;
    }
    run(60, async {
        let ucx = start(Options::new().token(TOKEN).connect_timeout(Duration::from_secs(1)));
        // This worker never progresses, as if a firewall stood before its port.
        let mut deaf = new_worker();
        let introduction = vec![vec![PROTOCOL], deaf.address().unwrap()];
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let client = dial(listener.local_addr());
        frame::send(&client, &introduction).unwrap();
        frame::receive(&client).unwrap();

        let (address, _answering) = raw_listener(introduction.clone());
        fails(ucx.connect(address).await, Timeout, "UCX could not connect to it from 127.0.0.1");
        assert_eq!(frame::receive(&client).unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
        assert!(timeout(MOMENT, listener.accept()).await.is_err());

        // A call whose future is dropped hangs up.
        let (address, answering) = raw_listener(introduction);
        assert!(timeout(MOMENT, ucx.connect(address)).await.is_err());
        let caller = answering.join().unwrap();
        caller.set_nonblocking(false).unwrap();
        caller.set_read_timeout(Some(PATIENCE)).unwrap();
        std::io::copy(&mut &*caller, &mut std::io::sink()).unwrap();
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
