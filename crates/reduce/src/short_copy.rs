//! Copying many short runs of bytes, where a call of `memcpy` would take longer than each copy.

/// The bytes of an element. For the sizes of numbers it is a constant, so that copying one is a single move.
pub trait Size: Copy {
    /// The number of bytes.
    fn get(self) -> usize;
}

/// A size that the compiler knows.
#[derive(Clone, Copy, Debug)]
pub struct Fixed<const BYTES: usize>;

impl<const BYTES: usize> Size for Fixed<BYTES> {
    #[inline(always)]
    fn get(self) -> usize {
        BYTES
    }
}

impl Size for usize {
    #[inline(always)]
    fn get(self) -> usize {
        self
    }
}

/// Evaluates an expression with a [`Size`] of so many bytes, which is [`Fixed`] if a number has that many.
#[macro_export]
macro_rules! sized {
    ($bytes:expr, |$size:ident| $body:expr) => {
        $crate::sized!($bytes, |$size| $body, 1 2 4 8 16)
    };
    ($bytes:expr, |$size:ident| $body:expr, $($fixed:literal)*) => {
        match $bytes {
            $($fixed => {
                let $size = $crate::Fixed::<$fixed>;
                $body
            })*
            $size => $body,
        }
    };
}

/// Copies so many `bytes`.
///
/// # Safety
/// They can be read at `src` and written at `dst`, and the two don't overlap.
#[inline(always)]
pub unsafe fn copy_short(src: *const u8, dst: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for the bytes, among which are the two pieces at their ends.
    unsafe {
        // Two pieces of a constant length cover the run.
        let both_ends = |piece: usize| {
            src.copy_to_nonoverlapping(dst, piece);
            src.add(bytes - piece).copy_to_nonoverlapping(dst.add(bytes - piece), piece);
        };
        match bytes {
            17..=32 => both_ends(16),
            33..=64 => both_ends(32),
            65..=128 => both_ends(64),
            _ => src.copy_to_nonoverlapping(dst, bytes),
        }
    }
}
