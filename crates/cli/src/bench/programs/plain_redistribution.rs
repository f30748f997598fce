//! Moving a 3-D array from the blocks that the ranks have to those that they want, over plain MPI, in each of the ways that
//! programs use.
//!
//! A *piece* is what one rank sends to another. It travels in the order of axes of its source. In every way a rank copies its
//! own piece by hand. Return codes are not read, because an error on a part of `MPI_COMM_WORLD` ends the job.

use std::array::from_fn;
use std::ffi::c_int;
use std::ops::Range;

use mpi::datatype::{UncommittedUserDatatype, UserDatatype};
use mpi::ffi::{self, MPI_Datatype, MPI_Request};
use mpi::raw::AsRaw;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence};

/// A transposing copy works in squares with this many cells along each edge. More rows than that can push each other out of the
/// first-level cache, if they lie a power of two apart.
const TILE: usize = 8;

/// A way to move the pieces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// Loops pack the pieces for an `MPI_Alltoallv`, and unpack them. Pieces that lie packed already are left where they are.
    Packed,
    /// The same with a message for each piece, which leaves once it is packed, and is unpacked once it has come.
    Messages,
    /// An `MPI_Alltoallw` takes the pieces from array to array, as derived types.
    Types,
    /// An `MPI_Alltoallw` packs the pieces, and loops unpack them. They reorder the axes faster than a type does.
    Mixed,
}

pub const WAYS: [Way; 4] = [Way::Packed, Way::Messages, Way::Types, Way::Mixed];

/// A box of the global array, given by a range along each axis.
pub type Cells = [Range<usize>; 3];

/// A box of cells, and how it lies in an array.
#[derive(Clone)]
pub struct Block {
    pub cells: Cells,
    /// The axes as they lie in memory, from the slowest.
    pub order: [usize; 3],
    /// The array has this many more cells on both sides of each axis.
    pub ghosts: usize,
}

impl Block {
    pub fn new(cells: Cells, order: [usize; 3]) -> Self {
        Self { cells, order, ghosts: 0 }
    }

    fn shape(&self) -> [usize; 3] {
        from_fn(|axis| self.cells[axis].len() + 2 * self.ghosts)
    }

    /// Returns the length of the array.
    pub fn array_len(&self) -> usize {
        self.shape().iter().product()
    }

    fn strides(&self) -> [usize; 3] {
        let shape = self.shape();
        let [slow, middle, fast] = self.order;
        let mut strides = [1; 3];
        strides[middle] = shape[fast];
        strides[slow] = shape[middle] * shape[fast];
        strides
    }

    /// Returns the index in the array of the `cell` that has these global indices.
    pub fn index_of(&self, cell: [usize; 3]) -> usize {
        let strides = self.strides();
        (0..3).map(|axis| (cell[axis] - self.cells[axis].start + self.ghosts) * strides[axis]).sum()
    }
}

fn first_of(cells: &Cells) -> [usize; 3] {
    from_fn(|axis| cells[axis].start)
}

/// Returns the cells that are in both boxes, if there are any.
fn overlap(one: &Cells, other: &Cells) -> Option<Cells> {
    let cells: Cells =
        from_fn(|axis| one[axis].start.max(other[axis].start)..one[axis].end.min(other[axis].end));
    if cells.iter().any(Range::is_empty) { None } else { Some(cells) }
}

/// Copies the `cells` from `src`, which holds the block `from`, to `dst`, which holds the block `to`.
fn copy<T: Copy>(cells: &Cells, src: &[T], from: &Block, dst: &mut [T], to: &Block) {
    let src = &src[from.index_of(first_of(cells))..];
    let dst = &mut dst[to.index_of(first_of(cells))..];
    let src_strides = from.strides();
    let dst_strides = to.strides();
    let axis = |axis: usize| Axis {
        len: cells[axis].len(),
        src_stride: src_strides[axis],
        dst_stride: dst_strides[axis],
    };
    let fast = to.order[2];
    let is_transposed = from.order[2] != fast;
    let middle = if is_transposed { from.order[2] } else { to.order[1] };
    let planes = axis(3 - middle - fast);
    for plane in 0..planes.len {
        let src = &src[plane * planes.src_stride..];
        let dst = &mut dst[plane * planes.dst_stride..];
        if is_transposed {
            transpose_plane(src, dst, axis(middle), axis(fast));
        } else {
            copy_plane(src, dst, axis(middle), cells[fast].len());
        }
    }
}

/// One axis of a copy.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    src_stride: usize,
    dst_stride: usize,
}

