//! Copying, with a say in whether the destination stays in the cache.

use crate::isa::prefetch_to_write;

/// Where a copy leaves its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// In the cache, for a destination that will be read soon.
    Cached,
    /// In memory, for a destination too large for the cache. Its old contents are not read first,
    /// and it evicts nothing.
    Streaming,
}

/// Copies `bytes` from `src` to `dst`. Does nothing if they are the same place.
///
/// # Safety
/// Both are valid for `bytes`, and are either equal or disjoint.
#[inline]
pub unsafe fn copy(src: *const u8, dst: *mut u8, bytes: usize, stores: Stores) {
    if src == dst {
        return;
    }
    // SAFETY: the caller keeps both valid for `bytes`, and since they are not equal they are disjoint.
    unsafe {
        match stores {
            #[cfg(target_arch = "x86_64")]
            _ if stores == Stores::Streaming || x86::trips_memcpy(src, dst, bytes) => {
                x86::copy(crate::isa::Isa::best(), src, dst, bytes, stores);
            }
            _ => src.copy_to_nonoverlapping(dst, bytes),
        }
    }
}

/// Copies `bytes` from `src` to a place that other cores have read since it was last written.
///
/// Each line must first be taken from them, which `memcpy` does few at a time. Asking ahead takes a sixth off a broadcast of
/// 1 MiB on 8 Xeon cores.
///
/// # Safety
/// Both are valid for `bytes`, and are either equal or disjoint.
#[inline]
pub(crate) unsafe fn copy_over_read_lines(src: *const u8, dst: *mut u8, bytes: usize) {
    const PIECE: usize = 512;
    const AHEAD: usize = 2 * PIECE;
    let mut done = 0;
    while done + AHEAD + PIECE <= bytes {
        prefetch_to_write(dst.wrapping_add(done + AHEAD), PIECE);
        // SAFETY: the piece lies within the caller's `bytes`.
        unsafe { copy(src.add(done), dst.add(done), PIECE, Stores::Cached) };
        done += PIECE;
    }
    // SAFETY: this is the rest of the caller's `bytes`.
    unsafe { copy(src.wrapping_add(done), dst.wrapping_add(done), bytes - done, Stores::Cached) };
}

/// The bytes of the narrowest store that bypasses the cache, and the alignment that it needs.
pub(crate) const STREAMED: usize = 16;

/// Stores `tile`, a multiple of [`STREAMED`] bytes long, past the cache. [`end_streaming`] must follow.
///
/// # Safety
/// `dst` has room for it, and is aligned to that many bytes.
#[inline(always)]
pub(crate) unsafe fn stream_tile<T>(tile: &T, dst: *mut u8) {
    for at in (0..size_of::<T>()).step_by(STREAMED) {
        // SAFETY: these bytes lie in the tile, and the caller has aligned room for them at `dst`.
        unsafe {
            let src = std::ptr::from_ref(tile).cast::<u8>().add(at);
            let dst = dst.add(at);
            #[cfg(target_arch = "x86_64")]
            {
                use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
                _mm_stream_si128(dst.cast(), _mm_loadu_si128(src.cast()));
            }
            #[cfg(not(target_arch = "x86_64"))]
            src.copy_to_nonoverlapping(dst, STREAMED);
        }
    }
}

