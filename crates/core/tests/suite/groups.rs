//! Groups, and communicators shared with other users of MPI.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allcomm::ErrorKind::{InvalidArgument, Mismatch, Mpi, PeerLeft};
use allcomm::{Communicator, Config};
use allcomm_launch::{Job, Starter, mpi_crawls};
use mpi::ffi;

use crate::common::{Footprint, fails, host_worlds, on_threads_and_processes, still_works};

fn members(group: &Communicator, world: &Communicator) -> Vec<usize> {
    group.all_gather_shaped(&[world.rank()], 0).unwrap().into_vec()
}

#[test]
fn mpi_ranks_are_numbered_by_key_or_by_position() {
    on_threads_and_processes(4, |world| {
        let me = world.rank();
        let group = world.split(usize::MAX - me / 3, [5, -1, 5, 0][me]).unwrap();
        assert_eq!(members(&group, &world), if me < 3 { vec![1, 0, 2] } else { vec![3] });
        let subset = world.subset(&[3, 0]).unwrap();
        assert_eq!(
            subset.map(|group| members(&group, &world)),
            me.is_multiple_of(3).then(|| vec![3, 0])
        );
        assert!(world.subset(&[]).unwrap().is_none());
        fails(world.subset(&[1, 4]), InvalidArgument, &["4 is not one of the 4 ranks"]);
        fails(world.subset(&[1, 1]), InvalidArgument, &["listed twice"]);
        fails(world.subset(&[me / 3]), Mismatch, &["rank 3 passed ranks=[1]"]);

        let copy = world.duplicate().unwrap();
        let next = (me + 1) % 4;
        world.send(&[1], next, 0).unwrap();
        copy.send(&[2, 2], next, 0).unwrap();
        assert_eq!(copy.receive(&mut [0; 2], (me + 3) % 4, 0).unwrap(), 2);
        assert_eq!(world.receive(&mut [0; 2], (me + 3) % 4, 0).unwrap(), 1);
        drop(world);
        still_works(&copy);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_split_by_node() {
    split_by_node(Starter::Mpirun);
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_split_by_node_over_ucx() {
    split_by_node(Starter::AllcommRun);
}

fn split_by_node(starter: Starter) {
    Job::new(4).started_by(starter).hosts(&[0, 1, 1, 0]).test(|| {
        let world = allcomm::init().unwrap();
        let node = world.split_by_node().unwrap();
        assert_eq!(
            members(&node, &world),
            if world.rank().is_multiple_of(3) { [0, 3] } else { [1, 2] }
        );
        assert_eq!(node.stats().last_route(), Some(allcomm::Route::Shm));
        if let Some(group) = world.subset(&[2, 3, 1]).unwrap() {
            assert_eq!((group.node_count(), members(&group, &world)), (2, vec![2, 3, 1]));
        }
    });
}

#[test]
fn mpi_ten_thousand_groups_leak_nothing_and_unused_ones_are_small() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        let churn = |count| {
            for number in 0..count {
                let group = if number % 2 == 0 { world.duplicate() } else { world.split(0, 0) };
                if number % 100 == 0 {
                    still_works(&group.unwrap());
                }
            }
            Footprint::now()
        };
        let before = churn(1000);
        let after = churn(if mpi_crawls(2) { 200 } else { 10_000 });
        assert!(after.is_within(2048, before), "from {before:?} to {after:?}");

        let held: Vec<_> = (0..1000).map(|_| world.duplicate().unwrap()).collect();
        let holding = Footprint::now();
        let count = held.len() as u64;
        let grown_kib = holding.resident_kib.saturating_sub(after.resident_kib);
        println!("{} bytes each", grown_kib * 1024 / count);
        assert!(holding.is_within(16 * count, after), "from {after:?} to {holding:?}");
    });
}

/// Passes a message round the `group`, beside a collective. A stray of an earlier group's would have another `round`.
fn carries_its_own(group: &Communicator, round: usize) {
    let next = (group.rank() + 1) % group.size();
    let previous = (group.rank() + group.size() - 1) % group.size();
    let mut received = [0; 2];
    group.send_receive(&[round, group.rank()], next, &mut received, previous, 0).unwrap();
    assert_eq!(received, [round, previous]);
    still_works(group);
}

#[test]
fn mpi_groups_take_over_from_closed_ones_whenever_each_rank_drops_them() {
    on_threads_and_processes(3, |world| {
        let me = world.rank();
        let mut held = Vec::new();
        for round in 0..24 {
            let group = match round % 4 {
                0 => Some(world.duplicate().unwrap()),
                1 => Some(world.split(0, -(me as isize)).unwrap()),
                2 => Some(world.split(me / 2, 0).unwrap()),
                _ => world.subset(&[1, 0]).unwrap(),
            };
            let Some(group) = group else { continue };
            carries_its_own(&group, round);
            held.push(group);
            // At first the ranks drop their groups together, and later each at a time of its own.
            if round < 12 || round % (2 + me) == 0 {
                held.clear();
            }
        }
    });
}

/// How often this process has had MPI split a communicator.
static SPLITS: AtomicUsize = AtomicUsize::new(0);

type Split = unsafe extern "C" fn(ffi::MPI_Comm, c_int, c_int, *mut ffi::MPI_Comm) -> c_int;

/// Counts a split, and has MPI make it.
///
/// # Safety
/// The arguments are valid for MPI's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_split(
    comm: ffi::MPI_Comm,
    color: c_int,
    key: c_int,
    made: *mut ffi::MPI_Comm,
) -> c_int {
    SPLITS.fetch_add(1, Relaxed);
    // SAFETY: the name is terminated, MPI's library defines it with this signature, and the caller promises valid arguments.
    unsafe {
        let real = libc::dlsym(libc::RTLD_NEXT, c"PMPI_Comm_split".as_ptr());
        std::mem::transmute::<*mut c_void, Split>(real)(comm, color, key, made)
    }
}

