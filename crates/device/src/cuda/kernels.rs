//! Loading and launching the kernels of `kernels.cu`.

use std::ffi::CString;
use std::iter::repeat_n;
use std::ptr;

use allcomm_cuda_sys::{self as sys, CUfunction};
use allcomm_types::{ElementType, Result};

use super::status::call;
use crate::driver::RawStream;
use crate::kernel::{Fold, Guard, Kernel, MAX_LISTED, Results, Sources};

/// The kernels, as `cargo xtask codegen` makes them. The driver compiles them for the GPU at hand, and caches the result.
const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// The threads in a block of any kernel but a meeting.
const THREADS: usize = 256;

/// The threads that a GPU runs in step.
const WARP: usize = 32;

/// The most blocks in a row of a kernel with no guard. Its threads loop over what is beyond.
const UNGUARDED_BLOCKS: usize = 1 << 20;

/// The most threads of a meeting, as in `meet.cuh`.
const MEETING_THREADS: usize = 512;

/// The most blocks of a kernel with a guard, which each block passes by atomics on one word. They fill an H200 twice.
const GUARDED_BLOCKS: usize = 2112;

/// What a thread moves at a time where every address allows it: the widest load.
const VECTOR: usize = 16;

/// The words that a block of `boxes.cuh` transposes at a time.
const WORDS_IN_A_SQUARE: usize = WARP * WARP;

/// The argument of a fold, which is the twin of `Operands` in `fold.cuh`.
#[repr(C)]
struct Operands {
    guard: Guard,
    sources: [*const u8; MAX_LISTED],
    destinations: [*mut u8; MAX_LISTED],
    stride: usize,
    bytes: usize,
    vector_bytes: usize,
    source_count: u32,
    destination_count: u32,
    op: u32,
    ranks: u32,
    results: u32,
}

impl Operands {
    fn of(fold: &Fold) -> Self {
        // The kernel takes a stride of zero to mean that every source is listed.
        let (listed, stride) = match &fold.sources {
            Sources::Listed(listed) => (*listed, 0),
            Sources::Strided { first, stride, .. } => (std::slice::from_ref(first), *stride),
        };
        let addresses =
            listed.iter().copied().chain(fold.destinations.iter().map(|dst| dst.cast_const()));
        let block_stride = if fold.results == Results::Blocks { fold.bytes } else { 0 };
        let aligned = addresses.fold(stride | block_stride, |bits, address| bits | address.addr())
            % VECTOR
            == 0;
        let mut operands = Self {
            guard: fold.guard,
            sources: [ptr::null(); MAX_LISTED],
            destinations: [ptr::null_mut(); MAX_LISTED],
            stride,
            bytes: fold.bytes,
            vector_bytes: if aligned { fold.bytes / VECTOR * VECTOR } else { 0 },
            source_count: fold.sources.count() as u32,
            destination_count: fold.destinations.len() as u32,
            op: fold.reduction.op() as u32,
            ranks: fold.ranks as u32,
            results: fold.results as u32,
        };
        operands.sources[..listed.len()].copy_from_slice(listed);
        operands.destinations[..fold.destinations.len()].copy_from_slice(fold.destinations);
        operands
    }
}

/// The kernels, once they are loaded into a context.
pub(super) struct Kernels {
    /// The fold of each element type, in the order of [`ElementType::ALL`].
    folds: Vec<CUfunction>,
    copy_pieces: CUfunction,
    copy_strided: CUfunction,
    copy_faces: CUfunction,
    accumulate: CUfunction,
    meet: CUfunction,
}

/// The threads of a launch: `rows` of so many `blocks`, each of so many `threads`.
struct Geometry {
    blocks: usize,
    rows: usize,
    threads: usize,
}

impl Geometry {
    /// The geometry of a kernel that loops over the items of each row with any number of threads. The rows have these
    /// numbers of `items`, up to the first that is empty.
    fn looping(guard: Guard, items: impl IntoIterator<Item = usize>) -> Self {
        let mut rows = 0;
        let mut longest = 0;
        for in_row in items.into_iter().take_while(|&in_row| in_row > 0) {
            rows += 1;
            longest = longest.max(in_row);
        }
        let most =
            if guard.board.is_null() { UNGUARDED_BLOCKS } else { GUARDED_BLOCKS / rows.max(1) };
        Self { blocks: longest.div_ceil(THREADS).min(most), rows, threads: THREADS }
    }

