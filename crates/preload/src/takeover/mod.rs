//! The blocking collectives that allcomm makes.
//!
//! All ranks of a communicator must send a call the same way. Each decides alone from what MPI makes them pass alike. What
//! only one rank knows, such as gaps in a long array, makes it *decline* inside allcomm's comparison of calls, and then all pass the call
//! through. An eager call can't be declined, since a sender has gone on by then, so there a rank makes copies instead.

mod moves;
mod reductions;

use allcomm_engine::interpose::{Arrays, Disposition, Interposer, Signature};
use allcomm_engine::raw::Collective;
use allcomm_types::Result;

use crate::blocks::Block;
use crate::call::{Call, Handles, Kind, Side};
use crate::communicators::State;
use crate::flat::Copies;
use crate::layer::Layer;
use crate::libraries::GpuRuntimes;
use crate::memory;
use crate::staging::{Staged, Swaps};
use crate::tally::Why;

/// What became of a call: `None` if allcomm has made it, and else why MPI must.
type Passed = Result<Option<Why>>;

/// Asks for a call's arrays again, once they are on the host.
const ON_HOST: Arrays = Arrays { src: None, dst: std::ptr::null_mut(), gpu: None };

/// Gives the value of an `Option`, which is `None` for arguments that MPI refuses.
macro_rules! valid {
    ($value:expr) => {
        match $value {
            Some(value) => value,
            None => return Ok(Some($crate::tally::Why::Invalid)),
        }
    };
}
use valid;

/// One call. Its `unsafe` methods need arguments that are as valid as MPI needs them to be.
pub struct Takeover<'a> {
    layer: &'a Layer,
    /// Once it is staged, with the addresses of the mirrors.
    call: &'a mut Call,
    staged: Option<Box<(Staged, Swaps)>>,
    /// The bytes that have come in each block, if that may be less than all.
    filled: Vec<usize>,
    /// Where the source and the destination are.
    gpus: [Option<usize>; 2],
    /// One of them may be on a GPU that we don't know.
    is_foreign: bool,
    copies: Copies,
}

/// The communicator of a call that is taken over.
#[derive(Clone, Copy)]
struct Ranks<'a> {
    interposer: &'a Interposer,
    state: &'a State,
    rank: usize,
    size: usize,
}

impl<'a> Takeover<'a> {
    #[inline(always)]
    pub fn new(layer: &'a Layer, call: &'a mut Call) -> Self {
        Self {
            layer,
            call,
            staged: None,
            filled: Vec::new(),
            gpus: [None; 2],
            is_foreign: false,
            copies: Copies::default(),
        }
    }

    pub fn call(&self) -> &Call {
        self.call
    }

    /// The mirrors, if the call has been staged.
    #[inline]
    pub fn swaps(&self) -> Option<Swaps> {
        self.staged.as_ref().map(|staged| staged.1)
    }

    /// Gives the program its result, if that is in a mirror.
    #[inline(always)]
    pub unsafe fn finish(&self) -> Result<()> {
        let filled = |block: usize| self.filled.get(block).copied().unwrap_or(usize::MAX);
        // SAFETY: the call is over.
        self.staged.as_ref().map_or(Ok(()), |staged| unsafe { staged.0.upload(filled) })
    }

