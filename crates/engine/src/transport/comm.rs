//! A group of ranks with a context of its own, and transfers of bytes within it.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result, lock};

use super::heartbeat::Heartbeat;
#[cfg(feature = "mpi")]
use super::mpi::{self, runtime};
use super::sockets::{Sending, Switch};
use super::threads::{self, Fabric};
use crate::model::call::digest;
use crate::sys::limits::Limits;

/// The most ranks whose numbers in the world a report gives.
const MAX_LEGEND: usize = 8;

/// The tags of a [`Comm`].
pub(crate) mod tags {
    /// The rounds of the agreement.
    pub const AGREE: i32 = 0;
    /// The eager channel.
    pub const PACKETS: i32 = 1;
    /// The transfers of a pairwise collective.
    pub const PAIRWISE: i32 = 2;
    /// The small collectives of set-up and of error reports.
    pub const TEAM: i32 = 3;
    /// The exchanges of halos.
    pub const HALO: i32 = 4;
    /// From here on, the pieces of messages.
    pub const PIECES: i32 = 5;
}

#[derive(Debug)]
pub(crate) enum Carrier {
    #[cfg(feature = "mpi")]
    Mpi(mpi::port::Port),
    Threads(Arc<Fabric>),
    Sockets(Arc<Switch>),
}

#[derive(Debug)]
pub(crate) struct Comm {
    pub rank: usize,
    /// Each rank's number in the whole job.
    pub world_ranks: Arc<[u32]>,
    /// Where the job is a group of the launcher's ranks: the launcher's number for each of the job's.
    pub launched_ranks: Option<Arc<[usize]>>,
    /// A hash that tells it from the other groups of the communicator that `init` made.
    pub context: u64,
    pub carrier: Carrier,
    pub heartbeat: Arc<Heartbeat>,
}

/// A transfer under way.
#[derive(Debug)]
pub(crate) enum Transfer {
    #[cfg(feature = "mpi")]
    Mpi(mpi::request::Request),
    Threads(threads::Transfer),
    /// A send on a socket, which needs no receive.
    Socket(Sending),
}

