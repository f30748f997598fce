//! allcomm as a guest in another program's MPI calls: what `allcomm-preload` needs, and no user does.
//!
//! A valid MPI program may have one rank pass a derived type or a GPU array where another passes plain host
//! memory. So here, headers that differ are not yet a mismatch. The ranks compare them again without those
//! two fields, and in the same step learn whether any has declined.

use std::sync::OnceLock;

use allcomm_device::Stream;
pub use allcomm_device::gpu_holding;
use allcomm_types::{ElementType, Op, Result};

use crate::buffer::{Place, Raw};
use crate::call::Call;
pub use crate::call::Collective;
use crate::config::{Config, HostRoute, environment, switch};
use crate::describe::{Arguments, Work};
use crate::engine::{Engine, Facts, Outcome};
use crate::link::watch::Watch;
use crate::mpi::{Comm, handle, runtime};
use crate::{Communicator, Route};

/// The variables that the layer itself obeys.
pub struct Switches {
    /// `ALLCOMM_TAKE_OVER`
    pub takes_over: bool,
    /// `ALLCOMM_STATS`
    pub stats: bool,
}

/// Joins the MPI that the program has started.
pub fn attach() -> Result<Switches> {
    runtime::become_guest();
    runtime::attach()?;
    Ok(Switches {
        takes_over: switch("TAKE_OVER")?.unwrap_or(true),
        stats: switch("STATS")?.unwrap_or(false),
    })
}

/// Prints `text` on standard error, and lets the launcher read it, since an abort may follow.
pub fn report(text: &str) {
    runtime::warn(text);
    runtime::let_output_drain();
}

/// What all ranks of a valid program pass alike.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Offer {
    pub collective: Collective,
    pub element: ElementType,
    pub op: Option<Op>,
    pub root: Option<usize>,
    /// The elements that one rank sends to one other.
    pub count: usize,
}

/// One rank's memory, which is aligned and doesn't overlap.
#[derive(Clone, Copy, Debug)]
pub struct Arrays {
    /// `None` in place, which an all-to-all and a reduce-scatter can't be.
    pub src: Option<*const u8>,
    /// Unused on a rank that receives nothing.
    pub dst: *mut u8,
    /// A GPU that the guest [takes](Guest::takes_gpu), if both are there.
    pub gpu: Option<usize>,
}

/// What became of an offer, which is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The call is complete.
    Done,
    /// Some rank had no arrays, and nothing was done.
    Declined,
    /// Some ranks' arrays were on the host and others' on a GPU, and nothing was done.
    MixedMemory,
}

/// A communicator beside one of the program's. Whoever calls it, or drops it, is inside a call to MPI.
#[derive(Debug)]
pub struct Guest {
    world: Communicator,
    /// On the default stream, two threads' NCCL calls could be queued in opposite orders on two ranks.
    stream: OnceLock<Stream>,
}

impl Guest {
    /// Collective over the ranks of `raw`: a guest if `has_room` on all. There is no deadline unless the variable
    /// sets one.
    ///
    /// # Safety
    /// `raw` is a live intracommunicator.
    pub unsafe fn new(raw: usize, has_room: bool) -> Result<Option<Self>> {
        runtime::vouch_for_this_thread();
        let is_set = environment("ALLCOMM_TIMEOUT").is_some_and(|text| !text.trim().is_empty());
        let config = if is_set { Config::new() } else { Config::new().timeout(None) }.checked();
        let watch = Watch::new(config.clone().resolve(environment).unwrap_or_default().limits());
        // SAFETY: the caller's promise.
        unsafe {
            let parent = Comm::borrow(handle::from_raw(raw), watch)?;
            if parent.first_where(!has_room)? < parent.size() {
                return Ok(None);
            }
            Ok(Some(Self {
                world: Communicator::adopt(parent.raw(), config)?,
                stream: OnceLock::new(),
            }))
        }
    }

    fn facts(&self) -> &Facts {
        &self.world.shared.facts
    }

    /// Collective: whether `mine` is true on any rank.
    pub fn any(&self, mine: bool) -> Result<bool> {
        let comm = &self.facts().link.comm;
        Ok(comm.first_where(mine)? < comm.size())
    }

