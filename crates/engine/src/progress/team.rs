//! The small collectives of set-up and of error reports, made of transfers alone.
//!
//! They compare nothing, so they are used only once all ranks are known to be in the same call. Each takes
//! `log2 P` rounds, in which a rank sends to the one `2^k` before it and receives from the one `2^k` after.

use std::ops::Range;

use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::Pod;

use super::member::Member;
use super::waits::waiter::Waiter;
use crate::model::fallible::out_of_memory;
use crate::model::history::History;
use crate::model::outcome::{Outcome, Stop};
use crate::transport::comm::{Comm, tags};
use crate::transport::in_flight::InFlight;

/// Text, cut to a kilobyte or filled up with zeros.
type Padded = [u8; 1024];

/// All ranks of a communicator, inside one call. It only borrows, and is what a route gets of the communicator.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub member: &'a Member,
    pub history: &'a History,
}

impl<'a> Team<'a> {
    pub fn comm(&self) -> &'a Comm {
        self.member.comm()
    }

    #[inline]
    pub fn waiter(&self) -> Waiter<'a> {
        Waiter::new(self.member, self.history)
    }

    /// The powers of two below the number of ranks, one for each round.
    pub fn distances(&self) -> impl Iterator<Item = usize> {
        (0..usize::BITS).map(|bit| 1 << bit).take_while(|&distance| distance < self.comm().size())
    }

    /// Sends the `sent` values to the rank at `distance` before this one, and fills the `received` ones from the rank
    /// at that distance after.
    fn shift<T: Pod + Send>(
        &self,
        flight: &mut InFlight<Vec<T>>,
        distance: usize,
        sent: Range<usize>,
        received: Range<usize>,
    ) -> Result<()> {
        let comm = self.comm();
        let to = (comm.rank + comm.size() - distance) % comm.size();
        let from = (comm.rank + distance) % comm.size();
        let values = flight.memory();
        assert!(sent.end <= received.start && received.end <= values.len());
        let first = values.as_mut_ptr();
        if !received.is_empty() {
            let dst = first.wrapping_add(received.start).cast();
            let len = received.len() * size_of::<T>();
            // SAFETY: the range lies in memory that the flight keeps, apart from what is sent, and the sender passes
            // the same length.
            flight.add(unsafe { comm.receive(Some(from), tags::TEAM, dst, len) }?);
        }
        if !sent.is_empty() {
            let src = first.wrapping_add(sent.start).cast();
            let len = sent.len() * size_of::<T>();
            // SAFETY: the range lies in memory that the flight keeps, apart from what is received.
            flight.add(unsafe { comm.send(to, tags::TEAM, src, len) }?);
        }
        let first_peer = if received.is_empty() { to } else { from };
        self.waiter().finish(flight, [first_peer, to])
    }

    /// Gives `values` to the rank at `distance` after this one, and returns the `coming` values of the rank before.
    pub fn pass<T: Pod + Send>(
        &self,
        mut values: Vec<T>,
        coming: usize,
        distance: usize,
    ) -> Result<Vec<T>> {
        let sent = values.len();
        values.try_reserve_exact(coming).map_err(out_of_memory)?;
        values.resize(sent + coming, T::zeroed());
        let mut flight = InFlight::new(values);
        self.shift(&mut flight, self.comm().size() - distance, 0..sent, sent..sent + coming)?;
        let mut values = flight.into_memory();
        values.drain(..sent);
        Ok(values)
    }

    /// Every rank's `value`.
    pub fn all_gather<T: Pod + Send>(&self, value: T) -> Result<Vec<T>> {
        let size = self.comm().size();
        let mut flight = InFlight::new(vec![value; size]);
        for distance in self.distances() {
            let count = distance.min(size - distance);
            self.shift(&mut flight, distance, 0..count, distance..distance + count)?;
        }
        let mut all = flight.into_memory();
        all.rotate_right(self.comm().rank);
        Ok(all)
    }

    /// What each rank has for this one, where `values` has one for each. It takes `P` rounds.
    pub fn all_to_all<T: Pod + Send>(&self, values: &[T]) -> Result<Vec<T>> {
        let rank = self.comm().rank;
        let size = self.comm().size();
        let mut received = values.to_vec();
        for distance in 1..size {
            let mut flight = InFlight::new(vec![values[(rank + size - distance) % size]; 2]);
            self.shift(&mut flight, distance, 0..1, 1..2)?;
            received[(rank + distance) % size] = flight.memory()[1];
        }
        Ok(received)
    }

    /// The first rank that has a `value`, with its value.
    pub fn first<T: Pod + Send>(&self, value: Option<T>) -> Result<Option<(usize, T)>> {
        // The rank leads, most significant byte first, so that the smaller message wins.
        let rank = value.map_or(u64::MAX, |_| self.comm().rank as u64).to_be_bytes();
        let own = [&rank, bytemuck::bytes_of(&value.unwrap_or_else(T::zeroed))].concat();
        let len = own.len();
        let mut flight = InFlight::new(own.repeat(2));
        for distance in self.distances() {
            self.shift(&mut flight, distance, 0..len, len..2 * len)?;
            let both = flight.memory();
            if both[len..] < both[..len] {
                both.copy_within(len.., 0);
            }
        }
        let (&rank, value) = flight.memory()[..len].split_first_chunk().expect("it has a rank");
        let rank = Some(u64::from_be_bytes(rank)).filter(|&rank| rank != u64::MAX);
        Ok(rank.map(|rank| (rank as usize, bytemuck::pod_read_unaligned(value))))
    }

    /// The first rank on which the `condition` holds.
    pub fn first_where(&self, condition: bool) -> Result<Option<usize>> {
        Ok(self.first(condition.then_some(0u8))?.map(|(rank, _)| rank))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.first_where(false).map(drop)
    }

    /// The `value` of rank `root`.
    pub fn broadcast<T: Pod + Send>(&self, value: T, root: usize) -> Result<T> {
        let own = (self.comm().rank == root).then_some(value);
        let (_, value) = self.first(own)?.expect("the root has a value");
        Ok(value)
    }

    /// The `value` of the first rank of this rank's node.
    pub fn of_leader<T: Pod + Send>(&self, value: T) -> Result<T> {
        let topology = &self.member.topology;
        if topology.nodes() == 1 {
            return self.broadcast(value, 0);
        }
        Ok(self.all_gather(value)?[topology.node_ranks()[0]])
    }

    /// The first rank that has a `text`, with its text cut to a kilobyte.
    pub fn first_text(&self, text: Option<&str>) -> Result<Option<(usize, String)>> {
        let pad = |text: &str| -> Padded {
            std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
        };
        let unpad = |text: Padded| String::from_utf8_lossy(&text).trim_end_matches('\0').into();
        Ok(self.first(text.map(pad))?.map(|(rank, text)| (rank, unpad(text))))
    }

    /// Collective. Makes a failure on any rank a refusal on all: a rank's own error where it has one, and elsewhere
    /// `PeerFailed` with the first such rank's cause.
    pub fn all_ok<T>(&self, local: Result<T>) -> Outcome<T> {
        let failure = self.first_text(local.as_ref().err().map(Error::to_string).as_deref())?;
        let value = local.map_err(Stop::Refused)?;
        let Some((rank, cause)) = failure else { return Ok(value) };
        Err(Stop::Refused(
            Error::new(ErrorKind::PeerFailed, format!("rank {rank} failed: {cause}"))
                .blaming([rank]),
        ))
    }
}
