//! A communicator's work in streams: keeping its calls in one order, and waiting for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use allcomm_device::driver::{Flag, RawStream};
use allcomm_device::ledger::{Clearance, Pending};
use allcomm_device::{Capture, Device, Event};
use allcomm_types::{Error, Result};

use super::watch::{DONE, Watch};
use super::watchman;
use crate::model::call::Mode;
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::progress::waits::waiter::{Awaited, Waiter};

/// A GPU that has failed writes no ticket, so a long wait asks the driver too, and NCCL.
const POLLS_PER_ERROR_CHECK: u32 = 4096;

/// The looks at the ticket in one poll, which then takes about half a microsecond, as a question to the driver does.
const LOOKS: usize = 12;

/// After so many polls, about 60 us, a rank that has one CPU yields it to NCCL's proxy thread. Between the GPUs of one node
/// a short call is over by then, and seldom needs the proxy.
const POLLS_BEFORE_YIELDING: u64 = 128;

#[derive(Debug)]
pub(crate) struct Backlog {
    pub device: Device,
    pub watch: Arc<Watch>,
    /// The calls begun so far.
    calls: u32,
    /// The stream of the last ticket.
    last_stream: Option<u64>,
    /// Puts one stream behind another.
    joint: Event,
    /// Where the last call that was captured ends, with its capture's id and its stream.
    captured: (Event, Option<(u64, RawStream)>),
    is_watched: bool,
    clearance: Clearance,
}

/// One call's place in a stream.
pub(crate) struct Turn {
    pub stream: RawStream,
    pub capture: Option<Arc<Capture>>,
    /// Not zero.
    pub call: u32,
    /// Where to write what at its end, until some work has been enqueued that will.
    pub ticket: Option<(*mut u32, u32)>,
}

/// The capture that a call in this `mode` joins, if its arrays' `streams` are part of one.
///
/// # Safety
/// They are live.
#[inline]
pub(crate) unsafe fn capture_of(
    member: &Member,
    streams: &[RawStream],
    mode: Mode,
) -> Result<Option<Arc<Capture>>> {
    let device = member.placement.device()?;
    let (&last, others) = streams.split_last().expect("an array has a stream");
    // SAFETY: the caller's promise.
    let of = |stream| unsafe { Capture::of(device, stream) };
    let capture = of(last)?;
    for &other in others.iter().filter(|&&other| other != last) {
        if of(other)?.map(|it| it.id()) != capture.as_ref().map(|it| it.id()) {
            return Err(Error::invalid(
                "the arrays are on different streams, which are not part of one graph capture",
            ));
        }
    }
    match capture {
        Some(_) if mode == Mode::Blocking => Err(Error::invalid(
            "the stream is being captured, so this call can't wait for it; use an enqueue_ form",
        )),
        // Its launches would be neither watched nor kept in order.
        Some(capture) if capture.owner().is_some_and(|owner| owner != member.id()) => {
            Err(Error::invalid(
                "the stream is being captured by another communicator, whose graph can hold only its own calls",
            ))
        }
        capture => Ok(capture),
    }
}

/// Fails if `stream` is part of a capture that safe code has begun, whose graph could outlive another library's array.
///
/// # Safety
/// It is live.
pub(crate) unsafe fn allow_foreign(device: &Device, stream: RawStream) -> Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { Capture::of(device, stream) }? {
        Some(capture) if capture.owner().is_some() => Err(Error::invalid(
            "a graph can't keep another library's array alive; use a DeviceArray, or capture with that library",
        )),
        _ => Ok(()),
    }
}

