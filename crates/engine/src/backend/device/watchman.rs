//! The thread that looks at a communicator's work in streams now and then, and fails it if it is lost or overdue.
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

use super::signals::{Signals, members};
use super::watch::{OVER, READY, Watch};
use crate::model::mismatch::RankList;
use crate::progress::waits::blame::{Blame, Stalled};
use crate::progress::waits::deadline::Deadline;
use crate::sys::exit::abort_on_panic;

const TICK: Duration = Duration::from_millis(100);

/// What the proxy, or a call that waits for the work, is given to report the deadline itself, which it does in more detail.
const HEAD_START: Duration = Duration::from_secs(3);

/// MPI may use one poll to take in a packet that has arrived, and deliver it only at the next.
const POLLS_TO_HEAR: u64 = 2;

/// How often the link's lock is tried in one tick, a millisecond apart.
const LOCK_TRIES: usize = 10;

/// Starts the thread, which ends with the watch.
pub(crate) fn start(watch: &Arc<Watch>) -> Result<()> {
    let watch = Arc::downgrade(watch);
    let run = move || {
        let mut watchman = Watchman::default();
        loop {
            thread::sleep(TICK);
            let Some(watch) = watch.upgrade() else { return };
            if let Err(error) = watchman.tick(&watch) {
                watch.fail(error);
            }
        }
    };
    let spawned =
        thread::Builder::new().name("allcomm-stream".into()).spawn(|| abort_on_panic(run));
    spawned.map(drop).map_err(|error| Error::io("starting a thread", error))
}

#[derive(Default)]
struct Watchman {
    stall: Stall,
    /// The times that it has asked the watchdog to read the link's packets, and has yet to see that done.
    requests: VecDeque<Request>,
}

struct Request {
    made: Instant,
    /// The ticket of the last call that was over by then.
    done: u32,
    /// The link's count of whole polls by then.
    polls: u64,
}

/// Work that stands still. Times are counted in ticks, which leaves out any suspension of the whole job.
#[derive(Default)]
struct Stall {
    /// Where it stands.
    place: (u32, u32),
    waited: Duration,
    deadline: Deadline,
}

impl Watchman {
    fn tick(&mut self, watch: &Watch) -> Result<()> {
        watch.check()?;
        if !watch.is_settled() || watch.has_own_graphs() {
            self.renew_lease(watch)?;
        }
        watch.retire();
        self.stall.inspect(watch)
    }

    /// Fails if a rank is known to have failed, since its kernels will soon send wrong data.
    fn renew_lease(&mut self, watch: &Watch) -> Result<()> {
        let Some(lease) = watch.lease.get() else { return Ok(()) };
        let member = &watch.member;
        let done = watch.done();
        let made = Instant::now();
        for _ in 0..LOCK_TRIES {
            let Some(mut link) = member.try_link() else {
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            if let Some(cause) = link.failure() {
                return Err(cause.clone());
            }
            // Reading packets may move device messages, so it is left to the watchdog.
            member.keep_polling(&mut link);
            let polls = link.whole_polls();
            // The same polls will answer both, so the later request is the one to keep.
            self.requests.retain(|request| request.polls != polls);
            self.requests.push_back(Request { made, done, polls });
            // Only the count shows that the packets were read, since the watchdog may be stuck in the driver.
            while let Some(request) = self.requests.front()
                && (link.is_shut() || polls - request.polls >= POLLS_TO_HEAR)
            {
                lease.renew(request.made);
                watch.confirm_up_to(request.done);
                self.requests.pop_front();
            }
            break;
        }
        Ok(())
    }
}

impl Stall {
    fn inspect(&mut self, watch: &Watch) -> Result<()> {
        let slabs = watch.slabs.get();
        let nccl = watch.nccl.get();
        let (awaited, step) = slabs.map_or((0, 0), |slabs| slabs.signals.awaited());
        let over = watch.words.at(OVER).load(Relaxed);
        let awaits_proxy = !has_reached(over, watch.words.at(READY).load(Relaxed));
        let place = (watch.done(), step.wrapping_add(over));
        if place != self.place || awaited == 0 && watch.is_done() {
            *self = Self { place, ..Self::default() };
            return Ok(());
        }
        nccl.map_or(Ok(()), |nccl| nccl.health())?;
        if let Some(cause) = watch.peers_failure() {
            return if self.deadline.has_outlasted_failure(TICK) { Err(cause) } else { Ok(()) };
        }
        // A stream that is busy with the program's own work is the other ranks' to time.
        if awaited == 0 && nccl.is_none() && !awaits_proxy {
            return Ok(());
        }
        self.waited += TICK;
        let mut limits = watch.member.settings.limits;
        // A kernel keeps its own deadline, and knows its call.
        if awaited != 0 && slabs.is_some_and(|slabs| matches!(slabs.signals, Signals::Kernels(_))) {
            limits.warn_after =
                limits.warn_after.filter(|&after| limits.timeout.is_none_or(|end| after < end));
            limits.timeout = None;
        }
        let is_timed = watch.is_timed.load(Relaxed) || awaits_proxy;
        let waited = self.waited.saturating_sub(if is_timed { HEAD_START } else { Duration::ZERO });
        self.deadline.enforce(limits, waited, None, |_| {
            let absent: Vec<_> = match slabs {
                Some(slabs) => members(awaited).map(|peer| slabs.ranks[peer]).collect(),
                None => Vec::new(),
            };
            let whom = if absent.is_empty() {
                "the other ranks".into()
            } else {
                RankList(&absent).to_string()
            };
            let stalled = Stalled::Stream { rank: watch.member.comm().rank };
            Blame { ranks: absent, should_warn: !is_timed, ..Blame::new(stalled, whom) }
        })
    }
}
