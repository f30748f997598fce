//! The life of shared arrays. `allcomm check` has their results, mixed with private ones.

use allcomm::ErrorKind::OutOfMemory;
use allcomm::{Communicator, Op, Parts};
use allcomm_launch::Job;

use crate::common::limits::forbid_ptrace;
use crate::common::{fails, on_threads_and_processes, still_works};

const LEN: usize = 100_000;

fn sums(group: &Communicator, array: &mut [usize]) {
    array.fill(1);
    group.all_reduce_in_place(array, Op::Sum).unwrap();
    assert!(array.iter().all(|&sum| sum == group.size()));
}

#[test]
fn mpi_an_array_serves_any_communicator_whoever_has_dropped_theirs() {
    on_threads_and_processes(3, |world| {
        let me = world.rank();
        let array = world.shared_array::<usize>(LEN + me).unwrap();
        assert!(array.iter().all(|&value| value == 0));
        let mut array = Some(array);
        if me == 1 {
            array = None;
        }
        let mut private = vec![0; LEN];
        let half = world.split(me / 2, 0).unwrap();
        for group in [&world, &half] {
            sums(group, array.as_mut().map_or(&mut private, |array| &mut array[me..]));
        }
        // Rank 2 has not mapped the others' memory.
        sums(&world, &mut half.shared_array(LEN).unwrap());

        fails(world.shared_array::<u8>(1 << 50), OutOfMemory, &[]);
        let empty = world.shared_array::<f64>(0).unwrap();
        assert!(empty.cast::<u8>(1).unwrap_err().cast::<u8>([0, 3]).unwrap().is_empty());
        still_works(&world);
    });
}

#[test]
fn mpi_a_long_message_arrives_from_a_slice_of_a_shared_array() {
    on_threads_and_processes(2, |world| {
        let me = world.rank();
        let other = 1 - me;
        let mut array = world.shared_array::<usize>(LEN).unwrap();
        for (index, value) in array.iter_mut().enumerate() {
            *value = index + me;
        }
        let mut received = vec![0; LEN - 3];
        world.send_receive(&array[3..], other, &mut received, other, 0).unwrap();
        assert!(received.into_iter().eq(3 + other..LEN + other));
    });
}

#[test]
fn mpi_shared_arrays_serve_messages_and_varying_calls_after_the_kernel_has_denied_a_read() {
    Job::new(2).test(|| {
        forbid_ptrace();
        let world = allcomm::init().unwrap();
        let me = world.rank();
        let other = 1 - me;
        let mut array = world.shared_array::<usize>(LEN).unwrap();
        for (index, value) in array.iter_mut().enumerate() {
            *value = index + me;
        }
        // Blocks this long are read directly, which fails for a private array.
        let private = vec![me; 1 << 20];
        let mut swapped = private.clone();
        world.all_to_all(&private, &mut swapped).unwrap();
        assert_eq!([swapped[0], swapped[1 << 19]], [0, 1]);

        let counts = [LEN / 4, LEN / 2];
        let mut received = vec![0; 2 * counts[me]];
        let incoming = [counts[me]; 2];
        world
            .all_to_all_varying(
                &array,
                Parts::packed(&counts),
                &mut received,
                Parts::packed(&incoming),
            )
            .unwrap();
        let part_of = |rank: usize| (0..counts[me]).map(move |index| me * counts[0] + index + rank);
        assert!(received.into_iter().eq(part_of(0).chain(part_of(1))));

        for len in [5000, LEN] {
            let mut received = vec![0; len];
            if me == 0 {
                world.send(&array[..len], other, 0).unwrap();
            }
            world.receive(&mut received, other, 0).unwrap();
            if me == 1 {
                world.send(&array[..len], other, 0).unwrap();
            }
            assert!(received.into_iter().eq(other..len + other));
        }
    });
}
