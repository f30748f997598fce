//! Waiting for a message, under the same deadlines as for a collective, and saying why one is stuck.

use std::fmt;
use std::time::{Duration, Instant};

use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, ErrorKind, Result};

use super::clock::{Clock, SPINS};
use super::deadline::{Overdue, speaks};
use super::link::{Guard, Link};
use super::member::Member;
use super::peers::Waiting;
use crate::model::mismatch::RankList;
use crate::p2p::messages::{Messages, Slot};
use crate::sys::exit::abort;
use crate::sys::output::warn;

/// Two ranks that are both in a send to the other for this long are told so, ahead of the usual warning.
const MUTUAL_AFTER: Duration = Duration::from_secs(1);

/// A wait that has lasted this long starts to look for ranks that have died. Short ones must not pay for that.
const INQUIRE_AFTER: Duration = Duration::from_millis(20);

/// An operation, as its errors begin: `receive from rank 2 (tag 5)`.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub verb: &'static str,
    pub peer: Option<usize>,
    pub tag: Option<u32>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joint = if self.is_exchange() {
            "with"
        } else if self.sends() {
            "to"
        } else {
            "from"
        };
        match self.peer {
            None if self.is_exchange() => f.write_str(self.verb)?,
            Some(peer) => write!(f, "{} {joint} rank {peer}", self.verb)?,
            None => write!(f, "{} {joint} any rank", self.verb)?,
        }
        self.tag.map_or(Ok(()), |tag| write!(f, " (tag {tag})"))
    }
}

impl Label {
    /// A halo's, in which all ranks take part in the end, so that those that aren't waiting are to blame.
    #[inline]
    fn is_exchange(&self) -> bool {
        self.verb.starts_with("halo")
    }

    fn sends(&self) -> bool {
        self.verb == "send"
    }
}

/// How often a blocking receive polls before it is posted. Only a posted one's wait is timed.
#[inline]
pub(crate) fn early_spins(member: &Member) -> u32 {
    match member.settings.stats || Timer::is_on() {
        true => 0,
        false if member.shares_core() => 1,
        false => SPINS,
    }
}

/// Polls until `done` has a value. An error has ended the communicator.
#[inline]
pub(crate) fn until<'a, T>(
    member: &'a Member,
    control: Guard<'a>,
    label: Label,
    done: impl FnMut(&mut Messages) -> Option<T>,
) -> (Guard<'a>, Result<T>) {
    let is_far = label.peer.is_none_or(|peer| !control.messages.outbox.is_near(peer));
    let _timer = Timer::call(label.verb, Phase::Waiting);
    until_with(member, control, [is_far, false], |_| label, done)
}

/// [`until`], for a wait whose `label` may change. Only if it `is_far` does it ask MPI for packets from the start.
#[inline]
pub(crate) fn until_with<'a, T>(
    member: &'a Member,
    mut control: Guard<'a>,
    [is_far, is_exchange]: [bool; 2],
    label: impl Fn(&Messages) -> Label,
    mut done: impl FnMut(&mut Messages) -> Option<T>,
) -> (Guard<'a>, Result<T>) {
    let patience = if member.shares_core() { 0 } else { SPINS };
    let mut spins = patience;
    let mut wait = None;
    let mut activity = control.messages.activity;
    let error = loop {
        if let Some(value) = done(&mut control.messages) {
            return (control, Ok(value));
        }
        let has_read = match control.poll_once(is_far || spins == 0, is_exchange) {
            Ok(has_read) => has_read,
            Err(error) => break error,
        };
        if std::mem::replace(&mut activity, control.messages.activity) != activity {
            spins = patience;
            wait = None;
        } else if spins > 0 {
            spins -= 1;
            if !has_read {
                std::hint::spin_loop();
            }
        } else if let Some(value) = done(&mut control.messages) {
            return (control, Ok(value));
        } else {
            let wait: &mut LongWait = wait.get_or_insert_default();
            let label = label(&control.messages);
            drop(control);
            let outcome = wait.look_around(member, label, has_read);
            if !has_read {
                wait.clock.rest();
            }
            control = member.link.control();
            if let Err(error) = outcome {
                break error;
            }
        }
    };
    // Another thread may have ended the communicator meanwhile, which need not fail the job.
    if let Some(value) = member.link.gave_up.get().and_then(|_| done(&mut control.messages)) {
        return (control, Ok(value));
    }
    member.job.fail(&error);
    member.give_up(&mut control, &error);
    (control, Err(error))
}