/// Fences the streaming stores so far, which a later release store would not order otherwise.
#[inline]
pub(crate) fn end_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use allcomm_types::units::CACHE_LINE;

    use super::Stores;
    use crate::isa::{Isa, Level, prefetch};

    /// How far ahead of the read position to prefetch, in bytes.
    const PREFETCH: usize = 2048;

    /// Whether `memcpy` may be slow for this copy.
    ///
    /// On AMD, the `rep movsb` in `memcpy` drops from 40 GB/s to 2 if `dst` is 1 to 31 bytes further
    /// on than `src`, modulo 4 KiB: the CPU compares only 12 bits, whatever the size of a page. Two arrays
    /// in a row from `malloc` often are.
    #[inline]
    pub(super) fn trips_memcpy(src: *const u8, dst: *mut u8, bytes: usize) -> bool {
        /// A shorter copy takes no `rep movsb`.
        const LONG: usize = 2048;
        let distance = dst.addr().wrapping_sub(src.addr()) % (1 << 12);
        bytes >= LONG && (1..32).contains(&distance)
    }

    macro_rules! copy_lines {
        ($name:ident, $feature:literal, $vector:ty, $stream:ident) => {
            /// Copies whole cache lines.
            ///
            /// # Safety
            /// The CPU has the feature. `src` and `dst` are disjoint and valid for `bytes`, which are whole lines of `dst`.
            #[target_feature(enable = $feature)]
            unsafe fn $name(src: *const u8, dst: *mut u8, bytes: usize, stores: Stores) {
                for line in (0..bytes).step_by(CACHE_LINE) {
                    if line + PREFETCH < bytes {
                        prefetch(src.wrapping_add(line + PREFETCH));
                    }
                    for at in (line..line + CACHE_LINE).step_by(size_of::<$vector>()) {
                        // SAFETY: the caller promises whole lines of `dst`, so the vector is in range and its store aligned.
                        unsafe {
                            let value = src.add(at).cast::<$vector>().read_unaligned();
                            match stores {
                                Stores::Cached => dst.add(at).cast::<$vector>().write(value),
                                Stores::Streaming => $stream(dst.add(at).cast(), value),
                            }
                        }
                    }
                }
            }
        };
    }
    copy_lines!(sse2, "sse2", __m128i, _mm_stream_si128);
    copy_lines!(avx2, "avx2", __m256i, _mm256_stream_si256);
    copy_lines!(avx512, "avx512f", __m512i, _mm512_stream_si512);

    /// Copies with the vector instructions of `isa`.
    ///
    /// # Safety
    /// `src` and `dst` are disjoint, and valid for `bytes`.
    pub(super) unsafe fn copy(
        isa: Isa,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        stores: Stores,
    ) {
        let head = (dst.addr().wrapping_neg() % CACHE_LINE).min(bytes);
        let lines = (bytes - head) / CACHE_LINE * CACHE_LINE;
        let tail = head + lines;
        let copy_lines = match isa.0 {
            Level::Baseline => sse2,
            Level::Avx2 => avx2,
            Level::Avx512 => avx512,
        };
        // SAFETY: the three pieces lie within `bytes`, and this CPU has the level of any `Isa`.
        unsafe {
            src.copy_to_nonoverlapping(dst, head);
            copy_lines(src.add(head), dst.add(head), lines, stores);
            src.add(tail).copy_to_nonoverlapping(dst.add(tail), bytes - tail);
        }
        if stores == Stores::Streaming {
            super::end_streaming();
        }
    }

    #[test]
    fn copies_exactly_the_bytes_asked_for_at_any_alignment() {
        let src: Vec<u8> = (0..5000).map(|i| (i % 251) as u8 + 1).collect();
        let check = |isa, stores, offset: usize, bytes: usize| {
            let mut dst = vec![0u8; 5000];
            let mut expected = vec![0u8; 5000];
            expected[offset..][..bytes].copy_from_slice(&src[3..][..bytes]);
            // SAFETY: both ranges lie within their vectors.
            unsafe { copy(isa, src[3..].as_ptr(), dst[offset..].as_mut_ptr(), bytes, stores) };
            assert!(dst == expected, "{bytes} bytes at {offset}, {isa:?}, {stores:?}");
        };
        for isa in Isa::available() {
            for offset in 0..70 {
                for bytes in [0, 1, 63, 64, 200, 4097] {
                    check(isa, Stores::Cached, offset, bytes);
                    check(isa, Stores::Streaming, offset, bytes);
                }
            }
        }
    }
}

/// Fills `bytes` at `dst` with copies of `element`, a number.
///
/// # Safety
/// Those bytes can be written, and are a whole number of elements.
pub unsafe fn repeat(element: &[u8], dst: *mut u8, bytes: usize) {
    /// No copy is longer than this, so that its source stays in the first-level cache.
    const MAX_COPY: usize = 4096;
    let mut filled = element.len().min(bytes);
    // SAFETY: the caller promises that `bytes` can be written, and these are no more.
    unsafe { element.as_ptr().copy_to_nonoverlapping(dst, filled) };
    while filled < bytes {
        let len = filled.min(bytes - filled).min(MAX_COPY / element.len() * element.len());
        // SAFETY: the source has been filled, and the copy goes behind it, within `bytes`.
        unsafe { dst.copy_to_nonoverlapping(dst.add(filled), len) };
        filled += len;
    }
}
