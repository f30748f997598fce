//! The monitor: a thread that looks at a communicator's work in streams now and then, and fails it if it is lost or overdue.
//!
//! The program can't be relied on for that, since it may be blocked in the driver, waiting for a stream that waits for a
//! lost rank. The thread stays out of the driver, where it could be kept waiting for that same stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use allcomm_device::driver::has_reached;
use allcomm_types::{Error, Result};

use super::watch::{TASK_OVER, TASK_READY, Watch};
use crate::backend::device::shared::peer_set::{Awaiting, PeerSet};
use crate::model::mismatch::RankList;
use crate::progress::waits::blame::{Blame, Stalled};
use crate::progress::waits::deadline::Deadline;
use crate::sys::exit::run_own_thread;

/// The time between two looks.
const TICK: Duration = Duration::from_millis(100);

/// The monitor waits this much longer if the proxy or a waiting call keeps the deadline too, since their reports say more.
const HEAD_START: Duration = Duration::from_secs(3);

/// MPI may use one poll to take in a packet that has arrived, and deliver it only at the next.
const POLLS_TO_HEAR: u64 = 2;

/// How often the link's lock is tried in one tick, a millisecond apart.
const LOCK_TRIES: usize = 10;

/// Starts the thread, which ends with the watch.
pub(super) fn start(watch: &Arc<Watch>) -> Result<()> {
    let watch = Arc::downgrade(watch);
    let run = move || {
        let mut monitor = Monitor::default();
        loop {
            thread::sleep(TICK);
            let Some(watch) = watch.upgrade() else { return };
            if let Err(error) = monitor.tick(&watch) {
                watch.fail(error);
            }
        }
    };
    match thread::Builder::new().name("allcomm-monitor".into()).spawn(|| run_own_thread(run)) {
        Ok(_detached) => Ok(()),
        Err(error) => Err(Error::io("starting a thread", error)),
    }
}

#[derive(Default)]
struct Monitor {
    stall: Stall,
    /// The renewals that it has asked for, oldest first.
    renewals: VecDeque<Renewal>,
}

/// A renewal of the lease, which takes effect once the watchdog has read the link's packets and found no failure.
struct Renewal {
    asked: Instant,
    /// The ticket of the last call that was done when it was asked for.
    done: u32,
    /// The link's count of whole polls by then.
    polls: u64,
}

impl Monitor {
    fn tick(&mut self, watch: &Watch) -> Result<()> {
        watch.check()?;
        if !watch.is_confirmed() || watch.has_program_graphs() {
            self.renew_lease(watch)?;
        }
        watch.retire();
        self.stall.tick(watch)
    }

    /// Asks for a renewal, and applies those that are due. It fails if a rank is known to have failed, since that rank's
    /// kernels will soon send wrong data.
    fn renew_lease(&mut self, watch: &Watch) -> Result<()> {
        let Some(lease) = watch.lease.get() else { return Ok(()) };
        let member = &watch.member;
        let done = watch.done();
        let asked = Instant::now();
        for _ in 0..LOCK_TRIES {
            let Some(mut link) = member.try_link() else {
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            if let Some(cause) = link.any_rank_failure() {
                return Err(cause.clone());
            }
            // Reading packets may move device messages, so it is left to the watchdog.
            member.keep_polling(&mut link);
            let polls = link.whole_polls();
            // The same polls will answer both, so the later renewal is the one to keep.
            self.renewals.retain(|renewal| renewal.polls != polls);
            self.renewals.push_back(Renewal { asked, done, polls });
            // Only the count shows that the packets were read, since the watchdog may be stuck in the driver.
            while let Some(renewal) = self.renewals.front()
                && (link.is_shut() || polls - renewal.polls >= POLLS_TO_HEAR)
            {
                lease.renew(renewal.asked);
                watch.confirm_up_to(renewal.done);
                self.renewals.pop_front();
            }
            break;
        }
        Ok(())
    }
}

/// How far the work has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    ticket: u32,
    /// A number that changes with each meeting and each of the proxy's tasks.
    step: u32,
}

/// Work that stands still. Times are counted in ticks, which leaves out any suspension of the whole job.
#[derive(Default)]
struct Stall {
    position: Position,
    waited: Duration,
    deadline: Deadline,
}

impl Stall {
    /// Counts a tick if the work has not moved, and fails if it is lost or out of time.
    fn tick(&mut self, watch: &Watch) -> Result<()> {
        let slabs = watch.slabs.get();
        let nccl = watch.nccl.get();
        let awaiting = slabs.map_or(Awaiting::NOBODY, |slabs| slabs.signals.awaiting());
        let awaits_peers = !awaiting.peers.is_empty();
        let task_over = watch.words.at(TASK_OVER).load(Relaxed);
        let awaits_proxy = !has_reached(task_over, watch.words.at(TASK_READY).load(Relaxed));
        let position =
            Position { ticket: watch.done(), step: awaiting.step.wrapping_add(task_over) };
        if position != self.position || (!awaits_peers && watch.is_done()) {
            *self = Self { position, ..Self::default() };
            return Ok(());
        }
        if let Some(nccl) = nccl {
            nccl.check_health()?;
        }
        if let Some(cause) = watch.peers_failure() {
            return if self.deadline.has_outlasted_failure(TICK) { Err(cause) } else { Ok(()) };
        }
        // A stream that is busy with the program's own work is the other ranks' to time.
        if !awaits_peers && nccl.is_none() && !awaits_proxy {
            return Ok(());
        }
        self.waited += TICK;
        let mut limits = watch.member.settings.limits;
        // A kernel keeps its own deadline, and knows its call.
        if awaits_peers && slabs.is_some_and(|slabs| slabs.signals.are_kernels()) {
            limits.warn_after =
                limits.warn_after.filter(|&after| limits.timeout.is_none_or(|end| after < end));
            limits.timeout = None;
        }
        let has_other_keeper = watch.caller_keeps_deadline.load(Relaxed) || awaits_proxy;
        let head_start = if has_other_keeper { HEAD_START } else { Duration::ZERO };
        self.deadline.enforce(limits, self.waited.saturating_sub(head_start), None, |_| Blame {
            should_warn: !has_other_keeper,
            ..blame(watch, awaiting.peers)
        })
    }
}

/// The report on work that is waiting for these `peers`, or for ranks unknown if there are none.
fn blame(watch: &Watch, peers: PeerSet) -> Blame {
    let absent: Vec<_> = match watch.slabs.get() {
        Some(slabs) => peers.iter().map(|peer| slabs.ranks[peer]).collect(),
        None => Vec::new(),
    };
    let whom =
        if absent.is_empty() { "the other ranks".into() } else { RankList(&absent).to_string() };
    let stalled = Stalled::Stream { rank: watch.member.comm().rank };
    Blame { ranks: absent, ..Blame::new(stalled, whom) }
}