    #[inline(always)]
    pub unsafe fn run(&mut self, kind: Kind) -> Passed {
        use Kind::*;
        let Call { op, comm, .. } = *self.call;
        let arithmetic =
            kind.is_reduction().then(|| self.layer.types.arithmetic(self.call.dst.datatype, op));
        let has_types = !matches!(self.call.dst.datatypes, Handles::None);
        match () {
            () if !self.layer.takes_over => return Ok(Some(Why::Off)),
            () if kind >= NeighbourAllGather || has_types => return Ok(Some(Why::Lacking)),
            () if self.call.lacks_comm() => return Ok(Some(Why::Invalid)),
            () if matches!(arithmetic, Some(None)) => return Ok(Some(Why::Arithmetic)),
            // MPI hands the first rank's integers on as they are.
            () if matches!(kind, Scan | ExclusiveScan)
                && arithmetic.flatten().is_some_and(|it| it.on_truths) =>
            {
                return Ok(Some(Why::Arithmetic));
            }
            () => {}
        }
        // SAFETY: the program may not free a communicator during a call on it.
        let state = unsafe { self.layer.communicators.state(comm) }?;
        let (rank, size) = state.place;
        let arithmetic = arithmetic.flatten();
        let interposer = match &state.interposer {
            Ok(interposer) => interposer,
            Err(why) => return Ok(Some(*why)),
        };
        let is_host_only = matches!(kind, Gather | Scatter | Scan | ExclusiveScan)
            || self.call.is_varying()
            || arithmetic.is_some_and(|it| it.reduction.index().is_some());
        match interposer.wishes() {
            _ if !is_host_only => {}
            _ if !interposer.is_in_one_node() => return Ok(Some(Why::BetweenNodes)),
            wishes if wishes.has_aware_mpi || wishes.has_foreign_gpu => {
                return Ok(Some(Why::GpuAware));
            }
            _ => {}
        }
        let ranks = Ranks { interposer, state, rank, size };
        let root = matches!(kind, Broadcast | Gather | Scatter | Reduce)
            .then_some(self.call.root as usize);
        valid!(root.is_none_or(|root| root < size).then_some(()));
        let is_varying = self.call.is_varying();
        let collective = match (kind, is_varying) {
            (Barrier, _) => Collective::Barrier,
            (Broadcast, _) => Collective::Broadcast,
            (Gather, false) => Collective::Gather,
            (Gather, true) => Collective::GatherVarying,
            (Scatter, false) => Collective::Scatter,
            (Scatter, true) => Collective::ScatterVarying,
            (AllGather, false) => Collective::AllGather,
            (AllGather, true) => Collective::AllGatherVarying,
            (AllToAll, false) => Collective::AllToAll,
            (AllToAll, true) => Collective::AllToAllVarying,
            (Reduce, _) => Collective::Reduce,
            (ReduceScatter, _) => Collective::ReduceScatter,
            (Scan, _) => Collective::Scan,
            (ExclusiveScan, _) => Collective::ExclusiveScan,
            _ => Collective::AllReduce,
        };
        let signature = Signature {
            collective,
            reduction: arithmetic.map(|it| it.reduction),
            root,
            block: 0,
            parts: None,
        };
        // SAFETY: the caller's promise.
        unsafe {
            let sends = root.is_none_or(|root| kind != Scatter || root == rank);
            let receives = root.is_none_or(|root| root == rank);
            if !GpuRuntimes::are_surely_none() {
                self.locate([sends, receives || matches!(kind, Broadcast | Scatter)]);
            }
            if is_host_only {
                self.bring_to_host()?;
            }
            match (kind, arithmetic) {
                (Barrier, _) => {
                    let nowhere = std::ptr::dangling_mut::<u128>().cast();
                    interposer
                        .call(&signature, Some(Arrays { src: None, dst: nowhere, gpu: None }))
                        .map(|_| None)
                }
                (_, Some(arithmetic)) => self.reduce(kind, ranks, signature, arithmetic),
                (Broadcast, _) => self.broadcast(ranks, signature),
                (Gather | Scatter, _) if !is_varying => self.root_blocks(kind, ranks, signature),
                (Gather | Scatter | AllToAll, _) if is_varying => {
                    self.exchange(kind, ranks, signature)
                }
                _ if is_varying => self.gather_parts(ranks, signature),
                _ => self.move_blocks(kind, ranks, signature),
            }
        }
    }

