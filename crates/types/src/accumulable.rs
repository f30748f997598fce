//! The cells that a halo can accumulate.

use crate::datatype::Datatype;
use crate::element::Reducible;
use crate::plain::Plain;

/// A cell that a halo can accumulate: a number, a `bool`, or an array of numbers such as `[f64; 3]` or `[[f32; 3]; 3]`, whose
/// components are reduced one by one. Sealed.
#[diagnostic::on_unimplemented(
    message = "a halo can't accumulate cells of `{Self}`",
    label = "only numbers, `bool` and arrays of numbers have an `Op`",
    note = "if a struct has numbers of one type, `bytemuck::cast_slice_mut` turns a field of it into one of arrays"
)]
pub trait Accumulable: sealed::Components + Plain {}

#[diagnostic::do_not_recommend]
impl<T: sealed::Components + Plain> Accumulable for T {}

mod sealed {
    pub trait Components {
        /// The type of which a value is one, or an array.
        #[doc(hidden)]
        fn allcomm_component() -> super::Datatype;
    }
}

impl<T: Reducible> sealed::Components for T {
    #[inline]
    fn allcomm_component() -> Datatype {
        Datatype::of::<T>()
    }
}

impl<T: sealed::Components, const N: usize> sealed::Components for [T; N] {
    #[inline]
    fn allcomm_component() -> Datatype {
        T::allcomm_component()
    }
}
