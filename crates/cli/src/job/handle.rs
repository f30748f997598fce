//! One rank's handle on the job.

use allcomm::{Error, ErrorKind, Result};
use bytemuck::{Pod, bytes_of, cast_slice_mut, pod_collect_to_vec};

use super::channel::{Channel, Kind, MpiLibrary};
use super::plain_mpi;
use crate::output;

/// Its methods are collective, unless they say otherwise.
pub struct Job<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub kind: Kind,
    pub mpi: Option<MpiLibrary>,
    channel: &'a dyn Channel,
}

impl<'a> Job<'a> {
    pub fn over(channel: &'a dyn Channel) -> Self {
        let rank = channel.rank();
        let ranks = channel.ranks();
        Self { rank, ranks, kind: channel.kind(), mpi: channel.mpi(), channel }
    }

    /// Returns the job of the launcher's processes, if `allcomm::init` has started MPI.
    pub fn of_mpi() -> Option<Self> {
        plain_mpi::channel().map(Self::over)
    }

    /// Tells whether MPI is running. It is not collective.
    pub fn has_mpi(&self) -> bool {
        self.mpi.is_some()
    }

    pub fn barrier(&self) {
        self.channel.barrier();
    }

    /// Replaces each value with the largest that any rank has at that index.
    pub fn maximize(&self, values: &mut [f64]) {
        self.channel.maximize(values);
    }

    /// Returns every rank's `value`, in rank order.
    pub fn all_gather<T: Pod>(&self, value: T) -> Vec<T> {
        pod_collect_to_vec(&self.channel.all_gather(bytes_of(&value)))
    }

    /// Returns the `value` of every rank on this node, in rank order.
    pub fn all_gather_in_node<T: Pod>(&self, value: T) -> Vec<T> {
        pod_collect_to_vec(&self.channel.all_gather_in_node(bytes_of(&value)))
    }

    /// Returns the first rank on which `claim` is false.
    pub fn first_to_deny(&self, claim: bool) -> Option<usize> {
        self.all_gather(u8::from(claim)).iter().position(|&holds| holds == 0)
    }

    /// Copies the root's `values` to the other ranks, which must pass as many.
    pub fn broadcast<T: Pod>(&self, values: &mut [T], root: usize) {
        self.channel.broadcast(cast_slice_mut(values), root);
    }

    /// Fails on every rank if `local` failed on any, with the message of the first such rank.
    pub fn together<T>(&self, local: Result<T>) -> Result<T> {
        let mut message = match &local {
            Ok(_) => Vec::new(),
            Err(error) => format!("rank {}: {error}", self.rank).into_bytes(),
        };
        let lengths = self.all_gather(message.len());
        let Some(first_failed) = lengths.iter().position(|&len| len > 0) else {
            return local;
        };
        message.resize(lengths[first_failed], 0);
        self.broadcast(&mut message, first_failed);
        Err(Error::new(ErrorKind::PeerFailed, String::from_utf8_lossy(&message)))
    }

    /// Sends a *signal*, which is a message with no content. It is not collective.
    pub fn send_signal(&self, to: usize) {
        self.channel.send_signal(to);
    }

    /// Returns the sender of a signal that has arrived, if one has. It is not collective.
    pub fn probe_signal(&self) -> Option<usize> {
        self.channel.probe_signal()
    }

    /// Waits for a signal from any rank. It is not collective.
    pub fn receive_signal(&self) {
        self.channel.receive_signal();
    }

    /// Sends what this rank has only queued, and notices that another has failed. A rank that waits
    /// for the others in a loop of its own calls this. It is not collective.
    pub fn keep_moving(&self) {
        self.channel.keep_moving();
    }

    /// Ends the whole job, for a failure that may have left other ranks inside a call. It is not
    /// collective.
    pub fn abort(&self, error: &Error) -> ! {
        output::complain(format_args!("rank {}: {error}", self.rank));
        self.channel.abort()
    }
}
