//! Steps 2 and 4 of a call on host arrays: agree, and run.
//!
//! The two are one pass wherever the data is short enough to travel with the headers. Ranks whose
//! calls differ must still meet, so every call on a communicator agrees in the same way, whatever
//! then carries its data: in shared memory, over the [`Network`], or through both.

mod network;
mod set_up;
mod two_level;

use allcomm_reduce::{Sources, Stores, deliver, pack};
use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};

use crate::link::Waiter;
use crate::mpi::{Collectives, Comm};
use crate::route::{Choice, Route};
use network::{Network, Parcels};
pub(crate) use set_up::{share_segment, split_off_node};
use two_level::TwoLevel;

#[derive(Debug)]
pub(crate) struct Host {
    /// `None` until the communicator's first call has [set up](Self::set_up) its route.
    choice: Option<Choice>,
    engine: HostEngine,
}

#[derive(Debug)]
enum HostEngine {
    Shm(Node),
    Flat(Flat),
    TwoLevel(Box<TwoLevel>),
}

/// MPI alone.
#[derive(Debug)]
struct Flat {
    network: Network,
    /// `None` before set-up, when only headers travel.
    mpi: Option<Collectives>,
    sources: Sources,
    checks: bool,
}

impl Host {
    /// Just enough to agree on a first call. It allocates next to nothing.
    pub fn new(comm: &Comm) -> Self {
        let flat = Flat {
            network: Network::flat(comm),
            mpi: None,
            sources: Sources::default(),
            checks: true,
        };
        Self { choice: None, engine: HostEngine::Flat(flat) }
    }

    #[inline]
    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_ref()
    }

    /// Whether headers are compared. If not, every verdict is `Agreed`.
    #[inline]
    pub fn checks(&self) -> bool {
        match &self.engine {
            HostEngine::Shm(_) => true,
            HostEngine::Flat(flat) => flat.checks,
            HostEngine::TwoLevel(two_level) => two_level.checks,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match &self.engine {
            HostEngine::Shm(node) => node.scratch_bytes(),
            HostEngine::Flat(flat) => flat.mpi.as_ref().map_or(0, Collectives::scratch_bytes),
            HostEngine::TwoLevel(two_level) => two_level.scratch_bytes(),
        }
    }

    /// Compares `header` with the other ranks'. If all are equal, runs `plan` and returns its route.
    ///
    /// # Safety
    /// `plan` is valid, is empty before set-up, and matches those of ranks with the same header.
    #[inline]
    pub unsafe fn run(
        &mut self,
        comm: &Comm,
        header: &Header,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Option<Route>> {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.engine {
                HostEngine::Shm(node) => Ok(if_agreed(node.run(header, plan, waiter)?, Route::Shm)),
                HostEngine::Flat(flat) => {
                    Ok(if_agreed(flat.run(comm, header, plan, waiter)?, Route::Mpi))
                }
                HostEngine::TwoLevel(two_level) => two_level.run(comm, header, plan, waiter),
            }
        }
    }
}

#[inline]
fn if_agreed(verdict: Verdict, route: Route) -> Option<Route> {
    (verdict == Verdict::Agreed).then_some(route)
}

impl Flat {
    unsafe fn run(
        &mut self,
        comm: &Comm,
        header: &Header,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        if self.checks {
            let (parcel, whole) = (network::riding_parcel(plan), Span { at: 0, len: plan.block });
            let len = parcel.unwrap_or(0);
            if parcel.is_some() {
                // SAFETY: the plan is valid, and the outbox has room for a parcel that rides.
                unsafe { pack(plan, whole, self.network.outbox()) };
            }
            let verdict = self.network.exchange(
                comm,
                header,
                Verdict::Agreed,
                Parcels::ByRank(len),
                waiter,
            )?;
            if verdict == Verdict::Differed {
                return Ok(verdict);
            }
            if parcel.is_some() {
                let parcels = self.network.outbox().cast_const();
                let parcel =
                    |from| parcels.wrapping_add(network::rotated(from, plan.rank, plan.size) * len);
                // SAFETY: equal headers mean that every rank's parcel has this length.
                unsafe { deliver(plan, whole, parcel, &mut self.sources, Stores::Cached) };
                return Ok(verdict);
            }
        }
        // SAFETY: the promise made to `Host::run`.
        unsafe { self.mpi.as_mut().expect("the route is set up").run(comm, plan) }
            .map(|()| Verdict::Agreed)
    }
}
