//! The two ways in which streams meet, as the host sees them: whom they wait for, why they failed, and letting them go.
//!
//! Kernels meet by themselves (`meet.cuh` in the device crate). But processes take turns on a GPU, where a kernel that
//! waits would use up its turn. Their streams write and wait for *flags* in pinned memory instead: each pair of ranks counts
//! its meetings, and each rank has a row of words to which its peers write their counts.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, SeqCst},
};
use std::time::Duration;

use allcomm_device::driver::{Flag, has_reached};
use allcomm_device::kernel::{Failure, Header, MAX_LISTED, Status};
use allcomm_device::{Device, Pinned, Words};
use allcomm_shm::Segment;
use allcomm_types::process::page_size;
use allcomm_types::{Error, ErrorKind, Result};

use crate::backend::segments::share_file;
use crate::model::call::Call;
use crate::model::mismatch::{RankList, compare};
use crate::model::outcome::Outcome;
use crate::progress::team::Team;

/// A kernel's deadline where the settings have none.
const LONGEST_WAIT: Duration = Duration::from_secs(30 * 24 * 3600);

/// Peers are numbered by their place in a list of ranks, and a set of them has a bit for each.
pub(crate) fn members(set: u64) -> impl Iterator<Item = usize> + Clone {
    (0..(u64::BITS - set.leading_zeros()) as usize).filter(move |peer| set >> peer & 1 == 1)
}

#[derive(Debug)]
pub(crate) enum Signals {
    Kernels(Kernels),
    Flags(Flags),
}

impl Signals {
    /// The peers that the stream is being kept waiting for, and a number that changes when it moves on.
    pub fn awaited(&self) -> (u64, u32) {
        match self {
            Self::Kernels(kernels) => {
                (kernels.status().awaited.load(Relaxed), kernels.status().waits.load(Relaxed))
            }
            Self::Flags(flags) => flags.awaited(),
        }
    }

    /// Fails if work has been given up, here or on a peer. The peers are these `ranks`, and this is `rank`.
    #[inline]
    pub fn check(&self, rank: usize, ranks: &[usize]) -> Result<()> {
        match self {
            Self::Kernels(kernels) => match kernels.status().failure.load(Acquire) {
                0 => check_quitter(&kernels.quitter),
                number => Err(kernels.explain(Failure::ALL[number as usize - 1], rank, ranks)),
            },
            Self::Flags(flags) => check_quitter(flags.words.at(QUITTER)),
        }
    }

    /// Tells the peers that share memory with this `rank` that it has given up.
    pub fn announce_failure(&self, rank: usize) {
        match self {
            // Kernels that give up by themselves tell each other.
            Self::Kernels(kernels) if kernels.status().failure.load(Acquire) != 0 => {}
            Self::Kernels(kernels) => note_quitter(&kernels.quitter, rank),
            Self::Flags(flags) => note_quitter(flags.words.at(QUITTER), rank),
        }
    }

    /// Ends the waits so far, and the hold of a kernel that has given up. A peer's late flag can undo that, so it is
    /// repeated until the stream has drained.
    pub fn release(&self) {
        match self {
            Self::Kernels(kernels) => kernels.status().aborts.store(1, SeqCst),
            Self::Flags(flags) => flags.release(),
        }
    }
}

/// A *quitter* is a word that holds one more than the first rank to give up. That stream may then pass on data
/// that is wrong, so the word is written first, and read after any result.
fn note_quitter(word: &AtomicU32, rank: usize) {
    let _ = word.compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst);
}

#[inline]
fn check_quitter(word: &AtomicU32) -> Result<()> {
    let Some(rank) = word.load(SeqCst).checked_sub(1) else { return Ok(()) };
    let message = format!("rank {rank} gave up its enqueued work");
    Err(Error::new(ErrorKind::PeerFailed, message).blaming([rank as usize]))
}

#[derive(Debug)]
pub(crate) struct Kernels {
    words: Words,
    /// Threads share it.
    quitter: Arc<AtomicU32>,
    pub timeout: Duration,
}

impl Kernels {
    pub fn new(
        device: &Device,
        timeout: Option<Duration>,
        quitter: Arc<AtomicU32>,
    ) -> Result<Self> {
        let timeout = timeout.unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
        Ok(Self { words: Words::new(device, size_of::<Status>())?, quitter, timeout })
    }

    #[inline]
    fn status(&self) -> &Status {
        // SAFETY: the words are aligned and as many, and it is all atomics.
        unsafe { &*self.words.on_host().cast() }
    }

    pub fn status_on_device(&self) -> *mut Status {
        self.words.on_device(0).cast()
    }