    fn of(kernel: Kernel) -> Self {
        match kernel {
            Kernel::Fold(fold) => Self::looping(
                fold.guard,
                repeat_n(fold.bytes.div_ceil(VECTOR), fold.result_count()),
            ),
            Kernel::Pieces(batch) => Self::looping(
                batch.guard,
                batch.pieces.iter().map(|piece| piece.bytes.div_ceil(VECTOR)),
            ),
            Kernel::Strided(batch) => {
                let at_once = WORDS_IN_A_SQUARE / THREADS;
                let turns = batch.copies.iter().map(|copy| copy.words().div_ceil(at_once));
                let geometry = Self::looping(batch.guard, turns);
                if batch.guard.board.is_null() {
                    return geometry;
                }
                // Each thread has several loads in flight, so fewer blocks keep the memory busy.
                let most = GUARDED_BLOCKS / at_once / geometry.rows.clamp(1, at_once);
                Self { blocks: geometry.blocks.min(most), ..geometry }
            }
            Kernel::Faces(batch) => {
                let fields = batch.fields.count as usize;
                Self::looping(batch.guard, batch.faces.iter().map(|face| face.cells * fields))
            }
            Kernel::Accumulation(accumulation) => {
                let elements = accumulation.count * accumulation.fields.count as usize;
                Self::looping(accumulation.guard, [elements])
            }
            // A meeting is one block, with a thread for each peer and if possible for each word of its payload.
            Kernel::Meeting(meeting) => {
                let words =
                    meeting.payload.sent.max(meeting.payload.block) as usize / size_of::<u32>();
                let threads = words.next_multiple_of(WARP).clamp(MAX_LISTED, MEETING_THREADS);
                Self { blocks: 1, rows: 1, threads }
            }
        }
    }
}

impl Kernels {
    /// Loads them all into the current context, for good. The driver would otherwise load each at its first
    /// launch, which waits for the kernels that are running, and so for ever if those wait for this one.
    pub(super) fn load(api: &sys::Cuda) -> Result<Self> {
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in a NUL.
        unsafe { call!(api, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let find = |name: &str| {
            let name = CString::new(name).expect("names hold no NUL");
            let mut function = ptr::null_mut();
            // SAFETY: the module is loaded, and the name ends in a NUL.
            unsafe { call!(api, cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            Ok(function)
        };
        let folds = ElementType::ALL.iter().map(|element| find(&format!("fold_{element}")));
        Ok(Self {
            folds: folds.collect::<Result<_>>()?,
            copy_pieces: find("copy_pieces")?,
            copy_strided: find("copy_strided")?,
            copy_faces: find("copy_faces")?,
            accumulate: find("accumulate")?,
            meet: find("meet")?,
        })
    }

    /// Enqueues `kernel`, unless it has nothing to do.
    ///
    /// # Safety
    /// The kernels' context is current, and the stream is live. The memory that the kernel uses stays valid, and free of
    /// conflicting access, until it is over.
    pub(super) unsafe fn launch(
        &self,
        api: &sys::Cuda,
        kernel: Kernel,
        stream: RawStream,
    ) -> Result<()> {
        let geometry = Geometry::of(kernel);
        if geometry.rows == 0 {
            return Ok(());
        }
        let operands;
        let (function, argument): (CUfunction, *const ()) = match kernel {
            Kernel::Fold(fold) => {
                operands = Operands::of(fold);
                (self.folds[fold.reduction.element() as usize], (&raw const operands).cast())
            }
            Kernel::Pieces(batch) => (self.copy_pieces, ptr::from_ref(batch).cast()),
            Kernel::Strided(batch) => (self.copy_strided, ptr::from_ref(batch).cast()),
            Kernel::Faces(batch) => (self.copy_faces, ptr::from_ref(batch).cast()),
            Kernel::Accumulation(accumulation) => {
                (self.accumulate, ptr::from_ref(accumulation).cast())
            }
            Kernel::Meeting(meeting) => (self.meet, ptr::from_ref(meeting).cast()),
        };
        let blocks = geometry.blocks as u32;
        let rows = geometry.rows as u32;
        let threads = geometry.threads as u32;
        let shared_bytes = 0;
        let stream = stream.0 as _;
        let mut arguments = [argument.cast_mut().cast()];
        let arguments = arguments.as_mut_ptr();
        let extra = ptr::null_mut();
        // SAFETY: each kernel gets its own kind of argument, which the launch only copies. The caller keeps the context, the
        // stream, and the memory that the argument names.
        unsafe {
            call!(
                api,
                cuLaunchKernel(
                    function,
                    blocks,
                    rows,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    arguments,
                    extra
                )
            )
        }
    }
}
