//! An interposer's calls, compared, eager and started.
//!
//! A valid MPI program may have one rank pass a derived type or a GPU array where another passes
//! plain host memory. So in a compared call, headers that differ are not yet a mismatch. The ranks
//! compare them again without those two fields, and in the same step learn whether any has declined.

use std::fmt;

use allcomm_types::plan::{Pattern, Plan};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::arguments::{Arrays, CommonArguments, DECLINES};
use super::differences::check_fit;
use super::eager::{EagerCall, is_short_fold};
use super::exchange::ByteRun;
use super::interposer::Interposer;
use super::started::StartedCall;
use crate::engine::calls::Engine;
use crate::model::call::{Call, MemoryKind, Mode};
use crate::model::collective::Collective;
use crate::model::describe::{DeviceArrays, Work};
use crate::model::outcome::{Moved, Outcome};
use crate::model::route::Route;
use crate::transport::mpi::runtime;

/// What became of a compared call, which is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// The call is complete.
    Done,
    /// Some rank had no arrays, and nothing was done.
    Declined,
    /// Some ranks' arrays were on the host and others' on a GPU, and nothing was done.
    MixedMemory,
    /// A broadcast's root has only this many bytes, and nothing was done.
    Shorter(usize),
}

impl Interposer {
    /// Makes a compared call with all ranks, unless one declines it by passing no `arrays`. For
    /// arrays on a GPU, it first waits for the default stream.
    ///
    /// # Safety
    /// The arrays are as long as MPI needs them to be for this call. If the call
    /// [needs shared memory](CommonArguments::needs_shared_memory), they are on the host, and the
    /// ranks are [in one node](Self::is_in_one_node).
    #[inline(always)]
    pub unsafe fn call(
        &self,
        common: &CommonArguments,
        arrays: Option<Arrays>,
    ) -> Result<Disposition> {
        self.with_engine(
            #[inline(always)]
            |engine| {
                let rank = self.communicator.rank();
                let own_part = common.own_part(rank);
                let work = arrays.and_then(|arrays| {
                    // A rank whose GPU fails declines the call.
                    let device = arrays.gpu.map(|gpu| self.await_gpu(gpu)).transpose().ok()?;
                    let plan = common.plan(arrays, rank, self.communicator.size(), &own_part);
                    Some(Work { device, ..Work::on_host(plan) })
                });
                compare_and_run(engine, common, work)
            },
        )
    }

    /// Waits until the program's arrays on GPU `ordinal` are ready, and says where they are.
    fn await_gpu(&self, ordinal: usize) -> Result<DeviceArrays> {
        let device = self.communicator.member().placement.device()?;
        device.default_stream().synchronize()?;
        let stream = match self.stream.get() {
            Some(stream) => stream,
            None => {
                let stream = device.new_stream()?;
                self.stream.get_or_init(|| stream)
            }
        };
        Ok(DeviceArrays {
            ordinal,
            streams: [stream.raw(); 2],
            mode: Mode::Blocking,
            is_started: false,
        })
    }

    #[inline(always)]
    fn with_engine<T>(&self, body: impl FnOnce(&mut Engine) -> T) -> T {
        runtime::vouch_for_this_thread();
        // SAFETY: no other thread has the engine. MPI lets only one thread at a time make collectives
        // on a communicator, an interposer starts no call in the background, and only `MPI_Finalize`
        // closes it, which no call may overlap.
        unsafe { self.communicator.with_engine_alone(body) }
    }

    /// Whether it makes eager calls, in which a sender doesn't wait.
    #[inline]
    pub fn is_eager(&self) -> bool {
        self.is_in_one_node() && !self.gpu_support().has_foreign_gpu
    }

    /// Whether this reduction goes to [`fold_eagerly`](Self::fold_eagerly). Only one in which some
    /// rank needs no later rank's data gains from that.
    #[inline(always)]
    pub fn folds_eagerly(&self, common: &CommonArguments) -> bool {
        let Some(row) = common.collective.definition() else { return false };
        row.folds()
            && (row.takes_root() || row.scan().is_some())
            && self.is_eager()
            && is_short_fold(common.block, self.communicator.size())
    }

