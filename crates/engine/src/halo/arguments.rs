//! The fields and the operator of an exchange, as front ends pass them.

use allcomm_types::{Datatype, Op};

use crate::model::buffer::Raw;

/// One field of an exchange: a [`Raw`] that holds the halo's type, or a [`TypedField`].
pub trait Field<'a> {
    /// Whether the fields of one exchange may differ in type.
    const IS_MIXED: bool;

    /// The field with its type, on a halo for that `element`.
    fn typed(self, element: Datatype) -> TypedField<'a>;
}

/// A field that says what it holds.
#[derive(Clone, Copy, Debug)]
pub struct TypedField<'a> {
    /// The array.
    pub raw: Raw<'a>,
    /// The type of its cells.
    pub element: Datatype,
}

impl<'a> Field<'a> for Raw<'a> {
    const IS_MIXED: bool = false;

    #[inline]
    fn typed(self, element: Datatype) -> TypedField<'a> {
        TypedField { raw: self, element }
    }
}

impl<'a> Field<'a> for TypedField<'a> {
    const IS_MIXED: bool = true;

    #[inline]
    fn typed(self, _: Datatype) -> Self {
        self
    }
}

/// How an accumulation reduces a ghost into its owner's cell.
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    /// The operator.
    pub op: Op,
    /// The type that it works on. A cell is one such component, or an array of them.
    pub component: Datatype,
}
