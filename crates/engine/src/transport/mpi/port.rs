//! Where a communicator's transfers go on MPI.
//!
//! Ours each have a private MPI communicator. Those under another program's MPI calls may not make one,
//! since Open MPI can deadlock when threads allocate contexts at once. They share one copy of the world,
//! in which each rank gives each of them a few tags of its own.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use allcomm_types::{Result, lock};

use super::handle::Handle;
use super::request::Request;
use super::runtime;
use super::sweep::Sweep;

#[derive(Debug)]
pub(crate) struct Port {
    private: Handle,
    native: AtomicUsize,
    /// How many of MPI's own collectives this rank has entered.
    collectives: AtomicU64,
    /// Where `private` is shared: each rank's number in it and its first tag, and this rank's first tag.
    shared: Option<(Box<[[i32; 2]]>, i32)>,
    pub is_threaded: bool,
}

/// The first tags that are free in the shared world, and the first that has never been given out.
static TAGS: Mutex<(Vec<i32>, i32)> = Mutex::new((Vec::new(), 0));

/// The first of `count` tags in the shared world, unless all that MPI promises are taken.
#[cfg(feature = "cuda")]
pub(crate) fn take_tags(count: i32) -> Option<i32> {
    let (free, next) = &mut *lock(&TAGS);
    free.pop()
        .or_else(|| (*next + count <= 1 << 15).then(|| std::mem::replace(next, *next + count)))
}

/// Nothing more can arrive under them.
pub(crate) fn free_tags(first: i32) {
    lock(&TAGS).0.push(first);
}

impl Port {
    /// It takes over `private`.
    pub fn new(private: Handle) -> Self {
        let native = private.to_raw().into();
        let is_threaded = runtime::get().is_threaded();
        Self { private, native, collectives: AtomicU64::new(0), shared: None, is_threaded }
    }

    /// For the ranks of `native`, which have these `addresses` in `world`.
    #[cfg(feature = "cuda")]
    pub fn shared(world: Handle, native: Handle, addresses: Box<[[i32; 2]]>, rank: usize) -> Self {
        let own_tags = addresses[rank][1];
        Self {
            native: native.to_raw().into(),
            shared: Some((addresses, own_tags)),
            ..Self::new(world)
        }
    }

    /// A communicator of the same ranks, for one of MPI's own collectives. One thread at a time makes those.
    pub fn native(&self) -> Handle {
        self.collectives.store(self.collectives.load(Relaxed) + 1, Relaxed);
        Handle(mpi::ffi::MPI_Comm(self.native.load(Relaxed) as _))
    }

    /// Serves another of the program's communicators, which has the same ranks.
    #[cfg(feature = "cuda")]
    pub fn move_to(&self, native: Handle) {
        self.native.store(native.to_raw(), Relaxed);
    }

    pub fn split(&self, place: Option<(usize, usize)>) -> Result<Option<Self>> {
        Ok(self.native().split(place)?.map(Self::new))
    }

    /// # Safety
    /// It is never used again, and nothing can still arrive on it.
    pub unsafe fn free(&self) {
        match self.shared {
            Some((_, own_tags)) => free_tags(own_tags),
            // SAFETY: the caller's promise.
            None => unsafe { self.private.free() },
        }
    }

    /// `None` where the communicator is shared, and so its tags are never given out again.
    ///
    /// # Safety
    /// As for `Comm::sweep`.
    pub unsafe fn sweep(&self) -> Option<Sweep> {
        if self.shared.is_some() {
            return None;
        }
        // SAFETY: the caller gives up the communicator, as all ranks do.
        Some(unsafe { Sweep::new(self.private, self.collectives.load(Relaxed)) })
    }

    #[inline]
    fn address(&self, rank: usize) -> [i32; 2] {
        self.shared.as_ref().map_or([rank as i32, 0], |shared| shared.0[rank])
    }

    /// # Safety
    /// As for `Comm::send`.
    #[inline]
    pub unsafe fn send(
        &self,
        to: usize,
        tag: i32,
        src: *const u8,
        bytes: usize,
    ) -> Result<Request> {
        let [to, first_tag] = self.address(to);
        // SAFETY: the caller's promise.
        unsafe { Request::send(self.private, to, first_tag + tag, src, bytes) }
    }

    /// # Safety
    /// As for `Comm::receive`.
    #[inline]
    pub unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<Request> {
        let from = from.map(|from| self.address(from)[0]);
        let first_tag = self.shared.as_ref().map_or(0, |shared| shared.1);
        // SAFETY: the caller's promise.
        unsafe { Request::receive(self.private, from, first_tag + tag, dst, bytes) }
    }
}
