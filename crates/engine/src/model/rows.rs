//! Whether the rows of arrays line up, in the calls that cut arrays into parts and join those.
//!
//! Parts lie along the slowest axis, so arrays may differ in that one. The others are the *inner* axes. Two arrays *line
//! up* if their inner axes are equal, from the fastest on, for as many as both have: (2, 5) lines up with (6, 5) and with
//! (3, 2, 5). An array with one axis or no elements has no rows, and lines up with any.

use allcomm_types::plan::Span;
use allcomm_types::{Error, ErrorKind, Layout, Order, Result};
use bytemuck::{Pod, Zeroable};

use super::buffer::{Place, Raw};
use super::call::digest;

/// The most axes that a [`Sketch`] holds. Arrays with more pass only if all have the same [`key`].
const MOST_AXES: usize = 16;

/// The bit of a [`key`] that is set for Fortran order.
const FORTRAN: u32 = 1 << 31;

const ADVICE: &str = "arrays that are cut or joined may differ only in their slowest axis; to ignore \
                      their shapes, pass them flat";

#[inline]
pub(crate) fn has_rows(raw: &Raw) -> bool {
    raw.shape.len() > 1 && raw.len > 0
}

fn row_length(shape: &[usize], order: Order) -> usize {
    if order == Order::C { shape[shape.len() - 1] } else { shape[0] }
}

/// Whether arrays of these shapes line up, if both are read in that `order`.
#[inline]
pub(crate) fn shapes_line_up<T: PartialEq>(first: &[T], second: &[T], order: Order) -> bool {
    let inner = first.len().min(second.len()).saturating_sub(1);
    match order {
        Order::C => first[first.len() - inner..] == second[second.len() - inner..],
        Order::Fortran => first[..inner] == second[..inner],
    }
}

/// Checks one rank's arrays in a call that moves parts of `count` elements. Both have rows, and if the order of both
/// matters, it is the same.
pub(crate) fn check_equal_parts(src: &Raw, dst: &Raw, count: usize) -> Result<()> {
    let Some(order) = [src, dst].iter().find(|raw| raw.order_matters()).map(|raw| raw.order) else {
        return Ok(());
    };
    let src_row = row_length(src.shape, order);
    let dst_row = row_length(dst.shape, order);
    // A part that is exactly one row of an array has been flattened on purpose.
    if src_row == count || dst_row == count {
        return Ok(());
    }
    if !shapes_line_up(src.shape, dst.shape, order) {
        return Err(Error::invalid(format!(
            "the source has shape {:?} and the destination {:?}, whose rows don't line up in {order} \
             order; {ADVICE}",
            src.shape, dst.shape
        )));
    }
    if !count.is_multiple_of(src_row) {
        return Err(Error::invalid(format!(
            "each rank's part has {count} elements, which would cut the rows of {src_row} in shape \
             {:?}; to ignore the shapes, pass the arrays flat",
            src.shape
        )));
    }
    Ok(())
}

/// Checks that the `parts` of the buffer with that `name` are whole rows of elements of that `size`.
pub(crate) fn check_whole_rows(name: &str, raw: &Raw, parts: &[Span], size: usize) -> Result<()> {
    if !raw.order_matters() {
        return Ok(());
    }
    let row = row_length(raw.shape, raw.order);
    let is_whole = |bytes: usize| bytes.is_multiple_of(row * size);
    match parts.iter().position(|part| part.len > 0 && !(is_whole(part.at) && is_whole(part.len))) {
        None => Ok(()),
        Some(rank) => Err(Error::invalid(format!(
            "part {rank} of the {name}, of {} elements from {} on, would cut its rows of {row}; \
             count elements and not rows, or to ignore the shapes, pass the arrays flat",
            parts[rank].len / size,
            parts[rank].at / size
        ))),
    }
}

/// Stands for the order and the inner axes of an array that has rows.
fn key(raw: &Raw) -> u32 {
    match raw.order {
        Order::C => digest(&raw.shape[1..]) as u32 & !FORTRAN,
        Order::Fortran => digest(&raw.shape[..raw.shape.len() - 1]) as u32 | FORTRAN,
    }
}

/// The greatest [`key`] of some arrays and the complement of the least, or zeros if none has rows. The ranks take the
/// greatest of each word, and so find out in passing whether all their arrays are alike.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct KeyRange(pub [u32; 2]);

impl KeyRange {
    pub fn of(arrays: &[Option<Raw>]) -> Self {
        let keys = arrays.iter().flatten().filter(|raw| has_rows(raw)).map(key);
        keys.map(|key| Self([key, !key])).fold(Self::zeroed(), Self::join)
    }

    /// That of the arrays of both.
    pub fn join(self, other: Self) -> Self {
        Self([self.0[0].max(other.0[0]), self.0[1].max(other.0[1])])
    }