/// The taking of the stray transfers that a failure has left on a communicator, which is then freed.
#[derive(Debug)]
pub(crate) struct Sweep(#[cfg(feature = "mpi")] mpi::sweep::Sweep);

impl Sweep {
    /// Returns whether it is over. It never waits, and needs a thread that may start transfers.
    pub fn advance(&mut self) -> bool {
        #[cfg(feature = "mpi")]
        return self.0.advance();
        #[cfg(not(feature = "mpi"))]
        true
    }
}

impl Comm {
    pub fn new(carrier: Carrier, rank: usize, world_ranks: Arc<[u32]>, limits: Limits) -> Self {
        let heartbeat = Arc::new(Heartbeat::new(limits));
        let context = digest("world");
        Self { rank, world_ranks, launched_ranks: None, context, carrier, heartbeat }
    }

    /// What this rank and `ranks` are in the world, if that differs, to go at the end of a report.
    pub fn legend(&self, ranks: &[usize]) -> String {
        let in_world = |rank: usize| {
            let in_job = self.world_ranks[rank] as usize;
            self.launched_ranks.as_ref().map_or(in_job, |launched| launched[in_job])
        };
        let valid = ranks.iter().copied().filter(|&rank| rank < self.size());
        let named = BTreeSet::from_iter(valid.take(MAX_LEGEND).chain([self.rank]));
        if named.iter().all(|&rank| in_world(rank) == rank) {
            return String::new();
        }
        let pair = |&rank: &usize| format!("rank {rank} is world rank {}", in_world(rank));
        format!(" (in this group, {})", Vec::from_iter(named.iter().map(pair)).join(", "))
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    /// What the ranks share, if they are threads.
    #[inline]
    pub fn fabric(&self) -> Option<&Arc<Fabric>> {
        if let Carrier::Threads(fabric) = &self.carrier { Some(fabric) } else { None }
    }

    #[inline]
    pub fn switch(&self) -> Option<&Switch> {
        if let Carrier::Sockets(switch) = &self.carrier { Some(switch) } else { None }
    }

    /// The job's processes that are known to have ended, from the `first` on, each with its rank if it has one here.
    #[inline]
    pub fn lost_from(&self, first: usize) -> Vec<Option<usize>> {
        let rank_of = |lost: &u32| self.world_ranks.iter().position(|rank| rank == lost);
        self.switch()
            .map_or_else(Vec::new, |it| lock(&it.lost)[first..].iter().map(rank_of).collect())
    }

    #[inline]
    #[cfg(feature = "mpi")]
    pub fn port(&self) -> Option<&mpi::port::Port> {
        if let Carrier::Mpi(port) = &self.carrier { Some(port) } else { None }
    }

    /// Whether any thread may start and test transfers at any time.
    #[inline]
    pub fn is_threaded(&self) -> bool {
        match &self.carrier {
            #[cfg(feature = "mpi")]
            Carrier::Mpi(port) => port.is_threaded,
            _ => true,
        }
    }

    /// Fails unless this thread may start and test transfers.
    #[inline]
    pub fn check_thread(&self) -> Result<()> {
        #[cfg(feature = "mpi")]
        if !self.allows_this_thread() {
            return Err(runtime::wrong_thread());
        }
        Ok(())
    }

    #[inline]
    pub fn allows_this_thread(&self) -> bool {
        match &self.carrier {
            #[cfg(feature = "mpi")]
            Carrier::Mpi(port) => port.is_threaded || runtime::is_attached(),
            _ => true,
        }
    }

    /// The error of a call that comes after the end of the job.
    pub fn ended(&self) -> Error {
        match self.carrier {
            #[cfg(feature = "mpi")]
            Carrier::Mpi(_) => runtime::finalized_error(),
            Carrier::Threads(_) => {
                Error::new(ErrorKind::Unavailable, "this rank of run_threads has returned")
            }
            Carrier::Sockets(_) => Error::new(ErrorKind::Unavailable, "the process is exiting"),
        }
    }

    /// The group of `members`, if this rank is among them. Collective, in call `number`, in which any two
    /// ranks' lists are equal or have no rank in common.
    pub fn split(&self, members: &[usize], number: u64) -> Result<Option<Self>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let carrier = match &self.carrier {
            #[cfg(feature = "mpi")]
            Carrier::Mpi(port) => {
                let place = rank.map(|rank| (members[0], rank));
                self.heartbeat.blocking(|| port.split(place))?.map(Carrier::Mpi)
            }
            Carrier::Threads(fabric) => Some(Carrier::Threads(fabric.clone())),
            Carrier::Sockets(switch) => Some(Carrier::Sockets(switch.clone())),
        };
        Ok(carrier.zip(rank).map(|(carrier, rank)| {
            let world_ranks = match members.iter().copied().eq(0..self.size()) {
                true => self.world_ranks.clone(),
                false => members.iter().map(|&member| self.world_ranks[member]).collect(),
            };
            let context = digest((self.context, number, members[0]));
            let group = Self::new(carrier, rank, world_ranks, self.heartbeat.limits);
            Self { context, launched_ranks: self.launched_ranks.clone(), ..group }
        }))
    }

    /// # Safety
    /// It is never used again, nothing can still arrive on it, and this thread is allowed.
    pub unsafe fn free(&self) {
        #[cfg(feature = "mpi")]
        // SAFETY: the caller's promise.
        self.port().inspect(|port| unsafe { port.free() });
    }

    /// [`free`](Self::free), where transfers may be on their way that no rank will receive. Returns what is left to do.
    ///
    /// # Safety
    /// It is never used again, and every rank makes this call in place of `free`. Its transfers have been dropped
    /// by the time that the sweep is advanced.
    pub unsafe fn sweep(&self) -> Option<Sweep> {
        match &self.carrier {
            #[cfg(feature = "mpi")]
            // SAFETY: the caller never uses it again, and all ranks sweep.
            Carrier::Mpi(port) => unsafe { port.sweep() }.map(Sweep),
            // A thread withdraws its own transfers.
            Carrier::Threads(_) => None,
            Carrier::Sockets(switch) => {
                switch.arrivals.drop_context(self.context);
                None
            }
        }
    }

    /// # Safety
    /// The bytes stay valid and unchanged until the transfer is complete or withdrawn.
    #[inline]
    pub unsafe fn send(
        &self,
        to: usize,
        tag: i32,
        src: *const u8,
        bytes: usize,
    ) -> Result<Transfer> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.carrier {
                #[cfg(feature = "mpi")]
                Carrier::Mpi(port) => port.send(to, tag, src, bytes).map(Transfer::Mpi),
                Carrier::Threads(fabric) => {
                    fabric.count(self.world_ranks[self.rank] as usize, bytes);
                    let path =
                        (Some(self.rank), self.world_ranks[to] as usize, (self.context, tag));
                    Ok(Transfer::Threads(fabric.start(true, path, src, bytes)))
                }
                Carrier::Sockets(switch) => {
                    let path = (self.rank, self.world_ranks[to] as usize, (self.context, tag));
                    switch.send(path, src, bytes).map(Transfer::Socket)
                }
            }
        }
    }

    /// Receives from one rank, or from any.
    ///
    /// # Safety
    /// The bytes stay valid and unused until the transfer is complete or withdrawn, and no longer message
    /// can match: Open MPI would write past the end.
    #[inline]
    pub unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<Transfer> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.carrier {
                #[cfg(feature = "mpi")]
                Carrier::Mpi(port) => port.receive(from, tag, dst, bytes).map(Transfer::Mpi),
                Carrier::Threads(fabric) => {
                    let path = (from, self.world_ranks[self.rank] as usize, (self.context, tag));
                    Ok(Transfer::Threads(fabric.start(false, path, dst, bytes)))
                }
                Carrier::Sockets(switch) => {
                    let path = (from, 0, (self.context, tag));
                    Ok(Transfer::Threads(switch.arrivals.start(false, path, dst, bytes)))
                }
            }
        }
    }
}

