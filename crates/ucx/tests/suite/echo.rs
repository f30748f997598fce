//! Echoes between two processes: every size, host and device, with buffers and without.

use allcomm_sim::Sim;
use allcomm_ucx::{Device, DeviceBuffer, Endpoint, Frame, Options, Stream};

use crate::common::{run, start, with_server};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Host,
    Device,
}

/// Where a frame is sent from, and where the buffer for its echo is, if the receive brings one.
#[derive(Clone, Copy, Debug)]
struct Way {
    from: Place,
    buffer: Option<Place>,
}

const WAYS: [Way; 6] = [
    Way { from: Place::Host, buffer: None },
    Way { from: Place::Device, buffer: Some(Place::Device) },
    Way { from: Place::Device, buffer: None },
    Way { from: Place::Host, buffer: Some(Place::Host) },
    Way { from: Place::Host, buffer: Some(Place::Device) },
    Way { from: Place::Device, buffer: Some(Place::Host) },
];

/// Longer frames go only the first two ways.
const MAX_IN_ALL_WAYS: usize = 64 << 20;

/// Returns `size` bytes whose period is a prime, so that a misplaced piece shows.
fn pattern(size: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    let period = Vec::from_iter((0..PERIOD).map(|at| (at + size % 7) as u8));
    let mut bytes = period.repeat(size / PERIOD + 1);
    bytes.truncate(size);
    bytes
}

async fn expect_echo(endpoint: &Endpoint, stream: &Stream, bytes: &[u8], way: Way) {
    let frame = |bytes: &[u8], place| match place {
        Place::Host => Frame::from(bytes),
        Place::Device => Frame::from(DeviceBuffer::from_slice(stream, bytes).unwrap()),
    };
    let size = bytes.len();
    endpoint.send([frame(bytes, way.from)]).await.unwrap();
    let echoed = match way.buffer {
        Some(place) => endpoint.receive_into([frame(&vec![0; size], place)]).await,
        None => endpoint.receive().await,
    };
    let [echoed] = <[Frame; 1]>::try_from(echoed.unwrap().unwrap()).unwrap();
    assert_eq!(echoed.is_on_device(), way.buffer.unwrap_or(way.from) == Place::Device);
    assert!(echoed.to_vec::<u8>().unwrap() == bytes, "{size} bytes, {way:?}");
}

fn echo(device: Device, sizes: impl Iterator<Item = usize>) {
    run(400, async {
        let ucx = start(Options::new().device(&device));
        let (mut server, endpoint) = with_server(&ucx, async |endpoint| {
            while let Some(frames) = endpoint.receive().await.unwrap() {
                endpoint.send(frames).await.unwrap();
            }
        })
        .await;
        println!("UCX {}, device frames direct: {}", ucx.version(), ucx.is_device_direct());
        let stream = device.new_stream().unwrap();
        for size in sizes {
            let bytes = pattern(size);
            let ways = if size > MAX_IN_ALL_WAYS { &WAYS[..2] } else { &WAYS };
            for &way in ways {
                expect_echo(&endpoint, &stream, &bytes, way).await;
            }
        }
        endpoint.close().await.unwrap();
        assert!(server.0.wait().unwrap().success());
    });
}

/// Returns a few odd sizes, and the powers of two up to this one.
fn up_to(power: u32) -> impl Iterator<Item = usize> {
    [0, 4097, (9 << 20) + 1].into_iter().chain((0..=power).map(|power| 1 << power))
}

#[test]
fn on_a_simulated_gpu() {
    echo(Sim::new(1).device(), up_to(25));
}

#[test]
#[ignore = "needs 14 GiB"]
fn heavy_up_to_2_gib() {
    echo(Sim::new(1).device(), (26..=31).map(|power| 1 << power));
}

/// Device frames go direct or staged, as the UCX on the library search path allows.
#[test]
#[ignore = "needs a GPU"]
fn gpu_up_to_2_gib() {
    echo(Device::open(0).unwrap(), up_to(31));
}
