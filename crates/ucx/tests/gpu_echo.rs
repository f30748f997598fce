//! Echoes between two processes: every size, host and device, with buffers and without.

mod common;

use allcomm_sim::Sim;
use allcomm_ucx::{Device, DeviceBuffer, Frame, Options};
use common::{run, start, with_server};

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
        let frame = |bytes: &[u8], on_device| match on_device {
            true => Frame::from(DeviceBuffer::from_slice(&stream, bytes).unwrap()),
            false => Frame::from(bytes),
        };
        for size in sizes {
            // The period is a prime, so a misplaced piece shows.
            let mut bytes =
                Vec::from_iter((0..251).map(|at| (at + size % 7) as u8)).repeat(size / 251 + 1);
            bytes.truncate(size);
            let ways = [
                (false, None),
                (true, Some(true)),
                (true, None),
                (false, Some(false)),
                (false, Some(true)),
                (true, Some(false)),
            ];
            for &(from_device, buffer_on_device) in &ways[..if size > 64 << 20 { 2 } else { 6 }] {
                endpoint.send([frame(&bytes, from_device)]).await.unwrap();
                let echoed = match buffer_on_device {
                    Some(to_device) => {
                        endpoint.receive_into([frame(&vec![0; size], to_device)]).await
                    }
                    None => endpoint.receive().await,
                };
                let [echoed] = <[Frame; 1]>::try_from(echoed.unwrap().unwrap()).unwrap();
                assert_eq!(echoed.is_on_device(), buffer_on_device.unwrap_or(from_device));
                assert!(
                    echoed.to_vec::<u8>().unwrap() == bytes,
                    "{size} bytes, {from_device}, {buffer_on_device:?}"
                );
            }
        }
        endpoint.close().await.unwrap();
        assert!(server.0.wait().unwrap().success());
    });
}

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

/// Direct or staged, as the UCX on the library search path allows.
#[test]
#[ignore = "needs a GPU"]
fn gpu_up_to_2_gib() {
    echo(Device::open(0).unwrap(), up_to(31));
}
