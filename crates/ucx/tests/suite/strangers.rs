//! Who gets in: tokens, stray bytes, and more clients than a listener has room for.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::BorrowedFd;

use allcomm_ucx::ErrorKind::{InvalidArgument, Unavailable};
use allcomm_ucx::{Endpoint, Options, Ucx};
use rustix::net::{getsockname, sockopt};
use tokio::time::{sleep, timeout};

use crate::common::{MOMENT, expect_passes, fails, is_alone, run, start, this_test_again};

/// UCX's own connections begin with this number. It parses what follows, and asserts that it makes sense.
const UCX_MAGIC: u64 = 0xCAFE_BABE_1234_5678;

async fn expect_works(client: &Endpoint, server: &Endpoint) {
    let bytes = vec![3u8; 1 << 20];
    for (sender, receiver) in [(client, server), (server, client)] {
        let (sent, received) =
            tokio::join!(sender.send([bytes.clone().into()]), receiver.receive());
        assert!(sent.is_ok() && received.unwrap().unwrap()[0].as_slice::<u8>().unwrap() == bytes);
    }
}

#[test]
fn only_the_same_token_gets_in() {
    if !is_alone() {
        return;
    }
    run(60, async {
        let tokenless = start(Options::new());
        for address in ["0.0.0.0:0", "[::]:0"] {
            fails(tokenless.listen(address), InvalidArgument, "needs a token");
        }
        fails(Ucx::init(Options::new().token(" \n")), InvalidArgument, "blank");

        let ucx = start(Options::new().token("open sesame"));
        assert!(!format!("{ucx:?}").contains("sesame"));
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let address = listener.local_addr();
        fails(tokenless.connect(address).await, InvalidArgument, "this side has none");
        let wrong = start(Options::new().token("open barley"));
        fails(wrong.connect(address).await, InvalidArgument, "another token");
        let open = tokenless.listen("127.0.0.1:0").unwrap();
        fails(ucx.connect(open.local_addr()).await, InvalidArgument, "another token, or none");
        assert!(timeout(MOMENT, listener.accept()).await.is_err());

        let client = start(Options::new().token("open sesame\n")).connect(address).await.unwrap();
        expect_works(&client, &listener.accept().await.unwrap()).await;
    });
}

#[test]
fn the_variable_is_the_token_unless_the_options_have_one() {
    const HAS_VARIABLE: &str = "HAS_VARIABLE";
    if std::env::var_os(HAS_VARIABLE).is_none() {
        return expect_passes(this_test_again(HAS_VARIABLE).env("ALLCOMM_TOKEN", "from outside"));
    }
    run(60, async {
        let listener = start(Options::new()).listen("127.0.0.1:0").unwrap();
        let connect = |token| start(Options::new().token(token)).connect(listener.local_addr());
        fails(connect("from inside").await, InvalidArgument, "another token");
        connect("from outside").await.unwrap();
    });
}

/// Returns the addresses of this process's listening sockets. No other thread may be closing any.
fn own_ports() -> Vec<SocketAddr> {
    let mut ports = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd").unwrap() {
        let number = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: the descriptor is only asked about, which fails if it has been closed.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        if sockopt::socket_acceptconn(descriptor) == Ok(true) {
            ports.extend(SocketAddr::try_from(getsockname(descriptor).unwrap()));
        }
    }
    ports
}

#[test]
fn stray_bytes_at_any_port_do_no_harm() {
    if !is_alone() {
        return;
    }
    run(60, async {
        let inherited = own_ports();
        let ucx = start(Options::new());
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let client = ucx.connect(listener.local_addr()).await.unwrap();
        let server = listener.accept().await.unwrap();
        let mut ports = own_ports();
        ports.retain(|port| !inherited.contains(port));
        // They are the listener's and the two workers'. A worker listens only on the interface of its lifeline.
        assert!(ports.len() == 3 && ports.iter().all(|port| port.ip().is_loopback()), "{ports:?}");

        let after_magic = |byte| [&UCX_MAGIC.to_ne_bytes()[..], &[byte; 64]].concat();
        let strays = [
            vec![],
            vec![0; 64],
            b"GET / HTTP/1.1\r\n\r\n".into(),
            after_magic(0),
            after_magic(0xff),
        ];
        let mut left_open = Vec::new();
        for port in ports {
            for bytes in &strays {
                let stray = || {
                    let mut stream = TcpStream::connect(port).unwrap();
                    stream.write_all(bytes).unwrap();
                    stream
                };
                drop(stray());
                left_open.push(stray());
            }
        }
        sleep(MOMENT).await;
        expect_works(&client, &server).await;
        assert!(timeout(MOMENT, listener.accept()).await.is_err());
        let client = ucx.connect(listener.local_addr()).await.unwrap();
        expect_works(&client, &listener.accept().await.unwrap()).await;
    });
}

#[test]
#[ignore = "needs thousands of descriptors"]
fn heavy_a_full_backlog_turns_clients_away() {
    run(120, async {
        let ucx = start(Options::new());
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let address = listener.local_addr();
        let mut clients = Vec::new();
        for _ in 0..128 {
            clients.push(ucx.connect(address).await.unwrap());
        }
        fails(ucx.connect(address).await, Unavailable, "128 earlier clients");
        expect_works(&clients[0], &listener.accept().await.unwrap()).await;
        ucx.connect(address).await.unwrap();
    });
}
