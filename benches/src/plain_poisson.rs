//! The `poisson` example on plain MPI: the same source files, over a stand-in for the `allcomm` crate.

#![allow(dead_code, missing_docs)]

extern crate self as allcomm;

/// A link to the example's folder.
mod poisson {
    pub mod backend;
    pub mod cpu;
    pub mod halo;
    pub mod problem;
    pub mod slab;
    pub mod solver;
}

use mpi::collective::SystemOperation;
use mpi::point_to_point::send_receive_into;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives};
use poisson::{backend, cpu, halo, problem, slab, solver};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub trait Buffer<T>: AsRef<[T]> {}
pub trait BufferMut<T>: Buffer<T> + AsMut<[T]> {}
impl<T, B: AsRef<[T]>> Buffer<T> for B {}
impl<T, B: AsRef<[T]> + AsMut<[T]>> BufferMut<T> for B {}

pub enum Op {
    Sum,
}

pub struct Communicator(SimpleCommunicator);

impl Communicator {
    fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    fn size(&self) -> usize {
        self.0.size() as usize
    }

    fn all_reduce_scalar(&self, value: f64, _: Op) -> std::io::Result<f64> {
        let mut total = 0.0;
        self.0.all_reduce_into(&value, &mut total, SystemOperation::sum());
        Ok(total)
    }

    fn send_receive(
        &self,
        src: &impl Buffer<f64>,
        to: Option<usize>,
        dst: &mut impl BufferMut<f64>,
        from: Option<usize>,
        _tag: u32,
    ) -> Result {
        use mpi::traits::{Destination, Source};
        match [to, from].map(|rank| rank.map(|rank| self.0.process_at_rank(rank as i32))) {
            [Some(to), Some(from)] => _ = send_receive_into(src.as_ref(), &to, dst.as_mut(), &from),
            [Some(to), None] => to.send(src.as_ref()),
            [None, Some(from)] => _ = from.receive_into(dst.as_mut()),
            [None, None] => {}
        }
        Ok(())
    }

    fn exact_dot(&self, _: &impl Buffer<f64>, _: &impl Buffer<f64>) -> std::io::Result<f64> {
        Err(std::io::Error::other("MPI has no exact sum"))
    }
}

fn main() -> Result {
    let n = std::env::args().nth(2).ok_or("usage: plain-poisson --grid N")?.parse()?;
    let universe = mpi::initialize().ok_or("MPI can't be started")?;
    let world = Communicator(universe.world());
    let slab = slab::Slab::new(n, world.rank(), world.size())?;
    let rhs = problem::right_hand_side(slab);
    let solution = solver::solve(&world, slab, &mut cpu::Cpu::new(slab), &rhs, false)?;
    assert!(
        problem::max_error(slab, &solution.field) <= problem::error_bound(slab),
        "wrong answer"
    );
    if world.rank() == 0 {
        println!("seconds in all: {:.6}", solution.time.as_secs_f64());
    }
    Ok(())
}
