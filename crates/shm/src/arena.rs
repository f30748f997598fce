//! Memory for the ranks' own arrays, which the other ranks of the node have mapped too.
//!
//! An *arena* is one segment: a page that counts the dropped shares, and then each rank's [`Share`]. Only its
//! owner ever writes a share. A process keeps the arena mapped until every rank has dropped its share,
//! because any of them may still pass its own to a collective.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use allcomm_types::process::Origin;
use allcomm_types::{Result, lock};

use crate::fork;
use crate::segment::{MAX_PAGE, Segment};

/// One process's mapping of an arena.
#[derive(Debug)]
pub(crate) struct Arena {
    segment: Segment,
    id: u64,
    /// The sorted [tokens](process_token) of the processes that have mapped it, one for each rank.
    members: Vec<u64>,
}

impl Arena {
    /// A number that is the same in every process, and unlike that of any other live arena.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its address in this process.
    pub fn start(&self) -> *mut u8 {
        self.segment.as_ptr()
    }

    /// Whether the process with this [token](process_token) has mapped it.
    pub fn is_mapped_by(&self, token: u64) -> bool {
        self.members.binary_search(&token).is_ok()
    }

    /// The number of shares that have been dropped.
    fn dropped(&self) -> &AtomicUsize {
        // SAFETY: the first page is mapped, starts as zeros, and is used for nothing else.
        unsafe { AtomicUsize::from_ptr(self.start().cast()) }
    }
}

/// The arenas that have been [published](Share::publish), the latest last.
static ARENAS: Mutex<Vec<Arc<Arena>>> = Mutex::new(Vec::new());

/// Unmaps the arenas whose shares have all been dropped.
fn unmap_deserted() {
    lock(&ARENAS).retain(|arena| arena.dropped().load(Ordering::Relaxed) < arena.members.len());
}

fn find(is_wanted: impl Fn(&Arena) -> bool) -> Option<Arc<Arena>> {
    lock(&ARENAS).iter().rev().find(|arena| is_wanted(arena)).cloned()
}

/// The published arena in which `address` lies, if any.
pub(crate) fn containing(address: *const u8) -> Option<Arc<Arena>> {
    find(|arena| address.addr().wrapping_sub(arena.start().addr()) < arena.segment.size())
}

/// The published arena with this `id`, if it is still mapped.
pub(crate) fn with_id(id: u64) -> Option<Arc<Arena>> {
    find(|arena| arena.id == id)
}

/// A random number that stands for this process. Unlike a pid, it means the same in every container.
pub fn process_token() -> u64 {
    use std::hash::BuildHasher;
    static TOKEN: LazyLock<u64> = LazyLock::new(|| std::hash::RandomState::new().hash_one(0));
    *TOKEN
}

/// One rank's part of an arena, which starts as zeros.
#[derive(Debug)]
pub struct Share {
    arena: Arc<Arena>,
    range: Range<usize>,
    origin: Origin,
}

impl Share {
    /// The size of an arena for shares of these `sizes`, or `None` if that overflows.
    pub fn extent(sizes: &[usize]) -> Option<usize> {
        // Each share starts on a page, behind the page that counts the dropped ones.
        let mut end = MAX_PAGE;
        for size in sizes {
            end = end.checked_add(size.checked_next_multiple_of(MAX_PAGE)?)?;
        }
        Some(end)
    }

    /// Takes share `rank` of a fresh `segment`, which is as long as the [extent](Self::extent) of `sizes`.
    /// `members` has each rank's token.
    pub fn new(
        mut segment: Segment,
        sizes: &[usize],
        rank: usize,
        mut members: Vec<u64>,
    ) -> Result<Self> {
        let start = Self::extent(&sizes[..rank]).expect("the whole doesn't overflow");
        let range = start..start + sizes[rank];
        let id = segment.inode()?;
        segment.reserve(0..size_of::<AtomicUsize>())?;
        segment.reserve(range.clone())?;
        segment.close_file();
        members.sort_unstable();
        Ok(Self::of(Arena { segment, id, members }, range))
    }

    /// Makes the only share of an arena that no other process has.
    pub fn private(size: usize) -> Result<Self> {
        let segment = Segment::private(size.saturating_add(MAX_PAGE))?;
        // It is never published, so it needs no id.
        let arena = Arena { segment, id: 0, members: Vec::new() };
        Ok(Self::of(arena, MAX_PAGE..MAX_PAGE + size))
    }

    fn of(arena: Arena, range: Range<usize>) -> Self {
        let share = Self { arena: Arc::new(arena), range, origin: Origin::here() };
        // SAFETY: shares start on pages and have none in common, and `drop` unregisters it.
        unsafe { fork::register(share.as_ptr(), share.range.len()) };
        share
    }

    /// Lets other ranks read the arena in place. It is called once every member is known to have its share.
    pub fn publish(&self) {
        unmap_deserted();
        lock(&ARENAS).push(self.arena.clone());
    }

    /// Its start, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.arena.start().wrapping_add(self.range.start)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        if !self.range.is_empty() {
            fork::unregister(self.as_ptr());
        }
        // SAFETY: the pages up to the next share are ours, and are not used again.
        unsafe { self.arena.segment.release(self.range.clone()) };
        self.arena.dropped().fetch_add(1, Ordering::Relaxed);
        unmap_deserted();
    }
}
