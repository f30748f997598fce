//! The types of cell that a file can name.

use crate::datatype::Datatype;
use crate::element::Reducible;
use crate::layout::Order;
use crate::plain::Plain;

/// A type that can be stored in a `.npy` file: a number, `bool`, or an array of numbers such as `[f64; 3]` or `[[f32; 3]; 3]`,
/// whose axes become the file's last. Sealed.
///
/// NumPy has no name for `bf16`, so storing that is an error at run time.
#[diagnostic::on_unimplemented(
    message = "a `.npy` file can't name `{Self}`",
    label = "only numbers, `bool` and arrays of numbers can be stored",
    note = "for a struct of numbers of one type, make the halo for an array such as `[f64; 3]`, and pass `bytemuck::cast_slice`"
)]
pub trait Storable: sealed::Sealed + Plain {}

#[diagnostic::do_not_recommend]
impl<T: Reducible> Storable for T {}

impl<T: Storable, const N: usize> Storable for [T; N] where Self: Plain {}

mod sealed {
    pub trait Sealed {
        #[doc(hidden)]
        fn allcomm_cell_type() -> super::CellType;
    }
}

impl<T: Reducible> sealed::Sealed for T {
    fn allcomm_cell_type() -> CellType {
        Datatype::of::<T>().into()
    }
}

impl<T: Storable, const N: usize> sealed::Sealed for [T; N] {
    fn allcomm_cell_type() -> CellType {
        let mut cell = T::allcomm_cell_type();
        cell.shape.insert(0, N);
        cell
    }
}

/// The type of a cell, as an array of scalars.
#[derive(Clone, Debug)]
pub struct CellType {
    /// The type of the scalars.
    pub scalar: Datatype,
    /// The length of each axis, from the slowest. A cell that is one scalar has no axes.
    pub shape: Vec<usize>,
    /// The order of an array of which these are the fastest axes. In C order they are its last, and else its first, in reverse.
    pub order: Order,
}

impl CellType {
    /// The cell type of `T`.
    pub fn of<T: Storable>() -> Self {
        T::allcomm_cell_type()
    }

    /// The number of scalars in one cell.
    pub fn scalars(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of one cell in bytes.
    pub fn size(&self) -> usize {
        self.scalars() * self.scalar.size()
    }
}

impl From<Datatype> for CellType {
    fn from(scalar: Datatype) -> Self {
        Self { scalar, shape: Vec::new(), order: Order::C }
    }
}