/// The pauses of a wait whose caller does the polling, with the link unlocked.
#[derive(Default)]
pub(crate) struct Pauses {
    turns: u32,
    activity: u64,
    wait: LongWait,
}

impl Pauses {
    /// One pause in a wait for a message of `member`'s, or else for collectives. Only with a `label` does it keep the
    /// deadlines, and an error has then ended the communicator. Without one, an error is a signal.
    pub fn take(&mut self, member: Option<&Member>, label: Option<Label>) -> Result<()> {
        let activity = member.map_or(0, |member| member.link.control().messages.activity);
        if activity != self.activity {
            *self = Self { activity, ..Self::default() };
        }
        self.turns = self.turns.saturating_add(1);
        if self.turns <= SPINS && member.is_some_and(|member| !member.shares_core()) {
            return Ok(());
        }
        match member.zip(label) {
            Some((member, label)) => {
                self.wait.look_around(member, label, false).inspect_err(|error| {
                    member.job.fail(error);
                    member.give_up(&mut member.link.control(), error);
                })?
            }
            None => {
                self.wait.clock.tick();
                if let Some(member) = member.filter(|_| self.wait.clock.waited >= INQUIRE_AFTER) {
                    // An error in sending comes again in the caller's poll.
                    let _ = member.link.control().inquire(None, Waiting::ForMessage);
                }
                self.wait.clock.check_signals()?
            }
        }
        self.wait.clock.rest();
        Ok(())
    }
}

#[derive(Default)]
struct LongWait {
    clock: Clock,
    has_looked_for_mutual: bool,
}

impl LongWait {
    #[cold]
    fn look_around(&mut self, member: &Member, label: Label, mut has_read: bool) -> Result<()> {
        let rank = member.comm().rank;
        let link = &*member.link;
        let clock = &mut self.clock;
        link.gave_up.get().map_or(Ok(()), |error| Err(error.clone()))?;
        let waiting = if label.is_exchange() { Waiting::InCollective } else { Waiting::ForMessage };
        let inquires = clock.waited >= INQUIRE_AFTER;
        if inquires {
            link.control().inquire(label.peer, waiting)?;
        }
        // Only a whole poll finds the ranks whose processes have ended.
        if inquires || link.comm.switch().is_some() {
            has_read |= link.control().poll(label.is_exchange())?;
        }
        // The job is going to fail, so nothing is gained by waiting out a deadline of our own.
        link.control().timeout().map_or(Ok(()), |timeout| Err(timeout.clone()))?;
        clock.tick();
        clock.check_signals()?;
        if member.job.progress() | has_read {
            clock.stir();
        }
        let limits = member.comm().heartbeat.limits;
        // Only where the wait is not for one rank is there any need to find out whom to blame.
        let probed = (label.is_exchange() || label.peer.is_none()).then_some(link);
        let mut overdue = clock.deadline.check_as(waiting, limits, clock.waited, probed)?;
        if clock.waited >= MUTUAL_AFTER && !std::mem::replace(&mut self.has_looked_for_mutual, true)
        {
            let warns = limits.warn_after.is_some_and(|after| after > MUTUAL_AFTER)
                && is_mutual(&link.control().messages, label);
            overdue = overdue.or(warns.then_some(Overdue {
                limit: MUTUAL_AFTER,
                is_final: false,
                silent: None,
            }));
        }
        let Some(Overdue { limit, is_final, silent }) = overdue else { return Ok(()) };
        let mut why = diagnose(member, &link.control().messages, label);
        let mut blamed = Vec::from_iter(label.peer);
        if let Some(silent) = silent.as_ref().filter(|_| !label.is_exchange()) {
            blamed = possible_senders(link, silent, &mut why);
        } else if let Some(silent) = silent
            .as_ref()
            .filter(|silent| !silent.is_empty() && !blamed.iter().any(|peer| silent.contains(peer)))
        {
            why += &format!("; that rank is waiting too, unlike {}", RankList(silent));
            blamed.clone_from(silent);
        }
        if is_final {
            let message =
                format!("rank {rank} gave up after {limit:?} (ALLCOMM_TIMEOUT) in a {label}{why}");
            return Err(Error::new(ErrorKind::Timeout, message).blaming(blamed));
        }
        if !label.is_exchange() || silent.is_none_or(|silent| speaks(member.comm(), &silent)) {
            warn(&format!(
                "{label}: rank {rank} has waited {limit:?}{why}{}",
                member.legend(&blamed)
            ));
        }
        Ok(())
    }
}

