//! Where the bytes of an MPI type are.

use std::ffi::c_int;

use allcomm_device::driver::Rows;
use mpi::ffi::{self, MPI_Datatype};

// From `handles.c`.
unsafe extern "C" {
    #[link_name = "allcomm_combiner"]
    safe fn combiner_of(mpis: c_int) -> Combiner;
    #[link_name = "allcomm_order_c"]
    safe static ORDER_C: c_int;
    /// By block, cyclic, and the default argument.
    #[link_name = "allcomm_distributions"]
    safe static DISTRIBUTIONS: [c_int; 3];
}

/// How a type was made.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[allow(dead_code, reason = "C makes the values")]
enum Combiner {
    Predefined,
    /// A duplicate, perhaps resized.
    Same,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
}

#[derive(Clone, Copy)]
pub struct Measure {
    /// The bytes of data in an element.
    pub size: usize,
    /// From one element to the next.
    pub extent: isize,
    /// It is known to be predefined, and to have no gaps.
    pub is_plain: bool,
}

impl Measure {
    pub const BYTE: Self = Self::plain(1);

    #[inline]
    pub const fn plain(size: usize) -> Self {
        Self { size, extent: size as isize, is_plain: true }
    }

    /// # Safety
    /// The handle is null or live.
    pub unsafe fn of(datatype: MPI_Datatype) -> Option<Self> {
        let [mut size, mut lower, mut extent] = [0; 3];
        // SAFETY: the caller's promise, and every output can be written.
        unsafe {
            let is_known = datatype != ffi::RSMPI_DATATYPE_NULL
                && datatype.0 as usize != 0
                && ffi::PMPI_Type_size_x(datatype, &mut size) == 0
                && ffi::PMPI_Type_get_extent_x(datatype, &mut lower, &mut extent) == 0;
            let size = usize::try_from(size).ok().filter(|_| is_known)?;
            let is_plain = size == extent as usize && envelope(datatype).0 == Combiner::Predefined;
            Some(Self { size, extent: extent as isize, is_plain })
        }
    }
}

/// The data of some elements in the order that MPI sends it: rows, each with the offset of its first.
#[derive(Default)]
pub struct Layout(Vec<(isize, Rows)>);

impl Layout {
    /// # Safety
    /// The type is live.
    pub unsafe fn of(datatype: MPI_Datatype, count: usize) -> Self {
        let mut all = Self::default();
        if count > 0 {
            // SAFETY: the caller's promise.
            let (one, extent) = unsafe { decode(datatype) };
            all.repeat(&one, 0, count as isize, extent);
        }
        all
    }

    /// The offset of its data, if that is one run.
    pub fn as_run(&self) -> Option<isize> {
        if let [(at, Rows { count: 1, .. })] = self.0[..] { Some(at) } else { None }
    }

    /// The rows that hold the first so many `bytes`.
    pub fn first(&self, mut bytes: usize) -> impl Iterator<Item = (isize, Rows)> {
        let cut = move |&(at, rows): &(isize, Rows)| {
            let count = rows.count.min(bytes / rows.bytes);
            let rest = if count < rows.count { bytes % rows.bytes } else { 0 };
            bytes -= count * rows.bytes + rest;
            [
                (at, Rows { count, ..rows }),
                (at + count as isize * rows.stride, Rows { bytes: rest, count: 1, ..rows }),
            ]
        };
        self.0.iter().flat_map(cut).filter(|(_, rows)| rows.count > 0 && rows.bytes > 0)
    }

    fn push(&mut self, at: isize, mut rows: Rows) {
        if rows.stride == rows.bytes as isize {
            rows = Rows { bytes: rows.bytes * rows.count, stride: 0, count: 1 };
        }
        match self.0.last_mut().filter(|_| rows.count == 1) {
            _ if rows.bytes == 0 || rows.count == 0 => {}
            Some((first, last)) if last.count == 1 && *first + last.bytes as isize == at => {
                last.bytes += rows.bytes;
            }
            Some((first, last)) if last.count == 1 && last.bytes == rows.bytes => {
                (last.stride, last.count) = (at - *first, 2);
            }
            Some((first, last))
                if last.bytes == rows.bytes && *first + last.stride * last.count as isize == at =>
            {
                last.count += 1;
            }
            _ => self.0.push((at, rows)),
        }
    }