    /// Whether host calls would only be MPI's own after a comparison, which nobody has asked for.
    pub fn adds_only_checks(&self) -> bool {
        let settings = &self.facts().settings;
        let is_mpi =
            self.world.engine().host().choice().is_some_and(|choice| choice.route == Route::Mpi);
        is_mpi && settings.host_route == HostRoute::Auto && !settings.reproducible
    }

    /// Whether arrays on this GPU can be offered. The first that is asked about becomes this rank's.
    pub fn takes_gpu(&self, ordinal: usize) -> bool {
        self.facts().placement.settle_on(ordinal)
    }

    /// Where `arrays` are, once they are ready.
    #[inline]
    fn place(&self, arrays: Arrays) -> Result<Place> {
        let Some(ordinal) = arrays.gpu else { return Ok(Place::Host) };
        let device = self.facts().placement.device()?;
        device.default_stream().synchronize()?;
        let stream = match self.stream.get() {
            Some(stream) => stream,
            None => device.new_stream().map(|stream| self.stream.get_or_init(|| stream))?,
        };
        Ok(Place::Device { ordinal, stream: stream.raw() })
    }

    /// Makes the call, unless some rank declines it by passing no `arrays`. It waits for the default stream.
    ///
    /// # Safety
    /// The arrays are as long as MPI needs them to be for this call.
    #[inline]
    pub unsafe fn offer(&self, offer: &Offer, arrays: Option<Arrays>) -> Result<Answer> {
        runtime::vouch_for_this_thread();
        let (rank, size) = (self.world.rank(), self.world.size());
        let plain = offer.call();
        let mut call = plain;
        let work = match offer.collective {
            Collective::Barrier => Some(Work::barrier(rank, size)),
            _ => arrays.and_then(|arrays| {
                offer
                    .arguments(arrays, self.place(arrays).ok()?, size)
                    .uniform(&mut call, rank, size)
                    .ok()
            }),
        };
        call.digest = work.is_none().into();
        self.world.engine().perform(&call, |engine| {
            let on_host = work.filter(|work| work.device.is_none());
            match (engine.run_if_agreed(&call, on_host.map(|work| work.plan))?, work) {
                (false, _) => reconcile(engine, &plain, work.is_none()),
                (true, None) => Ok(Answer::Declined),
                (true, Some(_)) if on_host.is_some() => Ok(Answer::Done),
                (true, Some(work)) => engine.run(&call, Ok(work)).map(|()| Answer::Done),
            }
        })
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        runtime::vouch_for_this_thread();
    }
}

/// The second comparison, which carries one byte.
fn reconcile(engine: &mut Engine, plain: &Call, declines: bool) -> Outcome<Answer> {
    let (mut any, (rank, size)) =
        (u8::from(declines), (engine.comm().rank(), engine.comm().size()));
    let offer = Offer {
        collective: Collective::AllReduce,
        element: ElementType::U8,
        op: Some(Op::BitOr),
        root: None,
        count: 1,
    };
    let arguments =
        offer.arguments(Arrays { src: None, dst: &raw mut any, gpu: None }, Place::Host, size);
    let work = arguments.uniform(&mut offer.call(), rank, size)?;
    engine.on_host(plain, &work.plan, Ok(()), &"")?;
    Ok(if any == 0 { Answer::MixedMemory } else { Answer::Declined })
}

impl Offer {
    #[inline]
    fn call(&self) -> Call {
        let Self { collective, element, op, root, count } = *self;
        let (element, root) =
            ((collective != Collective::Barrier).then_some(element), root.map(|root| root as u32));
        Call { element, op, root, count: count as u64, ..Call::bare(collective) }
    }

    #[inline]
    fn arguments(
        &self,
        Arrays { src, dst, .. }: Arrays,
        place: Place,
        size: usize,
    ) -> Arguments<'static> {
        let Self { collective, element, op, root, count } = *self;
        let (sent, received) = match collective {
            Collective::AllGather => (1, size),
            Collective::ReduceScatter => (size, 1),
            Collective::AllToAll => (size, size),
            _ => (1, 1),
        };
        let raw = |address: *const u8, blocks: usize| Raw::flat(address, blocks * count, place);
        Arguments {
            collective,
            element,
            op,
            root,
            src: src.map(|src| raw(src, sent)),
            dst: raw(dst, received),
        }
    }
}