/// The ranks that a wait for anybody blames: the `silent` ones, which are not waiting themselves, or else all that
/// are left. It adds them to the report.
fn possible_senders(link: &Link, silent: &[usize], report: &mut String) -> Vec<usize> {
    if !silent.is_empty() {
        *report += &format!("; nothing has come from {}", RankList(silent));
        return silent.to_vec();
    }
    let control = link.control();
    let is_there = |&rank: &usize| rank != link.comm.rank && !control.has_heard_from(rank);
    let waiting = Vec::from_iter((0..link.comm.size()).filter(is_there));
    if !waiting.is_empty() {
        *report += &format!("; all that could send are waiting too: {}", RankList(&waiting));
    }
    waiting
}

fn is_mutual(messages: &Messages, label: Label) -> bool {
    label.sends() && label.peer.is_some_and(|peer| messages.is_blocking(peer))
}

/// What this rank knows of why an operation is stuck, to go at the end of a report.
fn diagnose(member: &Member, messages: &Messages, label: Label) -> String {
    let rank = member.comm().rank;
    let mut why = String::new();
    if let Some(list) = messages.unreceived(label.peer) {
        why += &format!("; rank {rank} has yet to receive {list}");
    }
    if is_mutual(messages, label) {
        why += "; both ranks send first, and each waits for the other's receive: use send_receive, or start the receive first";
    } else if !member.comm().is_threaded() {
        why += "; without MPI_THREAD_MULTIPLE, a long message between nodes, from a GPU or on the mpi route moves \
                only while both ranks are in calls to allcomm";
    }
    why
}

/// Waits for the operation in `slot`, which has let go of its buffer on return.
#[inline]
pub(crate) fn wait_for<'a>(
    member: &'a Member,
    control: Guard<'a>,
    label: Label,
    slot: Slot,
) -> (Guard<'a>, Result<usize>) {
    let start = member.settings.stats.then(Instant::now);
    let (mut control, outcome) = until(member, control, label, |messages| messages.collect(slot));
    let outcome = outcome.unwrap_or_else(|error| {
        if !control.messages.try_cancel(slot, &error) {
            abort(1, &format!("{label}: {error:?}; MPI holds the buffer, so the job ends"));
        }
        control.messages.collect(slot);
        Err(error)
    });
    start.inspect(|start| control.messages.traffic.add_wait(label.sends(), start.elapsed()));
    let outcome = outcome.map_err(|error| present(member, &control, label, error));
    (control, outcome)
}

/// The `error` of an operation, as the program gets it. Another rank's timeout that blames this one is
/// turned round: this rank was there, and waiting for its peer.
#[cold]
pub(crate) fn present(member: &Member, control: &Guard, label: Label, mut error: Error) -> Error {
    let rank = member.comm().rank;
    member.note_death(control, &error);
    if error.kind() == ErrorKind::Timeout && error.ranks() == [rank] && label.peer != Some(rank) {
        let why =
            control.unreceived().map(|list| format!("; rank {rank} has yet to receive {list}"));
        error = Error::new(ErrorKind::Timeout, format!("{error}{}", why.unwrap_or_default()))
            .blaming(label.peer.map_or_else(|| control.silent(true), |peer| vec![peer]));
    }
    member
        .present(error.during(label), label.peer.is_some_and(|peer| !control.has_heard_from(peer)))
}
