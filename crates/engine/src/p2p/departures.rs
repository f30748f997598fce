//! The ranks that have left a communicator, and what to tell the operations that need them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allcomm_types::{Error, ErrorKind, lock};

use crate::transport::comm::Comm;
use crate::transport::shared_process::RankFailure;

#[derive(Default)]
pub(super) struct Departures {
    causes: BTreeMap<usize, Error>,
    /// Those of them that have said that any more messages are of no use.
    pub discarders: BTreeSet<usize>,
    /// The failures among those that no probe for any rank has reported.
    untold: VecDeque<Error>,
    /// How many of the threads' failures have been looked at.
    heard: usize,
}

impl Departures {
    pub fn add(&mut self, rank: usize, cause: &Error) {
        self.untold.extend((cause.kind() != ErrorKind::PeerLeft).then(|| cause.clone()));
        self.causes.insert(rank, cause.clone());
    }

    /// Counts the `cause` of a rank that has been [added](Self::add) as a failure, whatever its kind.
    pub fn add_failure(&mut self, cause: &Error) {
        self.untold.push_back(cause.clone());
    }

    #[inline]
    pub fn of(&self, rank: usize) -> Option<&Error> {
        self.causes.get(&rank)
    }

    /// Notes the threads that left in order, and then returned an error.
    pub fn hear_of_threads(&mut self, comm: &Comm) {
        let Some(process) = comm.shared_process().filter(|_| !self.causes.is_empty()) else {
            return;
        };
        for RankFailure { rank, cause } in &lock(&process.failures)[self.heard..] {
            match comm.rank_of(*rank).map(|rank| self.of(rank)) {
                // Its messages come first.
                Some(None) => return,
                Some(Some(notice)) if notice.kind() == ErrorKind::PeerLeft => {
                    self.untold.push_back(cause.clone());
                }
                _ => {}
            }
            self.heard += 1;
        }
    }

    /// Why a probe for `peer` fails. One for any of the `ranks` does once for each failure, and when all have left.
    pub fn for_probe(&mut self, peer: Option<usize>, ranks: usize) -> Option<Error> {
        let all_left = self.causes.len() + 1 >= ranks;
        match peer {
            Some(peer) => self.of(peer).cloned(),
            None => self
                .untold
                .pop_front()
                .or_else(|| self.causes.values().next().filter(|_| all_left).cloned()),
        }
    }
}
