//! allcomm under another program's MPI calls: what `allcomm-preload` needs, and no user does.
//!
//! A valid MPI program may have one rank pass a derived type or a GPU array where another passes plain host
//! memory. So here, headers that differ are not yet a mismatch. The ranks compare them again without those
//! two fields, and in the same step learn whether any has declined.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use allcomm_device::Stream;
pub use allcomm_device::gpu_holding;
use allcomm_types::plan::Plan;
use allcomm_types::{ElementType, Op, Result};

use super::communicator::Communicator;
use super::join::{join, resolve};
use super::processes::{self, IS_INTERPOSED, Survey, watched};
use crate::engine::calls::Engine;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective};
use crate::model::config::{Config, HostRoute};
use crate::model::describe::{Arguments, Work};
use crate::model::outcome::Outcome;
use crate::model::route::Route;
use crate::model::variables::{SWITCH, Variables, environment};
use crate::sys::output;
use crate::transport::comm::tags;
use crate::transport::mpi::handle::Handle;
use crate::transport::mpi::port::{self, Port};
use crate::transport::mpi::runtime;

/// The variables that the layer itself obeys.
pub struct Switches {
    /// `ALLCOMM_TAKE_OVER`
    pub takes_over: bool,
    /// `ALLCOMM_STATS`
    pub stats: bool,
}

/// Our copy of `MPI_COMM_WORLD`, which all interposers share.
static WORLD: OnceLock<(Handle, Survey)> = OnceLock::new();

/// Joins the MPI that the program has started.
pub fn attach() -> Result<Switches> {
    IS_INTERPOSED.store(true, Relaxed);
    runtime::vouch_for_this_thread();
    processes::attach(None)?;
    let switch = |name| Variables(&environment).choice(name, None, SWITCH);
    Ok(Switches {
        takes_over: switch("TAKE_OVER")?.unwrap_or(true),
        stats: switch("STATS")?.unwrap_or(false),
    })
}

/// Collective over `MPI_COMM_WORLD`, the first time. No communicator is taken over before it, and after it
/// we make none.
pub fn survey_world() -> Result<()> {
    if WORLD.get().is_none() {
        let job = processes::attach(None)?;
        let survey =
            || Handle::world().duplicate().and_then(|world| Ok((world, Survey::of(world, &job)?)));
        let _ = WORLD.set(watched(&job, resolve(config()).0.limits, survey)?);
    }
    Ok(())
}

/// There is no deadline unless the variable sets one.
fn config() -> Config {
    let is_set = environment("ALLCOMM_TIMEOUT").is_some_and(|text| !text.trim().is_empty());
    if is_set { Config::new() } else { Config::new().timeout(None) }.checked()
}

/// Prints `text` on standard error, and lets the launcher read it, since an abort may follow.
pub fn report(text: &str) {
    output::warn(text);
    output::drain();
}

/// What all ranks of a valid program pass alike.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Signature {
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
    /// A GPU that the interposer [takes](Interposer::takes_gpu), if both are there.
    pub gpu: Option<usize>,
}

/// What became of a call, which is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// The call is complete.
    Done,
    /// Some rank had no arrays, and nothing was done.
    Declined,
    /// Some ranks' arrays were on the host and others' on a GPU, and nothing was done.
    MixedMemory,
}

/// A communicator beside one of the program's. Whoever calls it, or drops it, is inside a call to MPI.
#[derive(Debug)]
pub struct Interposer {
    world: Communicator,
    /// On the default stream, two threads' NCCL calls could be queued in opposite orders on two ranks.
    stream: OnceLock<Stream>,
}

impl Interposer {
    /// Collective over the ranks of `raw`: an interposer if `has_room` on all.
    ///
    /// # Safety
    /// `raw` is an intracommunicator of ranks of `MPI_COMM_WORLD`, and is live during every call on the result.
    pub unsafe fn new(raw: usize, has_room: bool) -> Result<Option<Self>> {
        runtime::vouch_for_this_thread();
        // SAFETY: the caller's promise.
        let (job, native) = (processes::attach(None)?, unsafe { Handle::from_raw(raw) }?);
        if native == Handle::world() {
            survey_world()?;
        }
        let (settings, resolved) = resolve(config());
        let first_tag =
            WORLD.get().filter(|_| has_room).and_then(|_| port::take_tags(tags::PIECES));
        let addresses = watched(&job, settings.limits, || {
            native.all_gather([job.rank as i32, first_tag.unwrap_or(-1)])
        })?;
        let Some((world, survey)) =
            WORLD.get().filter(|_| addresses.iter().all(|address| address[1] >= 0))
        else {
            first_tag.into_iter().for_each(port::free_tags);
            return Ok(None);
        };
        let rank = native.place()?.0;
        let port = Port::shared(*world, native, addresses.clone().into(), rank);
        let member = survey.member(
            job,
            (port, rank),
            addresses.iter().map(|address| address[0] as usize),
            settings,
        );
        Ok(Some(Self {
            world: join(member, resolved, false, |_| Ok(()))?,
            stream: OnceLock::new(),
        }))
    }

