//! Messages of one array, of which each rank sends one and receives one.

use std::ffi::c_int;

use allcomm::{Communicator, Result, Source};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, Source as _};

use super::bursts::{Side, Workload};
use super::memories::{Array, ArrayCall};
use super::sizes::block_len;
use crate::bench::arrays::{SrcDst, zeros};
use crate::bench::place::{Pairing, Place};
use crate::bench::programs::plain_messages::{self, Mode, Requests, Transfer};
use crate::bench::values::{Ramp, Verdict};
use crate::error;

/// One rank's view of a pair of ranks.
#[derive(Clone, Copy)]
pub struct Pair {
    pub partner: usize,
    pub sends_first: bool,
}

impl Pair {
    /// The last of an odd number of ranks is in no pair.
    pub fn of(place: Place) -> Option<Self> {
        match place.pairing() {
            Pairing::SendsTo(partner) => Some(Self { partner, sends_first: true }),
            Pairing::ReceivesFrom(partner) => Some(Self { partner, sends_first: false }),
            Pairing::Idle => None,
        }
    }

    /// Sends and receives in the opposite order to the partner's, which makes a round trip.
    pub fn take_turns<T>(
        self,
        send: impl FnOnce() -> Result<()>,
        receive: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.sends_first {
            send()?;
            return receive();
        }
        let received = receive()?;
        send()?;
        Ok(received)
    }
}

/// The calls that make a round trip.
#[derive(Clone, Copy, PartialEq)]
pub enum Trip {
    Plain,
    Synchronous,
    FromAnyRank,
    Probed,
}

/// A round trip in each pair of ranks.
pub struct RoundTrip<'a> {
    world: &'a Communicator,
    trip: Trip,
    pair: Option<Pair>,
    len: usize,
}

impl<'a> RoundTrip<'a> {
    pub fn new(world: &'a Communicator, place: Place, trip: Trip, bytes: usize) -> Self {
        let pair = Pair::of(place);
        let len = if pair.is_some() { block_len(bytes, 1) } else { 0 };
        Self { world, trip, pair, len }
    }
}

impl ArrayCall for RoundTrip<'_> {
    fn lens(&self) -> SrcDst<usize> {
        SrcDst { src: self.len, dst: self.len }
    }

    fn fill(&self, input: &mut [f64], number: usize) {
        Ramp::of(self.world.rank(), number).write(input);
    }

    fn ours<A: Array>(&mut self, mut arrays: SrcDst<A>) -> Result<SrcDst<A>> {
        let Some(pair) = self.pair else { return Ok(arrays) };
        let world = self.world;
        let SrcDst { src, dst } = &mut arrays;
        let send = || match self.trip {
            Trip::Synchronous => world.send_synchronous(src, pair.partner, 0),
            _ => world.send(src, pair.partner, 0),
        };
        let receive = || match self.trip {
            Trip::Plain | Trip::Synchronous => world.receive(dst, pair.partner, 0),
            Trip::FromAnyRank => Ok(world.receive_any(dst, Source::Any, Some(0))?.len()),
            Trip::Probed => {
                let message = world.probe(None, None)?;
                world.receive(dst, message.source(), message.tag())
            }
        };
        pair.take_turns(send, receive)?;
        Ok(arrays)
    }

    fn peer(&mut self, _: usize, src: &mut [f64], dst: &mut [f64]) -> Result<()> {
        let Some(pair) = self.pair else { return Ok(()) };
        let send = || {
            match self.trip {
                Trip::Synchronous => plain_messages::send_synchronous(src, pair.partner),
                _ => plain_messages::send(src, pair.partner),
            }
            Ok(())
        };
        let receive = || {
            let from = match self.trip {
                Trip::Plain | Trip::Synchronous => Some(pair.partner),
                Trip::FromAnyRank => None,
                Trip::Probed => Some(plain_messages::probe().MPI_SOURCE as usize),
            };
            plain_messages::receive(dst, from);
            Ok(())
        };
        pair.take_turns(send, receive)
    }

    fn check(&self, dst: &[f64], number: usize) -> Verdict {
        let Some(pair) = self.pair else { return Ok(()) };
        if dst.len() != self.len {
            return Err(error::wrong_result(format!("wrong length from rank {}", pair.partner)));
        }
        Ramp::of(pair.partner, number).check(dst, 0)
    }
}

