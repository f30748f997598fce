//! Noticing that ranks have paired up the wrong calls of `init`.
//!
//! Calls are paired in the order in which each process makes them. If several threads call it, as a test binary
//! does, that order is left to chance. A call is known by its thread's name and its place in the source.

use std::panic::Location;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use allcomm_types::{Error, ErrorKind, lock};

use crate::model::call::digest;
use crate::model::outcome::{Outcome, Stop};
use crate::progress::team::Team;
use crate::sys::output::warn_once;

const ADVICE: &str = "ranks pair their calls of init by order of arrival, so make them on one thread and give the others a \
    duplicate each; run a test binary with --test-threads=1, or use run_threads";

/// Digests of a thread's name, and of a place.
type Identity = [u64; 2];

/// The most earlier calls that are remembered.
const REMEMBERED: usize = 256;

struct Record {
    thread: ThreadId,
    identity: Identity,
    /// `None` while it waits for its turn, and then what it was paired with.
    partners: Option<Vec<Identity>>,
}

static CALLS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

/// One call of `init`.
pub(super) struct Arrival(Identity);

impl Arrival {
    pub fn new(place: &Location) -> Self {
        let (thread, mut calls) = (thread::current(), lock(&CALLS));
        let identity = [digest(thread.name()), digest(place)];
        let oldest = calls
            .iter()
            .position(|call| call.partners.is_some())
            .filter(|_| calls.len() >= REMEMBERED);
        oldest.map(|index| calls.remove(index));
        calls.push(Record { thread: thread.id(), identity, partners: None });
        Self(identity)
    }

    fn settle(&self, partners: Vec<Identity>) {
        let is_own =
            |call: &&mut Record| call.thread == thread::current().id() && call.partners.is_none();
        lock(&CALLS)
            .iter_mut()
            .find(is_own)
            .into_iter()
            .for_each(|call| call.partners = Some(partners.clone()));
    }

    /// Refuses a pairing that is surely wrong, and warns of one that may be.
    pub fn check(&self, team: Team) -> Outcome<()> {
        let all = team.all_gather(self.0)?;
        let mut partners =
            Vec::from_iter(all.iter().copied().filter(|&identity| identity != self.0));
        partners.sort_unstable();
        partners.dedup();
        let (this, calls) = (thread::current(), lock(&CALLS));
        let mut rivals = calls.iter().filter(|call| call.thread != this.id());
        // Another thread here makes a partner's very call, and is waiting to, or was paired with this one's.
        let is_crossed = |call: &Record| {
            partners.contains(&call.identity)
                && call.partners.as_ref().is_none_or(|theirs| theirs.contains(&self.0))
        };
        let is_wrong = rivals.clone().any(is_crossed);
        let is_doubtful = partners.iter().any(|partner| partner[0] != self.0[0])
            || rivals.any(|call| call.identity == self.0 || !partners.is_empty());
        drop(calls);
        self.settle(partners);
        let name = this.name().unwrap_or("unnamed");
        if let Some((rank, name)) = team.first_text(is_wrong.then_some(name))? {
            let other =
                all.iter().position(|&identity| identity != all[rank]).expect("it has a partner");
            let message = format!(
                "rank {rank} called it on thread {name:?}, and met rank {other}'s call from a different thread; {ADVICE}"
            );
            return Err(Stop::Refused(
                Error::new(ErrorKind::Mismatch, message)
                    .blaming([rank.min(other), rank.max(other)]),
            ));
        }
        if let Some((rank, name)) = team
            .first_text((is_doubtful && all.len() > 1).then_some(name))?
            .filter(|_| team.comm().rank == 0)
        {
            warn_once!(
                "init on thread {name:?} of rank {rank} may have met other threads' calls; {ADVICE}"
            );
        }
        Ok(())
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.settle(Vec::new());
    }
}
