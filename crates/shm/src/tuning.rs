//! The sizes at which the algorithms change, derived from the machine's caches.

use std::fs;
use std::sync::LazyLock;

use allcomm_types::units::parse_bytes;
use bytemuck::{Pod, Zeroable};

/// The machine-dependent sizes, in bytes. All ranks of a node must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Tuning {
    /// What a rank sends in one step.
    pub chunk: usize,
    /// Results this long or longer bypass the cache.
    pub streaming_from: usize,
    /// An all-reduce takes one step while that costs a rank at most this much extra reading.
    pub one_step_extra: usize,
    /// Blocks this long or longer may be read straight from their senders, where no fastbox serves better.
    pub direct_from: usize,
    /// Sources this long or longer are read in place if they are in shared memory.
    pub loans_from: usize,
}

/// A second step costs about as long as reading this many bytes from other cores: on 8 Xeon
/// cores one step wins at 1 KiB (2.7 us against 3.1) and loses at 4 KiB (5.5 against 4.5).
const STEP_IN_BYTES: usize = 8 << 10;

/// On 8 Xeon cores, direct reads lose to payloads with blocks of 4 KiB, draw at 32 KiB and win at 128 KiB.
const DIRECT_FROM: usize = 32 << 10;

impl Tuning {
    /// The sizes for `ranks` ranks on this machine.
    pub fn detect(ranks: usize) -> Self {
        static CACHES: LazyLock<[usize; 2]> =
            LazyLock::new(|| [cache_size(2).unwrap_or(1 << 20), cache_size(3).unwrap_or(8 << 20)]);
        let [private, shared] = *CACHES;
        Self {
            // Two slots, the piece of the input and the piece of the result share the private cache.
            chunk: (private / 8).clamp(128 << 10, 512 << 10).max(ranks * 4096),
            // An input and a result for every rank no longer fit in the shared one. Its size is the whole
            // chip's, of which a job or a virtual machine gets a few MiB a core.
            streaming_from: (shared / (2 * ranks)).min(4 << 20).max(private),
            one_step_extra: STEP_IN_BYTES,
            direct_from: DIRECT_FROM,
            loans_from: STEP_IN_BYTES,
        }
    }

    /// Sizes scaled to a given chunk, so that tiny chunks reach every algorithm with short arrays.
    pub fn scaled(chunk: usize) -> Self {
        Self {
            chunk,
            streaming_from: 4 * chunk,
            one_step_extra: STEP_IN_BYTES.min(chunk / 4),
            direct_from: 3 * chunk,
            loans_from: chunk / 2,
        }
    }

    /// The chunk, as a whole number of cache lines for each of `ranks`.
    #[inline]
    pub(crate) fn chunk(self, ranks: usize) -> usize {
        ranks * self.share(ranks)
    }

    /// One rank's share of the chunk.
    #[inline]
    pub(crate) fn share(self, ranks: usize) -> usize {
        (self.chunk / ranks / 64).max(1) * 64
    }
}

fn cache_size(level: u32) -> Option<usize> {
    (0..8).find_map(|index| {
        let read = |name| {
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"))
                .ok()
        };
        (read("level")?.trim().parse() == Ok(level)).then(|| parse_bytes(&read("size")?))?
    })
}
