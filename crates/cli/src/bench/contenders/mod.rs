//! What is timed: our call, and the peers that it is compared with.

mod device;
mod host;

use std::collections::BTreeMap;
use std::fmt;

use allcomm::{Communicator, Result, Stream};
use clap::ValueEnum;

use super::arguments::Memory;
use super::arrays::Arrays;
use super::collectives::Case;
use super::job::Job;
use super::nccl::Nccl;
use device::{AfterKernel, CopyMpi, DeviceCopy, PcieFloor, PlainNccl};
use host::LocalCopy;
pub use host::PlainMpi;

/// One way to run a case. It is made for that case, and gets that case's arrays.
pub trait Contender {
    /// Runs the case once. The result is complete on return.
    fn call(&mut self, arrays: &mut Arrays) -> Result<()>;

    /// Whether it only shows what the hardware allows, and so has no result to check.
    fn is_reference(&self) -> bool {
        false
    }
}

/// A contender, and its name in the report.
pub struct Entry<'a> {
    pub name: String,
    pub contender: Box<dyn Contender + 'a>,
    /// Its own, if it doesn't take those that the others do.
    pub arrays: Option<Arrays>,
}

impl<'a> Entry<'a> {
    pub fn new(name: impl ToString, contender: impl Contender + 'a) -> Self {
        Self { name: name.to_string(), contender: Box::new(contender), arrays: None }
    }

    pub fn after_kernel(self, stream: &'a Stream) -> Self {
        Self::new(self.name, AfterKernel { stream, inner: self.contender })
    }
}

struct Ours<'a> {
    case: Case,
    world: &'a Communicator,
}

impl Contender for Ours<'_> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        (self.case.collective.ours)(self.world, arrays)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Peer {
    /// Host: the plain MPI call
    Mpi,
    /// Host, for reference: every rank copies its larger array once
    Copy,
    /// Device: copy down, MPI, copy up, through pageable buffers
    CopyMpi,
    /// Device: the same through pinned buffers
    CopyMpiPinned,
    /// Device: the plain NCCL call, and the wait for its stream
    Nccl,
    /// Device, for reference: every rank copies its source down and its destination up, at once
    PcieFloor,
    /// Device, for reference: rank 0 alone copies as many bytes as all ranks' larger arrays hold
    DeviceCopy,
}

impl Peer {
    pub fn memory(self) -> Memory {
        match self {
            Self::Mpi | Self::Copy => Memory::Host,
            _ => Memory::Device,
        }
    }

    pub fn is_default(self) -> bool {
        !matches!(self, Self::Copy | Self::DeviceCopy)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("none is skipped").get_name())
    }
}

/// A launch's contenders, and what they keep from case to case.
pub struct Lineup<'a> {
    world: &'a Communicator,
    peers: &'a [Peer],
    /// If that peer was asked for: its communicator, or why it can't run.
    nccl: Option<Result<Nccl>>,
    stream: Option<Stream>,
}

impl<'a> Lineup<'a> {
    /// Collective. Every peer must take `memory`.
    pub fn new(
        job: &Job,
        world: &'a Communicator,
        memory: Memory,
        peers: &'a [Peer],
    ) -> Result<Self> {
        if memory != Memory::Device {
            return Ok(Self { world, peers, nccl: None, stream: None });
        }
        let stream = job.together(world.device().and_then(|device| device.new_stream()))?;
        let nccl = peers.contains(&Peer::Nccl).then(|| Nccl::join(job, world, stream.device()));
        Ok(Self { world, peers, nccl, stream: Some(stream) })
    }

    /// The stream of the arrays, if they are on a GPU.
    pub fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    /// The contenders for `case`, ours first.
    pub fn contenders(&self, &case: &Case) -> Result<Vec<Entry<'_>>> {
        let stream = || self.stream().expect("device peers run on device arrays");
        let mut entries = vec![Entry::new("allcomm", Ours { case, world: self.world })];
        for peer in self.peers {
            entries.push(match peer {
                Peer::Mpi => Entry::new(peer, PlainMpi(case)),
                Peer::Copy => Entry::new(peer, LocalCopy::new(case)?),
                Peer::CopyMpi => Entry::new(peer, CopyMpi::pageable(case, stream())?),
                Peer::CopyMpiPinned => Entry::new(peer, CopyMpi::pinned(case, stream())?),
                Peer::PcieFloor => Entry::new(peer, PcieFloor::new(case, stream().device())?),
                Peer::DeviceCopy => Entry::new(peer, DeviceCopy::new(case, stream())?),
                Peer::Nccl => match &self.nccl {
                    Some(Ok(nccl)) => Entry::new(peer, PlainNccl { case, nccl, stream: stream() }),
                    _ => continue,
                },
            });
        }
        Ok(entries)
    }

    /// The peers that were asked for and could not run, each with the reason.
    pub fn not_run(&self) -> BTreeMap<String, String> {
        let errors = self.nccl.iter().filter_map(|nccl| nccl.as_ref().err());
        errors.map(|error| (Peer::Nccl.to_string(), error.to_string())).collect()
    }
}
