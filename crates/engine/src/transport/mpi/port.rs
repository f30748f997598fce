//! The transport over MPI.
//!
//! Each of our communicators has a private MPI communicator. Those under another program's MPI calls may not make one,
//! since Open MPI can deadlock when threads allocate contexts at once. They share one copy of the world, in which each
//! rank gives each of them a few tags of its own.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result, lock};
use smallbox::smallbox;

use super::funnel::{self, FunneledTransfer};
use super::handle::{Handle, SplitKey};
use super::request::{Direction, Order, Request};
use super::sweep::MpiSweep;
use super::{collectives, runtime};
use crate::transport::comm::Comm;
use crate::transport::interface::{Capabilities, StandIn, Subgroup, Sweep, Transfer, Transport};
use crate::transport::thread_level::is_funneling;

/// MPI promises the tags below this.
#[cfg(feature = "cuda")]
const PROMISED_TAGS: i32 = 1 << 15;

/// Where one rank of a group receives, in a private MPI communicator.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Address {
    pub rank: i32,
    /// This is added to each of our tags.
    pub first_tag: i32,
}

/// One group's place in MPI.
#[derive(Debug)]
pub(crate) struct MpiTransport {
    /// The communicator that carries the transfers.
    private: Handle,
    /// The raw handle of a communicator with exactly the group's ranks, for MPI's own collectives.
    native: AtomicUsize,
    /// How many of MPI's own collectives this rank has entered.
    collectives: AtomicU64,
    /// Each rank's address, where `private` is the shared copy of the world.
    addresses: Option<Box<[Address]>>,
    /// This rank's first tag.
    first_tag: i32,
    is_threaded: bool,
}

/// The blocks of tags in the shared copy of the world, each named by its first tag.
struct TagPool {
    /// The blocks that have been given back.
    free: Vec<i32>,
    /// The first block that has never been given out.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    next: i32,
}

static TAGS: Mutex<TagPool> = Mutex::new(TagPool { free: Vec::new(), next: 0 });

/// The first of `count` tags in the shared world, unless all that MPI promises are taken.
#[cfg(feature = "cuda")]
pub(crate) fn take_tags(count: i32) -> Option<i32> {
    let mut pool = lock(&TAGS);
    if let Some(first) = pool.free.pop() {
        return Some(first);
    }
    let first = pool.next;
    if first + count > PROMISED_TAGS {
        return None;
    }
    pool.next += count;
    Some(first)
}

/// Gives back a block of tags under which nothing more can arrive.
pub(crate) fn free_tags(first: i32) {
    lock(&TAGS).free.push(first);
}

impl MpiTransport {
    /// A port that takes over the `private` communicator.
    pub fn new(private: Handle) -> Self {
        Self {
            private,
            native: AtomicUsize::new(private.to_raw()),
            collectives: AtomicU64::new(0),
            addresses: None,
            first_tag: 0,
            is_threaded: runtime::get().is_threaded(),
        }
    }

    /// A port for the ranks of `native`, which have these `addresses` in the shared `world`.
    #[cfg(feature = "cuda")]
    pub fn shared(world: Handle, native: Handle, addresses: Box<[Address]>, rank: usize) -> Self {
        Self {
            native: AtomicUsize::new(native.to_raw()),
            first_tag: addresses[rank].first_tag,
            addresses: Some(addresses),
            ..Self::new(world)
        }
    }

    /// The port of `comm`, if MPI is its transport. It is for code that hands out or takes MPI's own handles.
    pub fn of(comm: &Comm) -> Option<&Self> {
        let transport: &dyn std::any::Any = &*comm.transport;
        transport.downcast_ref()
    }

    /// A communicator of the same ranks, for one of MPI's own collectives. One thread at a time makes those.
    pub fn native(&self) -> Handle {
        self.collectives.store(self.collectives.load(Relaxed) + 1, Relaxed);
        Handle(mpi::ffi::MPI_Comm(self.native.load(Relaxed) as _))
    }

    /// From now on it serves another of the program's communicators, which has the same ranks.
    #[cfg(feature = "cuda")]
    pub fn move_to(&self, native: Handle) {
        self.native.store(native.to_raw(), Relaxed);
    }

