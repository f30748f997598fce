//! The shape and memory order of a contiguous array.

use std::fmt;

use crate::datatype::Datatype;
use crate::error::{Error, ErrorKind, Result};

/// Which axis varies fastest in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// The last: row-major.
    #[default]
    C,
    /// The first: column-major.
    Fortran,
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::C { "C" } else { "Fortran" })
    }
}

/// The shape and memory order of a contiguous array.
///
/// A length or an array of lengths converts into a layout in C order.
///
/// ```
/// # use allcomm_types::{Layout, Order};
/// assert_eq!(Layout::from([2, 5]).len(), 10);
/// assert_eq!(Layout::new([5, 2], Order::Fortran).to_string(), "Fortran (5, 2)");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Axes,
    order: Order,
}

/// The lengths of an array's axes. Flat arrays are the common case, and need no allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Axes {
    Flat([usize; 1]),
    Other(Box<[usize]>),
}

impl Layout {
    /// The layout with these axis lengths. With fewer than two axes, the order is always C.
    pub fn new(shape: impl AsRef<[usize]>, order: Order) -> Self {
        match *shape.as_ref() {
            [len] => len.into(),
            [] => Self { shape: Axes::Other([].into()), order: Order::C },
            ref shape => Self { shape: Axes::Other(shape.into()), order },
        }
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        match &self.shape {
            Axes::Flat(shape) => shape,
            Axes::Other(shape) => shape,
        }
    }

    /// The memory order.
    #[inline]
    pub fn order(&self) -> Order {
        self.order
    }

    /// The number of elements, or `usize::MAX` if that overflows.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape().iter().fold(1, |len, &axis| len.saturating_mul(axis))
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of an array with this layout, if one can exist.
    #[doc(hidden)]
    pub fn bytes(&self, element: impl Into<Datatype>) -> Result<usize> {
        let element = element.into();
        let bytes = self.len().saturating_mul(element.size());
        if bytes > isize::MAX as usize {
            let message = format!("an array of {self} x {element} is larger than any memory");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(bytes)
    }

    /// Becomes `other`, if that has as many elements.
    #[doc(hidden)]
    pub fn reshape(&mut self, other: Layout) -> Result<()> {
        if other.len() != self.len() {
            let from = self.len();
            let to = other.len();
            return Err(Error::invalid(format!(
                "can't reshape {self}, which has {from} elements, to {other}, which has {to}"
            )));
        }
        *self = other;
        Ok(())
    }
}

impl From<usize> for Layout {
    fn from(len: usize) -> Self {
        Self { shape: Axes::Flat([len]), order: Order::C }
    }
}

impl<const N: usize> From<[usize; N]> for Layout {
    fn from(shape: [usize; N]) -> Self {
        Self::new(shape, Order::C)
    }
}

impl From<&[usize]> for Layout {
    fn from(shape: &[usize]) -> Self {
        Self::new(shape, Order::C)
    }
}

impl From<&Layout> for Layout {
    fn from(layout: &Layout) -> Self {
        layout.clone()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes: Vec<_> = self.shape().iter().map(usize::to_string).collect();
        write!(f, "{} ({})", self.order, axes.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::ElementType;

    #[test]
    fn a_shape_that_overflows_is_out_of_memory_and_not_a_small_array() {
        let error = Layout::from([1 << 32, 1 << 32]).bytes(ElementType::U8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(Layout::from([usize::MAX, 2, 0]).bytes(ElementType::F64).unwrap(), 0);
    }

    #[test]
    fn one_axis_counts_as_c_order() {
        assert_eq!(Layout::new([7], Order::Fortran), Layout::from(7));
    }
}
