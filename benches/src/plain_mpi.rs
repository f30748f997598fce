//! The part of the `allcomm` crate's API that the solver uses, over plain MPI.

use mpi::collective::SystemOperation;
use mpi::point_to_point::send_receive_into;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub trait Buffer<T>: AsRef<[T]> {}
pub trait BufferMut<T>: Buffer<T> + AsMut<[T]> {}
impl<T, B: AsRef<[T]>> Buffer<T> for B {}
impl<T, B: AsRef<[T]> + AsMut<[T]>> BufferMut<T> for B {}

pub enum Op {
    Sum,
}

pub struct Communicator(pub SimpleCommunicator);

impl Communicator {
    pub fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    pub fn size(&self) -> usize {
        self.0.size() as usize
    }

    pub fn all_reduce_scalar(&self, value: f64, _: Op) -> std::io::Result<f64> {
        let mut total = 0.0;
        self.0.all_reduce_into(&value, &mut total, SystemOperation::sum());
        Ok(total)
    }

    pub fn send_receive(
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

    pub fn exact_dot(&self, _: &impl Buffer<f64>, _: &impl Buffer<f64>) -> std::io::Result<f64> {
        Err(std::io::Error::other("MPI has no exact sum"))
    }
}
