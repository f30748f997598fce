//! Finds where the data of an MPI type are, by following the constructors that made it.

use std::ffi::{c_int, c_short};

use mpi::ffi::{self, MPI_Datatype};

use crate::datatypes::{Combiner, Contents, Measure, TypeEnvelope};
use crate::type_map::{RowsAt, TypeMap};

// `handles.c` defines these.
unsafe extern "C" {
    #[link_name = "allcomm_order_c"]
    safe static ORDER_C: c_int;
    #[link_name = "allcomm_distribute_block"]
    safe static DISTRIBUTE_BLOCK: c_int;
    #[link_name = "allcomm_distribute_cyclic"]
    safe static DISTRIBUTE_CYCLIC: c_int;
    #[link_name = "allcomm_default_argument"]
    safe static DEFAULT_ARGUMENT: c_int;
}

/// A way to describe runs of bytes in order. The default has none.
pub trait Runs: Default {
    /// Appends a run of so many `bytes`.
    fn push_run(&mut self, at: usize, bytes: usize);

    /// Appends `count` copies of `item`, from `at` on and `stride` apart.
    fn repeat(&mut self, item: &Self, at: isize, count: isize, stride: isize);
}

impl Runs for TypeMap {
    fn push_run(&mut self, at: usize, bytes: usize) {
        self.push(RowsAt::run(at as isize, bytes));
    }

    fn repeat(&mut self, item: &Self, at: isize, count: isize, stride: isize) {
        TypeMap::repeat(self, item, at, count, stride);
    }
}

/// One element of a type.
#[derive(Clone, Copy)]
pub struct Element<M> {
    pub map: M,
    pub extent: isize,
}

/// Returns the map of `count` elements of `datatype`.
///
/// # Safety
/// The type is live, unless `count` is 0.
pub unsafe fn type_map(datatype: MPI_Datatype, count: usize) -> TypeMap {
    if count == 0 {
        return TypeMap::default();
    }
    // SAFETY: the caller's type is live, since there are elements.
    unsafe { decode::<TypeMap>(datatype) }.contiguous(count as isize)
}

impl<M: Runs> Element<M> {
    /// Returns the map of `count` elements, one after the other.
    fn contiguous(&self, count: isize) -> M {
        let mut map = M::default();
        map.repeat(&self.map, 0, count, self.extent);
        map
    }
}

/// Returns one element of `datatype`.
///
/// # Safety
/// The type is live.
pub unsafe fn decode<M: Runs>(datatype: MPI_Datatype) -> Element<M> {
    // SAFETY: the caller's type is live.
    let Measure { size, extent, .. } = unsafe { Measure::of(datatype) }.expect("it is live");
    // SAFETY: the caller's type is live.
    let envelope = unsafe { TypeEnvelope::of(datatype) };
    if envelope.is_predefined() {
        return Element { map: predefined(size), extent };
    }
    // SAFETY: the caller's type is live, derived, and has this envelope.
    let Contents { numbers, types } = unsafe { envelope.contents(datatype) };
    let mut items = Vec::with_capacity(types.len());
    for mut inner in types {
        // SAFETY: MPI gives live types, and each derived one is ours to free, once.
        unsafe {
            items.push(decode::<M>(inner));
            if !TypeEnvelope::of(inner).is_predefined() {
                ffi::PMPI_Type_free(&mut inner);
            }
        }
    }
    let map = match envelope.combiner {
        Combiner::Predefined => unreachable!("it has no contents"),
        Combiner::Same => items.remove(0).map,
        Combiner::Contiguous => items[0].contiguous(numbers[0]),
        Combiner::Vector => vector(&items[0], &numbers, Unit::Extents),
        Combiner::Hvector => vector(&items[0], &numbers, Unit::Bytes),
        Combiner::Indexed | Combiner::IndexedBlock => indexed(&items, &numbers, Unit::Extents),
        Combiner::Hindexed | Combiner::HindexedBlock | Combiner::Struct => {
            indexed(&items, &numbers, Unit::Bytes)
        }
        Combiner::Subarray => subarray(items.remove(0), &numbers),
        Combiner::Darray => darray(items.remove(0), &numbers),
    };
    Element { map, extent }
}

/// Returns the map of a predefined type of `size` bytes. Only `MPI_SHORT_INT` has a gap inside it.
fn predefined<M: Runs>(size: usize) -> M {
    let mut map = M::default();
    if size == size_of::<c_short>() + size_of::<c_int>() {
        map.push_run(0, size_of::<c_short>());
        map.push_run(align_of::<c_int>(), size_of::<c_int>());
    } else {
        map.push_run(0, size);
    }
    map
}