    /// Collective: whether host calls would only be MPI's own after a comparison, which nobody has asked for,
    /// and no rank `has_gpu`.
    pub fn adds_only_checks(&self, has_gpu: impl FnOnce() -> bool) -> Result<bool> {
        let (settings, engine) = (&self.world.member().settings, self.world.instance.engine()?);
        let is_plain = engine.host().is_on(Route::Mpi)
            && settings.host_route == HostRoute::Auto
            && !settings.reproducible;
        Ok(is_plain && engine.team().first(has_gpu().then_some(0u8))?.is_none())
    }

    /// Whether arrays on this GPU can be passed. The first that is asked about becomes this rank's.
    pub fn takes_gpu(&self, ordinal: usize) -> bool {
        self.world.member().placement.settle_on(ordinal)
    }

    /// Where `arrays` are, once they are ready.
    #[inline]
    fn place(&self, arrays: Arrays) -> Result<Place> {
        let Some(ordinal) = arrays.gpu else { return Ok(Place::Host) };
        let device = self.world.member().placement.device()?;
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
    pub unsafe fn call(
        &self,
        signature: &Signature,
        arrays: Option<Arrays>,
    ) -> Result<Disposition> {
        runtime::vouch_for_this_thread();
        let (rank, size) = (self.world.rank(), self.world.size());
        let plain = signature.call();
        let mut call = plain;
        let work = match signature.collective {
            Collective::Barrier => Some(Work::on_host(Plan::empty(rank, size))),
            _ => arrays.and_then(|arrays| {
                signature
                    .arguments(arrays, self.place(arrays).ok()?, size)
                    .uniform(&mut call, rank, size)
                    .ok()
            }),
        };
        call.digest = work.is_none().into();
        self.world.perform(&call, |engine| {
            let on_host = work.filter(|work| work.device.is_none());
            match (engine.run_if_agreed(&call, on_host.map(|work| work.plan))?, work) {
                (false, _) => reconcile(engine, &plain, work.is_none()),
                (true, None) => Ok(Disposition::Declined),
                (true, Some(_)) if on_host.is_some() => Ok(Disposition::Done),
                (true, Some(work)) => engine.run(&call, Ok(work)).map(|()| Disposition::Done),
            }
        })
    }
}

impl Drop for Interposer {
    fn drop(&mut self) {
        runtime::vouch_for_this_thread();
    }
}

/// The second comparison, which carries one byte.
fn reconcile(engine: &mut Engine, plain: &Call, declines: bool) -> Outcome<Disposition> {
    let (mut any, (rank, size)) = (u8::from(declines), (engine.comm().rank, engine.comm().size()));
    let signature = Signature {
        collective: Collective::AllReduce,
        element: ElementType::U8,
        op: Some(Op::BitOr),
        root: None,
        count: 1,
    };
    let arguments =
        signature.arguments(Arrays { src: None, dst: &raw mut any, gpu: None }, Place::Host, size);
    let work = arguments.uniform(&mut signature.call(), rank, size)?;
    engine.on_host(plain, &work.plan, Ok(()), &"")?;
    Ok(if any == 0 { Disposition::MixedMemory } else { Disposition::Declined })
}

impl Signature {
    /// How many blocks of `count` elements a rank's source and its destination hold, on so many `ranks`.
    #[inline]
    pub fn blocks(&self, ranks: usize) -> (usize, usize) {
        match self.collective {
            Collective::AllGather => (1, ranks),
            Collective::ReduceScatter => (ranks, 1),
            Collective::AllToAll => (ranks, ranks),
            _ => (1, 1),
        }
    }

    #[inline]
    fn call(&self) -> Call {
        let Self { collective, element, op, root, count } = *self;
        let (element, root) = (
            (collective != Collective::Barrier).then_some(element.into()),
            root.map(|root| root as u32),
        );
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
        let (sent, received) = self.blocks(size);
        let raw = |address: *const u8, blocks: usize| Raw::flat(address, blocks * count, place);
        Arguments {
            collective,
            element: element.into(),
            op,
            root,
            src: src.map(|src| raw(src, sent)),
            dst: raw(dst, received),
        }
    }
}
