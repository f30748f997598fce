//! What the kernels do, on the CPU.

use std::borrow::Cow;
use std::time::Instant;

use allcomm_device::StridedCopy;
use allcomm_device::kernel::{
    Accumulation, Faces, Fields, Fold, Guard, Kernel, MAX_LISTED, Meeting, Pieces, Results,
    Sources, StridedCopies,
};
use allcomm_reduce::{Stores, fold};
use allcomm_types::Reduction;

use crate::meeting;
use crate::memory::{DeviceMemory, behind};

/// A kernel with its own copy of its argument.
#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would show in the tests that count allocations"
)]
pub enum Launched {
    /// A fold, whose addresses are those of the host memory behind the arrays.
    Fold {
        guard: Guard,
        reduction: Reduction,
        ranks: usize,
        sources: Vec<*const u8>,
        destinations: Vec<*mut u8>,
        results: Results,
        bytes: usize,
    },
    Pieces(Pieces),
    Strided(StridedCopies),
    Faces(Faces),
    Accumulation(Accumulation),
    Meeting {
        meeting: Meeting,
        /// When it began to wait, if it has.
        began: Option<Instant>,
    },
}

impl Launched {
    /// Copies the argument of `kernel`. It panics if a range that it is known to use strays outside its allocation.
    pub fn new(kernel: Kernel, memory: &DeviceMemory) -> Self {
        let locate = |address: *const u8, bytes| match bytes {
            0 => behind(address),
            _ if memory.is_pinned(address, bytes) => address.cast_mut(),
            _ => memory.locate_on_device(address, bytes) as *mut u8,
        };
        match kernel {
            Kernel::Fold(fold) => {
                assert!(fold.destinations.len() <= MAX_LISTED);
                let blocks = if fold.results == Results::Blocks { fold.result_count() } else { 1 };
                let source = |address| locate(address, blocks * fold.bytes).cast_const();
                let sources = match fold.sources {
                    Sources::Listed(listed) => listed.iter().copied().map(source).collect(),
                    Sources::Strided { first, stride, count } => {
                        (0..count).map(|index| source(first.wrapping_add(index * stride))).collect()
                    }
                };
                let destinations =
                    fold.destinations.iter().map(|&dst| locate(dst, fold.bytes)).collect();
                let Fold { guard, reduction, ranks, results, bytes, .. } = *fold;
                Self::Fold { guard, reduction, ranks, sources, destinations, results, bytes }
            }
            Kernel::Pieces(all) => {
                for piece in &all.pieces {
                    locate(piece.src, piece.bytes);
                    locate(piece.dst, piece.bytes);
                }
                Self::Pieces(*all)
            }
            Kernel::Strided(all) => {
                for copy in all.copies.iter().take_while(|copy| copy.words() > 0) {
                    let last_word = copy.words() - 1;
                    locate(
                        copy.src,
                        offset_of(copy, last_word, copy.src_strides) + copy.word as usize,
                    );
                    locate(
                        copy.dst,
                        offset_of(copy, last_word, copy.dst_strides) + copy.word as usize,
                    );
                }
                Self::Strided(*all)
            }
            Kernel::Faces(all) => {
                let Fields { count, stride, size, .. } = all.fields;
                for face in all.faces.iter().filter(|face| face.cells > 0) {
                    let elements = (face.cells - 1) * stride as usize + count as usize;
                    let to_twin = if face.meetings.is_null() { 0 } else { all.half };
                    locate(face.packed, to_twin + elements * size as usize);
                }
                Self::Faces(*all)
            }
            Kernel::Accumulation(all) => Self::Accumulation(*all),
            Kernel::Meeting(meeting) => Self::Meeting { meeting: *meeting, began: None },
        }
    }

    /// Runs the kernel, and returns whether it is over, or else must be run again.
    ///
    /// # Safety
    /// All the memory that its argument names is valid, and nothing else is using it.
    pub unsafe fn run(&mut self) -> bool {
        // SAFETY: the caller keeps all the memory that the argument names, which is all that each arm uses.
        unsafe {
            match self {
                Self::Meeting { meeting, began } => return meeting::run(meeting, began),
                Self::Fold { guard, reduction, ranks, sources, destinations, results, bytes }
                    if meeting::admits(*guard) =>
                {
                    let mut result = vec![0u8; *bytes];
                    for (index, &dst) in destinations.iter().enumerate() {
                        if index == 0 || *results != Results::Same {
                            let operands = operands_of(sources, *results, index, *bytes);
                            let into = result.as_mut_ptr();
                            fold(*reduction, *ranks, &operands, into, *bytes, Stores::Cached);
                        }
                        result.as_ptr().copy_to(dst, *bytes);
                    }
                }
                Self::Pieces(all) if meeting::admits(all.guard) => {
                    for piece in all.pieces.iter().take_while(|piece| piece.bytes > 0) {
                        behind(piece.src).copy_to_nonoverlapping(behind(piece.dst), piece.bytes);
                    }
                }
                Self::Strided(all) if meeting::admits(all.guard) => copy_strided(all),
                Self::Faces(all) if meeting::admits(all.guard) => copy_faces(all),
                Self::Accumulation(all) if meeting::admits(all.guard) => accumulate(all),
                // Its guard has kept it from running.
                _ => {}
            }
        }
        true
    }
}

