//! Makes each case's contenders.

use std::collections::BTreeMap;

use allcomm::{Communicator, Device, Result, Stream};

use super::contender::Contender;
use super::device::{AfterKernel, CopyMpi, DeviceCopy, PcieFloor, PlainNccl};
use super::host::LocalCopy;
use super::host::PlainMpi;
use crate::bench::arrays::Arrays;
use crate::bench::collectives::Case;
use crate::bench::cuda;
use crate::bench::nccl::Nccl;
use crate::bench::peer::{ArrayKind, Peer};
use crate::job::Job;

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

    fn enqueues(&self) -> bool {
        true
    }

    fn enqueue(&mut self, arrays: &mut Arrays) -> Result<()> {
        self.case.collective.enqueued.expect("the command line was checked")(
            self.world,
            arrays.on_device(),
        )
    }
}

/// A launch's contenders, and what they keep from case to case.
pub struct Contenders<'a> {
    world: &'a Communicator,
    peers: &'a [Peer],
    /// If that peer was asked for: its communicator, or why it can't run.
    nccl: Option<Result<Nccl>>,
    stream: Option<Stream>,
}

impl<'a> Contenders<'a> {
    /// Collective. Every peer must take `memory`.
    pub fn new(
        job: &Job,
        world: &'a Communicator,
        memory: ArrayKind,
        peers: &'a [Peer],
    ) -> Result<Self> {
        if memory != ArrayKind::Device {
            return Ok(Self { world, peers, nccl: None, stream: None });
        }
        let open = |device: Device| cuda::bind(&device).and_then(|()| device.new_stream());
        let stream = job.together(world.device().and_then(open))?;
        let nccl = peers.contains(&Peer::Nccl).then(|| Nccl::join(job, world, stream.device()));
        Ok(Self { world, peers, nccl, stream: Some(stream) })
    }

    /// The stream of the arrays, if they are on a GPU.
    pub fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    /// The contenders for `case`, ours first.
    pub fn entries(&self, &case: &Case) -> Result<Vec<Entry<'_>>> {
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
