//! Host memory for a result that a call fills whole, and that therefore isn't zeroed first.

use allcomm_engine::raw::{Place, Raw};
use allcomm_types::{Datatype, Layout, Plain, Result, vec_with_room};

use crate::buffer::Wrapper;

/// Room for the elements of a new array.
pub(crate) struct Room<T> {
    /// It is empty until it has been [filled](Self::filled).
    values: Vec<T>,
    layout: Layout,
}

impl<T: Plain> Room<T> {
    /// Room for the elements of a length or a layout, or an error where `Vec` would abort.
    pub fn new(layout: impl Into<Layout>) -> Result<Self> {
        let layout = layout.into();
        Ok(Self { values: vec_with_room(layout.len())?, layout })
    }

    /// Describes it as a call's destination.
    pub fn raw_mut(&mut self) -> Raw<'_> {
        Raw::flat(self.values.as_mut_ptr(), self.layout.len(), Place::Host).laid_out(&self.layout)
    }

    /// Where the elements go. It stays the same when the room moves.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.values.as_mut_ptr()
    }

    /// Makes values of the bits that a call has written, and has `wrap` make an array of them.
    ///
    /// # Safety
    /// Every byte of every element has been written.
    pub unsafe fn filled<A>(self, wrap: Wrapper<T, A>) -> A {
        let Self { mut values, layout } = self;
        // SAFETY: the vector has room for so many elements. The caller promises their bits, which are values once repaired.
        unsafe {
            Datatype::of::<T>().repair(values.as_mut_ptr().cast(), layout.len());
            values.set_len(layout.len());
        }
        wrap(values, layout)
    }
}
