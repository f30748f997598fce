//! Transfers between threads, matched as MPI matches them.
//!
//! Each rank has a table of the sends to it and its receives that are not yet matched. Whichever end comes
//! second copies the bytes, under the table's lock. So an end that takes the lock can always withdraw.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_reduce::{Stores, copy};
use allcomm_types::{Error, lock};

/// A communicator's context, and a tag.
pub(crate) type Key = (u64, i32);

type Table = HashMap<Key, VecDeque<Arc<Posting>>>;

/// What the ranks of one `run_threads` share.
#[derive(Debug)]
pub(crate) struct Fabric {
    tables: Box<[Mutex<Table>]>,
    /// The ranks that have returned an error. Their close notices went before that was known.
    pub failures: Mutex<Vec<(u32, Error)>>,
    /// The transfers that each rank has sent, and their bytes.
    sent: Box<[[AtomicU64; 2]]>,
    /// What a rank is handing to the others.
    shared: Mutex<HashMap<u64, Arc<dyn Any + Send + Sync>>>,
}

#[derive(Debug)]
struct Posting {
    sends: bool,
    /// `None` for a receive from any rank.
    from: Option<usize>,
    address: usize,
    len: usize,
    moved: OnceLock<usize>,
    /// The bytes of a send from another process.
    _owned: Vec<u8>,
}

/// Dropping one withdraws it.
#[derive(Debug)]
pub(crate) struct Transfer {
    end: Arc<Posting>,
    /// Where it waits, unless it was matched at once.
    listed: Option<(Arc<Fabric>, usize, Key)>,
}

impl Fabric {
    pub fn new(ranks: usize) -> Arc<Self> {
        let tables = (0..ranks).map(|_| Mutex::default()).collect();
        let sent = (0..ranks).map(|_| Default::default()).collect();
        Arc::new(Self { tables, sent, failures: Mutex::default(), shared: Mutex::default() })
    }

    /// Starts one end of a transfer to rank `to`.
    ///
    /// # Safety
    /// The bytes stay valid, and free of conflicting access, until it is complete or dropped.
    pub unsafe fn start(
        self: &Arc<Self>,
        sends: bool,
        (from, to, key): (Option<usize>, usize, Key),
        address: *const u8,
        len: usize,
    ) -> Transfer {
        let address = address.expose_provenance();
        let end = Arc::new(Posting {
            sends,
            from,
            address,
            len,
            moved: OnceLock::new(),
            _owned: Vec::new(),
        });
        // SAFETY: the caller's promise.
        let is_listed = unsafe { self.post(&end, (to, key)) };
        Transfer { end, listed: is_listed.then(|| (self.clone(), to, key)) }
    }

    /// Counts a transfer of so many `bytes` from that rank.
    pub fn count(&self, rank: usize, bytes: usize) {
        self.sent[rank]
            .iter()
            .zip([1, bytes])
            .for_each(|(total, more)| _ = total.fetch_add(more as u64, Relaxed));
    }

    pub fn sent_by(&self, rank: usize) -> [u64; 2] {
        self.sent[rank].each_ref().map(|total| total.load(Relaxed))
    }

    /// Has `bytes` wait for their receive in the first table.
    pub fn deliver(&self, from: usize, key: Key, bytes: Vec<u8>) {
        let from = Some(from);
        let address = bytes.as_ptr().expose_provenance();
        let len = bytes.len();
        let end =
            Posting { sends: true, from, address, len, moved: OnceLock::new(), _owned: bytes };
        // SAFETY: it owns its bytes.
        unsafe { self.post(&Arc::new(end), (0, key)) };
    }

    /// Drops what has been [delivered](Self::deliver) for a communicator that has ended.
    pub fn drop_context(&self, context: u64) {
        lock(&self.tables[0]).retain(|key, _| key.0 != context);
    }

    /// Matches one `end`, or else lists it and returns true.
    unsafe fn post(&self, end: &Arc<Posting>, (to, key): (usize, Key)) -> bool {
        let Posting { sends, from, .. } = **end;
        let mut table = lock(&self.tables[to]);
        let waiting = table.entry(key).or_default();
        let matches = |other: &Arc<Posting>| {
            other.sends != sends && other.from.zip(from).is_none_or(|(a, b)| a == b)
        };
        let Some(other) = waiting.iter().position(matches).and_then(|index| waiting.remove(index))
        else {
            waiting.push_back(end.clone());
            return true;
        };
        if waiting.is_empty() {
            table.remove(&key);
        }
        let (src, dst) = if sends { (end, &other) } else { (&other, end) };
        let len = src.len.min(dst.len);
        // SAFETY: the caller's promise, and the other end can't be withdrawn while the table is locked.
        unsafe { copy(src.address as _, dst.address as _, len, Stores::Cached) };
        [src, dst].into_iter().for_each(|end| _ = end.moved.set(len));
        false
    }

    /// The value that the first rank to ask for `key` makes. [`forget`](Self::forget) it once all have.
    pub fn share<T: Send + Sync + 'static>(&self, key: u64, make: impl FnOnce() -> T) -> Arc<T> {
        let value = lock(&self.shared).entry(key).or_insert_with(|| Arc::new(make())).clone();
        value.downcast().expect("the ranks are in the same call")
    }

    pub fn forget(&self, key: u64) {
        lock(&self.shared).remove(&key);
    }
}

impl Transfer {
    /// The bytes that were moved, once they have been.
    #[inline]
    pub fn moved(&self) -> Option<usize> {
        self.end.moved.get().copied()
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some((fabric, to, key)) = self.listed.as_ref().filter(|_| self.moved().is_none()) {
            let mut table = lock(&fabric.tables[*to]);
            let waiting = table.entry(*key).or_default();
            waiting.retain(|end| !Arc::ptr_eq(end, &self.end));
            if waiting.is_empty() {
                table.remove(key);
            }
        }
    }
}
