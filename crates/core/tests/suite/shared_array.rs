//! The life of shared arrays. `allcomm check` has their results, mixed with private ones.

use allcomm::ErrorKind::OutOfMemory;
use allcomm::{Communicator, Op};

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
