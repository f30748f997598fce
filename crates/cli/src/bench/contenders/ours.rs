//! Our own calls, as a program would make them.

use allcomm::{BufferMut, Communicator, Op, Result};

use super::contender::Contender;
use crate::bench::arrays::{Arrays, SrcDst};
use crate::bench::case::{Case, Timed};
use crate::bench::place::{Pairing, ROOT};

pub struct Ours<'a> {
    pub case: Case,
    pub world: &'a Communicator,
}

impl Ours<'_> {
    fn call_on<B: BufferMut<f64>>(&self, src: &mut B, dst: &mut B) -> Result<()> {
        let world = self.world;
        let place = self.case.place;
        match self.case.timed {
            Timed::AllReduce => world.all_reduce(src, dst, Op::Sum),
            Timed::AllGather => world.all_gather(src, dst),
            Timed::ReduceScatter => world.reduce_scatter(src, dst, Op::Sum),
            Timed::Broadcast => world.broadcast(if place.is_root() { src } else { dst }, ROOT),
            Timed::Reduce => world.reduce(src, dst, Op::Sum, ROOT),
            Timed::Gather => world.gather(src, dst, ROOT),
            Timed::Scatter => world.scatter(src, dst, ROOT),
            Timed::AllToAll => world.all_to_all(src, dst),
            Timed::SendRecv => match place.pairing() {
                Pairing::SendsTo(to) => world.send(src, to, 0),
                Pairing::ReceivesFrom(from) => world.receive(dst, from, 0).map(drop),
                Pairing::Idle => world.send(src, None, 0),
            },
        }
    }
}

impl Contender for Ours<'_> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        match arrays {
            Arrays::Host { src, dst } => self.call_on(src, dst),
            Arrays::Shared { src, dst } => self.call_on(src, dst),
            Arrays::Device { src, dst, .. } => self.call_on(src, dst),
        }
    }

    fn enqueues(&self) -> bool {
        true
    }

    fn enqueue(&mut self, arrays: &mut Arrays) -> Result<()> {
        let world = self.world;
        let SrcDst { src, dst } = arrays.on_device();
        match self.case.timed {
            Timed::AllReduce => world.enqueue_all_reduce(src, dst, Op::Sum),
            Timed::AllGather => world.enqueue_all_gather(src, dst),
            Timed::ReduceScatter => world.enqueue_reduce_scatter(src, dst, Op::Sum),
            Timed::Broadcast => {
                world.enqueue_broadcast(if self.case.place.is_root() { src } else { dst }, ROOT)
            }
            Timed::Reduce => world.enqueue_reduce(src, dst, Op::Sum, ROOT),
            Timed::Gather => world.enqueue_gather(src, dst, ROOT),
            Timed::Scatter => world.enqueue_scatter(src, dst, ROOT),
            Timed::AllToAll => world.enqueue_all_to_all(src, dst),
            Timed::SendRecv => unreachable!("the command line refuses to enqueue messages"),
        }
    }
}
