//! What a halo's exchange on a GPU leaves free: the program's stream after a start, and the compute engine if it is short.

use std::sync::Barrier;
use std::time::Duration;

use allcomm::ErrorKind::{PeerFailed, Timeout};
use allcomm::{Communicator, Config, DeviceArray, DeviceRoute, Grid, Halo, Stencil};
use allcomm_launch::Job;
use allcomm_sim::Sim;

use crate::common::fails;
use crate::common::gpus::{
    Gate, IPC_PROCESSES, PEER_ON_THREE_GPUS, REAL, SIMULATED, Setting, new_stream, ring,
};

/// So many cells are too many for copy engines.
const LONG: usize = 150_000;

/// Rank 0 starts an exchange, and its stream runs on while those of its neighbours are held.
fn overlap(settings: &[Setting]) {
    for setting in settings {
        setting.run(Config::new(), |world| {
            let me = world.rank() as u64;
            let next = (me + 1) % world.size() as u64;
            let stream = new_stream(&world);
            let gates = [(); 2].map(|()| Gate::new(&stream));
            let mut halos = [3, LONG].map(|len| ring(&world, len));
            for (halo, gate) in halos.iter_mut().zip(&gates) {
                let len = halo.layout().len() / 2;
                let array =
                    |value| DeviceArray::from_slice(&stream, &vec![value; 2 * len]).unwrap();
                let mut field = array(me);
                let mut other = array(9);
                // The first exchange allocates, which waits for streams.
                halo.exchange(&mut other).unwrap();
                world.barrier().unwrap();
                if me == 0 {
                    let exchange = halo.start_exchange(&field).unwrap();
                    field.copy_from_slice(&vec![9; 2 * len]).unwrap();
                    stream.synchronize().unwrap();
                    world.barrier().unwrap();
                    exchange.finish(&mut field).unwrap();
                } else {
                    gate.hold(&stream);
                    halo.enqueue_exchange(&mut field).unwrap();
                    world.barrier().unwrap();
                    gate.open();
                }
                let owned = if me == 0 { 9 } else { me };
                assert!(field.to_vec().unwrap() == [vec![owned; len], vec![next; len]].concat());
            }
        });
    }
}

#[test]
fn mpi_work_after_a_start_does_not_wait_for_the_neighbours() {
    overlap(SIMULATED);
}

/// Threads are left out, since the driver may put one's stream in the hardware queue that another's gate holds.
#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_work_after_a_start_does_not_wait_for_the_neighbours() {
    overlap(&Vec::from_iter(REAL.iter().copied().filter(|setting| !setting.has_threads())));
}

#[test]
fn idle_a_started_exchange_whose_neighbour_is_stuck_fails_at_its_finish() {
    let has_failed = Barrier::new(2);
    let config = Config::new().timeout(Duration::from_millis(500));
    let outcome = Setting { ranks: 2, ..PEER_ON_THREE_GPUS }.on_threads(config, |world| {
        let stream = new_stream(&world);
        let gate = Gate::new(&stream);
        let mut halo = ring(&world, 1);
        let mut field = DeviceArray::zeros(&stream, 2).unwrap();
        halo.exchange(&mut field).unwrap();
        if world.rank() == 0 {
            let finished =
                halo.start_exchange(&field).and_then(|started| started.finish(&mut field));
            has_failed.wait();
            assert!(matches!(finished.unwrap_err().kind(), Timeout | PeerFailed));
        } else {
            gate.hold(&stream);
            halo.enqueue_exchange(&mut field).unwrap();
            has_failed.wait();
            gate.open();
            assert!(world.synchronize().and_then(|()| world.barrier()).is_err());
        }
    });
    fails(outcome, Timeout, &[]);
}

#[derive(Clone, Copy)]
enum Form {
    Blocking,
    Started,
    Enqueued,
}

/// Exchanges two fields in that `form`, and compares them with the host's.
fn exchanges_as_the_host(world: &Communicator, halo: &mut Halo<u64>, form: Form) {
    let len = halo.layout().len();
    let values = |field: usize| {
        Vec::from_iter((0..len).map(|at| (world.rank() << 40 | field << 32 | at) as u64))
    };
    let mut expected = [0, 1].map(values);
    let mut fields =
        [0, 1].map(|field| DeviceArray::from_slice(&new_stream(world), &values(field)).unwrap());
    halo.exchange_many(&mut expected).unwrap();
    match form {
        Form::Blocking => halo.exchange_many(&mut fields).unwrap(),
        Form::Started => {
            halo.start_exchange_many(&fields).unwrap().finish_many(&mut fields).unwrap();
        }
        Form::Enqueued => halo.enqueue_exchange_many(&mut fields).unwrap(),
    }
    assert!(fields.map(|field| field.to_vec().unwrap()) == expected, "{halo:?}");
}

/// Halos of a few kilobytes: of grids with one, two and three axes, and of a mesh whose cells are scattered.
fn short_halos(world: &Communicator) -> [Halo<u64>; 4] {
    let size = world.size();
    let scattered = Vec::from_iter((0..300).map(|ghost| ghost * ghost % (500 * size)));
    [
        Grid::new(world, [1000 * size], [true]).unwrap().halo(189, Stencil::Star).unwrap(),
        Grid::new(world, [100 * size, 90], [true; 2]).unwrap().halo(1, Stencil::Box).unwrap(),
        Grid::new(world, [8 * size, 8, 8], [true; 3]).unwrap().halo(1, Stencil::Star).unwrap(),
        Halo::indexed(world, 500, &scattered).unwrap(),
    ]
}

/// One rank enqueues in some rounds, so that the others copy along only some of their edges.
fn in_every_mix_of_forms(world: &Communicator) {
    use Form::{Blocking, Enqueued, Started};
    for mut halo in short_halos(world) {
        for forms in [
            [Blocking, Blocking, Blocking],
            [Blocking, Started, Enqueued],
            [Started, Started, Blocking],
            [Enqueued, Blocking, Started],
        ] {
            exchanges_as_the_host(world, &mut halo, forms[world.rank()]);
        }
    }
}

#[test]
fn mpi_short_exchanges_between_processes_on_one_gpu_need_no_compute_engine() {
    Job::new(3).test(|| {
        let sim = Sim::sharing(3);
        let config = Config::new().open_device(sim.device()).device_route(DeviceRoute::Ipc);
        let world = allcomm::init_with(config.timeout(Duration::from_secs(30))).unwrap();
        in_every_mix_of_forms(&world);

        let before = sim.compute_work();
        for mut halo in short_halos(&world) {
            exchanges_as_the_host(&world, &mut halo, Form::Blocking);
            exchanges_as_the_host(&world, &mut halo, Form::Started);
        }
        assert_eq!(sim.compute_work(), before);
        exchanges_as_the_host(&world, &mut ring(&world, LONG), Form::Blocking);
        assert!(sim.compute_work() > before);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_short_exchanges_between_processes_in_every_mix_of_forms() {
    IPC_PROCESSES.real().run(Config::new(), |world| in_every_mix_of_forms(&world));
}
