//! When one wait is due a warning or its end, and the liveness probe that finds out whom to blame.

use std::time::Duration;

use allcomm_types::Result;

use super::link::Link;
use super::notice::EVERYONE;
use crate::sys::limits::Limits;

/// How long the others get to answer a liveness probe, at most.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// How far one wait has got through its [`Limits`].
#[derive(Default)]
pub(crate) struct Deadline {
    warned: bool,
    probed_at: Option<Duration>,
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
        let warning = limits
            .warn_after
            .filter(|&after| !self.warned && limits.timeout.is_none_or(|end| after < end));
        let Some(limit) = warning.or(limits.timeout) else { return Ok(None) };
        let link = link.filter(|link| link.comm.size() <= EVERYONE);
        let lead = ANSWER_TIME.min(limit / 2);
        // A probe that comes late still gets its time, or it would blame ranks that are there.
        let due = match (link, self.probed_at) {
            (Some(link), None) if waited >= limit - lead => {
                self.probed_at = Some(waited);
                return link.control().probe_liveness().map(|()| None);
            }
            (_, Some(probed_at)) => probed_at + lead,
            (_, None) => limit,
        };
        if waited < due {
            return Ok(None);
        }
        *self = Self { warned: true, probed_at: None };
        let silent = link.map(|link| link.control().silent());
        Ok(Some(Overdue { limit, is_final: warning.is_none(), silent }))
    }
}

/// One warning is enough: that of the first rank that is not `absent`.
pub(super) fn speaks(rank: usize, absent: &[usize]) -> bool {
    (0..rank).all(|lower| absent.contains(&lower))
}