impl Backlog {
    pub fn new(member: &Arc<Member>, device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            watch: Watch::new(member.clone(), device)?,
            calls: 0,
            last_stream: None,
            joint: Event::new(device)?,
            captured: (Event::new(device)?, None),
            is_watched: false,
            clearance: Clearance::default(),
        })
    }

    /// Fails if `streams` hold the results of another communicator's work that has failed.
    #[inline]
    pub fn check_others(&self, streams: &[RawStream]) -> Result<()> {
        let ledger = self.watch.ledger();
        if ledger.is_still_clear(streams, &self.clearance) {
            return Ok(());
        }
        ledger.check_others(streams, Some(&self.watch.id))
    }

    /// Has `work` enqueue a call on the last of `streams`, behind them all and behind the earlier calls, which may be
    /// using the same scratch memory. Their later work comes after it. An error ends the communicator.
    ///
    /// Unless the `mode` is blocking, the call will return with its work in the streams, and so it goes in the ledger.
    ///
    /// # Safety
    /// The streams are live, and part of that `capture`.
    #[inline]
    pub unsafe fn enqueue(
        &mut self,
        streams: &[RawStream],
        capture: Option<Arc<Capture>>,
        mode: Mode,
        work: impl FnOnce(&mut Turn) -> Result<()>,
    ) -> Result<()> {
        let is_captured = capture.is_some();
        // SAFETY: the caller's promise.
        unsafe {
            let begun = self.begin(streams, capture);
            let outcome =
                begun.and_then(|mut turn| work(&mut turn).and_then(|()| self.end(streams, turn)));
            outcome.map_err(|error| self.abandon(error, streams, is_captured))?;
        }
        if mode == Mode::Blocking || is_captured {
            return Ok(());
        }
        let watch = &self.watch;
        watch.ledger().enter(streams, &watch.id, Pending::Results(watch.issued.load(Relaxed)));
        // A failure that has come before the entry has not reached it, so this call must return it.
        watch.check()
    }

    /// Ends the communicator in the middle of a call.
    #[cold]
    unsafe fn abandon(&self, error: Error, streams: &[RawStream], is_captured: bool) -> Error {
        let error = self.watch.fail(error);
        if let Some(slabs) = self.watch.slabs.get().filter(|_| !is_captured) {
            // SAFETY: the promise made to `enqueue`.
            streams.iter().for_each(|&stream| unsafe { slabs.quit(self.calls, stream) });
        }
        error
    }

    #[inline]
    unsafe fn begin(
        &mut self,
        streams: &[RawStream],
        capture: Option<Arc<Capture>>,
    ) -> Result<Turn> {
        if !self.is_watched {
            watchman::start(&self.watch)?;
            self.is_watched = true;
        }
        let stream = streams[streams.len() - 1];
        let driver = self.device.driver();
        let done = self.watch.words.on_device(DONE);
        let issued = self.watch.issued.load(Relaxed);
        let watch = &self.watch;
        match &capture {
            None => {
                let ticket = issued.wrapping_add(1);
                watch.ledger().admit(streams, &watch.id, ticket, &mut self.clearance)?;
                watch.keep_lease()?;
            }
            Some(capture) if capture.owner().is_none() => {
                capture.keep(watch.own_graphs.clone());
                let graph = Pending::Graph(Arc::downgrade(&watch.own_graphs));
                watch.ledger().enter(streams, &watch.id, graph);
            }
            Some(_) => {}
        }
        // SAFETY: the caller's promise, and the watch's words outlive its work.
        unsafe {
            for &other in streams.iter().filter(|&&other| other != stream) {
                self.joint.record_raw(other).and_then(|()| self.joint.hold(stream))?;
            }
            if let Some(capture) = &capture {
                capture.keep(self.watch.clone());
                self.watch.slabs.get().inspect(|slabs| slabs.is_captured.store(true, Relaxed));
                self.watch.nccl.get().inspect(|nccl| capture.keep(nccl.graphs.clone()));
                if self.captured.1.is_some_and(|(id, last)| id == capture.id() && last != stream) {
                    self.captured.0.hold(stream)?;
                }
            } else {
                let id = Some(driver.stream_id(stream)?);
                if std::mem::replace(&mut self.last_stream, id) != id && !self.watch.is_done() {
                    driver.signal(&[Flag::Wait(done, issued)], stream)?;
                }
            }
        }
        self.calls = self.calls.wrapping_add(1).max(1);
        let ticket = capture.is_none().then_some((done, issued.wrapping_add(1)));
        Ok(Turn { stream, capture, call: self.calls, ticket })
    }

    #[inline]
    unsafe fn end(&mut self, streams: &[RawStream], turn: Turn) -> Result<()> {
        // SAFETY: as in `begin`.
        unsafe {
            if let Some((done, ticket)) = turn.ticket {
                self.device.driver().signal(&[Flag::Write(done, ticket)], turn.stream)?;
            }
            match &turn.capture {
                Some(capture) => {
                    self.captured.0.record_raw(turn.stream)?;
                    self.captured.1 = Some((capture.id(), turn.stream));
                }
                None => _ = self.watch.issued.fetch_add(1, Relaxed),
            }
            let mut others = streams.iter().filter(|&&other| other != turn.stream).peekable();
            if others.peek().is_some() {
                self.joint.record_raw(turn.stream)?;
            }
            others.try_for_each(|&other| self.joint.hold(other))
        }
    }

    /// Waits for all that has been enqueued. An error ends the communicator.
    pub fn wait(&self, team: Team) -> Result<()> {
        self.attend(team, false)
    }

    /// The same in a blocking collective. NCCL doesn't say whom it waits for, but there a liveness probe can.
    pub fn wait_with_all(&self, team: Team) -> Result<()> {
        self.attend(team, self.watch.slabs.get().is_none() && self.watch.nccl.get().is_some())
    }

    /// NCCL's proxy thread, which moves the data between nodes, may have no other CPU than this rank's.
    #[inline]
    fn waiter<'a>(&self, team: Team<'a>) -> Waiter<'a> {
        let member = team.member;
        let has_proxy = self.watch.nccl.get().is_some() && member.comm().size() > 1;
        if !has_proxy || member.placement.cores > 1 {
            return team.waiter();
        }
        let polls = if member.topology.nodes() > 1 { 0 } else { POLLS_BEFORE_YIELDING };
        team.waiter().spinning_at_most(polls)
    }

    fn attend(&self, team: Team, probes: bool) -> Result<()> {
        let watch = &*self.watch;
        let mut polls = 0u32;
        watch.is_timed.store(probes, Relaxed);
        let outcome = self.waiter(team).until(
            if probes { Awaited::Unknown } else { Awaited::Stream },
            || {
                polls = polls.wrapping_add(1);
                if polls.is_multiple_of(POLLS_PER_ERROR_CHECK) {
                    watch.health()?;
                }
                // A failure is known before its ticket is written.
                let is_done = (0..LOOKS).any(|_| {
                    std::hint::spin_loop();
                    watch.is_done()
                });
                watch.check()?;
                if is_done { watch.confirm() } else { Ok(false) }
            },
        );
        let outcome = outcome.map_err(|error| watch.fail(error));
        watch.is_timed.store(false, Relaxed);
        outcome
    }

    /// After a failure, waits until the work on `stream` has let go of a blocking call's arrays.
    ///
    /// # Safety
    /// It is live.
    #[cold]
    pub unsafe fn let_go(&self, team: Team, stream: RawStream) {
        self.watch.await_release();
        // SAFETY: the caller's promise. A stream that fails has no work left.
        let drain = || drop(unsafe { self.device.driver().synchronize_stream(stream) });
        if self.watch.nccl.get().is_some() {
            team.comm().heartbeat.blocking(drain);
        } else {
            drain();
        }
    }
}