/// A round trip in which each receive allocates its array, and frees the one before.
pub struct IntoVec<'a>(pub RoundTrip<'a>);

impl Workload for IntoVec<'_> {
    type Buffers = SrcDst<Vec<f64>>;

    fn allocate(&self) -> Result<Self::Buffers> {
        Ok(SrcDst { src: zeros(self.0.len)?, dst: Vec::new() })
    }

    fn fill(&mut self, _: Side, arrays: &mut Self::Buffers, number: usize) -> Result<()> {
        self.0.fill(&mut arrays.src, number);
        Ok(())
    }

    fn call(&mut self, side: Side, arrays: &mut Self::Buffers) -> Result<()> {
        let RoundTrip { world, pair: Some(pair), .. } = self.0 else { return Ok(()) };
        let partner = pair.partner;
        if side == Side::Ours {
            let send = || world.send(&arrays.src, partner, 0);
            (arrays.dst, _) = pair.take_turns(send, || world.receive_vec(partner, Some(0)))?;
        } else {
            let send = || {
                plain_messages::send(&arrays.src, partner);
                Ok(())
            };
            let receive =
                || Ok(SimpleCommunicator::world().process_at_rank(partner as c_int).receive_vec());
            (arrays.dst, _) = pair.take_turns(send, receive)?;
        }
        Ok(())
    }

    fn check(&mut self, _: Side, arrays: &mut Self::Buffers, number: usize) -> Verdict {
        self.0.check(&arrays.dst, number)
    }
}

/// The ranks beside one rank, in a ring of all.
#[derive(Clone, Copy)]
pub struct Ring {
    pub next: usize,
    pub previous: usize,
}

impl Ring {
    pub fn of(place: Place) -> Self {
        let Place { rank, ranks } = place;
        Self { next: (rank + 1) % ranks, previous: (rank + ranks - 1) % ranks }
    }
}

/// The calls that send and receive at once.
#[derive(Clone, Copy)]
pub enum Together {
    SendReceive,
    Started(Mode),
}

/// Each rank sends to the next in a ring, while it receives from the one before.
pub struct Shift<'a> {
    world: &'a Communicator,
    together: Together,
    ring: Ring,
    len: usize,
    requests: Requests,
}

impl<'a> Shift<'a> {
    pub fn new(world: &'a Communicator, place: Place, together: Together, bytes: usize) -> Self {
        let len = block_len(bytes, 1);
        Self { world, together, ring: Ring::of(place), len, requests: Requests::default() }
    }
}

impl ArrayCall for Shift<'_> {
    fn lens(&self) -> SrcDst<usize> {
        SrcDst { src: self.len, dst: self.len }
    }

    fn fill(&self, input: &mut [f64], number: usize) {
        Ramp::of(self.world.rank(), number).write(input);
    }

    fn ours<A: Array>(&mut self, arrays: SrcDst<A>) -> Result<SrcDst<A>> {
        let world = self.world;
        let Ring { next, previous } = self.ring;
        let SrcDst { mut src, mut dst } = arrays;
        match self.together {
            Together::SendReceive => {
                world.send_receive(&src, next, &mut dst, previous, 0)?;
            }
            Together::Started(mode) => {
                let receive = world.start_receive(dst, previous, 0);
                let send = match mode {
                    Mode::Standard => world.start_send(src, next, 0),
                    Mode::Synchronous => world.start_send_synchronous(src, next, 0),
                };
                (dst, src) = allcomm::wait_all((receive, send))?;
            }
        }
        Ok(SrcDst { src, dst })
    }

    fn peer(&mut self, _: usize, src: &mut [f64], dst: &mut [f64]) -> Result<()> {
        let Ring { next, previous } = self.ring;
        match self.together {
            Together::SendReceive => plain_messages::send_receive(src, next, dst, previous),
            Together::Started(mode) => {
                let receive = Transfer::untagged(dst, previous);
                self.requests.transfer([receive], [Transfer::untagged(&*src, next)], mode);
            }
        }
        Ok(())
    }

    fn check(&self, dst: &[f64], number: usize) -> Verdict {
        Ramp::of(self.ring.previous, number).check(dst, 0)
    }
}
