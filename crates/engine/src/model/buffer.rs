//! The plain description that every kind of array reduces to.

use allcomm_device::driver::RawStream;
use allcomm_types::{Error, Layout, Order};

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
}