    /// Appends `count` copies of `item`, from `at` on and `stride` apart.
    fn repeat(&mut self, item: &Self, at: isize, count: isize, stride: isize) {
        match item.0[..] {
            [(first, rows)] if rows.count == 1 => {
                self.push(at + first, Rows { stride, count: count as usize, ..rows });
            }
            [(first, rows)] if rows.stride * rows.count as isize == stride => {
                self.push(at + first, Rows { count: rows.count * count as usize, ..rows });
            }
            _ => (0..count).for_each(|copy| {
                item.0
                    .iter()
                    .for_each(|&(first, rows)| self.push(at + copy * stride + first, rows));
            }),
        }
    }

    /// A part of an array, whose `axes` each have a length and the runs that are taken along it, the slowest first.
    fn of_array(
        (item, extent): (Self, isize),
        axes: impl DoubleEndedIterator<Item = (isize, Vec<[isize; 2]>)>,
    ) -> Self {
        let widen = |(item, stride): (Self, isize), (len, runs): (isize, Vec<[isize; 2]>)| {
            let mut wider = Self::default();
            runs.into_iter()
                .for_each(|[start, count]| wider.repeat(&item, start * stride, count, stride));
            (wider, stride * len)
        };
        axes.rev().fold((item, extent), widen).0
    }
}

/// How a type was made, and from how many integers, addresses, large counts and types.
unsafe fn envelope(datatype: MPI_Datatype) -> (Combiner, [usize; 4]) {
    let [mut ints, mut addresses, mut types] = [0; 3];
    let mut combiner = 0;
    let large = &mut 0i64;
    // SAFETY: the callers pass a live type, and every output can be written.
    unsafe {
        // The older form refuses a type that was made with large counts.
        #[cfg(large_counts)]
        ffi::PMPI_Type_get_envelope_c(
            datatype,
            &mut ints,
            &mut addresses,
            large,
            &mut types,
            &mut combiner,
        );
        #[cfg(not(large_counts))]
        ffi::PMPI_Type_get_envelope(datatype, &mut ints, &mut addresses, &mut types, &mut combiner);
    }
    (combiner_of(combiner), [ints as usize, addresses as usize, *large as usize, types as usize])
}

/// The arguments that made a type: the numbers in the order of its constructor's, and the types, which are to be freed.
unsafe fn contents(
    datatype: MPI_Datatype,
    combiner: Combiner,
    [a, b, c, d]: [usize; 4],
) -> (Vec<isize>, Vec<MPI_Datatype>) {
    let mut ints = vec![0 as c_int; a];
    let mut addresses = vec![0; b];
    let large = &mut vec![0i64; c];
    let mut types = vec![datatype; d];
    let int = ints.as_mut_ptr();
    let address = addresses.as_mut_ptr();
    let kind = types.as_mut_ptr();
    // SAFETY: the callers pass a live derived type, and each list is as long as its envelope says.
    unsafe {
        #[cfg(large_counts)]
        ffi::PMPI_Type_get_contents_c(
            datatype,
            a as _,
            b as _,
            c as _,
            d as _,
            int,
            address,
            large.as_mut_ptr(),
            kind,
        );
        #[cfg(not(large_counts))]
        ffi::PMPI_Type_get_contents(datatype, a as _, b as _, d as _, int, address, kind);
    }
    let mut numbers = Vec::from_iter(ints.iter().map(|&it| it as isize));
    #[allow(clippy::unnecessary_cast, reason = "MPICH's `MPI_Aint` is a `long`")]
    numbers.extend(addresses.iter().map(|&it| it as isize));
    let at = match combiner {
        Combiner::Subarray => 1,
        Combiner::Darray => 3,
        _ => numbers.len(),
    };
    numbers.splice(at..at, large.iter().map(|&it| it as isize));
    (numbers, types)
}