    #[inline]
    fn address(&self, rank: usize) -> Address {
        match &self.addresses {
            Some(addresses) => addresses[rank],
            None => Address { rank: rank as i32, first_tag: 0 },
        }
    }

    /// Starts a transfer, or has MPI's thread start it.
    ///
    /// # Safety
    /// The `order` is fit to [start](Request::start).
    #[inline]
    unsafe fn start(&self, order: Order) -> Result<Transfer> {
        // SAFETY: the caller vouches for the order.
        unsafe {
            if !self.is_threaded && is_funneling() {
                return Ok(smallbox!(FunneledTransfer::new(order)));
            }
            Ok(smallbox!(Request::start(order)?))
        }
    }
}

impl Transport for MpiTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_threaded: self.is_threaded,
            has_collectives: true,
            connects_all_pairs: false,
            reports_deaths: false,
            ranks_end_together: true,
        }
    }

    fn describe(&self) -> String {
        "MPI".into()
    }

    fn describe_mpi(&self) -> String {
        let runtime = runtime::get();
        let level = format!("{:?}", runtime.level).to_uppercase();
        let why = runtime.why_level().map(|why| format!(", because {why}")).unwrap_or_default();
        format!("{}, at MPI_THREAD_{level}{why}", runtime.library)
    }

    unsafe fn send(&self, to: usize, tag: i32, src: *const u8, len: usize) -> Result<Transfer> {
        let to = self.address(to);
        let direction = Direction::Send { to: to.rank, src };
        let order = Order { comm: self.private, direction, tag: to.first_tag + tag, len };
        // SAFETY: the caller keeps the bytes valid and unchanged until the transfer is complete. None is ever withdrawn.
        unsafe { self.start(order) }
    }

    unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        len: usize,
    ) -> Result<Transfer> {
        let from = from.map(|from| self.address(from).rank);
        let direction = Direction::Receive { from, dst };
        let order = Order { comm: self.private, direction, tag: self.first_tag + tag, len };
        // SAFETY: the caller lends the bytes until the transfer is complete, and rules out a longer message.
        unsafe { self.start(order) }
    }

    fn split(&self, subgroup: Option<&Subgroup>) -> Result<Option<Box<dyn Transport>>> {
        let key = subgroup.map(|subgroup| SplitKey {
            color: subgroup.first_in_parent,
            order: subgroup.group.rank,
        });
        let Some(private) = self.native().split(key)? else { return Ok(None) };
        Ok(Some(Box::new(Self::new(private))))
    }

    fn ended(&self) -> Error {
        runtime::finalized_error()
    }

    fn allows_this_thread(&self) -> bool {
        runtime::is_attached()
    }

    fn serve_funnel(&self) -> bool {
        funnel::serve()
    }

    fn has_collective(&self, plan: &Plan, stand_in: StandIn, reproducible: bool) -> bool {
        collectives::choose(plan, stand_in, reproducible).is_some()
    }

    unsafe fn run_collective(
        &self,
        plan: &Plan,
        stand_in: StandIn,
        reproducible: bool,
    ) -> Result<()> {
        let kind = collectives::choose(plan, stand_in, reproducible).expect("it is for MPI");
        // SAFETY: the caller's plan is valid for the group, whose ranks are those of the native communicator.
        unsafe { collectives::run(kind, self.native(), plan, stand_in) }
    }

    unsafe fn free(&self) {
        if self.addresses.is_some() {
            free_tags(self.first_tag);
        } else {
            // SAFETY: the port owns the communicator, and the caller never uses the port again.
            unsafe { self.private.free() };
        }
    }

    unsafe fn renew(&self) -> Option<Box<dyn Transport>> {
        // An abandoned receive would take a message of the next group's.
        if self.addresses.is_none() && !Request::is_any_abandoned(self.private) {
            return Some(Box::new(Self::new(self.private)));
        }
        // SAFETY: the caller has promised that it could be freed.
        unsafe { self.free() };
        None
    }

    unsafe fn sweep(&self) -> Option<Box<dyn Sweep>> {
        // The shared world can't be swept, so the group's tags are never given out again.
        if self.addresses.is_some() {
            return None;
        }
        // SAFETY: the caller gives up the communicator and drops its transfers, as all ranks do.
        Some(Box::new(unsafe { MpiSweep::new(self.private, self.collectives.load(Relaxed)) }))
    }
}
