//! When one wait is due a warning or its end, and the roll call that finds out whom to blame.

use std::time::Duration;

use allcomm_types::Result;

use super::Link;
use super::mailbox::EVERYONE;

/// How long the others get to answer a roll call, at most.
const ROLL_CALL: Duration = Duration::from_secs(2);

/// How long one wait may last. `None` is for ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub warn_after: Option<Duration>,
    pub timeout: Option<Duration>,
}

/// How far one wait has got through its [`Limits`].
#[derive(Default)]
pub(crate) struct Deadline {
    warned: bool,
    roll_called_at: Option<Duration>,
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
    /// Calls the roll on `link` shortly before each limit. The caller polls for the answers.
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
        let notice = ROLL_CALL.min(limit / 2);
        // A roll call that comes late still gets its time, or it would blame ranks that are there.
        let due = match (link, self.roll_called_at) {
            (Some(link), None) if waited >= limit - notice => {
                self.roll_called_at = Some(waited);
                return link.mailbox().call_roll(&link.comm).map(|()| None);
            }
            (_, Some(called_at)) => called_at + notice,
            (_, None) => limit,
        };
        if waited < due {
            return Ok(None);
        }
        *self = Self { warned: true, roll_called_at: None };
        let silent = link.map(|link| link.mailbox().silent(&link.comm));
        Ok(Some(Overdue { limit, is_final: warning.is_none(), silent }))
    }
}

/// One warning is enough: that of the first rank that is not `absent`.
pub(super) fn speaks(rank: usize, absent: &[usize]) -> bool {
    (0..rank).all(|lower| absent.contains(&lower))
}
