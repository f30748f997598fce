//! A forked child can't use, or disturb, what its parent has.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use allcomm_ucx::ErrorKind::{InvalidArgument, PeerLeft};
use allcomm_ucx::{Options, Result, Ucx};

use crate::common::{fails, is_alone, run, start, with_server};

fn poll<T>(future: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[track_caller]
fn is_refused<T: std::fmt::Debug>(future: impl Future<Output = Result<T>>) {
    let Poll::Ready(outcome) = poll(pin!(future)) else { panic!("it waits") };
    fails(outcome, InvalidArgument, "forked child");
}

#[test]
fn a_child_is_refused_and_the_parent_goes_on() {
    // The test gets a process to itself, so that no other is in the middle of anything at the fork.
    if !is_alone() {
        return;
    }
    run(60, async {
        let ucx = start(Options::new());
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let address = listener.local_addr();
        let client = ucx.connect(address).await.unwrap();
        let server = listener.accept().await.unwrap();
        let long = vec![9u8; 8 << 20];
        let mut send = Box::pin(client.send([long.clone().into()]));
        let mut receive = Box::pin(client.receive());
        let mut accept = Box::pin(listener.accept());
        let connect = ucx.connect(address);
        assert!(poll(send.as_mut()).is_pending() && poll(receive.as_mut()).is_pending());
        assert!(poll(accept.as_mut()).is_pending());

        // SAFETY: the child needs only the allocator, which the C library keeps usable.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it only sets a timer, which ends a child that hangs.
            unsafe { libc::alarm(20) };
            let calls = catch_unwind(AssertUnwindSafe(|| {
                is_refused(send);
                is_refused(accept);
                is_refused(connect);
                drop(receive);
                is_refused(server.send([vec![0u8].into()]));
                is_refused(server.receive());
                is_refused(server.receive_into([]));
                is_refused(server.close());
                is_refused(listener.accept());
                is_refused(ucx.connect(address));
                is_refused(async { ucx.listen("127.0.0.1:0") });
                is_refused(async { Ucx::init(Options::new()) });
            }));
            drop((client, server, listener, ucx));
            // This runs the exit handlers, ours and UCX's.
            std::process::exit(calls.is_err().into());
        }
        let mut status = -1;
        // SAFETY: `status` can be written.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert_eq!(status, 0);

        let (sent, received) = tokio::join!(send, server.receive());
        assert!(sent.is_ok() && received.unwrap().unwrap()[0].as_slice::<u8>().unwrap() == long);
        server.send([vec![3u8].into()]).await.unwrap();
        assert_eq!(receive.await.unwrap().unwrap()[0].as_slice::<u8>().unwrap(), [3]);
        connect.await.and(accept.await).unwrap();
    });
}

#[test]
fn a_child_that_lives_on_hides_no_death() {
    run(20, async {
        let (mut server, endpoint) = with_server(&start(Options::new()), async |endpoint| {
            // SAFETY: the child makes only calls that are async-signal-safe.
            let child = unsafe { libc::fork() };
            if child == 0 {
                // SAFETY: these only sleep and exit.
                unsafe { libc::_exit(libc::sleep(30) as _) };
            }
            endpoint.send([vec![child].into()]).await.unwrap();
            std::future::pending::<()>().await;
        })
        .await;
        let child: i32 = endpoint.receive().await.unwrap().unwrap()[0].to_vec().unwrap()[0];
        assert!(child > 0);
        server.0.kill().unwrap();
        let outcome = endpoint.receive().await;
        // SAFETY: the process is the server's child, which sleeps for longer than this test may take.
        assert_eq!(unsafe { libc::kill(child, libc::SIGKILL) }, 0);
        fails(outcome, PeerLeft, "its process has ended");
    });
}
