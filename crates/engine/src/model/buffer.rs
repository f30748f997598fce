//! The plain description that every kind of array reduces to.

use std::ops::Range;

use allcomm_device::driver::RawStream;
use allcomm_types::{Error, Layout, Order, Result};

/// A borrowed buffer without its type.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    /// The address of the first element.
    pub address: *mut u8,
    /// The number of elements.
    pub len: usize,
    /// The length of each axis. It is empty for an array that has no shape.
    pub shape: &'a [usize],
    /// The stride of each axis, in elements. It is empty unless the place is [`Place::Strided`].
    pub strides: &'a [isize],
    /// The memory order of its axes.
    pub order: Order,
    /// Whether its strides leave its order open, so that the same view of a larger array might have the other.
    pub is_order_guessed: bool,
    /// Where it is.
    pub place: Place,
}

/// Where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// It is contiguous, in host memory.
    Host,
    /// It is contiguous, in a GPU's memory.
    Device {
        /// The GPU's number.
        ordinal: usize,
        /// The stream that orders the work on the buffer.
        stream: RawStream,
    },
    /// It is on the host, with gaps, and no route can use it until it is packed.
    Strided,
    /// It can't be used, for this reason.
    Unusable(&'static str),
}

/// Who frees the device memory of a call's arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// allcomm frees all of it, so a graph that captures the call can keep it.
    Ours,
    /// Another library frees some of it, and a graph can't keep that.
    Foreign,
}

impl Ownership {
    /// The ownership of two sets of arrays together.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        if self == Self::Ours { other } else { self }
    }
}

impl Place {
    /// The error for a place that is neither the host nor a GPU.
    #[cold]
    pub fn unusable(self) -> Error {
        let why = if let Self::Unusable(why) = self { why } else { "it is strided" };
        Error::invalid(format!("a buffer can't be used: {why}"))
    }
}

impl<'a> Raw<'a> {
    /// An array with no shape.
    #[inline]
    pub fn flat<T>(address: *const T, len: usize, place: Place) -> Self {
        Self {
            address: address.cast_mut().cast(),
            len,
            shape: &[],
            strides: &[],
            order: Order::C,
            is_order_guessed: false,
            place,
        }
    }

    /// The same array, with the shape and order of `layout`.
    #[inline]
    pub fn laid_out(self, layout: &'a Layout) -> Self {
        Self { shape: layout.shape(), order: layout.order(), ..self }
    }

    /// The addresses from its lowest byte to past its highest, with any gaps between its elements.
    pub(crate) fn extent(&self, element_size: usize) -> Range<usize> {
        let first = self.address.addr();
        if self.len == 0 || self.strides.is_empty() {
            return first..first.saturating_add(self.len.saturating_mul(element_size));
        }
        let mut extent = first..first.saturating_add(element_size);
        for (&len, &stride) in self.shape.iter().zip(self.strides) {
            let reach = stride.unsigned_abs().saturating_mul(len - 1).saturating_mul(element_size);
            if stride < 0 {
                extent.start = extent.start.saturating_sub(reach);
            } else {
                extent.end = extent.end.saturating_add(reach);
            }
        }
        extent
    }

    /// Whether C and Fortran order would put its elements in different places.
    #[inline]
    pub fn order_matters(&self) -> bool {
        self.len > 0 && self.shape.iter().filter(|&&axis| axis > 1).count() > 1
    }

    /// Fails if the sequence of its elements rests on a guess. A call needs this unless it pairs each element with the
    /// one at the same index, in an array of the same shape and order.
    #[inline]
    pub fn expect_known_order(&self) -> Result<()> {
        if self.is_order_guessed && self.order_matters() {
            Err(self.unknown_order())
        } else {
            Ok(())
        }
    }

    /// Fails unless it is flat and as long as `layout`, or has its shape and order. The error calls it by its `name`, and blames
    /// the `rank` that has passed it.
    #[inline]
    pub(crate) fn expect_layout(&self, name: &str, layout: &Layout, rank: usize) -> Result<()> {
        let refuse = |what: String| {
            Err(Error::invalid(format!("rank {rank} passed a {name} of {what}")).blaming([rank]))
        };
        let shape = layout.shape();
        let order = layout.order();
        let len = layout.len();
        if self.is_order_guessed && self.shape != shape {
            self.expect_known_order()?;
        }
        let have_axes = self.shape.len() > 1 && shape.len() > 1;
        if have_axes {
            let has_order = self.order == order || !self.order_matters();
            if self.len != len || self.shape != shape || !has_order {
                return refuse(format!(
                    "shape {:?} in {} order, but needs {shape:?} in {order} order",
                    self.shape, self.order
                ));
            }
        } else if self.len != len {
            return refuse(format!(
                "{} elements, but needs {len}, for a shape of {shape:?}",
                self.len
            ));
        }
        Ok(())
    }

    /// The error for a call whose result would depend on a guessed order.
    #[cold]
    pub fn unknown_order(&self) -> Error {
        let advice = if self.order_matters() {
            "pass its `as_standard_layout()` for C order, leave out that axis"
        } else {
            "leave out that axis"
        };
        Error::invalid(format!(
            "an array of shape {:?} could be in C or in Fortran order, since an axis is broadcast or \
             has under two elements; {advice}, or pass a HostArray, which states its order (for an imported \
             DeviceArray, `reshape` states it)",
            self.shape
        ))
    }
}

/// Whether two ranges of addresses have any in common.
#[inline]
pub(crate) fn extents_overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

/// A contiguous buffer's description with its own copy of the shape, for a call that runs after its start has returned.
pub(crate) struct OwnedRaw {
    without_shape: Raw<'static>,
    shape: Box<[usize]>,
}

impl OwnedRaw {
    pub fn new(raw: Raw) -> Self {
        let Raw { address, len, shape, order, is_order_guessed, place, .. } = raw;
        let without_shape = Raw { order, is_order_guessed, ..Raw::flat(address, len, place) };
        Self { without_shape, shape: shape.into() }
    }

    pub fn as_raw(&self) -> Raw<'_> {
        Raw { shape: &self.shape, ..self.without_shape }
    }
}
