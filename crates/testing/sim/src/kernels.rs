//! What the kernels do, on the CPU.

use std::time::Instant;

use allcomm_device::kernel::{
    Accumulation, Faces, Fields, Guard, Kernel, MAX_LISTED, Meeting, Pieces, Sources,
};
use allcomm_reduce::Stores;
use allcomm_types::{ElementType, Op, Reduction};

use crate::meeting;
use crate::memory::{DeviceMemory, behind};

/// A kernel with its own copy of its argument.
#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would show in the tests that count allocations"
)]
pub enum Launched {
    /// The addresses are the host's.
    Fold {
        guard: Guard,
        reduction: Reduction,
        ranks: usize,
        sources: Vec<*const u8>,
        destinations: Vec<*mut u8>,
        bytes: usize,
    },
    Pieces(Pieces),
    Faces(Faces),
    Accumulation(Accumulation),
    /// And when it began to wait.
    Meeting(Meeting, Option<Instant>),
}

impl Launched {
    /// Panics if a range that it is known to use strays outside its allocation.
    pub fn new(kernel: Kernel, memory: &DeviceMemory) -> Self {
        let locate = |address: *const u8, bytes| match bytes {
            0 => behind(address),
            _ if memory.is_pinned(address, bytes) => address.cast_mut(),
            _ => memory.locate(address, bytes, true) as *mut u8,
        };
        match kernel {
            Kernel::Fold(fold) => {
                assert!(fold.destinations.len() <= MAX_LISTED);
                let source = |address| locate(address, fold.bytes).cast_const();
                let sources = match fold.sources {
                    Sources::Listed(listed) => listed.iter().copied().map(source).collect(),
                    Sources::Strided { first, stride, count } => {
                        (0..count).map(|index| source(first.wrapping_add(index * stride))).collect()
                    }
                };
                let destinations =
                    fold.destinations.iter().map(|&dst| locate(dst, fold.bytes)).collect();
                let guard = fold.guard;
                let reduction = fold.reduction;
                let ranks = fold.ranks;
                let bytes = fold.bytes;
                Self::Fold { guard, reduction, ranks, sources, destinations, bytes }
            }
            Kernel::Pieces(all) => {
                all.pieces.iter().for_each(|piece| {
                    _ = [piece.src, piece.dst].map(|end| locate(end, piece.bytes));
                });
                Self::Pieces(*all)
            }
            Kernel::Faces(all) => {
                let Fields { count, stride, size, .. } = all.fields;
                for face in all.faces.iter().filter(|face| face.cells > 0) {
                    let elements = (face.cells - 1) * stride as usize + count as usize;
                    locate(
                        face.packed,
                        elements * size as usize + usize::from(!face.meetings.is_null()) * all.half,
                    );
                }
                Self::Faces(*all)
            }
            Kernel::Accumulation(all) => Self::Accumulation(*all),
            Kernel::Meeting(meeting) => Self::Meeting(*meeting, None),
        }
    }

    /// As for [`Work::run`](crate::work::Work::run).
    pub unsafe fn run(&mut self) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Meeting(meeting, began) => return meeting::run(meeting, began),
                Self::Fold { guard, reduction, ranks, sources, destinations, bytes }
                    if meeting::admits(*guard) =>
                {
                    let mut result = vec![0u8; *bytes];
                    allcomm_reduce::fold(
                        *reduction,
                        *ranks,
                        sources,
                        result.as_mut_ptr(),
                        *bytes,
                        Stores::Cached,
                    );
                    destinations.iter().for_each(|&dst| result.as_ptr().copy_to(dst, *bytes));
                }
                Self::Pieces(all) if meeting::admits(all.guard) => {
                    for piece in all.pieces.iter().take_while(|piece| piece.bytes > 0) {
                        behind(piece.src).copy_to_nonoverlapping(behind(piece.dst), piece.bytes);
                    }
                }
                Self::Faces(all) if meeting::admits(all.guard) => copy_faces(all),
                Self::Accumulation(all) if meeting::admits(all.guard) => accumulate(all),
                _ => {}
            }
        }
        true
    }
}

/// A cell of each field, and its place among those `packed` at cell `place`.
fn pairs(
    fields: &Fields,
    index: usize,
    packed: *const u8,
    place: usize,
) -> impl Iterator<Item = [*mut u8; 2]> {
    let size = fields.size as usize;
    let stride = fields.stride as usize;
    (0..fields.count as usize).map(move |field| {
        let own = behind(fields.addresses[field]).wrapping_add(index * size);
        [own, behind(packed).wrapping_add((place * stride + field) * size)]
    })
}

unsafe fn copy_faces(all: &Faces) {
    for face in all.faces.iter().take_while(|face| face.cells > 0) {
        // SAFETY: the promise made to `run`.
        unsafe {
            let parity = behind(face.meetings)
                .as_ref()
                .map_or(0, |&met| (met as usize + usize::from(all.packs)) % 2);
            for (place, cell) in (face.first..face.first + face.cells).enumerate() {
                let index =
                    if all.indices.is_null() { cell } else { *behind(all.indices).add(cell) };
                for pair in
                    pairs(&all.fields, index, face.packed.wrapping_add(parity * all.half), place)
                {
                    pair[usize::from(!all.packs)]
                        .copy_to(pair[usize::from(all.packs)], all.fields.size as usize);
                }
            }
        }
    }
}

unsafe fn accumulate(all: &Accumulation) {
    let reduction =
        Reduction::new(ElementType::ALL[all.element as usize], Op::ALL[all.op as usize]).unwrap();
    let [owners, starts, ghosts] = [all.owners, all.starts, all.ghosts].map(behind);
    for owner in 0..all.count {
        // SAFETY: the promise made to `run`.
        unsafe {
            for ghost in *starts.add(owner)..*starts.add(owner + 1) {
                for [own, theirs] in
                    pairs(&all.fields, *owners.add(owner), all.packed, *ghosts.add(ghost))
                {
                    allcomm_reduce::fold(
                        reduction,
                        2,
                        &[own, theirs],
                        own,
                        all.fields.size as usize,
                        Stores::Cached,
                    );
                }
            }
        }
    }
}