    /// Finds where those of the two buffers are that this rank `uses`.
    #[inline]
    unsafe fn locate(&mut self, uses: [bool; 2]) {
        let sides = [&self.call.src, &self.call.dst];
        for ((side, is_used), gpu) in sides.into_iter().zip(uses).zip(&mut self.gpus) {
            let is_empty = side.count == 0 && side.address.is_null() && !side.counts.is_given();
            if is_used && !is_empty && !memory::is_surely_on_host(side.address) {
                self.is_foreign |= GpuRuntimes::loaded().has_other;
                // No GPU has this number, so `MPI_BOTTOM` is always staged.
                let unknown = || GpuRuntimes::cuda().map(|_| usize::MAX);
                *gpu =
                    if side.address.is_null() { unknown() } else { memory::gpu_of(side.address) };
            }
        }
    }

    #[inline]
    fn is_on_gpu(&self) -> bool {
        self.gpus != [None; 2]
    }

    /// Goes on with mirrors of the buffers that are on a GPU.
    #[inline(always)]
    unsafe fn bring_to_host(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        if self.is_on_gpu() { unsafe { self.stage() } } else { Ok(()) }
    }

    #[cold]
    unsafe fn stage(&mut self) -> Result<()> {
        self.gpus = [None; 2];
        // SAFETY: the caller's promise, and nothing has the mirrors yet.
        unsafe {
            if let Some(staged) = Staged::new(self.call)? {
                let swaps = staged.prepare().map(|()| staged.swaps(self.call))?;
                self.call.src.address = swaps.src.unwrap_or(self.call.src.address);
                self.call.dst.address = swaps.dst.unwrap_or(self.call.dst.address);
                self.staged = Some(Box::new((staged, swaps)));
            }
        }
        Ok(())
    }

    /// The GPU that the buffers can stay on: this rank's, if it has all that the rank `uses`.
    #[inline(always)]
    fn common_gpu(&self, ranks: Ranks, uses: [bool; 2]) -> Option<usize> {
        let gpu = self.gpus[1].or(self.gpus[0])?;
        let has_all = self.gpus.iter().zip(uses).all(|(&it, is_used)| !is_used || it == Some(gpu));
        (has_all && gpu != usize::MAX && ranks.interposer.takes_gpu(gpu)).then_some(gpu)
    }

    /// So many `blocks` of a side with one count, as one. `None` if MPI refuses that.
    #[inline(always)]
    unsafe fn whole(&self, side: &Side, blocks: usize) -> Option<Block> {
        let count = usize::try_from(side.count).ok()?.checked_mul(blocks)?;
        // SAFETY: the caller's promise.
        let measure = unsafe { self.layer.types.measure(side.datatype) }?;
        let len = isize::try_from(count.checked_mul(measure.size)?).ok()?;
        let is_missing = side.is_in_place() || (side.address.is_null() && measure.is_plain);
        (len == 0 || !is_missing).then_some(Block {
            address: side.address.cast(),
            count,
            datatype: side.datatype,
            measure,
        })
    }

    /// Makes the call with all ranks. `arrays` gives this rank's, on the GPU that it is told or else on the host, or `None` to decline.
    /// If they can't stay on that GPU, it gives [`ON_HOST`].
    #[inline(always)]
    unsafe fn with_all(
        &mut self,
        (ranks, uses): (Ranks, [bool; 2]),
        signature: &mut Signature,
        mut arrays: impl FnMut(&mut Self, Option<usize>) -> Result<Option<Arrays>>,
    ) -> Passed {
        loop {
            let gpu = self.common_gpu(ranks, uses);
            // SAFETY: the caller's promise, and `arrays` gives what the interposer needs.
            unsafe {
                gpu.is_none().then(|| self.bring_to_host()).transpose()?;
                let arrays = if self.is_foreign { None } else { arrays(self, gpu)? };
                if arrays.is_some_and(|it| it.gpu != gpu) {
                    self.bring_to_host()?;
                    continue;
                }
                match ranks.interposer.call(signature, arrays)? {
                    Disposition::Done => return Ok(None),
                    Disposition::Declined => return Ok(Some(Why::Declined)),
                    Disposition::MixedMemory => self.bring_to_host()?,
                    Disposition::Shorter(len) => signature.block = len,
                }
            }
        }
    }
}
