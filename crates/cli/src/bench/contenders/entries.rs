//! Makes each case's contenders.

use allcomm::{Communicator, Error, Result, Stream};

use super::contender::Contender;
use super::device::{AfterKernel, DeviceCopy, PcieFloor};
use super::host::LocalCopy;
use super::nccl::{Nccl, PlainNccl};
use super::ours::Ours;
#[cfg(feature = "mpi")]
use super::plain_mpi::{CopyMpi, PlainMpi};
use crate::bench::arrays::Arrays;
use crate::bench::case::Case;
use crate::bench::cuda;
use crate::bench::peer::{ArrayKind, Peer};
use crate::bench::turns::OUR_NAME;
use crate::job::Job;

/// Our own entry has this index among a case's.
pub const OUR_INDEX: usize = 0;

/// A contender, and its name in the report.
pub struct Entry<'a> {
    pub name: String,
    pub contender: Box<dyn Contender + 'a>,
    /// The contender's arrays, if it doesn't take those that the others share.
    pub own_arrays: Option<Arrays>,
}

impl<'a> Entry<'a> {
    pub fn new(name: impl ToString, contender: impl Contender + 'a) -> Self {
        Self { name: name.to_string(), contender: Box::new(contender), own_arrays: None }
    }

    pub fn after_kernel(self, stream: &'a Stream) -> Self {
        Self::new(self.name, AfterKernel { stream, inner: self.contender })
    }
}

/// A launch's contenders, and what they keep from case to case.
pub struct Contenders<'a> {
    world: &'a Communicator,
    peers: &'a [Peer],
    /// If NCCL was asked for, this is its communicator or the reason why it can't run.
    nccl: Option<Result<Nccl>>,
    stream: Option<Stream>,
}

impl<'a> Contenders<'a> {
    /// All ranks call this together. Every peer must take `memory`.
    pub fn new(
        job: &Job,
        world: &'a Communicator,
        memory: ArrayKind,
        peers: &'a [Peer],
    ) -> Result<Self> {
        if memory != ArrayKind::Device {
            return Ok(Self { world, peers, nccl: None, stream: None });
        }
        let stream = job.together(cuda::open_stream(world))?;
        let mut nccl = None;
        if peers.contains(&Peer::Nccl) {
            nccl = Some(Nccl::join(job, world, stream.device()));
        }
        Ok(Self { world, peers, nccl, stream: Some(stream) })
    }

    /// Returns the stream of the arrays, if they are on a GPU.
    pub fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    /// Makes the contenders for `case`, ours first.
    pub fn entries(&self, case: Case) -> Result<Vec<Entry<'_>>> {
        let stream = || self.stream().expect("device peers run on device arrays");
        let mut entries = vec![Entry::new(OUR_NAME, Ours { case, world: self.world })];
        for peer in self.peers {
            entries.push(match peer {
                #[cfg(feature = "mpi")]
                Peer::Mpi => Entry::new(peer, PlainMpi(case)),
                #[cfg(feature = "mpi")]
                Peer::CopyMpi => Entry::new(peer, CopyMpi::pageable(case, stream())?),
                #[cfg(feature = "mpi")]
                Peer::CopyMpiPinned => Entry::new(peer, CopyMpi::pinned(case, stream())?),
                #[cfg(not(feature = "mpi"))]
                Peer::Mpi | Peer::CopyMpi | Peer::CopyMpiPinned => continue,
                Peer::Copy => Entry::new(peer, LocalCopy::new(case)?),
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

    /// Returns the reason why NCCL can't run, if it was asked for and can't.
    pub fn why_no_nccl(&self) -> Option<&Error> {
        self.nccl.as_ref()?.as_ref().err()
    }
}