#[test]
fn mpi_groups_that_follow_closed_ones_use_their_mpi_communicators_again() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        let before = SPLITS.load(Relaxed);
        for round in 0..40 {
            carries_its_own(&world.duplicate().unwrap(), round);
        }
        // A few are made while the other rank's close notices are on their way.
        let splits = SPLITS.load(Relaxed) - before;
        assert!((1..=8).contains(&splits), "{splits} splits for 40 groups");
    });
}

#[test]
fn mpi_a_group_that_follows_a_closed_one_has_its_route_from_the_start() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        still_works(&world);
        assert_eq!(world.duplicate().unwrap().stats().scratch_bytes(), 0);
        let first = world.duplicate().unwrap();
        still_works(&first);
        let scratch = first.stats().scratch_bytes();
        drop(first);
        assert!(scratch > 0 && world.duplicate().unwrap().stats().scratch_bytes() == scratch);
    });
}

#[test]
fn mpi_groups_that_end_in_an_error_are_given_back_to_mpi() {
    Job::new(2).test(|| {
        for world in host_worlds() {
            let fail_many = |count| {
                for number in 0..count {
                    let group = world.duplicate().unwrap();
                    if number % 2 == 0 {
                        still_works(&group);
                    }
                    // The rank that stays has sent its part by the time that it hears.
                    if world.rank() == number / 2 % 2 {
                        fails(group.all_reduce_scalar(9, allcomm::Op::Sum), PeerLeft, &[]);
                    }
                }
                // Both MPIs number their communicators, and take the first number that is free.
                world.duplicate().unwrap().fortran_handle().unwrap() & 0xffff
            };
            let before = fail_many(20);
            let after = fail_many(if mpi_crawls(2) { 60 } else { 400 });
            assert!(after < before + 20, "from {before} to {after}");
        }
    });
}

