//! Copying, with a say in whether the destination stays in the cache.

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

/// Stores `tile`, a multiple of 16 bytes long, past the cache. [`end_streaming`] must follow.
///
/// # Safety
/// `dst` has room for it, and is aligned to 16 bytes.
#[inline(always)]
pub(crate) unsafe fn stream_tile<T>(tile: &T, dst: *mut u8) {
    for at in (0..size_of::<T>()).step_by(16) {
        // SAFETY: these 16 bytes lie in the tile, and the caller has aligned room for them at `dst`.
        unsafe {
            let src = std::ptr::from_ref(tile).cast::<u8>().add(at);
            let dst = dst.add(at);
            #[cfg(target_arch = "x86_64")]
            {
                use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
                _mm_stream_si128(dst.cast(), _mm_loadu_si128(src.cast()));
            }
            #[cfg(not(target_arch = "x86_64"))]
            src.copy_to_nonoverlapping(dst, 16);
        }
    }
}

/// Streaming stores are not ordered by a later release store unless fenced.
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

    use super::Stores;
    use crate::isa::{Isa, Level, prefetch};

    /// Bytes ahead of the read position to prefetch.
    const PREFETCH: usize = 2048;

    /// On AMD, the `rep movsb` in `memcpy` drops from 40 GB/s to 2 if `dst` is 1 to 31 bytes further
    /// on than `src`, modulo 4 KiB: the CPU compares only 12 bits, whatever the size of a page. Two arrays
    /// in a row from `malloc` often are.
    #[inline]
    pub(super) fn trips_memcpy(src: *const u8, dst: *mut u8, bytes: usize) -> bool {
        bytes >= 2048 && (1..32).contains(&(dst.addr().wrapping_sub(src.addr()) % 4096))
    }

    macro_rules! copy_lines {
        ($name:ident, $feature:literal, $vector:ty, $stream:ident) => {
            #[target_feature(enable = $feature)]
            unsafe fn $name(src: *const u8, dst: *mut u8, bytes: usize, stores: Stores) {
                for line in (0..bytes).step_by(64) {
                    if line + PREFETCH < bytes {
                        prefetch(src.wrapping_add(line + PREFETCH));
                    }
                    for at in (line..line + 64).step_by(size_of::<$vector>()) {
                        // SAFETY: `copy` passes whole lines of `dst`.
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

    pub(super) unsafe fn copy(
        isa: Isa,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        stores: Stores,
    ) {
        let head = (dst.addr().wrapping_neg() % 64).min(bytes);
        let lines = (bytes - head) / 64 * 64;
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
        let both = |isa| [Stores::Cached, Stores::Streaming].map(|stores| (isa, stores));
        for (isa, stores) in Isa::available().flat_map(both) {
            for (offset, bytes) in (0..70).flat_map(|at| [0, 1, 63, 64, 200, 4097].map(|n| (at, n)))
            {
                let mut dst = vec![0u8; 5000];
                let mut expected = vec![0u8; 5000];
                expected[offset..][..bytes].copy_from_slice(&src[3..][..bytes]);
                // SAFETY: both ranges lie within their vectors.
                unsafe {
                    copy(isa, src.as_ptr().add(3), dst.as_mut_ptr().add(offset), bytes, stores)
                };
                assert!(dst == expected, "{bytes} bytes at {offset}, {isa:?}, {stores:?}");
            }
        }
    }
}

/// Fills `bytes` at `dst` with copies of `element`, a number.
///
/// # Safety
/// They can be written, and are a whole number of elements.
pub unsafe fn repeat(element: &[u8], dst: *mut u8, bytes: usize) {
    let mut filled = element.len().min(bytes);
    // SAFETY: each copy doubles what has been filled, or fills the rest.
    unsafe {
        element.as_ptr().copy_to_nonoverlapping(dst, filled);
        while filled < bytes {
            // From a page on, the source stays in the first-level cache.
            let len = filled.min(bytes - filled).min(4096 / element.len() * element.len());
            dst.copy_to_nonoverlapping(dst.add(filled), len);
            filled += len;
        }
    }
}
