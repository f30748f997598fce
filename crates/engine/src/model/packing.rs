//! Contiguous copies of the host arrays that back ends never see as raw memory: strided ones, and destinations of a type
//! in which not all bits are a value.

use std::cell::RefCell;
use std::ops::Range;

use allcomm_types::{Datatype, HostScratch, Order};

use super::buffer::{Place, Raw};
use super::walk::{self, Dimension};

/// A thread keeps this many packings for reuse, which is enough for the faces of a cube in both directions.
const KEPT: usize = 12;

/// The packings that a thread keeps have at most this many bytes in all. New pages take longer to touch than to copy.
const KEPT_BYTES: usize = 48 << 20;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes themselves are reused")]
    static SPARE: RefCell<Vec<Box<Packing>>> = const { RefCell::new(Vec::new()) };
}

/// The copies behind a call's source and destination, where those need one.
#[derive(Default)]
pub(crate) struct Packings {
    src: Option<Box<Packing>>,
    dst: Option<Box<Packing>>,
    /// The room for a copy of either end of a message, which that message fills or empties itself.
    deferred: Option<Box<Packing>>,
}

impl Packings {
    /// Points each buffer that needs it at a copy, which lasts as long as the result. The destination is
    /// copied too, because a call may leave parts of it alone.
    ///
    /// # Safety
    /// All elements of both buffers can be read.
    #[inline]
    pub unsafe fn new(element: &Datatype, src: Option<&mut Raw>, dst: Option<&mut Raw>) -> Self {
        let mut packings = Self::default();
        if let Some(src) = src.filter(|src| Self::source_needs_one(src)) {
            // SAFETY: the caller has promised that the source can be read.
            packings.src = unsafe { Packing::filled(src, element) };
        }
        if let Some(dst) = dst.filter(|dst| Self::destination_needs_one(element, dst)) {
            // SAFETY: the caller has promised that the destination can be read.
            packings.dst = unsafe { Packing::filled(dst, element) };
        }
        packings
    }

    /// Points the buffer of a receive at room for a copy, if it needs one. The room starts with nothing in it, so it must
    /// be [cut](Self::cut_destination) to the message's length before it is written back.
    #[inline]
    pub fn for_receive(element: &Datatype, dst: &mut Raw) -> Self {
        let mut packings = Self::default();
        if Self::destination_needs_one(element, dst) {
            packings.dst = Packing::unfilled(dst, element);
        }
        packings
    }

    /// Points a strided buffer at room for a copy, and leaves all copying to whoever is given [its array](Self::deferred_array).
    #[inline]
    pub fn deferred(element: &Datatype, buffer: &mut Raw) -> Self {
        Self { src: None, dst: None, deferred: Packing::unfilled(buffer, element) }
    }

    /// The array behind a [deferred](Self::deferred) copy, if there is one.
    #[inline]
    pub fn deferred_array(&self) -> Option<&Strided> {
        self.deferred.as_ref().map(|packing| &packing.array)
    }

    /// Has only the first `len` elements of the destination be written back.
    #[inline]
    pub fn cut_destination(&mut self, len: usize) {
        if let Some(packing) = &mut self.dst {
            packing.len = packing.len.min(len);
        }
    }

    /// Whether a buffer that a call reads needs a copy.
    #[inline]
    pub fn source_needs_one(src: &Raw) -> bool {
        src.place == Place::Strided
    }

    /// Whether a buffer that a call writes needs a copy.
    #[inline]
    pub fn destination_needs_one(element: &Datatype, dst: &Raw) -> bool {
        dst.place == Place::Strided || (element.is_restricted() && dst.place == Place::Host)
    }

    /// Gives the destination what the call has written to its copy, if it has one.
    ///
    /// # Safety
    /// The destination can still be written, and nothing else is using its copy.
    #[inline]
    pub unsafe fn write_back(&mut self) {
        if let Some(packing) = &mut self.dst {
            // SAFETY: the packing is the destination's, which the caller has promised can be written.
            unsafe { packing.write_back() }
        }
    }
}

impl Drop for Packings {
    #[inline(always)]
    fn drop(&mut self) {
        // In this order, a repeated call gets the same two back in the same roles.
        if let Some(packing) = self.dst.take() {
            packing.keep_for_reuse();
        }
        if let Some(packing) = self.src.take() {
            packing.keep_for_reuse();
        }
        if let Some(packing) = self.deferred.take() {
            packing.keep_for_reuse();
        }
    }
}

