//! A stream of started messages from one rank of each pair to the other, which answers once it has them all.

use std::mem;

use allcomm::{Communicator, Result};

use super::bursts::{Side, Workload};
use super::lists::{self, List};
use super::messages::Pair;
use super::sizes::block_len;
use crate::bench::place::Place;
use crate::bench::programs::plain_messages::{self, Mode, Requests, Transfer};
use crate::bench::values::{Ramp, Verdict};

pub const MESSAGES: usize = 64;

pub struct MessageStream<'a> {
    world: &'a Communicator,
    pair: Option<Pair>,
    /// The length of each message.
    len: usize,
    requests: Requests,
}

impl<'a> MessageStream<'a> {
    pub fn new(world: &'a Communicator, place: Place, bytes: usize) -> Self {
        let len = block_len(bytes, MESSAGES);
        Self { world, pair: Pair::of(place), len, requests: Requests::default() }
    }

    fn ours(&self, pair: Pair, messages: &mut List) -> Result<()> {
        let world = self.world;
        let partner = pair.partner;
        let arrays = mem::take(messages).into_iter();
        let mut answer = [0u8];
        if pair.sends_first {
            let sends = Vec::from_iter(arrays.map(|src| world.start_send(src, partner, 0)));
            *messages = allcomm::wait_all(sends)?;
            world.receive(&mut answer, partner, 0).map(drop)
        } else {
            let receives = Vec::from_iter(arrays.map(|dst| world.start_receive(dst, partner, 0)));
            *messages = allcomm::wait_all(receives)?;
            world.send(&answer, partner, 0)
        }
    }

    fn peer(&mut self, pair: Pair, messages: &mut List) {
        let partner = pair.partner;
        let mut answer = [0u8];
        if pair.sends_first {
            let sends = messages.iter().map(|src| Transfer::untagged(&src[..], partner));
            self.requests.transfer([], sends, Mode::Standard);
            plain_messages::receive(&mut answer, Some(partner));
        } else {
            let receives = messages.iter_mut().map(|dst| Transfer::untagged(&mut dst[..], partner));
            self.requests.transfer(receives, [], Mode::Standard);
            plain_messages::send(&answer, partner);
        }
    }
}

impl Workload for MessageStream<'_> {
    type Buffers = List;

    fn allocate(&self) -> Result<List> {
        lists::allocate(MESSAGES, self.len)
    }

    fn fill(&mut self, _: Side, messages: &mut List, number: usize) -> Result<()> {
        if let Some(Pair { sends_first: true, .. }) = self.pair {
            lists::write(messages, Ramp::of(self.world.rank(), number));
        }
        Ok(())
    }

    fn call(&mut self, side: Side, messages: &mut List) -> Result<()> {
        let Some(pair) = self.pair else { return Ok(()) };
        match side {
            Side::Ours => self.ours(pair, messages)?,
            Side::Peer(_) => self.peer(pair, messages),
        }
        Ok(())
    }

    fn check(&mut self, _: Side, messages: &mut List, number: usize) -> Verdict {
        let Some(Pair { partner, sends_first: false }) = self.pair else { return Ok(()) };
        lists::check(messages, Ramp::of(partner, number))
    }
}
