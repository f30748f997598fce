//! Matching sends with receives as MPI does, for the transports that don't have MPI to do it.
//!
//! Each receiving rank has a *mailbox*, which lists the sends to it and its own receives that are not yet matched.
//! Whichever end comes second copies the bytes, under the mailbox's lock. So an end that takes the lock can always withdraw.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_reduce::{Stores, copy};
use allcomm_types::{Result, lock};
use smallbox::smallbox;

use super::interface::{Pending, Transfer};

/// What a send and a receive must have in common, besides the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// The context of their group.
    pub context: u64,
    pub tag: i32,
}

/// The unmatched ends of the transfers to one rank, the oldest first.
#[derive(Debug, Default)]
pub(super) struct MatchQueues(Mutex<HashMap<Key, VecDeque<Arc<Posting>>>>);

#[derive(Clone, Copy, Debug)]
enum PostingRole {
    Send {
        from: usize,
    },
    /// It takes a message from one rank, or with `None` from any.
    Receive {
        from: Option<usize>,
    },
}

/// One end of a transfer.
#[derive(Debug)]
struct Posting {
    role: PostingRole,
    address: usize,
    len: usize,
    /// The number of bytes that were copied, once they have been.
    copied: OnceLock<usize>,
    /// The bytes at `address`, if they have come from another process.
    _owned: Vec<u8>,
}

impl Posting {
    fn new(role: PostingRole, address: *const u8, len: usize) -> Self {
        let address = address.expose_provenance();
        Self { role, address, len, copied: OnceLock::new(), _owned: Vec::new() }
    }

    fn matches(&self, other: &Self) -> bool {
        match (self.role, other.role) {
            (PostingRole::Send { from }, PostingRole::Receive { from: wanted })
            | (PostingRole::Receive { from: wanted }, PostingRole::Send { from }) => {
                wanted.is_none_or(|wanted| wanted == from)
            }
            _ => false,
        }
    }
}

impl MatchQueues {
    /// Starts a send from rank `from` to this mailbox's rank.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until the transfer is complete or dropped.
    pub unsafe fn send(
        self: &Arc<Self>,
        from: usize,
        key: Key,
        src: *const u8,
        len: usize,
    ) -> Transfer {
        // SAFETY: the caller keeps the source valid and unchanged, which is all that a send needs.
        unsafe { self.start(key, Posting::new(PostingRole::Send { from }, src, len)) }
    }

    /// Starts a receive by this mailbox's rank.
    ///
    /// # Safety
    /// The bytes stay valid and unused until the transfer is complete or dropped.
    pub unsafe fn receive(
        self: &Arc<Self>,
        from: Option<usize>,
        key: Key,
        dst: *mut u8,
        len: usize,
    ) -> Transfer {
        // SAFETY: the caller lends the destination to this transfer alone.
        unsafe { self.start(key, Posting::new(PostingRole::Receive { from }, dst, len)) }
    }

    /// Has `bytes`, which have come from another process, wait for their receive.
    pub fn deliver(&self, from: usize, key: Key, bytes: Vec<u8>) {
        let send = Posting::new(PostingRole::Send { from }, bytes.as_ptr(), bytes.len());
        // SAFETY: the posting owns its bytes, which don't move with the vector.
        unsafe { self.post(key, &Arc::new(Posting { _owned: bytes, ..send })) };
    }

    /// Drops what has been [delivered](Self::deliver) for a group that has ended.
    pub fn drop_context(&self, context: u64) {
        lock(&self.0).retain(|key, _| key.context != context);
    }

    /// # Safety
    /// The posting's bytes stay valid, and free of conflicting access, until the transfer is complete or dropped.
    unsafe fn start(self: &Arc<Self>, key: Key, posting: Posting) -> Transfer {
        let posting = Arc::new(posting);
        // SAFETY: the caller keeps the bytes until the transfer is dropped, which takes the posting off the list.
        unsafe { self.post(key, &posting) };
        let is_listed = posting.copied.get().is_none();
        smallbox!(Posted { posting, key, mailbox: is_listed.then(|| self.clone()) })
    }

    /// Copies the bytes if the other end is there, and else lists the `posting`.
    ///
    /// # Safety
    /// The posting's bytes are valid, and free of conflicting access, for as long as it is listed.
    unsafe fn post(&self, key: Key, posting: &Arc<Posting>) {
        let mut lists = lock(&self.0);
        let waiting = lists.entry(key).or_default();
        let found = waiting.iter().position(|other| other.matches(posting));
        let Some(other) = found.and_then(|index| waiting.remove(index)) else {
            waiting.push_back(posting.clone());
            return;
        };
        if waiting.is_empty() {
            lists.remove(&key);
        }
        let (send, receive) = match posting.role {
            PostingRole::Send { .. } => (posting, &other),
            PostingRole::Receive { .. } => (&other, posting),
        };
        let len = send.len.min(receive.len);
        // SAFETY: the caller vouches for one end. The other was listed, and can't be withdrawn while the lock is held.
        unsafe { copy(send.address as _, receive.address as _, len, Stores::Cached) };
        send.copied.get_or_init(|| len);
        receive.copied.get_or_init(|| len);
    }

    fn withdraw(&self, key: Key, posting: &Arc<Posting>) {
        let mut lists = lock(&self.0);
        let waiting = lists.entry(key).or_default();
        waiting.retain(|other| !Arc::ptr_eq(other, posting));
        if waiting.is_empty() {
            lists.remove(&key);
        }
    }
}

/// A rank's handle on its own posting. Dropping it withdraws the posting.
#[derive(Debug)]
struct Posted {
    posting: Arc<Posting>,
    key: Key,
    /// Where the posting waits, unless it was matched at once.
    mailbox: Option<Arc<MatchQueues>>,
}

impl Pending for Posted {
    fn test(&mut self) -> Result<bool> {
        Ok(self.posting.copied.get().is_some())
    }

    fn received(&mut self) -> Result<Option<usize>> {
        Ok(self.posting.copied.get().copied())
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if let Some(mailbox) = &self.mailbox
            && self.posting.copied.get().is_none()
        {
            mailbox.withdraw(self.key, &self.posting);
        }
    }
}
