//! An interposer's calls.
//!
//! A valid MPI program may have one rank pass a derived type or a GPU array where another passes plain host
//! memory. So here, headers that differ are not yet a mismatch. The ranks compare them again without those
//! two fields, and in the same step learn whether any has declined.

use std::fmt;

use allcomm_types::plan::{Pattern, Plan, Scan, Span, Varying};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::interposer::Interposer;
use crate::engine::calls::Engine;
use crate::interpose::eager::{Eager, Part, fit, folds_eagerly};
use crate::model::call::{Call, Collective, MemoryKind, Mode};
use crate::model::describe::{DeviceArrays, Work};
use crate::model::outcome::Outcome;
use crate::transport::mpi::runtime;

/// What all ranks of a valid program pass alike.
#[derive(Clone, Copy, Debug)]
pub struct Signature<'a> {
    /// One that takes arrays, or the barrier.
    pub collective: Collective,
    /// Without one, elements are bytes.
    pub reduction: Option<Reduction>,
    /// One of the ranks.
    pub root: Option<usize>,
    /// The bytes that one rank sends to one other, or the most.
    pub block: usize,
    /// Where they vary, each rank's part: in the destination of an all-gather, or in the source of a reduce-scatter. Their lengths are alike.
    pub parts: Option<&'a [Span]>,
}

/// One rank's memory, which is aligned and doesn't overlap.
#[derive(Clone, Copy, Debug)]
pub struct Arrays {
    /// `None` in place, which an all-to-all, a reduce-scatter and a scan can't be.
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
    /// A broadcast's root has only this many bytes, and nothing was done.
    Shorter(usize),
}

impl Interposer {
    /// Where `arrays` are, once they are ready.
    fn on_device(&self, ordinal: usize) -> Result<DeviceArrays> {
        let device = self.world.member().placement.device()?;
        device.default_stream().synchronize()?;
        let stream = match self.stream.get() {
            Some(stream) => stream,
            None => device.new_stream().map(|stream| self.stream.get_or_init(|| stream))?,
        };
        Ok(DeviceArrays {
            ordinal,
            streams: [stream.raw(); 2],
            mode: Mode::Blocking,
            is_started: false,
        })
    }

    /// Makes the call with all ranks, unless one declines it by passing no `arrays`. It waits for the default stream.
    ///
    /// # Safety
    /// The arrays are as long as MPI needs them to be for this call. One with parts or located values is
    /// [in one node](Self::is_in_one_node), and it and a scan are on the host.
    #[inline(always)]
    pub unsafe fn call(
        &self,
        signature: &Signature,
        arrays: Option<Arrays>,
    ) -> Result<Disposition> {
        // SAFETY: the caller's promise.
        self.with_engine(
            #[inline(always)]
            |engine| unsafe { self.call_on(engine, signature, arrays) },
        )
    }

    #[inline(always)]
    fn with_engine<T>(&self, body: impl FnOnce(&mut Engine) -> T) -> T {
        runtime::vouch_for_this_thread();
        // SAFETY: an interposer is not `Sync`, and starts no call. Only `MPI_Finalize` closes it, which no call may overlap.
        unsafe { self.world.with_engine_alone(body) }
    }

    #[inline(always)]
    unsafe fn call_on(
        &self,
        engine: &mut Engine,
        signature: &Signature,
        arrays: Option<Arrays>,
    ) -> Result<Disposition> {
        let place = (self.world.rank(), self.world.size());
        let own = signature.parts.map(|parts| [Span { at: 0, len: parts[place.0].len }]);
        let work = arrays.and_then(|arrays| {
            let device = arrays.gpu.map(|gpu| self.on_device(gpu)).transpose().ok()?;
            Some(Work { device, ..Work::on_host(signature.plan(arrays, place, own.as_ref())) })
        });
        let mut plain = signature.call();
        plain.digest =
            (plain.digest ^ engine.eager().map_or(0, |it| (it.chain() >> 32) as u32)) & !1;
        let on_host = work.filter(|work| work.device.is_none());
        let memory =
            if work.is_some() && on_host.is_none() { MemoryKind::Device } else { MemoryKind::Host };
        let call = Call { digest: plain.digest | u32::from(work.is_none()), memory, ..plain };
        engine.perform(
            &call,
            #[inline(always)]
            |engine| match (engine.run_if_agreed(&call, on_host.map(|work| work.plan))?, work) {
                (false, _) => reconcile(engine, signature, &plain, work.is_none()),
                (true, None) => Ok(Disposition::Declined),
                (true, Some(_)) if on_host.is_some() => Ok(Disposition::Done),
                (true, Some(work)) => engine.run(&call, Ok(work)).map(|()| Disposition::Done),
            },
        )
    }

