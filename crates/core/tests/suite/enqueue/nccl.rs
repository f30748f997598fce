//! NCCL's rules of order, abort and closing, on several simulated GPUs and the stand-in that has those rules.

use std::thread;
use std::time::{Duration, Instant};

use allcomm::ErrorKind::{Timeout, Unavailable};
use allcomm::{Communicator, Config, DeviceArray, DeviceRoute, Op, Result, Route};
use allcomm_launch::Job;
use allcomm_sim::Sim;

use crate::common::gpus::{
    Gate, REAL_IPC_NCCL, REAL_NCCL, SimulatedNode, THREADS_WITHOUT_NCCL, new_stream, ring,
};
use crate::common::{fails, on_threads, still_works};

fn ones(world: &Communicator) -> DeviceArray<u64> {
    let stream = new_stream(world);
    DeviceArray::from_slice(&stream, &[1; 2]).unwrap()
}

/// Rank 1's stream moves again just when rank 0's aborted kernel has sent it wrong data. Its own deadline is further off,
/// so only rank 0's notice can tell it.
fn finish_on_wrong_data(read: fn(&Communicator, &mut DeviceArray<u64>) -> Result<()>) {
    let node = SimulatedNode::new(2, 1);
    let config = node.config().timeout(Duration::from_secs(30));
    let outcome = allcomm::run_threads_with(2, config, |world| {
        let mut array = ones(&world);
        let gate = Gate::new(array.stream());
        world.all_reduce_in_place(&mut array, Op::Max)?;
        if world.rank() == 0 {
            world.enqueue_all_reduce_in_place(&mut array, Op::Sum)?;
            // The wait asks the driver now and then, and so meets this failure.
            node.gpus[0].fail_after(0);
            assert!(world.synchronize().is_err());
            return Ok(());
        }
        gate.hold(array.stream());
        thread::scope(|scope| {
            scope.spawn(|| {
                let began = Instant::now();
                while node.gpus[0].nccl_endings().is_empty()
                    && began.elapsed() < Duration::from_secs(20)
                {
                    thread::yield_now();
                }
                gate.open();
            });
            let error = read(&world, &mut array).unwrap_err();
            assert!(error.to_string().contains("simulated failure"), "{error:?}");
        });
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(node.gpus[0].nccl_endings(), ["abort"]);
}

#[test]
fn a_peer_that_finishes_on_an_aborted_kernels_data_gets_an_error() {
    thread::scope(|scope| {
        scope.spawn(|| {
            finish_on_wrong_data(|world, array| world.all_reduce_in_place(array, Op::Sum));
        });
        scope.spawn(|| {
            finish_on_wrong_data(|world, array| {
                world.enqueue_all_reduce_in_place(array, Op::Sum)?;
                array.to_vec().map(drop)
            });
        });
    });
}

/// The stopped rank's watch can't hear the notice in time, and on waking its kernel finishes at once.
#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_a_rank_that_was_stopped_does_not_trust_an_aborted_peer() {
    let body = || {
        let world = REAL_NCCL.join(Config::new().timeout(Duration::from_secs(6)));
        let mut array = ones(&world);
        let gate = Gate::new(array.stream());
        let mut processes = [0; 2];
        world.all_gather(&[std::process::id() as i32], &mut processes).unwrap();
        world.all_reduce_in_place(&mut array, Op::Max).unwrap();
        if world.rank() == 1 {
            gate.hold(array.stream());
        }
        world.enqueue_all_reduce_in_place(&mut array, Op::Sum).unwrap();
        if world.rank() == 1 {
            // SAFETY: the signal has no handler, and rank 0 wakes this process.
            unsafe { libc::raise(libc::SIGSTOP) };
            gate.open();
        }
        println!("rank {} read {:?}", world.rank(), array.to_vec());
        if world.rank() == 0 {
            // SAFETY: the signal has no handler, and the process is the other rank of this job.
            unsafe { libc::kill(processes[1], libc::SIGCONT) };
            thread::sleep(Duration::from_secs(3));
        }
    };
    REAL_NCCL.job().test_outcome(body, |outcome| {
        outcome.assert_mentions("rank 0 read Err(Timeout");
        outcome.assert_mentions("rank 1 read Err(");
    });
}

#[test]
fn an_orderly_close_finalizes_and_destroys() {
    for per_gpu in [1, 2] {
        let node = SimulatedNode::new(4, per_gpu);
        let config = node.config();
        on_threads(4, config, |world| {
            let mut array = ones(&world);
            world.enqueue_all_reduce_in_place(&mut array, Op::Sum).unwrap();
            drop(world);
            assert_eq!(array.to_vec().unwrap(), [4; 2]);
        });
        for gpu in node.gpus {
            assert_eq!(gpu.nccl_endings(), ["finalize", "destroy"]);
        }
    }
}

/// No watchdog is left to renew the lease by then.
#[test]
fn idle_work_that_ends_long_after_its_ranks_have_returned_is_confirmed() {
    let node = SimulatedNode::new(2, 1);
    let config = node.config();
    thread::scope(|scope| {
        on_threads(2, config, |world| {
            let mut array = ones(&world);
            let gate = Gate::new(array.stream());
            world.all_reduce_in_place(&mut array, Op::Max).unwrap();
            gate.hold(array.stream());
            world.enqueue_all_reduce_in_place(&mut array, Op::Sum).unwrap();
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(1200));
                gate.open();
                assert_eq!(array.to_vec().unwrap(), [2; 2]);
            });
        });
    });
    assert_eq!(node.gpus[0].nccl_endings(), ["finalize", "destroy"]);
}

