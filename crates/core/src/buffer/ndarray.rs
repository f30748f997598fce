//! ndarray's arrays and views as buffers.
//!
//! ndarray keeps strides, and no order. An array is in Fortran order if the strides of all its axes grow from the first to
//! the last, and any other is read as it is indexed, in C order. But slicing an axis down to one element sets its stride to
//! zero, so a view may look like Fortran order only because an axis is short. Its order is then a *guess*, and calls whose
//! result would depend on it refuse the view.

use std::iter::zip;

use allcomm_engine::raw::{Place, Raw};
use allcomm_types::{Layout, Order, Plain, Result, zeroed_vec};
use ndarray::{Array, ArrayBase, ArrayD, Data, DataMut, Dimension, IxDyn, ShapeBuilder};

use super::traits::{Owned, Readable, Wrapper, Writable};

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    /// The size of its stride, in elements. It is zero for an axis that is broadcast, or sliced to one element.
    step: usize,
}

impl Axis {
    /// Whether it varies faster in memory than `other`, and would at any length. An axis of one element has the step of the
    /// next slower one.
    fn is_faster_than(self, other: Self) -> bool {
        let wins_tie = self.step == other.step && self.len <= 1 && other.len > 1;
        self.step > 0 && (self.step < other.step || wins_tie)
    }
}

/// The order that an array's strides show.
enum Reading {
    Certain(Order),
    Guessed(Order),
}

fn reading(shape: &[usize], strides: &[isize]) -> Reading {
    if shape.len() < 2 {
        return Reading::Certain(Order::C);
    }
    let axes = zip(shape, strides).map(|(&len, stride)| Axis { len, step: stride.unsigned_abs() });
    let with_steps = axes.clone().filter(|axis| axis.step > 0);
    let long = with_steps.clone().filter(|axis| axis.len > 1);
    if !long.clone().is_sorted_by(|axis, next| axis.is_faster_than(*next)) {
        Reading::Certain(Order::C)
    } else if matches!((shape, strides), ([1, _], [1, _])) {
        // A row in Fortran order has the strides of a vector to which `insert_axis` has given a first axis.
        Reading::Guessed(Order::Fortran)
    } else if axes.is_sorted_by(|axis, next| axis.is_faster_than(*next)) {
        Reading::Certain(Order::Fortran)
    } else if long.count() > 1 {
        // A short axis that is out of line doesn't prove C order, since `insert_axis` gives any new axis a stride of one.
        Reading::Guessed(Order::Fortran)
    } else if with_steps.is_sorted_by(|axis, next| !next.is_faster_than(*axis)) {
        Reading::Guessed(Order::C)
    } else {
        Reading::Certain(Order::C)
    }
}

/// Whether these lengths and strides, from the fastest axis on, leave no gaps.
fn is_dense<'a>(axes: impl Iterator<Item = (&'a usize, &'a isize)>) -> bool {
    let mut expected = 1;
    for (&len, &stride) in axes.filter(|(len, _)| **len > 1) {
        if stride != expected {
            return false;
        }
        expected *= len as isize;
    }
    true
}

fn describe<'a, T>(first: *const T, shape: &'a [usize], strides: &'a [isize]) -> Raw<'a> {
    let len = shape.iter().product();
    let reading = reading(shape, strides);
    let is_order_guessed = matches!(reading, Reading::Guessed(_));
    let (Reading::Certain(order) | Reading::Guessed(order)) = reading;
    let is_dense = match order {
        Order::C => is_dense(zip(shape, strides).rev()),
        Order::Fortran => is_dense(zip(shape, strides)),
    };
    let raw = Raw { shape, order, is_order_guessed, ..Raw::flat(first, len, Place::Host) };
    if len == 0 || is_dense { raw } else { Raw { strides, place: Place::Strided, ..raw } }
}

fn array_of<T>(values: Vec<T>, layout: Layout) -> Result<ArrayD<T>> {
    let shape = IxDyn(layout.shape()).set_f(layout.order() == Order::Fortran);
    ArrayD::from_shape_vec(shape, values)
        .map_err(|error| allcomm_types::Error::invalid(format!("{layout}: {error}")))
}

impl<T: Plain, S: Data<Elem = T>, D: Dimension> Readable<T> for ArrayBase<S, D> {
    type Fresh = ArrayD<T>;

    fn raw(&self) -> Raw<'_> {
        describe(self.as_ptr(), self.shape(), self.strides())
    }

    fn fresh(&self, layout: Layout) -> Result<ArrayD<T>> {
        array_of(zeroed_vec(layout.len())?, layout)
    }

    fn host_wrapper(&self) -> Option<Wrapper<T, ArrayD<T>>> {
        Some(|values, layout| array_of(values, layout).expect("the layout fits the elements"))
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
