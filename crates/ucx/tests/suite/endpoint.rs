//! Closing, dying, dropping, and messages that can't be taken.

use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use allcomm_launch::TempFolder;
use allcomm_sim::Sim;
use allcomm_ucx::ErrorKind::{InvalidArgument, Mismatch, PeerFailed, PeerLeft, Unavailable};
use allcomm_ucx::{Array, DeviceArray, Endpoint, Frame, HostArray, Layout, Options, Order, Ucx};
use tokio::time::{sleep, timeout};

use crate::common::{MOMENT, expect_passes, fails, pair, run, start, this_test_again, with_server};

/// Receives a message, and returns the numbers in its first frame.
async fn next(endpoint: &Endpoint) -> Option<Vec<u32>> {
    Some(endpoint.receive().await.unwrap()?[0].to_vec().unwrap())
}

#[test]
fn clients_do_not_mix_and_outlive_the_listener() {
    run(60, async {
        let ucx = start(Options::new());
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let address = listener.local_addr();
        let mut ends = Vec::new();
        assert!(ucx.listen(address).is_err());
        for _ in 0..20 {
            ends.push((ucx.connect(address).await.unwrap(), listener.accept().await.unwrap()));
        }
        drop(listener);
        fails(ucx.connect(address).await, Unavailable, "connecting to 127.0.0.1");
        for (number, (client, _)) in (0..).zip(&ends) {
            client.send([vec![number as u32].into()]).await.unwrap();
        }
        for (number, (_, server)) in ends.iter().enumerate().rev() {
            assert_eq!(next(server).await.unwrap(), [number as u32]);
        }
        fails(Ucx::init(Options::new().transport("TLS", "self")), InvalidArgument, "already");
    });
}

#[test]
fn closing_delivers_and_both_ends_read_what_has_arrived() {
    run(60, async {
        for _ in 0..20 {
            let (client, server) = pair(Options::new()).await;
            server.send([vec![7u32].into()]).await.unwrap();
            for number in 0..100 {
                client.send([vec![number; 500].into()]).await.unwrap();
            }
            client.close().await.unwrap();
            fails(client.send([]).await, InvalidArgument, "closed");
            assert_eq!(next(&client).await, Some(vec![7]));
            assert_eq!(next(&client).await, None);
            for number in 0..100 {
                assert_eq!(next(&server).await.unwrap(), [number; 500]);
            }
            assert_eq!(next(&server).await, None);
            assert_eq!(next(&server).await, None);
            fails(server.send([]).await, PeerLeft, "closed");
            server.close().await.unwrap();

            let (client, server) = pair(Options::new()).await;
            let (first, second) = tokio::join!(client.close(), server.close());
            first.and(second).unwrap();
        }
    });
}

#[test]
fn a_dead_peer_fails_what_is_pending() {
    run(60, async {
        let (server, endpoint) = with_server(&start(Options::new()), async |endpoint| {
            endpoint.send([vec![1u32].into()]).await.unwrap();
            sleep(Duration::from_secs(60)).await;
        })
        .await;
        assert_eq!(next(&endpoint).await.unwrap(), [1]);
        let kill = async {
            sleep(MOMENT).await;
            drop(server);
        };
        let (received, sent, ()) =
            tokio::join!(endpoint.receive(), endpoint.send([vec![0u8; 20 << 20].into()]), kill);
        fails(received, PeerLeft, "");
        fails(sent, PeerLeft, "");
        fails(endpoint.receive().await, PeerLeft, "");
    });
}