/// One element of a live type, and its extent.
unsafe fn decode(datatype: MPI_Datatype) -> (Layout, isize) {
    use Combiner::*;
    // SAFETY: the callers pass a live type.
    let (Measure { size, extent, .. }, (combiner, lengths)) =
        unsafe { (Measure::of(datatype).expect("it is live"), envelope(datatype)) };
    let mut layout = Layout::default();
    if combiner == Predefined {
        // Only a pair of a short and an int has a gap inside it.
        let runs = if size == 6 { [(0, 2), (4, 4)] } else { [(0, size), (0, 0)] };
        runs.into_iter()
            .for_each(|(at, bytes)| layout.push(at, Rows { bytes, stride: 0, count: 1 }));
        return (layout, extent);
    }
    // SAFETY: the type is derived, and each of those in it is live until it is freed here, once.
    let (n, mut items): (_, Vec<_>) = unsafe {
        let (numbers, types) = contents(datatype, combiner, lengths);
        let decode_and_free = |mut inner| {
            let decoded = decode(inner);
            (envelope(inner).0 != Predefined).then(|| ffi::PMPI_Type_free(&mut inner));
            decoded
        };
        (numbers, types.into_iter().map(decode_and_free).collect())
    };
    let count = n.first().map_or(0, |&count| count as usize);
    let in_order = |axes: usize, order: isize| {
        (0..axes).map(move |axis| if order == ORDER_C as isize { axis } else { axes - 1 - axis })
    };
    match combiner {
        Predefined => unreachable!("it has no contents"),
        Same => layout = items.remove(0).0,
        Contiguous => layout.repeat(&items[0].0, 0, n[0], items[0].1),
        Vector | Hvector => {
            let mut block = Layout::default();
            block.repeat(&items[0].0, 0, n[1], items[0].1);
            layout.repeat(&block, 0, n[0], n[2] * if combiner == Vector { items[0].1 } else { 1 });
        }
        Indexed | Hindexed | IndexedBlock | HindexedBlock | Struct => {
            let (lengths, offsets) = n[1..].split_at(n.len() - 1 - count);
            for (index, offset) in offsets.iter().enumerate() {
                let (item, extent) = &items[index % items.len()];
                let len = lengths[index % lengths.len()];
                let unit = if matches!(combiner, Indexed | IndexedBlock) { *extent } else { 1 };
                layout.repeat(item, offset * unit, len, *extent);
            }
        }
        Subarray => {
            let of = |list: usize, axis: usize| n[1 + list * count + axis];
            let axes = in_order(count, of(3, 0))
                .map(|axis| (of(0, axis), vec![[of(2, axis), of(1, axis)]]));
            layout = Layout::of_array(items.remove(0), axes);
        }
        Darray => {
            let axes = n[2] as usize;
            let [by_block, cyclic, default] = DISTRIBUTIONS.map(|it| it as isize);
            let of = |list: usize, axis: usize| n[3 + list * axes + axis];
            let along = |axis: usize| {
                let [len, distribution, argument, ranks] = [0, 1, 2, 3].map(|list| of(list, axis));
                let place =
                    n[1] / (axis + 1..axes).map(|later| of(3, later)).product::<isize>() % ranks;
                let block = match distribution {
                    _ if argument != default && [by_block, cyclic].contains(&distribution) => {
                        argument
                    }
                    _ if distribution == cyclic => 1,
                    _ => (len + ranks - 1) / ranks,
                };
                let starts = (place * block..len).step_by((ranks * block).max(1) as usize);
                (len, starts.map(|start| [start, block.min(len - start)]).collect())
            };
            layout = Layout::of_array(items.remove(0), in_order(axes, of(4, 0)).map(along));
        }
    }
    (layout, extent)
}
