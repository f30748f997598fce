//! ndarray's arrays and views as buffers.

use std::iter::zip;

use allcomm_engine::raw::{Place, Raw};
use allcomm_types::{Layout, Order, Plain, Result, zeroed_vec};
use ndarray::{Array, ArrayBase, ArrayD, Data, DataMut, Dimension, IxDyn, ShapeBuilder};

use super::traits::{Owned, Readable, Writable};

fn describe<'a, T>(first: *const T, shape: &'a [usize], strides: &'a [isize]) -> Raw<'a> {
    let len = shape.iter().product();
    let axes = || zip(shape, strides).filter(|(len, _)| **len > 1);
    let next = |expected, (&len, &stride): (&usize, &isize)| {
        (stride == expected).then(|| expected * len as isize)
    };
    // A slice of an array keeps that array's order.
    let mut steps = axes().map(|(_, stride)| stride.unsigned_abs());
    let (order, dense) = match (steps.next(), steps.next_back()) {
        (Some(first), Some(last)) if first < last => (Order::Fortran, axes().try_fold(1, next)),
        // One long axis lies alike in both orders, but the other strides tell how the array was made.
        (_, None)
            if zip(shape, strides).try_fold(1, next).is_some()
                && zip(shape, strides).rev().try_fold(1, next).is_none() =>
        {
            (Order::Fortran, Some(0))
        }
        _ => (Order::C, axes().rev().try_fold(1, next)),
    };
    let raw = Raw { shape, order, ..Raw::flat(first, len, Place::Host) };
    if len == 0 || dense.is_some() { raw } else { Raw { strides, place: Place::Strided, ..raw } }
}

impl<T: Plain, S: Data<Elem = T>, D: Dimension> Readable<T> for ArrayBase<S, D> {
    type Fresh = ArrayD<T>;

    fn raw(&self) -> Raw<'_> {
        describe(self.as_ptr(), self.shape(), self.strides())
    }

    fn fresh(&self, layout: Layout) -> Result<ArrayD<T>> {
        let shape = IxDyn(layout.shape()).set_f(layout.order() == Order::Fortran);
        ArrayD::from_shape_vec(shape, zeroed_vec(layout.len())?)
            .map_err(|error| allcomm_types::Error::invalid(format!("{layout}: {error}")))
    }
}

impl<T: Plain, S: DataMut<Elem = T>, D: Dimension> Writable<T> for ArrayBase<S, D> {
    fn raw_mut(&mut self) -> Raw<'_> {
        // This may copy a shared array, and so change its strides.
        let first = self.as_mut_ptr();
        describe(first, self.shape(), self.strides())
    }
}

impl<T: Plain, D: Dimension + 'static> Owned<T> for Array<T, D> {}