#[test]
fn dropped_futures_leave_whole_messages_or_none() {
    run(60, async {
        let (client, server) = pair(Options::new()).await;
        let long = || vec![5u32; 3 << 20];
        assert!(timeout(MOMENT, server.receive_into([long().into()])).await.is_err());
        let both =
            async { tokio::join!(client.send([long().into()]), client.send([vec![6u32].into()])) };
        // The first begins, and the second can't before the first has been received.
        let _ = pin!(both).poll(&mut Context::from_waker(Waker::noop()));
        let (received, sent) = tokio::join!(next(&server), client.send([vec![7u32].into()]));
        assert!(sent.is_ok() && received.unwrap() == long());
        fails(server.receive_into([vec![0u8; 3].into()]).await, Mismatch, "[4] bytes");
        let frames = server.receive_into([vec![0u32].into()]).await.unwrap().unwrap();
        assert_eq!(frames[0].to_vec::<u32>().unwrap(), [7]);
        drop(client);
        assert_eq!(next(&server).await, None);
    });
}

#[test]
fn a_slow_reader_slows_the_sender() {
    run(60, async {
        let (client, server) = pair(Options::new()).await;
        let mut sent = 0;
        while timeout(MOMENT, client.send([vec![sent].into()])).await.is_ok() {
            sent += 1;
            assert!(sent <= 512);
        }
        for number in 0..=sent {
            assert_eq!(next(&server).await.unwrap(), [number]);
        }
    });
}

#[test]
fn limits_hold_before_any_allocation() {
    run(60, async {
        let options =
            Options::new().max_frames(3).max_bytes(100).host_allocator(|_| std::process::abort());
        for (sizes, words) in [(&[0; 4][..], "4 frames"), (&[60, 41], "101 bytes")] {
            let (client, server) = pair(options.clone()).await;
            let frames = Vec::from_iter(sizes.iter().map(|&size| Frame::from(vec![0u8; size])));
            client.send(frames).await.unwrap();
            fails(server.receive().await, PeerFailed, words);
            fails(client.receive().await, PeerLeft, "");
        }
        let (client, server) = pair(options).await;
        client.send([vec![0u8; 101].into()]).await.unwrap();
        server.close().await.unwrap();
        fails(server.receive().await, PeerFailed, "101 bytes");
    });
}

#[test]
fn frames_of_every_kind_and_where_they_are_received() {
    run(60, async {
        let device = Sim::new(2).device();
        let layout = Layout::new([3, 2], Order::Fortran);
        let message = || {
            // Its zeroing is still in the stream.
            let zeros = DeviceArray::<f32>::zeros(&device.new_stream().unwrap(), &layout).unwrap();
            let mut frames = Vec::from(Array::from(zeros).into_frames());
            frames.extend((0..3000).map(|number| vec![number as u16; number % 3].into()));
            frames
        };
        let custom =
            Options::new().device_allocator(|size| HostArray::<u8>::zeros(size).map(Frame::from));
        let table = [
            (Options::new().device(&device), true),
            (Options::new().device_frames_on_host(true), false),
            (custom, false),
        ];
        for (options, on_device) in table {
            let (client, server) = pair(options).await;
            client.send(message()).await.unwrap();
            let mut frames = server.receive().await.unwrap().unwrap().into_iter();
            let array = Array::from_frames(&mut frames).unwrap();
            assert_eq!(array.to_host::<f32>().unwrap(), HostArray::zeros(&layout).unwrap());
            fails(array.to_host::<i32>(), InvalidArgument, "holds f32");
            assert_eq!(array.into_device_array::<f32>().is_ok(), on_device);
            assert_eq!(frames.len(), 3000);
            for (number, frame) in frames.enumerate() {
                assert_eq!(frame.to_vec::<u16>().unwrap(), vec![number as u16; number % 3]);
            }
        }
        let (client, server) = pair(Options::new()).await;
        client.send(message()).await.unwrap();
        client.send([]).await.unwrap();
        fails(server.receive().await, Unavailable, "no GPU");
        assert!(server.receive().await.unwrap().unwrap().is_empty());
        // Neither a dropped receive nor one that doesn't fit makes it discard a device frame.
        assert!(timeout(MOMENT, server.receive()).await.is_err());
        client.send([message().swap_remove(1)]).await.unwrap();
        sleep(MOMENT).await;
        fails(server.receive_into([]).await, Mismatch, "[24] bytes");
        let frames = server.receive_into([vec![1f32; 6].into()]).await.unwrap().unwrap();
        assert_eq!(frames[0].as_slice::<f32>().unwrap(), [0.0; 6]);
        fails(
            Array::from_frames([b"f64 C 2"[..].into(), vec![0.0].into()]),
            InvalidArgument,
            "fits",
        );
    });
}

