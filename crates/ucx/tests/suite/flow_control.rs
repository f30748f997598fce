//! When a send waits for its receive, and when it does not.

use allcomm_sim::Sim;
use allcomm_ucx::ErrorKind::{Mismatch, PeerFailed, Unavailable};
use allcomm_ucx::{DeviceBuffer, Endpoint, Frame, Options};
use tokio::time::{sleep, timeout};

use crate::common::{MOMENT, fails, pair, run};

/// Returns the contents of message `number`.
fn bytes(number: usize, size: usize) -> Vec<u8> {
    (0..size).map(|at| (at % 251 + number) as u8).collect()
}

async fn send(endpoint: &Endpoint, number: usize, size: usize) {
    endpoint.send([bytes(number, size).into()]).await.unwrap();
}

/// Receives message `number`, every other time into a buffer.
async fn expect(endpoint: &Endpoint, number: usize, size: usize) {
    let frames = match number % 2 {
        0 => endpoint.receive().await,
        _ => endpoint.receive_into([vec![0u8; size].into()]).await,
    };
    assert!(frames.unwrap().unwrap()[0].as_slice::<u8>().unwrap() == bytes(number, size));
}

#[test]
fn both_ends_can_send_4_mib_or_512_messages_first() {
    run(60, async {
        let (client, server) = pair(Options::new()).await;
        // One connection, so that each row starts somewhere else in the sender's window.
        for (count, size) in
            [(1, 64 << 10), (512, 8), (1, 4 << 20), (64, 64 << 10), (512, 8192), (512, 4096)]
        {
            let end = async |endpoint| {
                for number in 0..count {
                    send(endpoint, number, size).await;
                }
                for number in 0..count {
                    expect(endpoint, number, size).await;
                }
            };
            tokio::join!(end(&client), end(&server));
        }
    });
}

#[test]
fn messages_that_were_read_never_make_a_send_wait() {
    run(60, async {
        let (client, server) = pair(Options::new()).await;
        for number in 0..1100 {
            send(&client, number, 8).await;
            send(&server, number, 8).await;
            expect(&client, number, 8).await;
            expect(&server, number, 8).await;
        }
    });
}

#[test]
fn a_long_frame_waits_from_the_first_byte_past_4_mib() {
    run(60, async {
        for (count, size) in [(0, (4 << 20) + 1), (4, 1 << 20)] {
            let (client, server) = pair(Options::new()).await;
            for number in 0..count {
                send(&client, number, size).await;
            }
            assert!(timeout(MOMENT, send(&client, count, size)).await.is_err());
            for number in 0..=count {
                expect(&server, number, size).await;
            }
        }
    });
}

#[test]
fn a_receive_that_is_not_polled_holds_no_send_up() {
    run(60, async {
        let (client, server) = pair(Options::new()).await;
        let mut first = Box::pin(expect(&server, 0, 1 << 20));
        assert!(timeout(MOMENT, &mut first).await.is_err());
        for number in 0..3 {
            send(&client, number, 1 << 20).await;
        }
        first.await;
        expect(&server, 1, 1 << 20).await;
        expect(&server, 2, 1 << 20).await;
    });
}

#[test]
fn a_message_that_came_early_is_received_like_any_other() {
    run(60, async {
        let device = Sim::new(3).device();
        let size = 64 << 10;
        let stream = device.new_stream().unwrap();
        let on_device =
            |number| Frame::from(DeviceBuffer::from_slice(&stream, &bytes(number, size)).unwrap());
        let (client, server) = pair(Options::new().max_bytes(size)).await;
        for number in 0..3 {
            client.send([on_device(number)]).await.unwrap();
        }
        client.send(Vec::from_iter((0..17).map(|_| vec![0u8; 4096].into()))).await.unwrap();
        sleep(MOMENT).await;
        fails(server.receive().await, Unavailable, "no GPU");
        fails(server.receive_into([]).await, Mismatch, "[65536] bytes");
        expect(&server, 1, size).await;
        let frames = server.receive_into([on_device(9)]).await.unwrap().unwrap();
        assert!(frames[0].is_on_device() && frames[0].to_vec::<u8>().unwrap() == bytes(2, size));
        // The message past the limit ends the endpoint only in its turn.
        send(&server, 0, 8).await;
        expect(&client, 0, 8).await;
        fails(server.receive().await, PeerFailed, "max_bytes");
    });
}

#[test]
fn what_came_early_outlasts_the_connection() {
    run(60, async {
        for _ in 0..20 {
            let (client, server) = pair(Options::new()).await;
            let end = async |endpoint: &Endpoint| {
                send(endpoint, 0, 64 << 10).await;
                send(endpoint, 1, 1 << 20).await;
            };
            tokio::join!(end(&client), end(&server));
            client.close().await.unwrap();
            drop(client);
            expect(&server, 0, 64 << 10).await;
            expect(&server, 1, 1 << 20).await;
            assert!(server.receive().await.unwrap().is_none());
        }
    });
}