/// A thread that returned first could free memory, which waits for its kernel and holds back the other's launch.
#[test]
fn no_thread_returns_before_its_peers_have_launched() {
    for per_gpu in [1, 2] {
        let node = SimulatedNode::new(2 * per_gpu, per_gpu);
        let config = node.config();
        on_threads(2 * per_gpu, config, |world| {
            let mut array = ones(&world);
            let mut halo = ring(&world, 1);
            halo.exchange(&mut array).unwrap();
            // On `ipc+nccl`, halos don't use NCCL.
            for is_exchange in [false, per_gpu == 1] {
                world.synchronize().unwrap();
                world.barrier().unwrap();
                let before = node.gpus[1].nccl_launches();
                if world.rank() == 0 {
                    node.gpus[1].delay_nccl_launch(Duration::from_millis(100));
                }
                world.barrier().unwrap();
                if is_exchange {
                    halo.enqueue_exchange(&mut array).unwrap();
                } else {
                    world.enqueue_all_reduce_in_place(&mut array, Op::Sum).unwrap();
                }
                assert!(node.gpus[1].nccl_launches() > before);
            }
        });
    }
}

/// Each round starts a call on two communicators, and makes one in another form on a third.
fn launch_on_three_communicators(world: Communicator, before_round: impl Fn(u64)) {
    let groups = [(); 2].map(|()| world.duplicate().unwrap());
    let mut arrays = [(); 2].map(|()| ones(&world));
    let mut third = ones(&world);
    let mut halo = ring(&world, 1);
    let size = world.size() as u64;
    for round in 1..=9 {
        before_round(round);
        let [first, second] = arrays;
        let first = groups[0].start_all_reduce_in_place(first, Op::Sum);
        let second = groups[1].start_all_reduce_in_place(second, Op::Sum);
        match round % 3 {
            0 => world.all_reduce_in_place(&mut third, Op::Sum).unwrap(),
            1 => world.enqueue_all_reduce_in_place(&mut third, Op::Sum).unwrap(),
            _ => halo.enqueue_exchange(&mut third).unwrap(),
        }
        arrays = [first.wait().unwrap(), second.wait().unwrap()];
    }
    for array in arrays {
        assert_eq!(array.to_vec().unwrap(), [size.pow(9); 2]);
    }
    assert_eq!(third.to_vec().unwrap(), [size.pow(6); 2]);
}