fn copy_plane<T: Copy>(src: &[T], dst: &mut [T], rows: Axis, row_len: usize) {
    if rows.src_stride == row_len && rows.dst_stride == row_len {
        let len = rows.len * row_len;
        dst[..len].copy_from_slice(&src[..len]);
        return;
    }
    for row in 0..rows.len {
        let values = &src[row * rows.src_stride..][..row_len];
        dst[row * rows.dst_stride..][..row_len].copy_from_slice(values);
    }
}

/// The `rows` and `columns` are those of `dst`. In `src` a column's cells lie next to each other.
fn transpose_plane<T: Copy>(src: &[T], dst: &mut [T], rows: Axis, columns: Axis) {
    assert!((columns.len - 1) * columns.src_stride + rows.len <= src.len());
    for top in (0..rows.len).step_by(TILE) {
        for left in (0..columns.len).step_by(TILE) {
            let width = TILE.min(columns.len - left);
            for row in top..rows.len.min(top + TILE) {
                // SAFETY: the assertion above covers every row and column of the plane.
                let value =
                    |column| unsafe { *src.get_unchecked(column * columns.src_stride + row) };
                let cells = &mut dst[row * rows.dst_stride + left..][..width];
                // A constant length unrolls the loop.
                if let Some(whole) = cells.first_chunk_mut::<TILE>() {
                    *whole = from_fn(|index| value(left + index));
                } else {
                    for (cell, column) in cells.iter_mut().zip(left..) {
                        *cell = value(column);
                    }
                }
            }
        }
    }
}

fn int(count: usize) -> c_int {
    count.try_into().expect("MPI counts in 32 bits")
}

/// Returns the type of a `T`, which is made of doubles.
fn element_type<T>() -> UncommittedUserDatatype {
    const { assert!(size_of::<T>().is_multiple_of(size_of::<f64>())) };
    let doubles = int(size_of::<T>() / size_of::<f64>());
    UncommittedUserDatatype::contiguous(doubles, &f64::equivalent_datatype())
}

/// Returns the type of a `piece` of a `block`, whose array begins `offset` elements into a buffer.
fn piece_type<T>(piece: &Block, block: &Block, offset: usize) -> UserDatatype {
    let bytes = |elements: usize| (elements * size_of::<T>()) as mpi::Address;
    let mut datatype = element_type::<T>();
    for &axis in piece.order.iter().rev() {
        let count = int(piece.cells[axis].len());
        let stride = bytes(block.strides()[axis]);
        datatype = UncommittedUserDatatype::heterogeneous_vector(count, 1, stride, &datatype);
    }
    let first = bytes(offset + block.index_of(first_of(&piece.cells)));
    UserDatatype::heterogeneous_indexed_block(1, &[first], &datatype)
}

/// What this rank sends to one other, or receives from it.
struct Piece {
    /// The other rank, by its number in the line.
    peer: usize,
    /// Its cells, as they lie when they are packed.
    packed: Block,
    /// Their place in the side's buffer.
    range: Range<usize>,
    in_array: UserDatatype,
    in_buffer: UserDatatype,
}

/// All that this rank sends, or all that it receives. The lists for MPI have an entry for each rank of the line.
struct Side<T> {
    block: Block,
    pieces: Vec<Piece>,
    buffer: Vec<T>,
    /// Whether all pieces lie packed in the array itself. The `offsets` are then into the array, and else into the buffer.
    lies_packed: bool,
    counts: Vec<c_int>,
    offsets: Vec<c_int>,
    /// This is 1 for each rank that has a piece, and else 0.
    type_counts: Vec<c_int>,
    types_in_array: Vec<MPI_Datatype>,
    types_in_buffer: Vec<MPI_Datatype>,
}

