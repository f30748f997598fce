//! Loading and launching the kernels of `kernels.cu`.

use std::ffi::CString;
use std::ptr;

use allcomm_cuda_sys::{self as sys, CUfunction};
use allcomm_types::{ElementType, Result};

use super::status::call;
use crate::driver::RawStream;
use crate::kernel::{Fold, Guard, Kernel, MAX_LISTED, Sources};

/// Made by `cargo xtask codegen`. The driver compiles it for the GPU at hand, and caches the result.
const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

const THREADS: usize = 256;

/// The most threads of a meeting, as in `meet.cuh`.
const MEETING_THREADS: usize = 512;

/// The most blocks of a kernel with a guard, which each block passes by atomics on one word. They fill an H200 twice.
const GUARDED_BLOCKS: usize = 2112;

/// What a thread moves at a time where every address allows it: the widest load.
const VECTOR: usize = 16;

/// `Operands` in `fold.cuh`.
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
}

impl Operands {
    fn of(fold: &Fold) -> Self {
        let (listed, stride, count) = match &fold.sources {
            Sources::Listed(listed) => (*listed, 0, listed.len()),
            Sources::Strided { first, stride, count } => {
                (std::slice::from_ref(first), *stride, *count)
            }
        };
        let addresses =
            listed.iter().copied().chain(fold.destinations.iter().map(|d| d.cast_const()));
        let aligned = addresses.fold(stride, |bits, address| bits | address.addr()) % VECTOR == 0;
        let mut operands = Self {
            guard: fold.guard,
            sources: [ptr::null(); MAX_LISTED],
            destinations: [ptr::null_mut(); MAX_LISTED],
            stride,
            bytes: fold.bytes,
            vector_bytes: if aligned { fold.bytes / VECTOR * VECTOR } else { 0 },
            source_count: count as u32,
            destination_count: fold.destinations.len() as u32,
            op: fold.reduction.op() as u32,
            ranks: fold.ranks as u32,
        };
        operands.sources[..listed.len()].copy_from_slice(listed);
        operands.destinations[..fold.destinations.len()].copy_from_slice(fold.destinations);
        operands
    }
}

pub(super) struct Kernels {
    /// In the order of [`ElementType::ALL`].
    folds: Vec<CUfunction>,
    copy_pieces: CUfunction,
    copy_faces: CUfunction,
    accumulate: CUfunction,
    meet: CUfunction,
}

/// Blocks in a row, rows, and threads in a block.
type Shape = [usize; 3];

/// For a kernel that loops over the items of each of its `rows` with any number of threads.
fn shape(guard: Guard, rows: impl Iterator<Item = usize>) -> Shape {
    let (rows, longest) = rows
        .take_while(|&items| items > 0)
        .fold((0, 0), |(rows, longest), items| (rows + 1, items.max(longest)));
    let most = if guard.board.is_null() { 1 << 20 } else { GUARDED_BLOCKS / rows.max(1) };
    [longest.div_ceil(THREADS).min(most), rows, THREADS]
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
            copy_faces: find("copy_faces")?,
            accumulate: find("accumulate")?,
            meet: find("meet")?,
        })
    }

    /// # Safety
    /// Their context is current, and the contract of `Driver::launch` holds.
    pub(super) unsafe fn launch(
        &self,
        api: &sys::Cuda,
        kernel: Kernel,
        stream: RawStream,
    ) -> Result<()> {
        let operands;
        let (function, [blocks, rows, threads], argument): (_, Shape, *const ()) = match kernel {
            Kernel::Fold(fold) => {
                operands = Operands::of(fold);
                let shape = shape(fold.guard, [fold.bytes.div_ceil(VECTOR)].into_iter());
                (self.folds[fold.reduction.element() as usize], shape, (&raw const operands).cast())
            }
            Kernel::Pieces(all) => {
                let rows = all.pieces.iter().map(|piece| piece.bytes.div_ceil(VECTOR));
                (self.copy_pieces, shape(all.guard, rows), ptr::from_ref(all).cast())
            }
            Kernel::Faces(all) => {
                let rows = all.faces.iter().map(|face| face.cells * all.fields.count as usize);
                (self.copy_faces, shape(all.guard, rows), ptr::from_ref(all).cast())
            }
            Kernel::Accumulation(all) => {
                let rows = [all.count * all.fields.count as usize].into_iter();
                (self.accumulate, shape(all.guard, rows), ptr::from_ref(all).cast())
            }
            Kernel::Meeting(meeting) => {
                let words = meeting.payload.sent.max(meeting.payload.block) as usize / 4;
                let threads = words.next_multiple_of(32).clamp(MAX_LISTED, MEETING_THREADS);
                (self.meet, [1, 1, threads], ptr::from_ref(meeting).cast())
            }
        };
        if rows == 0 {
            return Ok(());
        }
        let [blocks, rows, threads] = [blocks, rows, threads].map(|count| count as u32);
        let mut arguments = [argument.cast_mut().cast()];
        let stream = stream.0 as _;
        let arguments = arguments.as_mut_ptr();
        let extra = ptr::null_mut();
        // SAFETY: each kernel gets its own argument, which the launch only copies, and the caller vouches for that.
        unsafe {
            call!(
                api,
                cuLaunchKernel(
                    function, blocks, rows, 1, threads, 1, 1, 0, stream, arguments, extra
                )
            )
        }
    }
}