    #[inline(always)]
    fn eagerly<T>(&self, call: &Call, body: impl FnOnce(EagerCall) -> Result<T>) -> Result<T> {
        self.with_engine(
            #[inline(always)]
            |engine| {
                engine.perform(
                    call,
                    #[inline(always)]
                    |engine| Ok(body(engine.eager().expect("the interposer is eager"))?),
                )
            },
        )
    }

    /// Makes a reduction or a scan that [folds eagerly](Self::folds_eagerly).
    ///
    /// # Safety
    /// The arrays are on the host, and as long as MPI needs them to be for this call.
    #[inline(always)]
    pub unsafe fn fold_eagerly(&self, common: &CommonArguments, arrays: Arrays) -> Result<()> {
        let call = common.call();
        let plan = common.plan(arrays, self.communicator.rank(), self.communicator.size(), &None);
        self.eagerly(
            &call,
            #[inline(always)]
            // SAFETY: the caller's arrays are long enough, which makes their plan valid, and the plan
            // and the call follow from the same arguments.
            |eager| unsafe { eager.fold(&call, &plan) },
        )
    }

    /// Begins a broadcast, and returns the root's count of bytes, for which this rank has the room.
    ///
    /// If that is at most [`MAX_EAGER`](super::MAX_EAGER), `transfer` gets the place of the bytes and
    /// their number, to fill on the root and to read elsewhere. If not, a [`call`](Self::call) must
    /// follow.
    #[inline(always)]
    pub fn broadcast_eagerly(
        &self,
        common: &CommonArguments,
        transfer: impl FnMut(*mut u8, usize) -> Result<()>,
    ) -> Result<usize> {
        let call = common.call();
        self.eagerly(
            &call,
            #[inline(always)]
            |eager| eager.broadcast(&call, transfer),
        )
    }

    /// Makes a gather, a scatter or an all-to-all of any lengths.
    ///
    /// A sender has an `outgoing` run for each receiver, and a receiver an `incoming` one for each
    /// sender. The incoming ones get the lengths that came.
    ///
    /// # Safety
    /// The outgoing runs can be read and the incoming ones written. None overlaps an incoming one,
    /// except that the two of this rank's block for itself may be the same.
    #[inline(always)]
    pub unsafe fn exchange_eagerly(
        &self,
        common: &CommonArguments,
        outgoing: &[ByteRun],
        incoming: &mut [ByteRun],
    ) -> Result<()> {
        let call = common.call();
        self.eagerly(
            &call,
            #[inline(always)]
            // SAFETY: the caller vouches that the runs can be read and written, and don't overlap.
            |eager| unsafe { eager.exchange(&call, common.pattern(), outgoing, incoming) },
        )
    }

    /// Whether it can [start](Self::start) any call.
    #[inline]
    pub fn starts_calls(&self) -> bool {
        self.is_eager() && self.started.is_some()
    }

    /// Whether it can [start](Self::start) a call in which each rank has a `block` of so many bytes.
    #[inline]
    pub fn can_start(&self, block: usize) -> bool {
        self.is_eager() && self.started.as_ref().is_some_and(|started| started.takes(block))
    }

    /// Starts a barrier or an all-reduce, which it [can](Self::can_start). That copies the input, and waits for nothing.
    ///
    /// # Safety
    /// The arrays are on the host, and as long as MPI needs them to be for this call.
    #[inline]
    pub unsafe fn start(&self, common: &CommonArguments, arrays: Arrays) -> Result<StartedCall> {
        let started = self.started.as_ref().expect("it can start calls");
        let call = common.call();
        let src = arrays.src.unwrap_or(arrays.dst);
        self.with_engine(|engine| {
            engine.perform(&call, |engine| {
                engine.moved = Some(Moved { route: Route::Shm, bytes: common.block });
                // SAFETY: the caller's input has a block.
                Ok(unsafe { started.start(call, common, src) }?)
            })
        })
    }
}

