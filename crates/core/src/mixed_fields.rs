//! Tuples of fields, whose cells may differ in type.

use allcomm_engine::raw::{Ownership, TypedField};
use allcomm_types::{Datatype, Plain};

use crate::buffer::{Buffer, BufferMut, OnDevice};

/// A tuple of 1 to 12 references to [`Buffer`]s, such as `(&density, &flags)`. `Types` lists their element types, and is
/// inferred. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of fields that allcomm can read",
    note = "pass 1 to 12 buffers as `(&first, &second)`"
)]
pub trait Fields<Types>: sealed::Readable<Types> {}

/// A tuple of 1 to 12 mutable references to [`BufferMut`]s, such as `(&mut density, &mut flags)`. `Types` lists their element
/// types, and is inferred. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of fields that allcomm can write",
    note = "pass 1 to 12 buffers as `(&mut first, &mut second)`"
)]
pub trait FieldsMut<Types>: sealed::Writable<Types> {}

/// [`FieldsMut`] that are all [`OnDevice`]. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of fields on a GPU",
    note = "pass 1 to 12 device arrays as `(&mut first, &mut second)`"
)]
pub trait DeviceFields<Types>: FieldsMut<Types> {}

#[diagnostic::do_not_recommend]
impl<Types, F: sealed::Readable<Types>> Fields<Types> for F {}

#[diagnostic::do_not_recommend]
impl<Types, F: sealed::Writable<Types>> FieldsMut<Types> for F {}

mod sealed {
    use super::{Ownership, TypedField};

    pub trait Readable<Types> {
        /// Where each field is, for reading. It is true for as long as the tuple is borrowed.
        #[doc(hidden)]
        fn describe(&self) -> impl Iterator<Item = TypedField<'_>>;
    }

    pub trait Writable<Types> {
        /// Where each field is, for writing. It is true for as long as the tuple is borrowed.
        #[doc(hidden)]
        fn describe_mut(&mut self) -> impl Iterator<Item = TypedField<'_>>;

        /// Who frees the fields' device memory.
        #[doc(hidden)]
        fn ownership(&self) -> Ownership;

        /// Tells each field's library that work which writes it has been enqueued on its stream.
        #[doc(hidden)]
        fn note_writes(&mut self);
    }
}

/// Implements the traits for each tuple that begins with the fields in brackets, and goes on with some of the others. A field
/// is its index, its element type and its buffer's type.
macro_rules! tuples {
    ([$($index:tt $T:ident $B:ident)+]) => {
        impl<$($T: Plain, $B: Buffer<$T> + ?Sized),+> sealed::Readable<($($T,)+)> for ($(&$B,)+) {
            fn describe(&self) -> impl Iterator<Item = TypedField<'_>> {
                [$(TypedField { raw: $B::raw(self.$index), element: Datatype::of::<$T>() }),+].into_iter()
            }
        }

        impl<$($T: Plain, $B: BufferMut<$T> + ?Sized),+> sealed::Writable<($($T,)+)> for ($(&mut $B,)+) {
            fn describe_mut(&mut self) -> impl Iterator<Item = TypedField<'_>> {
                [$(TypedField { raw: $B::raw_mut(self.$index), element: Datatype::of::<$T>() }),+].into_iter()
            }

            fn ownership(&self) -> Ownership {
                if $($B::is_foreign(self.$index))||+ { Ownership::Foreign } else { Ownership::Ours }
            }

            fn note_writes(&mut self) {
                $($B::note_write(self.$index);)+
            }
        }

        impl<$($T: Plain, $B: OnDevice<$T> + BufferMut<$T>),+> DeviceFields<($($T,)+)> for ($(&mut $B,)+) {}
    };
    ([$($taken:tt)+], $index:tt $T:ident $B:ident $($rest:tt)*) => {
        tuples!([$($taken)+]);
        tuples!([$($taken)+ $index $T $B] $($rest)*);
    };
}

tuples!(
    [0 T0 B0], 1 T1 B1, 2 T2 B2, 3 T3 B3, 4 T4 B4, 5 T5 B5, 6 T6 B6, 7 T7 B7, 8 T8 B8, 9 T9 B9, 10 T10 B10, 11 T11 B11
);
