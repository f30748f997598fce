//! Contiguous copies of the host arrays that back ends never see as raw memory: strided ones, and destinations of a type
//! in which not all bits are a value.

use std::cell::RefCell;
use std::ops::Range;

use allcomm_types::{Datatype, Order};

use super::buffer::{Place, Raw};
use super::walk::{self, Stride};

/// A thread keeps this many packings for reuse, enough for the faces of a cube in both directions,
/// if each is at most [`KEPT_BYTES`] long.
const KEPT: usize = 12;
const KEPT_BYTES: usize = 4 << 20;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes themselves are reused")]
    static SPARE: RefCell<Vec<Box<Packing>>> = const { RefCell::new(Vec::new()) };
}

/// The copies behind a call's source and destination, where those need one.
#[derive(Default)]
pub(crate) struct Packings {
    src: Option<Box<Packing>>,
    dst: Option<Box<Packing>>,
}

impl Packings {
    /// Points each such buffer at a copy, which lasts as long as the result. The destination is
    /// copied too, because a call may leave parts of it alone.
    ///
    /// # Safety
    /// The buffers can be read.
    #[inline]
    pub unsafe fn new(element: &Datatype, src: Option<&mut Raw>, dst: Option<&mut Raw>) -> Self {
        let pack = |raw: Option<&mut Raw>, is_written| {
            let raw = raw.filter(|raw| Self::are_needed(element, raw, is_written))?;
            // SAFETY: the caller's promise.
            unsafe { Packing::new(raw, element) }
        };
        Self { src: pack(src, false), dst: pack(dst, true) }
    }

    #[inline]
    pub fn are_needed(element: &Datatype, raw: &Raw, is_written: bool) -> bool {
        raw.place == Place::Strided
            || is_written && element.is_restricted() && raw.place == Place::Host
    }

    /// # Safety
    /// The destination can still be written, and nothing else is using its copy.
    #[inline]
    pub unsafe fn write_back(&mut self) {
        if let Some(packing) = &mut self.dst {
            // SAFETY: the caller's promise.
            unsafe { packing.write_back() }
        }
    }
}

impl Drop for Packings {
    #[inline(always)]
    fn drop(&mut self) {
        // In this order, a repeated call gets the same two back in the same roles.
        if let Some(packing) = self.dst.take() {
            packing.keep();
        }
        if let Some(packing) = self.src.take() {
            packing.keep();
        }
    }
}

const WORD: usize = size_of::<u128>();

#[derive(Default)]
struct Packing {
    array: Strided,
    element: Option<Datatype>,
    len: usize,
    /// Only its capacity is used.
    values: Vec<u128>,
}

impl Packing {
    /// # Safety
    /// `raw` can be read.
    #[cold]
    unsafe fn new(raw: &mut Raw, element: &Datatype) -> Option<Box<Self>> {
        let element_size = element.size();
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        let mut packing = spare.ok().flatten().unwrap_or_default();
        let words = raw.len.saturating_mul(element_size).div_ceil(WORD);
        if packing.values.try_reserve_exact(words).is_err() {
            raw.place =
                Place::Unusable("it needs a contiguous copy, and there is no memory for one");
            return None;
        }
        packing.len = raw.len;
        packing.element = Some(*element);
        packing.array.describe(raw, element_size);
        let packed = packing.values.as_mut_ptr().cast();
        // SAFETY: the caller's promise, and there is room for the elements.
        unsafe { packing.array.pack(0..raw.len, packed) };
        raw.address = packed;
        raw.strides = &[];
        raw.place = Place::Host;
        Some(packing)
    }

    #[cold]
    fn keep(self: Box<Self>) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < KEPT && self.values.capacity() <= KEPT_BYTES / WORD {
                spare.push(self);
            }
        });
    }

    /// # Safety
    /// As for [`Packings::write_back`].
    unsafe fn write_back(&mut self) {
        let packed = self.values.as_mut_ptr().cast();
        // SAFETY: the caller's promise, and the copy has all the elements.
        unsafe {
            self.element.inspect(|element| element.repair(packed, self.len));
            self.array.unpack(0..self.len, packed);
        }
    }
}

/// Where the elements of a host array lie.
#[derive(Default)]
pub(crate) struct Strided {
    /// The address of the first.
    origin: usize,
    element_size: usize,
    axes: Vec<Stride>,
}

impl Strided {
    pub fn of(raw: &Raw, element_size: usize) -> Self {
        let mut array = Self::default();
        array.describe(raw, element_size);
        array
    }

    fn describe(&mut self, raw: &Raw, element_size: usize) {
        self.origin = raw.address.expose_provenance();
        self.element_size = element_size;
        let strides = raw.strides.iter().map(|stride| stride.wrapping_mul(element_size as isize));
        self.axes.clear();
        self.axes.extend(raw.strides.is_empty().then_some((raw.len, element_size as isize)));
        self.axes.extend(raw.shape.iter().copied().zip(strides).filter(|axis| axis.0 != 1));
        if raw.order == Order::Fortran {
            self.axes.reverse();
        }
    }

    /// # Safety
    /// The `range` of elements can be read, and has room at `packed`.
    pub unsafe fn pack(&self, range: Range<usize>, packed: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.transfer::<true>(range, packed) }
    }

    /// # Safety
    /// The `range` of elements can be written, and as many read at `packed`.
    pub unsafe fn unpack(&self, range: Range<usize>, packed: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.transfer::<false>(range, packed) }
    }

    unsafe fn transfer<const PACKS: bool>(&self, range: Range<usize>, packed: *mut u8) {
        let first = std::ptr::with_exposed_provenance_mut(self.origin);
        // SAFETY: the promise made to `pack` or `unpack`.
        unsafe { walk::strided::<PACKS>(self.element_size, &self.axes, range, first, packed) };
    }
}
