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

/// The arrays of one rank that a call reads and writes.
#[derive(Clone, Copy, Default)]
pub(crate) struct UsedArrays<'a> {
    pub src: Option<Raw<'a>>,
    pub dst: Option<Raw<'a>>,
}

/// Whether the array has several axes, and any elements.
#[inline]
pub(crate) fn has_rows(raw: &Raw) -> bool {
    raw.shape.len() > 1 && raw.len > 0
}

/// The length of the fastest axis.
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
    let order = if src.order_matters() {
        src.order
    } else if dst.order_matters() {
        dst.order
    } else {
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

/// Checks that the `parts` of a buffer are whole rows. Errors call the buffer by `name`.
pub(crate) fn check_whole_rows(
    name: &str,
    raw: &Raw,
    parts: &[Span],
    element_size: usize,
) -> Result<()> {
    if !raw.order_matters() {
        return Ok(());
    }
    let row = row_length(raw.shape, raw.order);
    let is_whole = |bytes: usize| bytes.is_multiple_of(row * element_size);
    for (rank, part) in parts.iter().enumerate() {
        if part.len > 0 && !(is_whole(part.at) && is_whole(part.len)) {
            return Err(Error::invalid(format!(
                "part {rank} of the {name}, of {} elements from {} on, would cut its rows of {row}; \
                 count elements and not rows, or to ignore the shapes, pass the arrays flat",
                part.len / element_size,
                part.at / element_size
            )));
        }
    }
    Ok(())
}

/// The *key* of an array that has rows: a hash of its inner axes, with one bit for its order.
fn key(raw: &Raw) -> u32 {
    match raw.order {
        Order::C => digest(&raw.shape[1..]) as u32 & !FORTRAN,
        Order::Fortran => digest(&raw.shape[..raw.shape.len() - 1]) as u32 | FORTRAN,
    }
}

/// The range of the [`key`]s of some arrays, which is all zeros if none has rows. The ranks take the greatest of each
/// field, and so find out in passing whether all their arrays are alike.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct KeyRange {
    pub greatest: u32,
    /// The least key with all its bits flipped, so that a maximum finds it too.
    pub flipped_least: u32,
}

impl KeyRange {
    pub fn of(arrays: &UsedArrays) -> Self {
        let mut range = Self::zeroed();
        for raw in arrays.src.iter().chain(&arrays.dst) {
            if has_rows(raw) {
                let key = key(raw);
                range = range.join(Self { greatest: key, flipped_least: !key });
            }
        }
        range
    }

    /// The range of the arrays of both.
    pub fn join(self, other: Self) -> Self {
        Self {
            greatest: self.greatest.max(other.greatest),
            flipped_least: self.flipped_least.max(other.flipped_least),
        }
    }

    /// Whether all arrays have one key, and so line up.
    pub fn is_one_key(self) -> bool {
        self.greatest <= !self.flipped_least
    }

    /// Whether some arrays are in C order, and others in Fortran order.
    pub fn has_both_orders(self) -> bool {
        self.greatest & self.flipped_least & FORTRAN != 0
    }
}

/// The [`Sketch`]es of one rank's arrays.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Sketches {
    src: Sketch,
    dst: Sketch,
}

impl Sketches {
    pub fn of(arrays: &UsedArrays) -> Self {
        Self { src: Sketch::of(arrays.src), dst: Sketch::of(arrays.dst) }
    }
}

/// An array's shape and order, as other ranks get them. It is all zeros for an array with no rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sketch {
    shape: [usize; MOST_AXES],
    axes: usize,
    is_fortran: usize,
    is_order_guessed: usize,
}

impl Sketch {
    fn of(raw: Option<Raw>) -> Self {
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

    /// An array with this shape and order and no memory, or `None` if it has no rows.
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
    let words = |passed: &Passed| {
        format!("rank {} passed {}", passed.rank, Layout::new(passed.raw.shape, passed.raw.order))
    };
    let message = format!("{}, {}; {advice}", words(first), words(second));
    let blamed = std::collections::BTreeSet::from([first.rank, second.rank]);
    Error::new(ErrorKind::Mismatch, message).blaming(blamed)
}

/// Compares each rank's source and destination with all others. Calls need this only where the arrays' keys differ.
///
/// Destinations must line up only if some source has rows, since flat data can be dealt out to blocks of any shapes.
pub(crate) fn compare(ranks: &[Sketches]) -> Result<()> {
    let mut arrays = Vec::new();
    for (rank, sketches) in ranks.iter().enumerate() {
        for sketch in [&sketches.src, &sketches.dst] {
            if sketch.axes > MOST_AXES {
                let message = format!(
                    "the ranks' arrays differ in order or in more than their slowest axis, which is \
                     refused past {MOST_AXES} axes, and rank {rank} passed {}; pass them flat",
                    sketch.axes
                );
                return Err(Error::new(ErrorKind::Mismatch, message).blaming([rank]));
            }
            if let Some(raw) = sketch.raw() {
                arrays.push(Passed { rank, raw });
            }
        }
    }
    let orders = possible_orders(&arrays)?;
    if ranks.iter().all(|sketches| sketches.src.axes == 0) {
        return Ok(());
    }
    // Arrays that line up with one that has the most axes line up with each other.
    let reference = arrays.iter().rev().max_by_key(|array| array.raw.shape.len());
    let reference = reference.expect("a source has rows");
    let first_misfit = |order| {
        arrays.iter().find(|array| !shapes_line_up(reference.raw.shape, array.raw.shape, order))
    };
    if orders.iter().any(|&order| first_misfit(order).is_none()) {
        return Ok(());
    }
    let misfit = first_misfit(orders[0]).expect("they line up in no order");
    Err(mismatch(reference, misfit, &format!("their rows don't line up: {ADVICE}")))
}

/// The orders in which all the `arrays` may be read. An array with a single long axis is the same in both, so it has a say
/// only if all are like that, and then only if its order is not a guess.
fn possible_orders(arrays: &[Passed]) -> Result<&'static [Order]> {
    let first_in = |order, has_a_say: fn(&Raw) -> bool| {
        arrays.iter().find(|array| array.raw.order == order && has_a_say(&array.raw))
    };
    let mut in_c = first_in(Order::C, |raw| raw.order_matters());
    let mut in_fortran = first_in(Order::Fortran, |raw| raw.order_matters());
    if let (Some(in_c), Some(in_fortran)) = (in_c, in_fortran) {
        let advice = "all ranks must pass C order, or all Fortran order";
        return Err(mismatch(in_c, in_fortran, advice));
    }
    if in_c.is_none() && in_fortran.is_none() {
        in_c = first_in(Order::C, |raw| !raw.is_order_guessed);
        in_fortran = first_in(Order::Fortran, |raw| !raw.is_order_guessed);
    }
    Ok(match (in_c, in_fortran) {
        (Some(_), None) => &[Order::C],
        (None, Some(_)) => &[Order::Fortran],
        _ => &[Order::C, Order::Fortran],
    })
}
