//! What the stand-in NCCL's kernels do, by the rules that make the real ones hard to use.
//!
//! - A kernel waits for its peers' kernels, and a GPU runs one at a time, in the order launched. So two ranks that launch on
//!   two communicators in different orders wait for each other for good.
//! - An aborted kernel stops waiting but goes on sending, so its peers finish, on wrong data.
//! - An abort drops the data that finished kernels have sent, and that no peer has taken yet.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use allcomm_reduce::Stores;
use allcomm_types::{Reduction, lock};

use crate::memory::POISON;

/// What is on its way from one rank to another, by sender and receiver, oldest first. A kernel sends an empty greeting before its data.
pub type Wires = Mutex<HashMap<(usize, usize), VecDeque<Vec<u8>>>>;

/// One rank's end of a communicator.
#[derive(Debug)]
pub struct Endpoint {
    pub rank: usize,
    pub size: usize,
    pub wires: Arc<Wires>,
    pub is_aborted: AtomicBool,
    /// The kernels that have been launched, and are not over.
    pub running: AtomicUsize,
}

impl Endpoint {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        lock(&self.wires).entry((self.rank, to)).or_default().push_back(bytes);
    }

    fn receive(&self, from: usize) -> Option<Vec<u8>> {
        lock(&self.wires).get_mut(&(from, self.rank))?.pop_front()
    }

    pub fn drop_unsent(&self) {
        lock(&self.wires).retain(|&(from, _), _| from != self.rank);
    }
}

/// Counts a GPU's NCCL kernels.
#[derive(Debug, Default)]
pub struct Turns {
    pub launched: AtomicUsize,
    finished: AtomicUsize,
}

/// A kernel's place among those of its GPU.
#[derive(Clone, Debug)]
struct KernelTurn {
    turns: Arc<Turns>,
    place: usize,
}

/// Some bytes of host memory that go to a peer, or come from it.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub peer: usize,
    pub address: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Greet,
    AwaitGreetings,
    AwaitData,
}

/// A collective, or a group of sends and receives.
#[derive(Clone, Debug)]
pub struct NcclKernel {
    endpoint: Arc<Endpoint>,
    sends: Vec<Transfer>,
    receives: Vec<Transfer>,
    /// If set, all that is received is folded, into the place of the first.
    fold: Option<Reduction>,
    /// It gets one when it is launched.
    turn: Option<KernelTurn>,
    step: Step,
    /// The ranks that it sends to or receives from, and that have yet to greet it.
    ungreeted: Vec<usize>,
    received: Vec<Vec<u8>>,
}

impl NcclKernel {
    pub fn new(
        endpoint: Arc<Endpoint>,
        sends: Vec<Transfer>,
        receives: Vec<Transfer>,
        fold: Option<Reduction>,
    ) -> Self {
        let mut ungreeted: Vec<_> =
            sends.iter().chain(&receives).map(|transfer| transfer.peer).collect();
        ungreeted.sort_unstable();
        ungreeted.dedup();
        let received = Vec::new();
        Self { endpoint, sends, receives, fold, turn: None, step: Step::Greet, ungreeted, received }
    }

    /// Gives it the next of its GPU's `turns`.
    pub fn launch(&mut self, turns: &Arc<Turns>) {
        self.turn =
            Some(KernelTurn { turns: turns.clone(), place: turns.launched.fetch_add(1, SeqCst) });
        self.endpoint.running.fetch_add(1, SeqCst);
    }

    /// Runs the kernel, and returns whether it is over, or else must be run again.
    ///
    /// # Safety
    /// The memory of its sends and receives is valid, and nothing else is using it.
    pub unsafe fn run(&mut self) -> bool {
        let KernelTurn { turns, place } = self.turn.clone().expect("it has been launched");
        if turns.finished.load(SeqCst) != place {
            return false;
        }
        let is_aborted = self.endpoint.is_aborted.load(SeqCst);
        if self.step == Step::Greet {
            for &peer in &self.ungreeted {
                self.endpoint.send(peer, Vec::new());
            }
            self.step = Step::AwaitGreetings;
        }
        if self.step == Step::AwaitGreetings {
            self.ungreeted.retain(|&peer| self.endpoint.receive(peer).is_none());
            if !self.ungreeted.is_empty() && !is_aborted {
                return false;
            }
            for &Transfer { peer, address, bytes } in &self.sends {
                // SAFETY: the caller keeps the kernel's memory valid.
                let data = unsafe { std::slice::from_raw_parts(address as *const u8, bytes) };
                self.endpoint
                    .send(peer, if is_aborted { vec![POISON; bytes] } else { data.into() });
            }
            self.step = Step::AwaitData;
        }
        while let Some(next) = self.receives.get(self.received.len()) {
            let data = match self.endpoint.receive(next.peer) {
                _ if is_aborted => vec![POISON; next.bytes],
                Some(data) => data,
                None => return false,
            };
            assert_eq!(data.len(), next.bytes, "the ranks' NCCL calls differ");
            self.received.push(data);
        }
        // SAFETY: the caller keeps the kernel's memory valid.
        unsafe { self.write_results() };
        self.endpoint.running.fetch_sub(1, SeqCst);
        turns.finished.fetch_add(1, SeqCst);
        true
    }

    /// # Safety
    /// The places of the receives can be written.
    unsafe fn write_results(&self) {
        let Some(first) = self.receives.first() else { return };
        let Some(reduction) = self.fold else {
            for (place, data) in self.receives.iter().zip(&self.received) {
                // SAFETY: the place can be written, and the data is as long.
                unsafe { data.as_ptr().copy_to(place.address as *mut u8, place.bytes) };
            }
            return;
        };
        let sources: Vec<_> = self.received.iter().map(|data| data.as_ptr()).collect();
        let dst = first.address as *mut u8;
        // SAFETY: the place can be written, each source is as long, and the allocator aligns them for any element.
        unsafe {
            allcomm_reduce::fold(
                reduction,
                sources.len(),
                &sources,
                dst,
                first.bytes,
                Stores::Cached,
            );
        }
    }
}
