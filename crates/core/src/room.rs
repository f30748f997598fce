//! Host memory for a result that a call fills whole, and that therefore isn't zeroed first.

use allcomm_types::{Datatype, Plain, Result, vec_with_room};

/// Room for the elements of a new `Vec`.
pub(crate) struct Room<T> {
    /// It is empty until it has been [filled](Self::filled).
    values: Vec<T>,
    len: usize,
}

impl<T: Plain> Room<T> {
    /// Room for `len` elements, or an error where `Vec` would abort.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { values: vec_with_room(len)?, len })
    }

    /// Where the elements go. It stays the same when the room moves.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.values.as_mut_ptr()
    }

    /// Makes values of the bits that a call has written.
    ///
    /// # Safety
    /// Every byte of every element has been written.
    pub unsafe fn filled(mut self) -> Vec<T> {
        // SAFETY: the vector has room for so many elements. The caller promises their bits, which are values once repaired.
        unsafe {
            Datatype::of::<T>().repair(self.values.as_mut_ptr().cast(), self.len);
            self.values.set_len(self.len);
        }
        self.values
    }
}