/// The two places of one field's element of one cell.
struct ElementPlaces {
    in_field: *mut u8,
    packed: *mut u8,
}

/// The elements of the cell that lies at `index` in the fields, and is number `place` of those at `packed`.
fn elements_of(
    fields: &Fields,
    index: usize,
    packed: *const u8,
    place: usize,
) -> impl Iterator<Item = ElementPlaces> {
    let size = fields.size as usize;
    let stride = fields.stride as usize;
    (0..fields.count as usize).map(move |field| ElementPlaces {
        in_field: behind(fields.addresses[field]).wrapping_add(index * size),
        packed: behind(packed).wrapping_add((place * stride + field) * size),
    })
}

/// # Safety
/// The fields, the indices, and each face's count and packed cells are valid, and nothing else is using them.
unsafe fn copy_faces(all: &Faces) {
    let size = all.fields.size as usize;
    for face in all.faces.iter().take_while(|face| face.cells > 0) {
        // Cells are packed for the next meeting, and unpacked from the last.
        // SAFETY: the caller keeps the face's count, if it has one.
        let parity = match unsafe { behind(face.meetings).as_ref() } {
            Some(&met) => (met as usize + usize::from(all.packs)) % 2,
            None => 0,
        };
        let start = face.packed.wrapping_add(parity * all.half);
        for (place, cell) in (face.first..face.first + face.cells).enumerate() {
            let mut index = cell;
            if !all.indices.is_null() {
                // SAFETY: the caller keeps the indices, which have an entry for each of the face's cells.
                index = unsafe { *behind(all.indices).add(cell) };
            }
            for ElementPlaces { in_field, packed } in elements_of(&all.fields, index, start, place)
            {
                let (src, dst) = if all.packs { (in_field, packed) } else { (packed, in_field) };
                // SAFETY: the caller keeps the fields and the packed cells, in which the two places lie.
                unsafe { src.copy_to(dst, size) };
            }
        }
    }
}

/// # Safety
/// The fields, the three lists and the packed cells are valid, and nothing else is using them.
unsafe fn accumulate(all: &Accumulation) {
    let reduction = meeting::reduction_of(all.element, all.op);
    let size = all.fields.size as usize;
    // SAFETY: the caller keeps the lists, and only entries that the argument promises are read.
    let entry = |list: *const usize, index: usize| unsafe { *behind(list).add(index) };
    for owner in 0..all.count {
        let index = entry(all.owners, owner);
        for ghost in entry(all.starts, owner)..entry(all.starts, owner + 1) {
            let place = entry(all.ghosts, ghost);
            for ElementPlaces { in_field, packed } in
                elements_of(&all.fields, index, all.packed, place)
            {
                let operands = [in_field.cast_const(), packed];
                // SAFETY: the caller keeps the fields and the packed cells, in which the two places lie.
                unsafe {
                    fold(reduction, operands.len(), &operands, in_field, size, Stores::Cached);
                }
            }
        }
    }
}

/// The blocks of so many `bytes` whose fold is the result for the destination at `index`.
fn operands_of(
    sources: &[*const u8],
    results: Results,
    index: usize,
    bytes: usize,
) -> Cow<'_, [*const u8]> {
    match results {
        Results::Same => sources.into(),
        Results::Prefixes => sources[..=index].into(),
        Results::Blocks => {
            sources.iter().map(|source| source.wrapping_add(index * bytes)).collect()
        }
    }
}

/// The offset of the word of a `copy` that has this `number`, in the array with those `strides`.
fn offset_of(copy: &StridedCopy, mut number: usize, strides: [usize; 5]) -> usize {
    let mut offset = 0;
    for (len, stride) in copy.lens.into_iter().zip(strides).rev() {
        offset += number % len * stride;
        number /= len;
    }
    offset
}

/// # Safety
/// The words of all copies can be read and written.
unsafe fn copy_strided(all: &StridedCopies) {
    for copy in all.copies.iter().take_while(|copy| copy.words() > 0) {
        let word = copy.word as usize;
        for number in 0..copy.words() {
            let src = copy.src.wrapping_add(offset_of(copy, number, copy.src_strides));
            let dst = copy.dst.wrapping_add(offset_of(copy, number, copy.dst_strides));
            assert!((src.addr() | dst.addr()).is_multiple_of(word), "a word is not aligned");
            // SAFETY: the caller vouches for this word at both ends.
            unsafe { behind(src).copy_to_nonoverlapping(behind(dst), word) };
        }
    }
}
