//! Users' own element types. `allcomm check` runs them through every collective.

use allcomm::ErrorKind::{InvalidArgument, Mismatch};
use allcomm::{Communicator, Config, DeviceArray, DeviceView, Halo, Op, Plain};
use bytemuck::{Pod, Zeroable};

use crate::common::gpus::{REAL, SIMULATED, Setting, new_stream};
use crate::common::{fails, on_host_routes, on_threads_and_processes, still_works};

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Atom {
    position: [f32; 2],
    id: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Bond([u32; 3]);

fn atom(id: usize) -> Atom {
    Atom { position: [id as f32, -0.5], id: id as u32 }
}

/// The outcome of each kind of call, in which rank 1 receives.
fn every_kind<T: Plain + Default>(world: &Communicator) -> Vec<allcomm::Result<()>> {
    let mut values = [T::default(); 2];
    let mut outcomes = vec![
        world.broadcast(&mut values, 0),
        world.all_gather_counted(&values).map(drop),
        world.all_reduce_in_place_with(&mut values, |a, _| a),
        Halo::<T>::indexed(world, 1, &[1 - world.rank()]).map(drop),
    ];
    match world.rank() {
        0 => world.send(&values, 1, 0).unwrap(),
        _ => outcomes.push(world.receive(&mut values, 0, 0).map(drop)),
    }
    outcomes
}

#[test]
fn mpi_different_types_of_one_size_are_both_named() {
    on_threads_and_processes(2, |world| {
        let is_first = world.rank() == 0;
        let structs =
            if is_first { every_kind::<Atom>(&world) } else { every_kind::<Bond>(&world) };
        for outcome in structs {
            fails(outcome, Mismatch, &["Atom", "Bond"]);
        }
        let bytes = if is_first { every_kind::<bool>(&world) } else { every_kind::<u8>(&world) };
        for outcome in bytes {
            fails(outcome, Mismatch, &["bool", "u8"]);
        }
        still_works(&world);
    });
}

#[test]
fn bool_has_three_operators() {
    on_host_routes(3, |world| {
        let mine = [0, 1, 2, 3].map(|trues| world.rank() < trues);
        let table = [
            (Op::BitAnd, [false, false, false, true]),
            (Op::BitOr, [false, true, true, true]),
            (Op::BitXor, [false, true, false, true]),
        ];
        for (op, expected) in table {
            let mut found = [false; 4];
            world.all_reduce(&mine, &mut found, op).unwrap();
            assert_eq!(found, expected, "{op}");
        }
        fails(world.all_reduce_scalar(true, Op::Sum), InvalidArgument, &["bool", "bitand"]);
    });
}

fn on_a_gpu(setting: Setting) {
    setting.run(Config::new(), |world| {
        let rank = world.rank();
        let size = world.size();
        let stream = new_stream(&world);
        let next = (rank + 1) % size;
        let ghosts = [5 * next + 3, 5 * next];
        let mut halo = Halo::<Atom>::indexed(&world, 5, &ghosts).unwrap();
        let mut host = Vec::from_iter((5 * rank..5 * rank + 7).map(atom));
        let mut field = DeviceArray::from_slice(&stream, &host).unwrap();
        halo.exchange(&mut field).unwrap();
        halo.exchange(&mut host).unwrap();
        assert_eq!(host[5..], ghosts.map(atom));
        assert_eq!(field.to_vec().unwrap(), host);

        // A kernel may write any byte to an array of `bool`.
        let bytes = DeviceArray::from_slice(&stream, &[0u8, 1, 7]).unwrap();
        // SAFETY: the array outlives the view, and nothing writes it.
        let flags =
            unsafe { DeviceView::<bool>::from_raw_parts(bytes.as_ptr().cast(), 3, &stream) };
        let mut found = [false; 3];
        world.send_receive(&flags, next, &mut found, (rank + size - 1) % size, 0).unwrap();
        assert_eq!(bytemuck::cast::<_, [u8; 3]>(found), [0, 1, 1]);
    });
}

#[test]
fn mpi_structs_and_flags_come_from_a_gpu() {
    for &setting in SIMULATED {
        on_a_gpu(setting);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_structs_and_flags_come_from_a_gpu() {
    for &setting in REAL {
        on_a_gpu(setting);
    }
}