    #[cold]
    fn explain(&self, failure: Failure, rank: usize, ranks: &[usize]) -> Error {
        let status = self.status();
        let blamed = Vec::from_iter(members(status.blamed.load(Relaxed)).map(|peer| ranks[peer]));
        let own = name(&status.header);
        let compared = status.compared.load(Relaxed);
        let advice = "all ranks must replay the same graphs, in the same order among their calls";
        match failure {
            _ if compared != 0 => {
                let theirs = members(compared).filter(|&peer| ranks[peer] != rank);
                let theirs = theirs.map(|peer| (ranks[peer], name(&status.headers[peer])));
                let said = theirs.chain([(rank, own)]);
                compare(said.map(|(rank, call)| (rank, format!("ran {call}"))), advice)
            }
            Failure::Mismatch => Error::new(
                ErrorKind::Mismatch,
                format!("{} ran another call than a neighbour did; {advice}", RankList(&blamed)),
            )
            .blaming(blamed),
            Failure::Timeout => {
                let limit = self.timeout;
                let whom = RankList(&blamed);
                let message = format!(
                    "{own}: the GPU gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}"
                );
                Error::new(ErrorKind::Timeout, message).blaming(blamed)
            }
            Failure::Overlap => Error::invalid(format!(
                "{own}: a rank ran two calls at once; launch a graph that you have captured \
                 yourself in one order with the communicator's other work"
            )),
            Failure::Aborted => Error::new(
                ErrorKind::PeerFailed,
                format!("{own}: another rank on this GPU gave up its enqueued work"),
            ),
        }
    }
}

/// What kernels compare for call `number`, or for a halo's exchange after that call.
pub(crate) fn header(call: &Call, number: u64) -> Header {
    let [first, second, third] = call.header();
    [first, second, third, number]
}

fn name(header: &[AtomicU64; 4]) -> String {
    let [first, second, third, number] = header.each_ref().map(|word| word.load(Relaxed));
    Call::from_header([first, second, third]).numbered(number)
}

/// The first word. Rows follow it.
const QUITTER: usize = 0;

#[derive(Debug)]
pub(crate) struct Flags {
    words: Words,
    /// Where each peer's row starts.
    rows: Vec<usize>,
    own: usize,
    /// The meetings with each that have been enqueued.
    counts: Vec<AtomicU32>,
}

impl Flags {
    /// Collective, for peers that are these `ranks`.
    pub fn set_up(team: Team, device: &Device, ranks: &[usize], own: usize) -> Outcome<Self> {
        let topology = &team.member.topology;
        let size = 4 * MAX_LISTED * (topology.node_ranks().len() + 1);
        let size = size.next_multiple_of(page_size());
        let words = share_file(team, size, |segment: Segment| {
            segment.reserve(0..size)?;
            // SAFETY: the segment stays mapped until it is dropped.
            Words::within(device, unsafe {
                Pinned::existing(device, segment.as_ptr(), size, segment)
            }?)
        })?;
        let rows = ranks.iter().map(|&rank| MAX_LISTED * (topology.local_rank_of(rank) + 1));
        let counts = ranks.iter().map(|_| AtomicU32::new(0)).collect();
        Ok(Self { words, rows: rows.collect(), own, counts })
    }

    pub fn failure_word(&self) -> *const u32 {
        self.words.on_device(QUITTER)
    }

    pub fn meetings_with(&self, peer: usize) -> u32 {
        self.counts[peer].load(Relaxed)
    }

    /// Counts a meeting with `peers`, and gives what the stream must do for it.
    pub fn meeting(&self, peers: u64) -> impl Iterator<Item = Flag> {
        members(peers).for_each(|peer| _ = self.counts[peer].fetch_add(1, SeqCst));
        let others = members(peers & !(1 << self.own));
        let word = |owner: usize, writer| self.words.on_device(self.rows[owner] + writer);
        let write = move |peer| Flag::Write(word(peer, self.own), self.meetings_with(peer));
        let wait = move |peer| Flag::Wait(word(self.own, peer), self.meetings_with(peer));
        others.clone().map(write).chain(others.map(wait))
    }

    fn awaited(&self) -> (u64, u32) {
        let word = |owner: usize, writer| self.words.at(self.rows[owner] + writer).load(Relaxed);
        (0..self.rows.len()).fold((0, 0), |(awaited, sum): (u64, u32), peer| {
            let ours = word(peer, self.own);
            let theirs = word(self.own, peer);
            (awaited | u64::from(!has_reached(theirs, ours)) << peer, sum.wrapping_add(ours))
        })
    }

    fn release(&self) {
        for peer in (0..self.rows.len()).filter(|&peer| peer != self.own) {
            self.words.at(self.rows[self.own] + peer).store(self.counts[peer].load(SeqCst), SeqCst);
        }
    }
}
