//! A forked child can't touch its parent's job.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use allcomm::ErrorKind::{InvalidArgument, PeerLeft};
use allcomm::{Config, DeviceArray, Op};
use allcomm_launch::Job;

use crate::common::{LONG, StagedRank, fails, still_works};

/// Runs `body` on a copy of `held` in a child, which then exits as a program does.
/// Returns the parent's `held`, and the child's id.
fn fork<T>(held: T, body: impl FnOnce(T)) -> (T, i32) {
    // SAFETY: the child runs only `body`, and glibc keeps its allocator usable.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(|| body(held))).is_err().into()),
        child => (held, child),
    }
}

fn succeeds(child: i32) -> bool {
    let mut status = -1;
    // SAFETY: it writes one integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    status == 0
}

#[test]
fn mpi_its_calls_fail_and_what_it_drops_stays_whole_in_the_parent() {
    Job::new(2).test(|| {
        let StagedRank { world, sim: _sim, stream } = StagedRank::join(Config::new());
        let me = world.rank();
        let mut shared = world.shared_array::<usize>(LONG).unwrap();
        shared.fill(1);
        let array = DeviceArray::from_slice(&stream, &[2; 10]).unwrap();
        let receive = world.start_receive(vec![0; LONG], 1 - me, 0);
        let held = (world.duplicate().unwrap(), world, shared, array, receive);
        let (held, child) = fork(held, |(group, world, _shared, _array, mut receive)| {
            let refused = |outcome| drop(fails::<()>(outcome, InvalidArgument, &["fork"]));
            refused(world.barrier());
            refused(group.send(&[1], 1 - me, 0));
            refused(world.start_broadcast(vec![1], 0).wait().map(drop));
            refused(receive.test().map(drop));
            refused(allcomm::init().map(drop));
        });
        assert!(succeeds(child));
        let (group, world, mut shared, mut array, receive) = held;
        world.all_reduce_in_place(&mut shared, Op::Sum).unwrap();
        world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
        world.send(&vec![3; LONG], 1 - me, 0).unwrap();
        assert!(shared.iter().all(|&sum| sum == 2) && receive.wait().unwrap() == vec![3; LONG]);
        assert_eq!(array.to_vec().unwrap(), [4; 10]);
        still_works(&group);
    });
}

#[test]
fn mpi_idle_it_does_not_hide_its_parents_death() {
    let body = || {
        let world = allcomm::init().unwrap();
        still_works(&world);
        if world.rank() == 1 {
            let _held = fork(world, |_| thread::sleep(Duration::from_secs(20)));
            // SAFETY: it only ends this process.
            unsafe { libc::raise(libc::SIGKILL) };
            unreachable!();
        }
        println!("{}", fails(world.barrier(), PeerLeft, &[]));
    };
    // The script outlives the rank, so that the launcher misses its end.
    let job = Job::new(2).wrap(&["sh", "-c", r#""$@" || exec sleep 20"#, "sh"]);
    job.env("ALLCOMM_TIMEOUT", "10s").mostly_idle().test_outcome(body, |outcome| {
        outcome.assert_mentions("the process of rank 1 has died");
    });
}