impl Transfer {
    /// Makes progress, and says whether the transfer is complete. It then stays so.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        match self {
            #[cfg(feature = "mpi")]
            Self::Mpi(request) => request.test(),
            Self::Threads(transfer) => Ok(transfer.moved().is_some()),
            Self::Socket(sending) => Ok(sending.is_complete()),
        }
    }

    /// [`test`](Self::test) for a receive, which gives the bytes that came, once.
    #[inline]
    pub fn received(&mut self) -> Result<Option<usize>> {
        match self {
            #[cfg(feature = "mpi")]
            Self::Mpi(request) => request.received(),
            Self::Threads(transfer) => Ok(transfer.moved()),
            Self::Socket(_) => unreachable!("it is a send"),
        }
    }

    /// Whether dropping it gives its memory back. MPI may keep hold of that.
    pub fn withdraws_on_drop(&self) -> bool {
        matches!(self, Self::Threads(_) | Self::Socket(_))
    }

    /// For one that doesn't [withdraw](Self::withdraws_on_drop): keeps the `memory` that it uses until its communicator
    /// has been swept, or else for good.
    #[cold]
    pub fn keep_aside(&self, memory: Box<dyn Any + Send>) {
        match self {
            #[cfg(feature = "mpi")]
            Self::Mpi(request) => request.keep_aside(memory),
            _ => std::mem::forget(memory),
        }
    }

    /// Ends a receive of a message short enough to need nothing more from its sender.
    pub fn cancel(self) {
        #[cfg(feature = "mpi")]
        if let Self::Mpi(request) = self {
            request.cancel();
        }
    }
}

/// A transfer with the memory that it uses, which is kept aside if MPI may still hold it.
#[derive(Debug)]
pub(crate) struct InFlight<T: Send + 'static> {
    transfers: [Option<Transfer>; 2],
    memory: Option<T>,
}

impl<T: Send + 'static> InFlight<T> {
    /// Moving `memory` must not move the bytes that the transfers use.
    #[inline]
    pub fn new(memory: T) -> Self {
        Self { transfers: [None, None], memory: Some(memory) }
    }

    /// The parts that no transfer is using may be touched.
    #[inline]
    pub fn memory(&mut self) -> &mut T {
        self.memory.as_mut().expect("it is there until the end")
    }

    /// Adds one of at most two transfers.
    #[inline]
    pub fn add(&mut self, transfer: Transfer) {
        *self.transfers.iter_mut().find(|slot| slot.is_none()).expect("it has room") =
            Some(transfer);
    }

    /// Tests the transfers in the order added. Returns the index of the first that is not complete.
    #[inline]
    pub fn first_unfinished(&mut self) -> Result<Option<usize>> {
        for (index, slot) in self.transfers.iter_mut().enumerate() {
            if !slot.as_mut().map_or(Ok(true), Transfer::test)? {
                return Ok(Some(index));
            }
            *slot = None;
        }
        Ok(None)
    }

    /// The memory, once the transfers are complete or, being [short receives](Transfer::cancel), cancelled.
    #[inline]
    pub fn into_memory(mut self) -> T {
        self.transfers.iter_mut().filter_map(Option::take).for_each(Transfer::cancel);
        self.memory.take().expect("it is there until the end")
    }
}

impl<T: Send + 'static> Drop for InFlight<T> {
    fn drop(&mut self) {
        if let Some(held) = self.transfers.iter().flatten().find(|it| !it.withdraws_on_drop()) {
            held.keep_aside(Box::new(self.memory.take()));
        }
    }
}
