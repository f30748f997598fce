//! When one wait is due a warning or its end, and the liveness probe that finds out whom to blame.
//!
//! Past [`EVERYONE`] ranks, a probe goes only to a rank's few neighbours. Those of an absent rank then name it, and their notices reach
//! all. A rank that is out of time and has still heard nothing asks everyone, and so does rank 0 before a warning.

use std::time::Duration;

use allcomm_types::Result;

use super::audience::EVERYONE;
use super::link::Link;
use super::peers::Waiting;
use crate::sys::limits::Limits;
use crate::transport::comm::Comm;

/// How long the others get to answer a liveness probe, at most.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// In that time the silent ranks are asked this often. A pause of the whole machine then costs them only one chance, and
/// so does a question that their watchdog has read, which can't answer it.
const ASKS: u32 = 3;

/// How far one wait has got through its [`Limits`].
#[derive(Default)]
pub(crate) struct Deadline {
    warned: bool,
    asks: u32,
    asks_everyone: bool,
    asked_at: Duration,
}

/// A limit that a wait has reached.
pub(crate) struct Overdue {
    pub limit: Duration,
    /// It is the timeout, and not the warning.
    pub is_final: bool,
    /// The ranks that are not waiting too, if they were asked.
    pub silent: Option<Vec<usize>>,
}

impl Deadline {
    /// Probes the ranks of `link` shortly before each limit. The caller polls for the answers.
    pub fn check(
        &mut self,
        limits: Limits,
        waited: Duration,
        link: Option<&Link>,
    ) -> Result<Option<Overdue>> {
        self.check_as(Waiting::InCollective, limits, waited, link)
    }

    /// [`check`](Self::check), where the ranks that are `waiting` in that way count as present.
    pub(super) fn check_as(
        &mut self,
        waiting: Waiting,
        limits: Limits,
        waited: Duration,
        link: Option<&Link>,
    ) -> Result<Option<Overdue>> {
        let warning = limits
            .warn_after
            .filter(|&after| !self.warned && limits.timeout.is_none_or(|end| after < end));
        let Some(limit) = warning.or(limits.timeout) else { return Ok(None) };
        let lead = ANSWER_TIME.min(limit / 2);
        // A probe that comes late still gets its time, or it would blame ranks that are there.
        let due = match (link, self.asks) {
            (None, _) => limit,
            (Some(_), 0) if self.asks_everyone => self.asked_at + lead,
            (Some(_), 0) => limit - lead,
            (Some(_), _) => self.asked_at + lead / ASKS,
        };
        if waited < due {
            return Ok(None);
        }
        if let Some(link) = link.filter(|_| self.asks < ASKS) {
            self.asks = self.asks + 1;
            self.asked_at = waited;
            return link
                .control()
                .probe_liveness(self.asks == 1, self.asks_everyone, waiting)
                .map(|()| None);
        }
        let silent = link.map(|link| link.control().silent(self.asks_everyone));
        let asks_further =
            |link: &Link| link.comm.size() > EVERYONE && (warning.is_none() || link.comm.rank == 0);
        if !self.asks_everyone
            && link.is_some_and(asks_further)
            && silent.as_ref().is_some_and(Vec::is_empty)
        {
            self.asks = 0;
            self.asks_everyone = true;
            self.asked_at = waited;
            return Ok(None);
        }
        *self = Self { warned: true, ..Self::default() };
        Ok(Some(Overdue { limit, is_final: warning.is_none(), silent }))
    }
}

/// One warning is enough: that of the first rank that is not `absent`, or among many that of the one after each.
pub(super) fn speaks(comm: &Comm, absent: &[usize]) -> bool {
    match comm.size() {
        size if size > EVERYONE && !absent.is_empty() => {
            absent.contains(&((comm.rank + size - 1) % size))
        }
        _ => (0..comm.rank).all(|lower| absent.contains(&lower)),
    }
}
