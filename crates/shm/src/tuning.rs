//! The sizes at which the algorithms change, derived from the machine's caches.

use std::fs;
use std::sync::LazyLock;

use allcomm_types::units::{parse_bytes, whole_lines};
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

/// A chunk that is detected is within these bounds. A rank's memory is three chunks, however many ranks there are.
const MIN_CHUNK: usize = 128 << 10;
const MAX_CHUNK: usize = 512 << 10;

/// Within those bounds, it has at least this many bytes for each rank.
const MIN_SHARE: usize = 4 << 10;

/// The size of the shared cache is the whole chip's, of which a job or a virtual machine gets about this much a core.
const MAX_CACHE_FOR_A_RANK: usize = 4 << 20;

/// The sizes of the caches, in bytes. Usual ones stand in where Linux doesn't tell.
#[derive(Clone, Copy)]
struct Caches {
    /// The second level, which each core has to itself.
    private: usize,
    /// The third level.
    shared: usize,
}

static CACHES: LazyLock<Caches> = LazyLock::new(|| Caches {
    private: cache_size(2).unwrap_or(1 << 20),
    shared: cache_size(3).unwrap_or(8 << 20),
});

impl Tuning {
    /// The sizes for `ranks` ranks on this machine.
    pub fn detect(ranks: usize) -> Self {
        let Caches { private, shared } = *CACHES;
        Self {
            // Two slots, the piece of the input and the piece of the result share the private cache, and take half of it.
            chunk: (private / 8).max(ranks * MIN_SHARE).clamp(MIN_CHUNK, MAX_CHUNK),
            // From here an input and a result for every rank no longer fit in the shared cache.
            streaming_from: (shared / (2 * ranks)).min(MAX_CACHE_FOR_A_RANK).max(private),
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
        whole_lines(self.chunk / ranks)
    }
}

/// The size of the first core's cache of that `level`.
fn cache_size(level: u32) -> Option<usize> {
    /// Linux numbers the caches of a core from 0, and none has this many.
    const MAX_CACHES: usize = 8;
    let read = |index: usize, name: &str| {
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok()
    };
    let level_of = |index| read(index, "level")?.trim().parse::<u32>().ok();
    (0..MAX_CACHES)
        .filter(|&index| level_of(index) == Some(level))
        .find_map(|index| parse_bytes(&read(index, "size")?))
}