    /// Whether all arrays have one key, and so line up.
    pub fn is_one_key(self) -> bool {
        self.0[0] <= !self.0[1]
    }

    pub fn has_both_orders(self) -> bool {
        self.0[0] & self.0[1] & FORTRAN != 0
    }
}

/// An array's shape and order, as other ranks get them. It is all zeros for an array with no rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Sketch {
    shape: [usize; MOST_AXES],
    axes: usize,
    is_fortran: usize,
    is_order_guessed: usize,
}

impl Sketch {
    pub fn of(raw: Option<Raw>) -> Self {
        let mut sketch = Self::zeroed();
        if let Some(raw) = raw.filter(has_rows) {
            let kept = raw.shape.len().min(MOST_AXES);
            sketch.shape[..kept].copy_from_slice(&raw.shape[..kept]);
            sketch.axes = raw.shape.len();
            sketch.is_fortran = usize::from(raw.order == Order::Fortran);
            sketch.is_order_guessed = usize::from(raw.is_order_guessed);
        }
        sketch
    }

    /// An array that has only the shape and the order, if it has rows.
    fn raw(&self) -> Option<Raw<'_>> {
        let shape = &self.shape[..self.axes.min(MOST_AXES)];
        let raw = Raw {
            shape,
            order: if self.is_fortran == 0 { Order::C } else { Order::Fortran },
            is_order_guessed: self.is_order_guessed != 0,
            ..Raw::flat(std::ptr::null::<u8>(), shape.iter().product(), Place::Host)
        };
        Some(raw).filter(has_rows)
    }
}

/// An array that has rows, and the rank that passed it.
struct Passed<'a> {
    rank: usize,
    raw: Raw<'a>,
}

fn mismatch(first: &Passed, second: &Passed, advice: &str) -> Error {
    let [ours, theirs] = [first, second].map(|it| Layout::new(it.raw.shape, it.raw.order));
    let message = format!(
        "rank {} passed {ours}, rank {} passed {theirs}; {advice}",
        first.rank, second.rank
    );
    let blamed = std::collections::BTreeSet::from([first.rank, second.rank]);
    Error::new(ErrorKind::Mismatch, message).blaming(blamed)
}

/// Compares each rank's source and destination with all others, where their keys differ.
///
/// Destinations must line up only if some source has rows, since flat data can be dealt out to blocks of any shapes.
pub(crate) fn compare(sketches: &[[Sketch; 2]]) -> Result<()> {
    let mut arrays = Vec::new();
    for (rank, pair) in sketches.iter().enumerate() {
        if let Some(sketch) = pair.iter().find(|sketch| sketch.axes > MOST_AXES) {
            let message = format!(
                "the ranks' arrays differ in order or in more than their slowest axis, which is \
                 refused past {MOST_AXES} axes, and rank {rank} passed {}; pass them flat",
                sketch.axes
            );
            return Err(Error::new(ErrorKind::Mismatch, message).blaming([rank]));
        }
        arrays.extend(pair.iter().filter_map(Sketch::raw).map(|raw| Passed { rank, raw }));
    }
    let orders = possible_orders(&arrays)?;
    if sketches.iter().all(|[source, _]| source.axes == 0) {
        return Ok(());
    }
    // Arrays that line up with one that has the most axes line up with each other.
    let reference = arrays.iter().rev().max_by_key(|it| it.raw.shape.len()).expect("one has rows");
    let misfit =
        |order| arrays.iter().find(|it| !shapes_line_up(reference.raw.shape, it.raw.shape, order));
    if orders.iter().any(|&order| misfit(order).is_none()) {
        return Ok(());
    }
    let misfit = misfit(orders[0]).expect("they line up in no order");
    Err(mismatch(reference, misfit, &format!("their rows don't line up: {ADVICE}")))
}

/// The orders in which all the `arrays` may be read. One with a single long axis is the same in both, so it gives way to
/// any other.
fn possible_orders(arrays: &[Passed]) -> Result<&'static [Order]> {
    let first_in_each = |counts: fn(&Raw) -> bool| {
        [Order::C, Order::Fortran]
            .map(|order| arrays.iter().find(|it| it.raw.order == order && counts(&it.raw)))
    };
    let witnesses = match first_in_each(|raw| raw.order_matters()) {
        [Some(c), Some(fortran)] => {
            let advice = "all ranks must pass C order, or all Fortran order";
            return Err(mismatch(c, fortran, advice));
        }
        [None, None] => first_in_each(|raw| !raw.is_order_guessed),
        one => one,
    };
    Ok(match witnesses {
        [Some(_), None] => &[Order::C],
        [None, Some(_)] => &[Order::Fortran],
        _ => &[Order::C, Order::Fortran],
    })
}
