//! A typed, shaped array in host memory.

use std::ops::{Deref, DerefMut};

use crate::error::Result;
use crate::layout::Layout;
use crate::plain::{Plain, zeroed_vec};

/// A contiguous array in host memory, with a shape and a memory order. It dereferences to a slice
/// of its elements in that order.
///
/// ```
/// # use allcomm_types::{HostArray, Layout, Order};
/// let mut matrix = HostArray::<f64>::zeros(Layout::new([5, 2], Order::Fortran))?;
/// matrix[5] = 1.0; // the top of the second column
/// assert_eq!(matrix.layout().shape(), [5, 2]);
/// # Ok::<(), allcomm_types::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct HostArray<T> {
    values: Vec<T>,
    layout: Layout,
}

impl<T: Plain> HostArray<T> {
    /// An array of zeros. `layout` is a length, a shape or a [`Layout`].
    pub fn zeros(layout: impl Into<Layout>) -> Result<Self> {
        let layout = layout.into();
        Ok(Self { values: zeroed_vec(layout.len())?, layout })
    }

    /// The shape and memory order.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Gives the same elements another layout, which must have as many.
    pub fn reshape(&mut self, layout: impl Into<Layout>) -> Result<()> {
        self.layout.reshape(layout.into())
    }

    /// The elements in memory order, without copying.
    pub fn into_vec(self) -> Vec<T> {
        self.values
    }
}

impl<T: Plain> From<Vec<T>> for HostArray<T> {
    fn from(values: Vec<T>) -> Self {
        Self { layout: values.len().into(), values }
    }
}

impl<T> Deref for HostArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<T> DerefMut for HostArray<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values
    }
}
