//! The plain description that every kind of array reduces to.

use allcomm_device::driver::RawStream;
use allcomm_types::{Error, Layout, Order, Result};

/// A borrowed buffer without its type.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    /// Of the first element.
    pub address: *mut u8,
    /// In elements.
    pub len: usize,
    /// The axes of an array that has a shape; empty for a flat one.
    pub shape: &'a [usize],
    /// In elements; empty unless its place is [`Place::Strided`].
    pub strides: &'a [isize],
    /// That of its shape.
    pub order: Order,
    /// Whether its strides leave its order open, so that the same view of a larger array might have the other.
    pub is_order_guessed: bool,
    /// Where it is.
    pub place: Place,
}

/// Where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In one piece of host memory.
    Host,
    /// In one piece of a GPU's memory.
    Device {
        /// The GPU.
        ordinal: usize,
        /// What orders the work on it.
        stream: RawStream,
    },
    /// On the host, but of no use until it is packed.
    Strided,
    /// It can't be used, for this reason.
    Unusable(&'static str),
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

    /// The same array, with a shape.
    #[inline]
    pub fn laid_out(self, layout: &'a Layout) -> Self {
        Self { shape: layout.shape(), order: layout.order(), ..self }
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

    /// The error for a call whose result would depend on a guessed order.
    #[cold]
    pub fn unknown_order(&self) -> Error {
        let advice = match self.order_matters() {
            true => "pass its `as_standard_layout()` for C order, leave out that axis",
            false => "leave out that axis",
        };
        Error::invalid(format!(
            "an array of shape {:?} could be in C or in Fortran order, since an axis is broadcast or \
             has under two elements; {advice}, or pass a HostArray, which states its order (for an imported \
             DeviceArray, `reshape` states it)",
            self.shape
        ))
    }
}
