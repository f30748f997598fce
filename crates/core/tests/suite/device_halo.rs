//! What a halo's exchange on a GPU leaves free: the program's stream after a start, and the compute engine if it is short.

use std::sync::Barrier;
use std::time::Duration;

use allcomm::ErrorKind::{PeerFailed, Timeout};
use allcomm::{Communicator, Config, DeviceArray, DeviceRoute, Grid, Halo, Op, Stencil};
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

/// Exchanges two fields in that `form`, or accumulates them with an `op`, and compares them with the host's.
fn does_as_the_host(world: &Communicator, halo: &mut Halo<f64>, op: Option<Op>, form: Form) {
    let len = halo.layout().len();
    // Their sums are rounded, and so show the order of the fold.
    let values = |field: usize, age: usize| {
        let value = |at| (((world.rank() * 2 + field) * len + at) as f64 + 0.1).sqrt() + age as f64;
        Vec::from_iter((0..len).map(value))
    };
    let mut expected = [0, 1].map(|field| values(field, 0));
    let mut fields = expected
        .each_ref()
        .map(|values| DeviceArray::from_slice(&new_stream(world), values).unwrap());
    match (form, op) {
        (Form::Blocking | Form::Enqueued, None) => halo.exchange_many(&mut expected).unwrap(),
        (Form::Blocking | Form::Enqueued, Some(op)) => {
            halo.accumulate_many(&mut expected, op).unwrap();
        }
        (Form::Started, _) => {
            let started = match op {
                None => halo.start_exchange_many(&expected),
                Some(op) => halo.start_accumulate_many(&expected, op),
            };
            // The finish must keep what the program has written since the start.
            expected = [0, 1].map(|field| values(field, 1));
            started.unwrap().finish_many(&mut expected).unwrap();
        }
    }
    match (form, op) {
        (Form::Blocking, None) => halo.exchange_many(&mut fields).unwrap(),
        (Form::Blocking, Some(op)) => halo.accumulate_many(&mut fields, op).unwrap(),
        (Form::Enqueued, None) => halo.enqueue_exchange_many(&mut fields).unwrap(),
        (Form::Enqueued, Some(op)) => halo.enqueue_accumulate_many(&mut fields, op).unwrap(),
        (Form::Started, _) => {
            let started = match op {
                None => halo.start_exchange_many(&fields),
                Some(op) => halo.start_accumulate_many(&fields, op),
            };
            for (number, field) in fields.iter_mut().enumerate() {
                field.copy_from_slice(&values(number, 1)).unwrap();
            }
            started.unwrap().finish_many(&mut fields).unwrap();
        }
    }
    assert!(fields.map(|field| field.to_vec().unwrap()) == expected, "{halo:?}");
}

/// Makes an exchange and then an accumulation.
fn exchanges_as_the_host(world: &Communicator, halo: &mut Halo<f64>, form: Form) {
    does_as_the_host(world, halo, None, form);
    does_as_the_host(world, halo, Some(Op::Sum), form);
}

/// Halos of a few kilobytes: of grids with one, two and three axes, and of a mesh whose cells are scattered.
fn short_halos(world: &Communicator) -> [Halo<f64>; 5] {
    let size = world.size();
    let scattered = Vec::from_iter((0..40).map(|ghost| ghost * ghost * 7 % (50 * size)));
    [
        Grid::new(world, [140_000 * size], [true]).unwrap().halo(189, Stencil::Star).unwrap(),
        Grid::new(world, [100 * size, 90], [true; 2]).unwrap().halo(1, Stencil::Box).unwrap(),
        Grid::new(world, [8 * size, 8, 8], [true; 3]).unwrap().halo(1, Stencil::Star).unwrap(),
        Grid::new(world, [5, 6, 4 * size], [false; 3]).unwrap().halo(2, Stencil::Star).unwrap(),
        Halo::indexed(world, 50, &scattered).unwrap(),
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
        let mut field = DeviceArray::zeros(&new_stream(&world), 2 * LONG).unwrap();
        ring(&world, LONG).exchange(&mut field).unwrap();
        assert!(sim.compute_work() > before);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_short_exchanges_between_processes_in_every_mix_of_forms() {
    IPC_PROCESSES.real().run(Config::new(), |world| in_every_mix_of_forms(&world));
}
