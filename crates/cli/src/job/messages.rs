//! The channel of processes that have no MPI.
//!
//! Only the library knows how to find and admit the ranks of such a job, so this is a communicator of its own. It carries
//! nothing but plain messages to and from one rank, and shares no state with a communicator that is checked or timed. A
//! fault in those messages can't hide a wrong result, since a rank that finds one also says so itself, and fails.

use allcomm::{Communicator, Config, DeviceRoute, Error, HostRoute, Result, Source};

use super::channel::{Channel, Kind, keep_larger};
use crate::output;

const VALUE_TAG: u32 = 0;
const SIGNAL_TAG: u32 = 1;

/// This rank of a communicator collects the values of the others.
const HUB: usize = 0;

pub struct Messages {
    all: Communicator,
    node: Communicator,
}

impl Messages {
    /// All processes call this together.
    pub fn connect() -> Result<Self> {
        let config = Config::new().host_route(HostRoute::Auto).device_route(DeviceRoute::Auto);
        let all = allcomm::init_with(config)?;
        let node = all.split_by_node()?;
        Ok(Self { all, node })
    }

    fn or_abort<T>(&self, outcome: Result<T, Error>) -> T {
        outcome.unwrap_or_else(|error| {
            output::complain(format_args!("rank {}: {error}", self.rank()));
            self.abort()
        })
    }
}

fn all_gather_in(comm: &Communicator, bytes: &[u8]) -> Result<Vec<u8>> {
    let len = bytes.len();
    let mut all = vec![0; comm.size() * len];
    if comm.rank() == HUB {
        all[..len].copy_from_slice(bytes);
        for rank in 1..comm.size() {
            comm.receive(&mut all[rank * len..][..len], rank, VALUE_TAG)?;
        }
    } else {
        comm.send(bytes, HUB, VALUE_TAG)?;
    }
    broadcast_in(comm, &mut all, HUB)?;
    Ok(all)
}

fn broadcast_in(comm: &Communicator, bytes: &mut [u8], root: usize) -> Result<()> {
    if comm.rank() != root {
        return comm.receive(bytes, root, VALUE_TAG).map(drop);
    }
    for rank in (0..comm.size()).filter(|&rank| rank != root) {
        comm.send(bytes, rank, VALUE_TAG)?;
    }
    Ok(())
}

fn maximize_in(comm: &Communicator, values: &mut [f64]) -> Result<()> {
    if comm.rank() == HUB {
        let mut theirs = vec![0.0; values.len()];
        for rank in 1..comm.size() {
            comm.receive(&mut theirs, rank, VALUE_TAG)?;
            keep_larger(values, &theirs);
        }
    } else {
        comm.send(values, HUB, VALUE_TAG)?;
    }
    broadcast_in(comm, bytemuck::cast_slice_mut(values), HUB)
}

impl Channel for Messages {
    fn kind(&self) -> Kind {
        Kind::Processes
    }

    fn rank(&self) -> usize {
        self.all.rank()
    }

    fn ranks(&self) -> usize {
        self.all.size()
    }

    fn all_gather(&self, bytes: &[u8]) -> Vec<u8> {
        self.or_abort(all_gather_in(&self.all, bytes))
    }

    fn all_gather_in_node(&self, bytes: &[u8]) -> Vec<u8> {
        self.or_abort(all_gather_in(&self.node, bytes))
    }

    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        self.or_abort(broadcast_in(&self.all, bytes, root));
    }

    fn maximize(&self, values: &mut [f64]) {
        self.or_abort(maximize_in(&self.all, values));
    }

    fn send_signal(&self, to: usize) {
        self.or_abort(self.all.send(&[0u8], to, SIGNAL_TAG));
    }

    fn probe_signal(&self) -> Option<usize> {
        let message = self.or_abort(self.all.try_probe(None, Some(SIGNAL_TAG)))?;
        Some(message.source())
    }

    fn receive_signal(&self) {
        self.or_abort(self.all.receive_any(&mut [0u8], Source::Any, Some(SIGNAL_TAG)));
    }
}
