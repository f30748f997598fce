//! Memory for the ranks' own arrays, which the other ranks of the node have mapped too.
//!
//! An *arena* is one segment: a page that counts its holders, and then each rank's [`Share`]. Only its
//! owner ever writes a share. A process keeps the arena mapped until every rank has dropped its share,
//! because any of them may still pass its own to a collective.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use allcomm_types::process::Origin;
use allcomm_types::{Result, lock};

use crate::fork;
use crate::segment::Segment;

/// Shares start on a page, of any size that Linux uses.
const PAGE: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct Arena {
    pub segment: Segment,
    /// The same in every process, and unlike that of any other live arena.
    pub id: u64,
    /// The sorted [tokens](process_token) of the processes that have mapped it.
    pub members: Vec<u64>,
}

impl Arena {
    /// Counts the shares that have been dropped.
    fn dropped(&self) -> &AtomicUsize {
        // SAFETY: the first page is mapped, starts as zeros, and is used for nothing else.
        unsafe { AtomicUsize::from_ptr(self.segment.as_ptr().cast()) }
    }
}

static ARENAS: Mutex<Vec<Arc<Arena>>> = Mutex::new(Vec::new());

fn unmap_deserted() {
    lock(&ARENAS).retain(|arena| arena.dropped().load(Ordering::Relaxed) < arena.members.len());
}

pub(crate) fn find(is_it: impl Fn(&Arena) -> bool) -> Option<Arc<Arena>> {
    lock(&ARENAS).iter().rev().find(|arena| is_it(arena)).cloned()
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
        sizes
            .iter()
            .try_fold(PAGE, |end, size| end.checked_add(size.checked_next_multiple_of(PAGE)?))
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
        let id = segment.locator()?[3];
        segment.reserve(0..size_of::<usize>()).and_then(|()| segment.reserve(range.clone()))?;
        segment.close_file();
        members.sort_unstable();
        Ok(Self::of(Arena { segment, id, members }, range))
    }

    /// The only share of an arena that no other process has.
    pub fn private(size: usize) -> Result<Self> {
        let segment = Segment::private(size.saturating_add(PAGE))?;
        Ok(Self::of(Arena { segment, id: 0, members: Vec::new() }, PAGE..PAGE + size))
    }

    fn of(arena: Arena, range: Range<usize>) -> Self {
        let share = Self { arena: Arc::new(arena), range, origin: Origin::here() };
        // SAFETY: shares start on pages and have none in common, and `drop` unregisters it.
        unsafe { fork::register(share.as_ptr(), share.range.len()) };
        share
    }

    /// Lets collectives read the arena in place, once every member is known to have its share.
    pub fn publish(&self) {
        unmap_deserted();
        lock(&ARENAS).push(self.arena.clone());
    }

    /// Its start, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.arena.segment.as_ptr().wrapping_add(self.range.start)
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

/// An arena's id and an offset in it, or between threads 0 and an address. All zeros is no loan.
pub(crate) type Loan = [u64; 2];

/// For each rank, the address of the source that it has lent in this call, and what keeps that mapped.
#[derive(Debug, Default)]
pub(crate) struct Loans(pub Vec<Option<(usize, Option<Arc<Arena>>)>>);

impl Loans {
    #[inline]
    pub fn source(&self, rank: usize) -> Option<*const u8> {
        self.0.get(rank)?.as_ref().map(|loan| std::ptr::with_exposed_provenance(loan.0))
    }

    pub fn count(&self) -> usize {
        self.0.iter().flatten().count()
    }
}
