//! Contiguous copies of strided host arrays, which engines never see as raw memory.

use std::cell::RefCell;

use allcomm_types::ElementType;

use super::{Place, Raw};

/// A thread keeps this many packings for reuse, enough for the faces of a cube in both directions,
/// if each is at most [`KEPT_BYTES`] long.
const KEPT: usize = 12;
const KEPT_BYTES: usize = 4 << 20;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes themselves are reused")]
    static SPARE: RefCell<Vec<Box<Packing>>> = const { RefCell::new(Vec::new()) };
}

/// The copies behind a call's source and destination, where those are strided.
#[derive(Default)]
pub(crate) struct Packings {
    src: Option<Box<Packing>>,
    dst: Option<Box<Packing>>,
}

impl Packings {
    /// Points each strided buffer at a copy, which lasts as long as the result. The destination is
    /// copied too, because a call may leave parts of it alone.
    #[inline]
    pub fn new(element: ElementType, src: Option<&mut Raw>, dst: Option<&mut Raw>) -> Self {
        let pack = |raw: Option<&mut Raw>| {
            Packing::new(raw.filter(|raw| raw.place == Place::Strided)?, element.size())
        };
        Self { src: pack(src), dst: pack(dst) }
    }

    /// # Safety
    /// The destination can still be written, and nothing else is using its copy.
    #[inline]
    pub unsafe fn write_back(&mut self) {
        if let Some(packing) = &mut self.dst {
            // SAFETY: the caller's promise.
            unsafe { packing.transfer(|strided, packed| (packed, strided)) }
        }
    }
}

impl Drop for Packings {
    #[inline]
    fn drop(&mut self) {
        // In this order, a repeated call gets the same two back in the same roles.
        for packing in [self.dst.take(), self.src.take()].into_iter().flatten() {
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < KEPT && packing.values.capacity() <= KEPT_BYTES / WORD {
                    spare.push(packing);
                }
            });
        }
    }
}

const WORD: usize = size_of::<u128>();

#[derive(Default)]
struct Packing {
    /// The address of the strided array's first element.
    origin: usize,
    element_size: usize,
    /// The length and the stride in bytes of each axis, the slowest first.
    axes: Vec<(usize, isize)>,
    /// Only its capacity is used.
    values: Vec<u128>,
}

impl Packing {
    #[cold]
    fn new(raw: &mut Raw, element_size: usize) -> Option<Box<Self>> {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        let mut packing = spare.ok().flatten().unwrap_or_default();
        let words = raw.len.saturating_mul(element_size).div_ceil(WORD);
        if packing.values.try_reserve_exact(words).is_err() {
            raw.place = Place::Unusable("it is strided, and there is no memory to pack it in");
            return None;
        }
        (packing.origin, packing.element_size) = (raw.address as usize, element_size);
        let strides = raw.strides.iter().map(|stride| stride.wrapping_mul(element_size as isize));
        packing.axes.clear();
        packing.axes.extend(raw.shape.iter().copied().zip(strides).filter(|axis| axis.0 != 1));
        if raw.order == allcomm_types::Order::Fortran {
            packing.axes.reverse();
        }
        // SAFETY: `raw` describes a borrowed array, and there is room for its elements.
        unsafe { packing.transfer(|strided, packed| (strided, packed)) };
        (raw.address, raw.strides) = (packing.values.as_mut_ptr().cast(), &[]);
        raw.place = Place::Host;
        Some(packing)
    }

    /// Copies every element. `ends` orders its strided and packed addresses as source and destination.
    unsafe fn transfer(&mut self, ends: impl Fn(*mut u8, *mut u8) -> (*mut u8, *mut u8) + Copy) {
        let walk = match self.element_size {
            1 => walk::<1>,
            2 => walk::<2>,
            4 => walk::<4>,
            8 => walk::<8>,
            _ => walk::<16>,
        };
        // SAFETY: the callers' promise.
        unsafe { walk(&self.axes, self.origin as *mut u8, self.values.as_mut_ptr().cast(), ends) };
    }
}

/// Returns the packed address after the last element.
unsafe fn walk<const SIZE: usize>(
    axes: &[(usize, isize)],
    strided: *mut u8,
    packed: *mut u8,
    ends: impl Fn(*mut u8, *mut u8) -> (*mut u8, *mut u8) + Copy,
) -> *mut u8 {
    let run = |(strided, packed): (*mut u8, *mut u8), bytes: usize| {
        let (src, dst) = ends(strided, packed);
        // SAFETY: the run lies in both arrays.
        unsafe { src.copy_to_nonoverlapping(dst, bytes) };
        packed.wrapping_add(bytes)
    };
    let at = |index: usize, stride: isize| strided.wrapping_offset(index as isize * stride);
    match *axes {
        [] => run((strided, packed), SIZE),
        [(len, stride)] if stride == SIZE as isize => run((strided, packed), len * SIZE),
        [(len, stride)] => (0..len).fold(packed, |next, i| run((at(i, stride), next), SIZE)),
        [(len, stride), ref rest @ ..] => (0..len).fold(packed, |next, index| {
            // SAFETY: each index starts a smaller array within this one.
            unsafe { walk::<SIZE>(rest, at(index, stride), next, ends) }
        }),
    }
}
