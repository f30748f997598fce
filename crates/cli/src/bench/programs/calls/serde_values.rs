//! The calls on serde values, beside packing the same struct by hand. MPI needs two calls for a collective of unknown
//! length, so its side blocks in either form.

use std::ffi::c_int;
use std::ops::Range;

use allcomm::table::Collective;
use allcomm::{Communicator, Result};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, Root, Source};
use serde::{Deserialize, Serialize};

use super::bursts::{Form, Side, Workload};
use super::messages::Pair;
use super::plain_counted;
use super::sizes::block_len;
use crate::bench::arrays::zeros;
use crate::bench::place::{Place, ROOT};
use crate::bench::programs::plain_messages;
use crate::bench::values::{Ramp, Verdict};
use crate::error;

/// The value that travels.
#[derive(Serialize, Deserialize)]
pub struct State {
    step: u64,
    time: f64,
    field: Vec<f64>,
}

impl State {
    /// Returns the step, the time and the field, as words.
    fn pack(&self) -> Vec<u64> {
        let header = [self.step, self.time.to_bits()];
        [&header[..], bytemuck::cast_slice(&self.field)].concat()
    }

    fn unpack(words: &[u64]) -> Self {
        let [step, time, field @ ..] = words else { unreachable!("a packed state has a header") };
        Self {
            step: *step,
            time: f64::from_bits(*time),
            field: bytemuck::cast_slice(field).to_vec(),
        }
    }
}

/// How the values travel.
#[derive(Clone, Copy)]
pub enum Carrier {
    Collective(Collective, Form),
    /// Each rank of a pair sends the other a message, in turn.
    Messages,
}

pub struct Values<'a> {
    world: &'a Communicator,
    place: Place,
    carrier: Carrier,
    /// The ranks whose values this one gets.
    senders: Range<usize>,
    /// The length of a value's field.
    len: usize,
}

pub struct ValueBuffers {
    own: State,
    received: Vec<State>,
}

impl<'a> Values<'a> {
    /// The values that the root gets have about so many `bytes` in all.
    pub fn new(world: &'a Communicator, place: Place, carrier: Carrier, bytes: usize) -> Self {
        let mut senders = 0..0;
        let mut values_in_result = 1;
        if let Carrier::Collective(collective, _) = carrier {
            let definition = collective.definition().expect("the collective takes values");
            values_in_result = definition.destination_blocks(place.ranks);
            if definition.receivers.includes(place.rank, ROOT) {
                senders = definition.senders.ranks(place.ranks, ROOT);
            }
        } else if let Some(pair) = Pair::of(place) {
            senders = pair.partner..pair.partner + 1;
        }
        Self { world, place, carrier, senders, len: block_len(bytes, values_in_result) }
    }

    fn ours(&self, collective: Collective, form: Form, own: &State) -> Result<Vec<State>> {
        let world = self.world;
        let if_root = self.place.is_root().then_some(own);
        Ok(match (collective, form) {
            (Collective::BroadcastValue, Form::Blocking) => {
                vec![world.broadcast_value(if_root, ROOT)?]
            }
            (Collective::BroadcastValue, Form::Started) => {
                vec![world.start_broadcast_value(if_root, ROOT).wait()?]
            }
            (Collective::GatherValue, Form::Blocking) => {
                world.gather_value(own, ROOT)?.unwrap_or_default()
            }
            (Collective::GatherValue, Form::Started) => {
                world.start_gather_value(own, ROOT).wait()?.unwrap_or_default()
            }
            (Collective::AllGatherValue, Form::Blocking) => world.all_gather_value(own)?,
            (Collective::AllGatherValue, Form::Started) => {
                world.start_all_gather_value(own).wait()?
            }
            (other, _) => unreachable!("the benchmark lacks {other}"),
        })
    }

    fn peer(&self, collective: Collective, own: &State) -> Vec<State> {
        let received = match collective {
            Collective::BroadcastValue => return vec![self.broadcast_by_mpi(own)],
            Collective::GatherValue => plain_counted::gather(self.place, &own.pack()),
            Collective::AllGatherValue => plain_counted::all_gather(self.place, &own.pack()),
            other => unreachable!("the benchmark lacks MPI's form of {other}"),
        };
        received.parts().map(State::unpack).collect()
    }

    fn broadcast_by_mpi(&self, own: &State) -> State {
        let world = SimpleCommunicator::world();
        let root = world.process_at_rank(ROOT as c_int);
        let mut words = if self.place.is_root() { own.pack() } else { Vec::new() };
        let mut len = words.len();
        root.broadcast_into(&mut len);
        words.resize(len, 0);
        root.broadcast_into(&mut words[..]);
        State::unpack(&words)
    }

    fn swap(&self, side: Side, own: &State) -> Result<Vec<State>> {
        let Some(pair) = Pair::of(self.place) else { return Ok(Vec::new()) };
        let world = self.world;
        let partner = pair.partner;
        if side == Side::Ours {
            let send = || world.send_value(own, partner, 0);
            let (state, _) = pair.take_turns(send, || world.receive_value(partner, Some(0)))?;
            return Ok(vec![state]);
        }
        let send = || {
            plain_messages::send(&own.pack(), partner);
            Ok(())
        };
        let receive =
            || Ok(SimpleCommunicator::world().process_at_rank(partner as c_int).receive_vec());
        let (words, _) = pair.take_turns(send, receive)?;
        Ok(vec![State::unpack(&words)])
    }
}

impl Workload for Values<'_> {
    type Buffers = ValueBuffers;

    fn allocate(&self) -> Result<ValueBuffers> {
        let own = State { step: 0, time: 0.0, field: zeros(self.len)? };
        Ok(ValueBuffers { own, received: Vec::new() })
    }

    fn fill(&mut self, _: Side, buffers: &mut ValueBuffers, number: usize) -> Result<()> {
        let ramp = Ramp::of(self.place.rank, number);
        buffers.own.step = number as u64;
        buffers.own.time = ramp.first;
        ramp.write(&mut buffers.own.field);
        Ok(())
    }

    fn call(&mut self, side: Side, buffers: &mut ValueBuffers) -> Result<()> {
        let own = &buffers.own;
        buffers.received = match (self.carrier, side) {
            (Carrier::Collective(collective, form), Side::Ours) => {
                self.ours(collective, form, own)?
            }
            (Carrier::Collective(collective, _), Side::Peer(_)) => self.peer(collective, own),
            (Carrier::Messages, _) => self.swap(side, own)?,
        };
        Ok(())
    }

    fn check(&mut self, _: Side, buffers: &mut ValueBuffers, number: usize) -> Verdict {
        if buffers.received.len() != self.senders.len() {
            return Err(error::wrong_result("wrong number of values"));
        }
        for (state, sender) in buffers.received.iter().zip(self.senders.clone()) {
            let ramp = Ramp::of(sender, number);
            let State { step, time, field } = state;
            if *step != number as u64 || *time != ramp.first || field.len() != self.len {
                return Err(error::wrong_result(format!("wrong value from rank {sender}")));
            }
            ramp.check(field, 0)?;
        }
        Ok(())
    }
}