    /// Whether it makes eager calls, in which a sender doesn't wait.
    #[inline]
    pub fn is_eager(&self) -> bool {
        self.is_in_one_node() && !self.wishes().has_foreign_gpu
    }

    /// Whether this reduction goes to [`fold_eagerly`](Self::fold_eagerly).
    #[inline]
    pub fn folds_eagerly(&self, signature: &Signature) -> bool {
        use Collective::*;
        matches!(signature.collective, Reduce | Scan | ExclusiveScan)
            && self.is_eager()
            && folds_eagerly(signature.block, self.world.size())
    }

    #[inline(always)]
    fn eagerly<T>(&self, call: &Call, body: impl FnOnce(Eager) -> Result<T>) -> Result<T> {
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

    /// # Safety
    /// As for [`call`](Self::call), on the host.
    #[inline(always)]
    pub unsafe fn fold_eagerly(&self, signature: &Signature, arrays: Arrays) -> Result<()> {
        let call = signature.call();
        let plan = signature.plan(arrays, (self.world.rank(), self.world.size()), None);
        // SAFETY: the caller's promise.
        self.eagerly(
            &call,
            #[inline(always)]
            |eager| unsafe { eager.fold(&call, &plan) },
        )
    }

    /// Returns the root's count of bytes, for which this rank has the room. If it is at most [`MAX_EAGER`](super::MAX_EAGER),
    /// `transfer` gets their place and number, to fill on the root and to read elsewhere. If not, a [`call`](Self::call) must follow.
    #[inline(always)]
    pub fn broadcast_eagerly(
        &self,
        signature: &Signature,
        transfer: impl FnMut(*mut u8, usize) -> Result<()>,
    ) -> Result<usize> {
        let call = signature.call();
        self.eagerly(
            &call,
            #[inline(always)]
            |eager| eager.broadcast(&call, transfer),
        )
    }

    /// A gather, scatter or all-to-all of any lengths. There is an `outgoing` part for each receiver and an `incoming` one for each
    /// sender, or none on a rank that isn't one. The incoming ones get the lengths that came.
    ///
    /// # Safety
    /// The outgoing parts can be read and the incoming ones written, and only this rank's own two may be the same.
    #[inline(always)]
    pub unsafe fn exchange_eagerly(
        &self,
        signature: &Signature,
        outgoing: &[Part],
        incoming: &mut [Part],
    ) -> Result<()> {
        let call = signature.call();
        // SAFETY: the caller's promise.
        self.eagerly(
            &call,
            #[inline(always)]
            |eager| unsafe { eager.exchange(&call, signature.pattern(), outgoing, incoming) },
        )
    }
}

/// The second comparison.
#[cold]
fn reconcile(
    engine: &mut Engine,
    signature: &Signature,
    plain: &Call,
    declines: bool,
) -> Outcome<Disposition> {
    let rank = engine.comm().rank;
    let size = engine.comm().size();
    let is_root = signature.root == Some(rank);
    let block = signature.block as u64;
    let mut most = [declines.into(), if is_root { block } else { 0 }, block, !block];
    let pattern = Pattern::all_reduce(Reduction::new(ElementType::U64, Op::Max)?);
    let dst = most.as_mut_ptr().cast();
    let plan =
        Plan { pattern, block: size_of_val(&most), src: dst, dst, ..Plan::empty(rank, size) };
    let note =
        Note(signature, format!("{} (#{:08x})", engine.team().history.earlier(), plain.digest));
    let count = if signature.collective == Collective::Broadcast { 0 } else { plain.count };
    engine.on_host(&Call { count, ..*plain }, &plan, Ok(()), &note)?;
    let [declined, sent, longest, _] = most;
    let shortest = !most[3];
    if sent == shortest && longest > sent {
        let root = signature.root.expect("it is a broadcast");
        return Ok(Disposition::Shorter(fit(sent as usize, signature.block, [root, rank])?));
    }
    if longest > shortest {
        engine.on_host(plain, &Plan::empty(rank, size), Ok(()), &note)?;
    }
    Ok(if declined == 0 { Disposition::MixedMemory } else { Disposition::Declined })
}

/// What is behind a call's digest, with this rank's earlier calls.
struct Note<'a>(&'a Signature<'a>, String);

impl fmt::Display for Note<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lengths = Vec::from_iter(self.0.parts.unwrap_or_default().iter().map(|part| part.len));
        let index =
            self.0.reduction.and_then(Reduction::index).map_or("none".into(), |it| it.to_string());
        write!(f, "bytes={lengths:?}\nindex type={index}\nearlier calls={}", self.1)
    }
}