impl<T: Copy + Default> Side<T> {
    /// The pieces are where the `block` overlaps the `others`, which are the blocks at the far end, and travel in this `order`.
    fn new(block: &Block, others: &[&Cells], rank: usize, order: [usize; 3]) -> Self {
        let ranks = others.len();
        let mut pieces = Vec::new();
        let mut len = 0;
        // Each rank begins with the next, so that they don't all turn to the same one.
        for peer in (1..ranks).map(|shift| (rank + shift) % ranks) {
            let Some(cells) = overlap(&block.cells, others[peer]) else { continue };
            let packed = Block::new(cells, order);
            let range = len..len + packed.array_len();
            len = range.end;
            let in_array = piece_type::<T>(&packed, block, 0);
            let in_buffer = piece_type::<T>(&packed, &packed, range.start);
            pieces.push(Piece { peer, packed, range, in_array, in_buffer });
        }
        let lies_packed = pieces.iter().all(|piece| piece.packed.strides() == block.strides());

        let mut counts = vec![0; ranks];
        let mut offsets = vec![0; ranks];
        let mut types_in_array = vec![f64::equivalent_datatype().as_raw(); ranks];
        let mut types_in_buffer = types_in_array.clone();
        for piece in &pieces {
            let in_array = block.index_of(first_of(&piece.packed.cells));
            counts[piece.peer] = int(piece.range.len());
            offsets[piece.peer] = int(if lies_packed { in_array } else { piece.range.start });
            types_in_array[piece.peer] = piece.in_array.as_raw();
            types_in_buffer[piece.peer] = piece.in_buffer.as_raw();
        }
        Self {
            block: block.clone(),
            pieces,
            buffer: vec![T::default(); len],
            lies_packed,
            type_counts: counts.iter().map(|&count| count.min(1)).collect(),
            counts,
            offsets,
            types_in_array,
            types_in_buffer,
        }
    }

    /// Returns the address from which the `offsets` count.
    fn base(&mut self, array: *mut T) -> *mut T {
        if self.lies_packed { array } else { self.buffer.as_mut_ptr() }
    }

    /// Copies the piece that has this `index` from the `array` to the buffer. It touches no other part of the buffer.
    fn pack(&mut self, index: usize, array: &[T]) {
        let Piece { packed, range, .. } = &self.pieces[index];
        copy(&packed.cells, array, &self.block, &mut self.buffer[range.clone()], packed);
    }

    /// The reverse of [`pack`](Self::pack).
    fn unpack(&self, index: usize, array: &mut [T]) {
        let Piece { packed, range, .. } = &self.pieces[index];
        copy(&packed.cells, &self.buffer[range.clone()], packed, array, &self.block);
    }

    fn unpack_all(&self, array: &mut [T]) {
        for index in 0..self.pieces.len() {
            self.unpack(index, array);
        }
    }
}

/// Returns every rank's `cells`.
fn all_gather(cells: &Cells) -> Vec<Cells> {
    let world = SimpleCommunicator::world();
    let own = cells.clone().map(|range| [range.start, range.end]);
    let mut all = vec![own; world.size() as usize];
    world.all_gather_into(own.as_flattened(), all.as_flattened_mut().as_flattened_mut());
    all.into_iter().map(|ends| ends.map(|[start, end]| start..end)).collect()
}

/// One rank's plan, for elements that are made of doubles.
pub struct PlainRedistribution<T> {
    /// The *line* is the ranks that trade with each other, such as a row or a column of pencils.
    line: SimpleCommunicator,
    element: UserDatatype,
    own_piece: Option<Cells>,
    sent: Side<T>,
    received: Side<T>,
    /// The displacements of an `MPI_Alltoallw`, whose types already say where the pieces are.
    zeros: Vec<c_int>,
    sends: Vec<MPI_Request>,
    receives: Vec<MPI_Request>,
}

impl<T: Copy + Default> PlainRedistribution<T> {
    /// All ranks call this together. Both sets of blocks must be cut along planes through the whole array.
    ///
    /// # Safety
    /// MPI must run until the plan is dropped. The blocks that the ranks have must not overlap, and must all have one order.
    pub unsafe fn new(have: &Block, want: &Block) -> Self {
        let world = SimpleCommunicator::world();
        let haves = all_gather(&have.cells);
        let wants = all_gather(&want.cells);
        // A line's ranks have the same cells along each axis on which no rank's cells change.
        let is_kept = |&axis: &usize| haves.iter().zip(&wants).all(|(a, b)| a[axis] == b[axis]);
        let kept = Vec::from_iter((0..3).filter(is_kept));
        let is_in_line = |&rank: &usize| kept.iter().all(|&a| haves[rank][a] == have.cells[a]);
        let members = Vec::from_iter((0..haves.len()).filter(is_in_line));
        let line = world.split_by_color(Color::with_value(int(members[0])));
        let line = line.expect("every rank has a colour");

        let rank = line.rank() as usize;
        let haves = Vec::from_iter(members.iter().map(|&member| &haves[member]));
        let wants = Vec::from_iter(members.iter().map(|&member| &wants[member]));
        let sent = Side::new(have, &wants, rank, have.order);
        let received = Side::new(want, &haves, rank, have.order);
        // SAFETY: the handle is a constant.
        let no_request = unsafe { ffi::RSMPI_REQUEST_NULL };
        Self {
            line,
            element: element_type::<T>().commit(),
            own_piece: overlap(&have.cells, &want.cells),
            zeros: vec![0; members.len()],
            sends: vec![no_request; sent.pieces.len()],
            receives: vec![no_request; received.pieces.len()],
            sent,
            received,
        }
    }

