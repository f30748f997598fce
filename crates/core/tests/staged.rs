//! The staging pipeline over a simulated GPU: stream order, and a driver that fails at any point.

mod common;

use allcomm::{Config, DeviceArray, ErrorKind, HostRoute, Op};
use allcomm_launch::Job;
use common::simulated;

#[test]
fn a_call_comes_after_both_buffers_streams_and_is_complete_on_return() {
    Job::new(3).test(|| {
        for route in [HostRoute::Shm, HostRoute::Mpi] {
            let (world, sim, first) = simulated(Config::new().host_route(route).chunk_size(256));
            let second = sim.device().new_stream().unwrap();
            for len in (1..400).step_by(13) {
                // Both are poison until their streams get to the zeroing.
                let mut src = DeviceArray::<u32>::zeros(&first, len).unwrap();
                if world.rank() == 0 {
                    src.copy_from_slice(&vec![5; len]).unwrap();
                }
                let mut dst = DeviceArray::zeros(&second, len).unwrap();
                world.all_reduce(&src, &mut dst, Op::Sum).unwrap();
                assert!(sim.is_idle());
                assert_eq!(dst.to_vec().unwrap(), vec![5; len]);
            }
        }
    });
}

#[test]
fn whichever_driver_call_fails_no_rank_hangs_or_gets_a_wrong_result() {
    Job::new(2).test(|| {
        let referee = allcomm::init().unwrap();
        for route in [HostRoute::Shm, HostRoute::Mpi] {
            for calls in 0.. {
                let (world, sim, stream) =
                    simulated(Config::new().host_route(route).chunk_size(128));
                let mut array = DeviceArray::from_slice(&stream, &[3u64; 90]).unwrap();
                if world.rank() == 1 {
                    sim.fail_after(calls);
                }
                let outcome = world.all_reduce_in_place(&mut array, Op::Sum);
                let blew = world.rank() == 1 && !sim.defuse();
                assert!(sim.is_idle(), "a copy outlived the call");
                match outcome {
                    Ok(()) => assert!(!blew && array.to_vec().unwrap() == [6; 90]),
                    Err(error) => {
                        let kind = if blew { ErrorKind::Device } else { ErrorKind::PeerFailed };
                        common::fails::<()>(Err(error), kind, &["simulated failure"]);
                    }
                }
                if referee.all_reduce_scalar(u8::from(blew), Op::Max).unwrap() == 0 {
                    assert!(calls > 20, "the pipeline made only {calls} driver calls");
                    break;
                }
            }
        }
    });
}
