//! The types whose values can travel as their bytes.

use std::alloc::{Layout, alloc_zeroed};
use std::any::TypeId;
use std::ptr::NonNull;

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

use crate::error::{Error, Result};

/// A type whose values travel as their bytes: a number, `bool`, an array of numbers such as `[f64; 3]`, or a
/// `#[repr(C)]` struct that derives [bytemuck](https://docs.rs/bytemuck)'s `Pod` and `Zeroable`. Every call that only
/// moves data takes these, on the host and on a GPU. Sealed.
///
/// Ranks compare the type's size and its full name. Its size is at least 1 byte, and its alignment at most 256.
///
/// A type in which not all bits are a value, such as `bool`, or a struct or enum that derives `NoUninit`,
/// `CheckedBitPattern` and `Zeroable`, is checked as it arrives on the host, at the cost of a copy. Other bits, which a
/// GPU's memory may hold, then become `true` in a `bool`, and zeros in anything else. cudarc's slices can't receive it.
#[diagnostic::on_unimplemented(
    message = "allcomm can't send `{Self}` as plain bytes",
    label = "this may have padding or pointers in it",
    note = "give a struct `#[repr(C)]` and `#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]`",
    note = "padding has no value to send: order the fields from the widest down, and fill any gap with a field",
    note = "a tuple, `String` or `Vec` can go by `send_value`, `broadcast_value` and their kin (feature `serde-1`)"
)]
pub trait Plain: sealed::Sealed + Copy + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: NoUninit + CheckedBitPattern + Zeroable + Send + Sync> Plain for T {}

/// A function that turns each of so many elements at an address into a value, if its bits are not one. The address need
/// not be aligned.
pub(crate) type Repair = unsafe fn(*mut u8, usize);

mod sealed {
    pub trait Sealed {
        /// The type's repair, or `None` if any bits are a value.
        #[doc(hidden)]
        fn allcomm_repair() -> Option<super::Repair>;
    }
}

#[diagnostic::do_not_recommend]
impl<T: NoUninit + CheckedBitPattern + Zeroable> sealed::Sealed for T {
    #[inline(always)]
    fn allcomm_repair() -> Option<Repair> {
        (TypeId::of::<T::Bits>() != TypeId::of::<T>()).then_some(repair::<T>)
    }
}

/// The [`Repair`] of `T`. A bad `bool` becomes true, and anything else zeros.
///
/// # Safety
/// There are `len` times the bytes of a `T` at `first`, which can be read and written.
unsafe fn repair<T: CheckedBitPattern + 'static>(first: *mut u8, len: usize) {
    let filler = u8::from(TypeId::of::<T>() == TypeId::of::<bool>());
    for index in 0..len {
        // SAFETY: the caller promises that this element can be read and written, and `Bits` has the size of `T` and takes any bits.
        unsafe {
            let element = first.cast::<T::Bits>().add(index);
            if !T::is_valid_bit_pattern(&element.read_unaligned()) {
                element.write_bytes(filler, 1);
            }
        }
    }
}

/// The value whose bytes are all zero.
pub fn zero<T: Plain>() -> T {
    // SAFETY: every plain type is `Zeroable`.
    unsafe { std::mem::zeroed() }
}

#[cold]
fn no_memory_for<T>(len: usize) -> Error {
    let doing = format!("allocating {len} x {} on the host", std::any::type_name::<T>());
    Error::io(&doing, std::io::ErrorKind::OutOfMemory)
}

/// Makes an empty `Vec` with room for `len` elements, or returns an error where `Vec::with_capacity` would abort.
pub fn vec_with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| no_memory_for::<T>(len))?;
    Ok(values)
}

/// Makes `len` zeros, or returns an error where `vec!` would abort. Large ones cost nothing until they are touched.
pub fn zeroed_vec<T: Plain>(len: usize) -> Result<Vec<T>> {
    let refused = || no_memory_for::<T>(len);
    let layout = Layout::array::<T>(len).map_err(|_| refused())?;
    if layout.size() == 0 {
        return Ok(vec![zero(); len]);
    }
    // SAFETY: the layout is not empty.
    let address = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(refused)?;
    // SAFETY: the memory has the layout of a `Vec` of that capacity, and zeros are a value of every plain type.
    Ok(unsafe { Vec::from_raw_parts(address.as_ptr().cast(), len, len) })
}
