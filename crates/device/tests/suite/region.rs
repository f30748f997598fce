//! Regions, on a simulated GPU and on a real one.

use allcomm_device::dlpack::Tensor;
use allcomm_device::{Device, DeviceArray, Region, encode_strings};
use allcomm_sim::Sim;
use allcomm_types::{HostArray, Layout, Order, Result};

use crate::own_process::{alone, run_again, test_name};

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

fn contents(device: &Device, name: &str) {
    let region = Region::create(name, device, 90).unwrap();
    let stream = device.new_stream().unwrap();
    let array = DeviceArray::from_slice(&stream, &[3u16, 4]).unwrap();
    let on_host = Tensor::from(HostArray::from(vec![5u16]));
    let on_gpu = Tensor::try_from(DeviceArray::from_slice(&stream, &[6u16]).unwrap()).unwrap();
    assert_eq!(region.fill(2, &[&[1u16, 2], &array, &on_host, &on_gpu]).unwrap(), 14);
    refused(region.fill(0, &[&[9u8; 90], &[9u8]]), "91 bytes from 0 on pass its end, at 90");
    let read = region.read::<u16>(0, [2, 4]).unwrap();
    assert_eq!((&read[..], read.layout().shape()), (&[0, 1, 2, 3, 4, 5, 6, 0][..], &[2, 4][..]));

    let transposed = HostArray::<u8>::zeros(Layout::new([2, 2], Order::Fortran)).unwrap();
    refused(region.fill(0, &[&Tensor::from(transposed)]), "C order");
    refused(region.read::<u8>(usize::MAX, 2), "pass its end");
    refused(region.view::<u16>(&stream, 0, 46), "pass its end");
    refused(region.view::<u16>(&stream, 1, 1), "aligned");
    refused(region.fill(2, &[&region.view::<u16>(&stream, 0, 2).unwrap()]), "is itself in");
    refused(Region::create(name, device, 1), "has that name");
    refused(Region::create("empty", device, 0), "size is 0");

    let numbers: Vec<_> = (0..16).map(|number| number.to_string().into_bytes()).collect();
    assert_eq!(region.fill(0, &[&encode_strings(&numbers).unwrap(), &[1u32]]).unwrap(), 90);
    assert_eq!(region.read_strings(0, 16).unwrap(), numbers);
    refused(region.read_strings(0, usize::MAX), "string 16 is cut short");

    let view = region.view::<u8>(&stream, 4, 1).unwrap();
    let again = Region::open(&format!("{name} again"), device, &region.handle(), 5).unwrap();
    assert_eq!(again.read_strings(0, 1).unwrap(), [b"0"]);
    drop((region, again));
    let is_live = || Region::live().iter().any(|region| region.name() == name);
    assert!(view.to_vec().unwrap() == b"0" && is_live());
    drop(view);
    assert!(!is_live());
}

/// The test starts itself again, with the handle in a variable. It asks when a region goes, so no other test may be listing
/// the regions, which keeps them for a moment.
fn in_another_process(device: &Device) {
    if let Ok(handle) = std::env::var("REGION_HANDLE") {
        refused(Region::open("long", device, &handle, 1 << 30), "the handle has");
        for malformed in ["", "not base64!", &handle[4..]] {
            refused(Region::open("bad", device, malformed, 8), "not 64 bytes in base64");
        }
        refused(Region::open("made up", device, &format!("{}==", "A".repeat(86)), 8), "made up");
        let region = Region::open("theirs", device, &handle, 8).unwrap();
        region.fill(4, &[&[region.read::<u32>(0, 1).unwrap()[0] + 1]]).unwrap();
        return;
    }
    contents(device, &test_name());
    let region = Region::create(&test_name(), device, 8).unwrap();
    region.fill(0, &[&[41u32]]).unwrap();
    run_again(&[("REGION_HANDLE", region.handle().as_ref())]);
    assert_eq!(region.read::<u32>(0, 2).unwrap()[..], [41, 42]);
}

#[test]
fn on_a_simulated_gpu() {
    alone(|| in_another_process(&Sim::sharing(0).device()));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_regions() {
    alone(|| in_another_process(&Device::open(0).unwrap()));
}