impl Signature<'_> {
    #[inline(always)]
    fn call(&self) -> Call {
        let Self { collective, reduction, root, block, parts } = *self;
        let (element, index) =
            reduction.map_or((ElementType::U8, None), |it| (it.element(), it.index()));
        let mix = |hash: u32, part: &Span| {
            (hash.rotate_left(15) ^ part.len as u32).wrapping_mul(0x9e37_79b1)
        };
        let seed = index.map_or(0, |index| 2 + 2 * index as u32);
        Call {
            element: (collective != Collective::Barrier).then_some(element.into()),
            op: reduction.map(Reduction::op),
            root: root.map(|root| root as u32),
            count: (block >> (element.size().ilog2() + u32::from(index.is_some()))) as u64,
            digest: parts.map_or(seed, |parts| parts.iter().fold(seed, mix).rotate_left(16)),
            ..Call::bare(collective)
        }
    }

    #[inline(always)]
    fn pattern(&self) -> Pattern {
        let root = self.root.unwrap_or(0);
        let reduction = || self.reduction.expect("the call has one");
        use Collective as C;
        match self.collective {
            C::AllReduce => Pattern::all_reduce(reduction()),
            C::Reduce => Pattern::reduce(reduction(), root),
            C::ReduceScatter => Pattern::reduce_scatter(reduction()),
            C::Scan => Pattern::scan(reduction(), Scan::Inclusive),
            C::ExclusiveScan => Pattern::scan(reduction(), Scan::Exclusive),
            C::Broadcast => Pattern::broadcast(root),
            C::Gather | C::GatherVarying => Pattern::gather(root),
            C::Scatter | C::ScatterVarying => Pattern::scatter(root),
            C::AllToAll | C::AllToAllVarying => Pattern::ALL_TO_ALL,
            _ => Pattern::ALL_GATHER,
        }
    }

    /// Where there are parts, this rank's `own` is the whole of the other buffer.
    #[inline(always)]
    fn plan<'a>(
        &'a self,
        Arrays { src, dst, .. }: Arrays,
        (rank, size): (usize, usize),
        own: Option<&'a [Span; 1]>,
    ) -> Plan<'a> {
        let pattern = self.pattern();
        let varying = self.parts.zip(own).map(|(parts, own)| match pattern.personal {
            true => Varying { outgoing: parts, incoming: own },
            false => Varying { outgoing: own, incoming: parts },
        });
        let plan = Plan { pattern, rank, size, block: self.block, varying, src: dst, dst };
        Plan { src: src.unwrap_or_else(|| plan.dst_at(plan.incoming(rank))), ..plan }
    }
}