#[test]
#[cfg(feature = "serde-1")]
fn values_arrive_as_they_were_or_are_refused() {
    let mut random = fastrand::Rng::with_seed(3);
    let floats = Vec::from_iter((0..1000).map(|_| random.f64() * 1e-7));
    let value = (String::from("step"), Some(3u8), None::<f32>, floats);
    assert_eq!(Frame::from_value(&value).unwrap().to_value().ok(), Some(value));
    fails(Frame::from_value(&[Some(f64::NAN)]), InvalidArgument, "JSON has no NaN");
    fails(Frame::from_value(&(1, f32::INFINITY)), InvalidArgument, "JSON has no inf");
    fails(Frame::from_value(&vec![Some(None::<u8>)]), InvalidArgument, "Some(None)");
    fails(Frame::from_value(&1e300).unwrap().to_value::<f32>(), InvalidArgument, "out of range");
    let longer = Frame::from_value(&([1, 2, 3], 4)).unwrap();
    fails(longer.to_value::<([u8; 2], u8)>(), InvalidArgument, "deserializing");
}

#[test]
fn an_exit_waits_for_a_dropped_endpoint_to_close() {
    run(60, async {
        let (_server, endpoint) = with_server(&start(Options::new()), async |endpoint| {
            for number in 0..100 {
                endpoint.send([vec![number as u32; 500].into()]).await.unwrap();
            }
        })
        .await;
        for number in 0..100 {
            assert_eq!(next(&endpoint).await.unwrap(), [number; 500]);
        }
        assert_eq!(next(&endpoint).await, None);
    });
}

/// The server has no other test's threads to count, and waits under the simplest of executors.
#[test]
fn a_waiting_endpoint_uses_no_cpu_under_any_executor() {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let cpu_time = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` can be written.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    run(60, async {
        let (_server, endpoint) = with_server(&start(Options::new()), async |endpoint| {
            let before = cpu_time();
            let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
            let mut receive = pin!(endpoint.receive());
            while receive.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                std::thread::park();
            }
            endpoint.send([vec![(cpu_time() - before).as_millis() as u32].into()]).await.unwrap();
            endpoint.close().await.unwrap();
        })
        .await;
        sleep(Duration::from_secs(2)).await;
        endpoint.send([]).await.unwrap();
        let millis = next(&endpoint).await.unwrap()[0];
        assert!(millis < 100, "{millis} ms of CPU");
    });
}

/// One connection's descriptors go to another's while UCX may still have events for them.
#[test]
fn many_threads_connect_and_close_at_once() {
    const CLOSES_SLOWLY: &str = "CLOSES_SLOWLY";
    if std::env::var_os(CLOSES_SLOWLY).is_none() {
        let scratch = TempFolder::new().unwrap();
        let library = scratch.path().join("slow_close.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/slow_close.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", source, "-o"]).arg(&library);
        assert!(compiler.status().unwrap().success());
        return expect_passes(this_test_again(CLOSES_SLOWLY).env("LD_PRELOAD", library));
    }
    let churn = |thread: u32| {
        run(60, async {
            for round in 0..10 {
                let (client, server) = pair(Options::new()).await;
                client.send([vec![thread, round].into()]).await.unwrap();
                assert_eq!(next(&server).await.unwrap(), [thread, round]);
                if round % 2 == 0 {
                    let (first, second) = tokio::join!(client.close(), server.close());
                    first.and(second).unwrap();
                }
            }
        });
    };
    std::thread::scope(|scope| {
        for thread in 0..6 {
            scope.spawn(move || churn(thread));
        }
    });
}