/// A contiguous copy of one array.
#[derive(Default)]
struct Packing {
    array: Strided,
    /// It is `None` only before the first use.
    element: Option<Datatype>,
    /// The number of elements to write back.
    len: usize,
    copy: HostScratch,
}

impl Packing {
    /// Makes an [unfilled](Self::unfilled) packing, and copies the array to it.
    ///
    /// # Safety
    /// All elements of `raw` can be read.
    #[cold]
    unsafe fn filled(raw: &mut Raw, element: &Datatype) -> Option<Box<Self>> {
        let packing = Self::unfilled(raw, element)?;
        // SAFETY: the caller has promised that the elements can be read, and `raw` now points at room for all.
        unsafe { packing.array.pack(0..raw.len, raw.address) };
        Some(packing)
    }

    /// Makes room for a copy of the array, and points `raw` there. If there is no memory, it makes `raw` unusable instead.
    #[cold]
    fn unfilled(raw: &mut Raw, element: &Datatype) -> Option<Box<Self>> {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        let mut packing = spare.ok().flatten().unwrap_or_default();
        if packing.copy.try_reserve(raw.len.saturating_mul(element.size())).is_err() {
            raw.place =
                Place::Unusable("it needs a contiguous copy, and there is no memory for one");
            return None;
        }
        packing.len = raw.len;
        packing.element = Some(*element);
        packing.array.describe(raw, element.size());
        raw.address = packing.copy.as_mut_ptr();
        raw.strides = &[];
        raw.place = Place::Host;
        Some(packing)
    }

    #[cold]
    fn keep_for_reuse(self: Box<Self>) {
        // A thread that is ending has no list any more, and just frees the packing.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            let kept_bytes: usize = spare.iter().map(|packing| packing.copy.size()).sum();
            if spare.len() < KEPT && kept_bytes + self.copy.size() <= KEPT_BYTES {
                spare.push(self);
            }
        });
    }

    /// # Safety
    /// The array can still be written, and nothing else is using the copy.
    unsafe fn write_back(&mut self) {
        let packed = self.copy.as_mut_ptr();
        if let Some(element) = &self.element {
            // SAFETY: the copy holds `len` elements, and the caller has promised that nothing else uses it.
            unsafe { element.repair(packed, self.len) };
        }
        // SAFETY: the copy holds the array's first `len` elements, which the caller has promised can be written.
        unsafe { self.array.unpack(0..self.len, packed) };
    }
}

/// Where the elements of a host array lie.
#[derive(Default)]
pub(crate) struct Strided {
    /// The address of the first element.
    origin: usize,
    element_size: usize,
    /// The axes, slowest first, without those of one element.
    axes: Vec<Dimension>,
}

impl Strided {
    pub fn of(raw: &Raw, element_size: usize) -> Self {
        let mut array = Self::default();
        array.describe(raw, element_size);
        array
    }

    /// Makes this the description of `raw`, and reuses the list of axes.
    fn describe(&mut self, raw: &Raw, element_size: usize) {
        self.origin = raw.address.expose_provenance();
        self.element_size = element_size;
        self.axes.clear();
        if raw.strides.is_empty() {
            self.axes.push(Dimension { len: raw.len, stride: element_size as isize });
        }
        for (&len, stride) in raw.shape.iter().zip(raw.strides) {
            if len != 1 {
                self.axes
                    .push(Dimension { len, stride: stride.wrapping_mul(element_size as isize) });
            }
        }
        if raw.order == Order::Fortran {
            self.axes.reverse();
        }
    }

    fn first(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.origin)
    }

    /// Copies a `range` of the elements to `packed`, side by side.
    ///
    /// # Safety
    /// Those elements can be read, and as many can be written at `packed`.
    pub unsafe fn pack(&self, range: Range<usize>, packed: *mut u8) {
        // SAFETY: the axes are those of one array, and the caller has promised both sides of the copy.
        unsafe {
            walk::strided::<true>(self.element_size, &self.axes, range, self.first(), packed)
        };
    }

    /// Copies a `range` of the elements back from `packed`.
    ///
    /// # Safety
    /// Those elements can be written, and as many can be read at `packed`.
    pub unsafe fn unpack(&self, range: Range<usize>, packed: *mut u8) {
        // SAFETY: the axes are those of one array, and the caller has promised both sides of the copy.
        unsafe {
            walk::strided::<false>(self.element_size, &self.axes, range, self.first(), packed)
        };
    }
}