/// Does this rank's `work` if all ranks' calls are equal. A rank with no work declines.
#[inline(always)]
fn compare_and_run(
    engine: &mut Engine,
    common: &CommonArguments,
    work: Option<Work>,
) -> Result<Disposition> {
    // This is the call without the two things in which the ranks of a valid program may differ. It
    // covers the eager calls so far, which no step has compared yet.
    let mut plain = common.call();
    plain.digest = (plain.digest ^ (engine.eager_chain() >> u32::BITS) as u32) & !DECLINES;
    let mut call = plain;
    let mut host_plan = None;
    match work {
        None => call.digest |= DECLINES,
        Some(Work { device: Some(_), .. }) => call.memory = MemoryKind::Device,
        Some(Work { plan, .. }) => host_plan = Some(plan),
    }
    engine.perform(
        &call,
        #[inline(always)]
        |engine| {
            if !engine.run_if_agreed(&call, host_plan)? {
                return reconcile(engine, common, &plain, work.is_none());
            }
            let Some(work) = work else { return Ok(Disposition::Declined) };
            // A host call has run with the comparison.
            if work.device.is_some() {
                engine.run(&call, Ok(work))?;
            }
            Ok(Disposition::Done)
        },
    )
}

/// What the ranks learn of each other in a second comparison. An all-reduce takes each field's maximum.
#[repr(C)]
struct Maxima {
    /// This is 1 on a rank that declines.
    declined: u64,
    /// This is the root's block, and 0 on the other ranks.
    sent: u64,
    longest: u64,
    /// The bits of the block are inverted, so that the maximum is that of the shortest.
    inverted_shortest: u64,
}

/// Compares the `plain` calls once the whole ones have differed, and finds out what to do instead.
#[cold]
fn reconcile(
    engine: &mut Engine,
    common: &CommonArguments,
    plain: &Call,
    declines: bool,
) -> Outcome<Disposition> {
    let rank = engine.comm().rank;
    let nothing = Plan::empty(rank, engine.comm().size());
    let block = common.block as u64;
    let mut maxima = Maxima {
        declined: declines.into(),
        sent: if common.root == Some(rank) { block } else { 0 },
        longest: block,
        inverted_shortest: !block,
    };
    let pattern = Pattern::all_reduce(Reduction::new(ElementType::U64, Op::Max)?);
    let dst = (&raw mut maxima).cast();
    let plan = Plan { pattern, block: size_of::<Maxima>(), src: dst, dst, ..nothing };
    let earlier_calls = format!("{} (#{:08x})", engine.team().history.earlier(), plain.digest);
    let note = DigestNote { common, earlier_calls };
    // A broadcast's receivers may have more room than its root uses.
    let count = if common.collective == Collective::Broadcast { 0 } else { plain.count };
    engine.on_host(&Call { count, ..*plain }, &plan, Ok(()), &note)?;

    let Maxima { declined, sent, longest, inverted_shortest } = maxima;
    let shortest = !inverted_shortest;
    if sent == shortest && longest > sent {
        let root = common.root.expect("it is a broadcast");
        check_fit(sent as usize, common.block, root, rank)?;
        return Ok(Disposition::Shorter(sent as usize));
    }
    if longest > shortest {
        // Some receiver has too little room. This comparison fails, and reports each rank's count.
        engine.on_host(plain, &nothing, Ok(()), &note)?;
    }
    Ok(if declined == 0 { Disposition::MixedMemory } else { Disposition::Declined })
}

/// Spells out what is behind a call's digest, for the report of a mismatch.
struct DigestNote<'a> {
    common: &'a CommonArguments<'a>,
    earlier_calls: String,
}

impl fmt::Display for DigestNote<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.common.parts.unwrap_or_default();
        let lengths = Vec::from_iter(parts.iter().map(|part| part.len));
        let index = match self.common.reduction.and_then(Reduction::index) {
            Some(index) => index.to_string(),
            None => "none".into(),
        };
        write!(f, "bytes={lengths:?}\nindex type={index}\nearlier calls={}", self.earlier_calls)
    }
}