    /// All ranks call this together, in the same `way`.
    pub fn run(&mut self, src: &[T], dst: &mut [T], way: Way) {
        assert_eq!(src.len(), self.sent.block.array_len());
        assert_eq!(dst.len(), self.received.block.array_len());
        if let Some(cells) = &self.own_piece {
            copy(cells, src, &self.sent.block, dst, &self.received.block);
        }
        match way {
            Way::Packed => self.run_packed(src, dst),
            Way::Messages => self.run_by_messages(src, dst),
            Way::Types | Way::Mixed => self.run_by_types(src, dst, way),
        }
    }

    fn run_packed(&mut self, src: &[T], dst: &mut [T]) {
        let Self { sent, received, .. } = self;
        if !sent.lies_packed {
            for index in 0..sent.pieces.len() {
                sent.pack(index, src);
            }
        }
        // SAFETY: `run` has checked the arrays' lengths, so each count and offset lies within its base. MPI only reads `src`.
        unsafe {
            ffi::MPI_Alltoallv(
                sent.base(src.as_ptr().cast_mut()).cast(),
                sent.counts.as_ptr(),
                sent.offsets.as_ptr(),
                self.element.as_raw(),
                received.base(dst.as_mut_ptr()).cast(),
                received.counts.as_ptr(),
                received.offsets.as_ptr(),
                self.element.as_raw(),
                self.line.as_raw(),
            );
        }
        if !received.lies_packed {
            received.unpack_all(dst);
        }
    }

    fn run_by_messages(&mut self, src: &[T], dst: &mut [T]) {
        const TAG: c_int = 0;
        let Self { sent, received, sends, receives, .. } = self;
        let element = self.element.as_raw();
        let line = self.line.as_raw();
        let base = received.base(dst.as_mut_ptr());
        for (&Piece { peer, .. }, request) in received.pieces.iter().zip(receives.iter_mut()) {
            let first = base.wrapping_add(received.offsets[peer] as usize).cast();
            let count = received.counts[peer];
            // SAFETY: the piece lies within its base, and is not used until its request has been waited for below.
            unsafe { ffi::MPI_Irecv(first, count, element, int(peer), TAG, line, request) };
        }
        for (index, request) in sends.iter_mut().enumerate() {
            if !sent.lies_packed {
                sent.pack(index, src);
            }
            let peer = sent.pieces[index].peer;
            let base = sent.base(src.as_ptr().cast_mut());
            let first = base.wrapping_add(sent.offsets[peer] as usize).cast();
            // SAFETY: the piece lies within its base, and is not written until its request has been waited for below.
            unsafe {
                ffi::MPI_Isend(first, sent.counts[peer], element, int(peer), TAG, line, request)
            };
        }
        let count = int(receives.len());
        for _ in 0..count {
            let mut index = 0;
            // SAFETY: there are so many requests, and one at least is still live.
            unsafe {
                ffi::MPI_Waitany(count, receives.as_mut_ptr(), &mut index, ffi::RSMPI_STATUS_IGNORE)
            };
            if !received.lies_packed {
                received.unpack(index as usize, dst);
            }
        }
        // SAFETY: there are so many requests, and all are live.
        unsafe {
            ffi::MPI_Waitall(int(sends.len()), sends.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE)
        };
    }

    fn run_by_types(&mut self, src: &[T], dst: &mut [T], way: Way) {
        let Self { sent, received, zeros, .. } = self;
        let (base, types) = if way == Way::Mixed {
            (received.buffer.as_mut_ptr(), &received.types_in_buffer)
        } else {
            (dst.as_mut_ptr(), &received.types_in_array)
        };
        // SAFETY: `run` has checked the arrays' lengths, so each type lies within its array or buffer. The pieces own the types.
        unsafe {
            ffi::MPI_Alltoallw(
                src.as_ptr().cast(),
                sent.type_counts.as_ptr(),
                zeros.as_ptr(),
                sent.types_in_array.as_ptr(),
                base.cast(),
                received.type_counts.as_ptr(),
                zeros.as_ptr(),
                types.as_ptr(),
                self.line.as_raw(),
            );
        }
        if way == Way::Mixed {
            received.unpack_all(dst);
        }
    }
}