#[test]
fn mpi_a_group_of_the_programs_own_takes_its_ranks_gpus() {
    use mpi::traits::{AsRaw, Communicator as _};
    Job::new(4).test(|| {
        let universe = mpi::initialize().unwrap();
        let rank = universe.world().rank();
        let color = mpi::topology::Color::with_value(rank / 2);
        let half = universe.world().split_by_color_with_key(color, -rank).unwrap();
        let gpus = Vec::from_iter((0..4).map(|gpu| allcomm_sim::Sim::numbered(0, gpu).device()));
        let gpu_of = |group: Communicator| group.device().unwrap().ordinal() as i32;
        let config = || Config::new().open_devices(gpus.clone());
        // SAFETY: the handle is live.
        let adopt = || unsafe { Communicator::from_raw(half.as_raw().0 as usize, config()) };
        assert_eq!(gpu_of(adopt().unwrap()), rank, "before a world has been made");
        assert_eq!(gpu_of(allcomm::init_with(config()).unwrap()), rank);
        assert_eq!(gpu_of(adopt().unwrap()), rank);
    });
}

#[test]
fn mpi_communicators_in_use_hold_no_descriptors() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        let used = |_| {
            let group = world.duplicate().unwrap();
            let peer = 1 - world.rank();
            still_works(&group);
            assert_eq!(group.send_receive(&[1], peer, &mut [0], peer, 0).unwrap(), 1);
            assert_eq!(group.stats().last_route(), Some(allcomm::Route::Shm));
            group
        };
        let _first = used(0);
        let before = Footprint::now().descriptors;
        let _held = Vec::from_iter((0..600).map(used));
        assert_eq!(Footprint::now().descriptors, before);
    });
}

fn size_of_raw(comm: ffi::MPI_Comm) -> i32 {
    let mut size = 0;
    // SAFETY: the callers pass live handles.
    unsafe { ffi::MPI_Comm_size(comm, &mut size) };
    size
}

#[test]
fn mpi_handles_go_in_and_out_without_owning_mpi() {
    use mpi::traits::{AsRaw, Communicator as _};
    // SAFETY: a handle must be null or live, and this test passes no other.
    let from_raw =
        |comm: ffi::MPI_Comm| unsafe { Communicator::from_raw(comm.0 as usize, Config::new()) };
    // SAFETY: once MPI has started, a handle must be null or live, and this test passes no other.
    let from_fortran = |handle| unsafe { Communicator::from_fortran(handle, Config::new()) };
    Job::new(3).test(|| {
        fails(from_fortran(0), InvalidArgument, &["not been started"]);
        let universe = mpi::initialize().unwrap();
        let color = mpi::topology::Color::with_value(universe.world().rank() / 2);
        let half = universe.world().split_by_color(color).unwrap();
        // SAFETY: the conversion needs a live handle, which `half` has.
        let fortran = unsafe { ffi::RSMPI_Comm_c2f(half.as_raw()) };
        let adopted = [
            from_raw(half.as_raw()).unwrap(),
            from_fortran(fortran).unwrap(),
            #[cfg(feature = "mpi-08")]
            Communicator::from_mpi(&half, Config::new()).unwrap(),
        ];
        let size = half.size();
        drop(half);
        for group in &adopted {
            still_works(group);
            assert_eq!(size_of_raw(ffi::MPI_Comm(group.raw_handle().unwrap() as _)), size);
            // SAFETY: the conversion needs a live handle, which `group` has.
            let converted = unsafe { ffi::RSMPI_Comm_f2c(group.fortran_handle().unwrap()) };
            assert_eq!(size_of_raw(converted), size);
            #[cfg(feature = "mpi-08")]
            assert_eq!(group.to_mpi().unwrap().rank() as usize, group.rank());
        }
        // SAFETY: nothing writes this constant.
        let null = unsafe { ffi::RSMPI_COMM_NULL };
        fails(from_raw(null), InvalidArgument, &["null"]);
        drop(universe);
        fails(adopted[0].barrier(), Mpi, &["finalized"]);
        fails(adopted[0].send(&[1], 0, 0), Mpi, &["finalized"]);
    });
}

/// The tests that can also run on [lent ranks](crate::common::lend_ranks).
pub const PORTABLE: &[fn()] = &[mpi_ranks_are_numbered_by_key_or_by_position];
