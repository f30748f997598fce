//! The staging pipeline over a simulated GPU: stream order, and a driver that fails at any point.

use allcomm::dlpack::Tensor;
use allcomm::{Config, DeviceArray, DeviceRoute, ErrorKind, HostRoute, Layout, Op, Order};
use allcomm_launch::Job;
use allcomm_sim::Sim;

use crate::common::gpus::new_stream;
use crate::common::{StagedRank, fails, on_threads};

#[test]
fn mpi_a_call_comes_after_both_buffers_streams_and_is_complete_on_return() {
    Job::new(3).test(|| {
        for route in [HostRoute::Shm, HostRoute::Mpi] {
            let StagedRank { world, sim, stream: first } =
                StagedRank::join(Config::new().host_route(route).chunk_size(256));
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
fn mpi_whichever_driver_call_fails_no_rank_hangs_or_gets_a_wrong_result() {
    Job::new(2).test(|| {
        let referee = allcomm::init().unwrap();
        for route in [HostRoute::Shm, HostRoute::Mpi] {
            for calls in 0.. {
                let StagedRank { world, sim, stream } =
                    StagedRank::join(Config::new().host_route(route).chunk_size(128));
                let mut array = DeviceArray::from_slice(&stream, &[3u64; 90]).unwrap();
                if world.rank() == 1 {
                    sim.fail_after(calls);
                }
                let outcome = world.all_reduce_in_place(&mut array, Op::Sum);
                let failed_here = world.rank() == 1 && !sim.defuse();
                assert!(sim.is_idle(), "a copy outlived the call");
                match outcome {
                    Ok(()) => assert!(!failed_here && array.to_vec().unwrap() == [6; 90]),
                    Err(error) => {
                        let kind =
                            if failed_here { ErrorKind::Device } else { ErrorKind::PeerFailed };
                        fails::<()>(Err(error), kind, &["simulated failure"]);
                    }
                }
                if referee.all_reduce_scalar(u8::from(failed_here), Op::Max).unwrap() == 0 {
                    assert!(calls > 20, "the pipeline made only {calls} driver calls");
                    break;
                }
            }
        }
    });
}

/// PyTorch exports a row of either order with the strides (1, 1), as we do one in Fortran order.
#[test]
fn an_imported_row_is_not_joined_in_a_guessed_order() {
    let config = Config::new().open_device(Sim::new(0).device()).device_route(DeviceRoute::Staged);
    on_threads(2, config, |world| {
        let stream = new_stream(&world);
        let import = |order| {
            let mut row = DeviceArray::from_slice(&stream, &[world.rank() as u32; 3]).unwrap();
            row.reshape(Layout::new([1, 3], order)).unwrap();
            Tensor::try_from(row).unwrap().into_device_array::<u32>(&stream).unwrap()
        };
        let joined = world.all_gather_shaped(&import(Order::C), 0).unwrap();
        assert_eq!(joined.layout(), &Layout::from([2, 3]));

        let mut unknown = import(Order::Fortran);
        assert!(world.all_gather_shaped(&unknown, 0).unwrap_err().to_string().contains("order"));
        unknown.reshape([1, 3]).unwrap();
        let joined = world.all_gather_shaped(&unknown, 0).unwrap();
        assert_eq!(joined.layout(), &Layout::from([2, 3]));
        assert_eq!(joined.to_vec().unwrap(), [0, 0, 0, 1, 1, 1]);
    });
}