#[test]
fn the_calls_of_all_communicators_are_launched_in_the_programs_order() {
    let node = SimulatedNode::new(2, 1);
    let config = node.config().timeout(Duration::from_secs(10));
    let run = |world: Communicator| {
        let rank = world.rank();
        launch_on_three_communicators(world, |round| {
            // One rank's first launch is slow, so its later calls would overtake it.
            if round as usize % 2 == rank {
                node.gpus[rank].delay_nccl_launch(Duration::from_millis(30));
            }
        });
        Ok(())
    };
    allcomm::run_threads_with(2, config, run).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_the_calls_of_all_communicators_are_launched_in_the_programs_order() {
    for setting in [REAL_NCCL, REAL_IPC_NCCL] {
        setting.run(Config::new(), |world| launch_on_three_communicators(world, |_| ()));
    }
}

#[test]
fn idle_calls_that_are_started_in_crossed_orders_time_out_with_the_rule() {
    let config = SimulatedNode::new(2, 1).config().timeout(Duration::from_secs(2));
    let outcome = allcomm::run_threads_with(2, config, |world| {
        let groups = [world.duplicate()?, world.duplicate()?];
        let order = if world.rank() == 0 { [0, 1] } else { [1, 0] };
        let [first, second] =
            order.map(|group| groups[group].start_all_reduce_in_place(ones(&world), Op::Sum));
        // The rank that gives up first frees the other's first call, which may then succeed.
        first.wait().and(second.wait()).map(drop)
    });
    fails(outcome, Timeout, &["in the same order"]);
}

/// The order matters only where kernels wait for each other.
#[test]
fn other_routes_let_ranks_start_calls_in_different_orders() {
    for setting in THREADS_WITHOUT_NCCL {
        setting.run(Config::new(), |world| {
            let groups = [(); 2].map(|()| world.duplicate().unwrap());
            let order = if world.rank() == 0 { [0, 1] } else { [1, 0] };
            let requests =
                order.map(|group| groups[group].start_all_reduce_in_place(ones(&world), Op::Sum));
            for request in requests {
                assert_eq!(request.wait().unwrap().to_vec().unwrap(), [world.size() as u64; 2]);
            }
        });
    }
}

#[test]
fn an_nccl_that_is_there_and_fails_is_an_error_that_names_the_way_round() {
    for per_gpu in [1, 2] {
        let node = SimulatedNode::new(4, per_gpu);
        let config = node.config();
        for gpu in &node.gpus {
            gpu.break_nccl();
        }
        on_threads(4, config.clone(), |world| {
            let words =
                ["NCCL is installed", "ncclCommInitRank failed", "ALLCOMM_DEVICE_ROUTE=staged"];
            let mut array = ones(&world);
            fails(world.all_reduce_in_place(&mut array, Op::Sum), Unavailable, &words);
            assert_eq!(array.to_vec().unwrap(), [1; 2]);
            still_works(&world);
        });
        on_threads(4, config.device_route(DeviceRoute::Staged), |world| {
            let mut array = ones(&world);
            world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
            assert_eq!(array.to_vec().unwrap(), [4; 2]);
        });
    }
}

#[test]
fn mpi_without_nccl_a_job_is_told_why_it_is_staged() {
    let body = || {
        let devices = (0..2).map(|gpu| Sim::numbered(0, gpu).device()).collect();
        on_threads(2, Config::new().open_devices(devices), |world| {
            match world.info().unwrap().device_route() {
                Ok(route) => assert_eq!(route, Route::Staged),
                // A real NCCL can't start on a simulated GPU.
                Err(error) => println!("{error}"),
            }
        });
    };
    Job::new(1).mostly_idle().test_outcome(body, |outcome| {
        outcome.assert_success();
        outcome.assert_mentions("set ALLCOMM_DEVICE_ROUTE=staged");
        if !outcome.stdout.contains("NCCL is installed") {
            outcome.assert_mentions("NCCL could not be loaded");
        }
    });
}

/// How many CPUs this thread may use.
fn allowed_cpus() -> usize {
    // SAFETY: any bits are a set, and it is as long as the call is told.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        assert_eq!(libc::sched_getaffinity(0, size_of_val(&set), &mut set), 0);
        libc::CPU_COUNT(&set) as usize
    }
}

fn bind_to_this_cpu() {
    // SAFETY: any bits are a set, and it is as long as the call is told.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

#[test]
fn the_proxy_of_a_rank_with_one_cpu_may_use_the_others() {
    let node = SimulatedNode::new(2, 1);
    let config = node.config();
    on_threads(2, config, |world| {
        let unbound = allowed_cpus();
        bind_to_this_cpu();
        world.all_reduce_in_place(&mut ones(&world), Op::Sum).unwrap();
        assert!(node.gpus[world.rank()].nccl_proxy_cpus() >= unbound);
        assert_eq!(allowed_cpus(), 1);
    });
}