/// What a constructor's strides and offsets count.
#[derive(Clone, Copy)]
enum Unit {
    Bytes,
    Extents,
}

impl Unit {
    fn bytes<M>(self, item: &Element<M>) -> isize {
        match self {
            Self::Bytes => 1,
            Self::Extents => item.extent,
        }
    }
}

fn vector<M: Runs>(item: &Element<M>, numbers: &[isize], unit: Unit) -> M {
    let &[count, block_len, stride] = numbers else { unreachable!("a vector has three numbers") };
    let mut map = M::default();
    map.repeat(&item.contiguous(block_len), 0, count, stride * unit.bytes(item));
    map
}

/// The `numbers` are a count of blocks, their lengths, and their offsets. There is one length for all
/// blocks or one for each, and the same holds for the `items`.
fn indexed<M: Runs>(items: &[Element<M>], numbers: &[isize], unit: Unit) -> M {
    let (&count, lists) = numbers.split_first().expect("it has a count");
    let (lengths, offsets) = lists.split_at(lists.len() - count as usize);
    let mut map = M::default();
    for (index, offset) in offsets.iter().enumerate() {
        let item = &items[index % items.len()];
        let len = lengths[index % lengths.len()];
        map.repeat(&item.map, offset * unit.bytes(item), len, item.extent);
    }
    map
}

/// The indices that a type takes along one axis of an array.
struct Axis {
    len: isize,
    taken: Vec<Stretch>,
}

/// Neighbouring indices along an axis.
struct Stretch {
    start: isize,
    count: isize,
}

/// The `numbers` are the count of axes, the array's lengths, the part's lengths, its starts, and the order.
fn subarray<M: Runs>(item: Element<M>, numbers: &[isize]) -> M {
    let axes = numbers[0] as usize;
    let (lengths, rest) = numbers[1..].split_at(axes);
    let (counts, rest) = rest.split_at(axes);
    let (starts, order) = rest.split_at(axes);
    let along = |axis: usize| Axis {
        len: lengths[axis],
        taken: vec![Stretch { start: starts[axis], count: counts[axis] }],
    };
    part_of_array(item, (0..axes).map(along).collect(), order[0])
}

/// The `numbers` are the count of ranks, this rank and the count of axes. Then come the array's lengths,
/// each axis's distribution, its argument and its count of ranks, and last the order.
fn darray<M: Runs>(item: Element<M>, numbers: &[isize]) -> M {
    let &[_ranks, rank, axes, ref lists @ ..] = numbers else { unreachable!("it has those three") };
    let axes = axes as usize;
    let (lengths, rest) = lists.split_at(axes);
    let (distributions, rest) = rest.split_at(axes);
    let (arguments, rest) = rest.split_at(axes);
    let (grid, order) = rest.split_at(axes);
    let along = |axis: usize| {
        let len = lengths[axis];
        let ranks = grid[axis];
        // The ranks are in C order, whatever the array's.
        let coordinate = rank / grid[axis + 1..].iter().product::<isize>() % ranks;
        let is_cyclic = distributions[axis] == DISTRIBUTE_CYCLIC as isize;
        let is_distributed = is_cyclic || distributions[axis] == DISTRIBUTE_BLOCK as isize;
        let block = if is_distributed && arguments[axis] != DEFAULT_ARGUMENT as isize {
            arguments[axis]
        } else if is_cyclic {
            1
        } else {
            (len + ranks - 1) / ranks
        };
        let starts = (coordinate * block..len).step_by((ranks * block).max(1) as usize);
        let taken = starts.map(|start| Stretch { start, count: block.min(len - start) }).collect();
        Axis { len, taken }
    };
    part_of_array(item, (0..axes).map(along).collect(), order[0])
}

/// Returns the map of what is taken along all `axes` of an array of `item`s, which is in MPI's `order`.
fn part_of_array<M: Runs>(item: Element<M>, mut axes: Vec<Axis>, order: isize) -> M {
    // The fastest axis comes first.
    if order == ORDER_C as isize {
        axes.reverse();
    }
    let mut map = item.map;
    let mut stride = item.extent;
    for axis in axes {
        let mut wider = M::default();
        for Stretch { start, count } in axis.taken {
            wider.repeat(&map, start * stride, count, stride);
        }
        map = wider;
        stride *= axis.len;
    }
    map
}
