//! A communicator's non-blocking collectives, which run in the order started.
//!
//! They are the blocking ones, on a thread that the first of them starts. A thread that waits for
//! one runs it itself if the worker has not yet begun it, which saves two wake-ups. A blocking
//! collective first waits for the queue, so the ranks meet in the order of their calls.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use allcomm_device::{Event, Stream};
use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result};

use crate::call::Call;
use crate::communicator::Shared;
use crate::describe::{Arguments, OnDevice, Shape, Work};
use crate::link::lock;
use crate::mpi::runtime;
use crate::request::{self, Orphan};

#[derive(Default)]
pub(crate) struct Queue {
    /// The calls started and not yet over, readable without the lock.
    unfinished: AtomicUsize,
    state: Mutex<State>,
    changed: Condvar,
}

/// Calls are numbered from 0 in the order started.
#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    started: u64,
    finished: u64,
    is_running: bool,
    /// Kept until their tickets collect them.
    failures: Vec<(u64, Error)>,
    orphans: VecDeque<(u64, Orphan)>,
    /// Where device calls run, so that they neither wait for the caller's later kernels nor delay them.
    side: Option<Stream>,
    spare_marks: Vec<[Event; 2]>,
    has_worker: bool,
    is_closed: bool,
}

struct Job {
    /// Keeps the communicator open.
    owner: Arc<Shared>,
    call: Call,
    work: Result<(Plan<'static>, Option<OnDevice>)>,
    shape: Box<[usize]>,
    /// Where the arrays' streams had got to at the start.
    marks: Option<[Event; 2]>,
}

// SAFETY: the plan points into buffers that are `Send`, and that nothing else uses until it is over.
unsafe impl Send for Job {}

/// A claim on the outcome of a call.
pub(crate) struct Ticket {
    queue: Arc<Queue>,
    number: u64,
    count: usize,
}

/// Starts a call.
///
/// # Safety
/// The buffers' memory stays valid, and otherwise unused, until the state is over.
pub(crate) unsafe fn start(owner: &Arc<Shared>, arguments: &Arguments) -> request::State {
    let (queue, comm) = (&owner.queue, &owner.facts.link.comm);
    let mut call = arguments.call();
    let work = arguments.uniform(&mut call, comm.rank(), comm.size());
    let mut state = lock(&queue.state);
    if let Err(error) = queue.ensure_worker(&mut state) {
        drop(state);
        let outcome = owner.engine().perform(&call, |engine| engine.run(&call, Err(error)));
        return request::State::Over(outcome.map(|()| 0));
    }
    let shape = work.as_ref().map(|work| work.shape.0.into()).unwrap_or_default();
    let mut marks = None;
    let work = work.and_then(|Work { plan, device, .. }| {
        let device =
            device.map(|arrays| state.move_aside(owner, arrays, &mut marks)).transpose()?;
        let Plan { pattern, rank, size, block, src, dst, .. } = plan;
        Ok((Plan { pattern, rank, size, block, src, dst, varying: None }, device))
    });
    state.waiting.push_back(Job { owner: owner.clone(), call, work, shape, marks });
    queue.unfinished.fetch_add(1, Ordering::Relaxed);
    let number = state.started;
    state.started += 1;
    drop(state);
    queue.changed.notify_all();
    request::State::Collective(Ticket { queue: queue.clone(), number, count: call.count as usize })
}

impl State {
    /// Marks the work so far on the arrays' streams, and moves the arrays to the side stream.
    fn move_aside(
        &mut self,
        owner: &Shared,
        arrays: OnDevice,
        marks: &mut Option<[Event; 2]>,
    ) -> Result<OnDevice> {
        let device = owner.facts.placement.device()?;
        crate::device::expect_own(device, arrays.ordinal)?;
        let side = match &mut self.side {
            Some(side) => side,
            none => none.insert(device.new_stream()?),
        };
        let marks = marks.insert(match self.spare_marks.pop() {
            Some(marks) => marks,
            None => [Event::new(device)?, Event::new(device)?],
        });
        for (mark, stream) in marks.iter().zip(arrays.streams) {
            // SAFETY: the arrays keep their streams alive.
            unsafe { mark.record_raw(stream) }?;
        }
        Ok(OnDevice { streams: [side.raw(); 2], ..arrays })
    }
}

impl Queue {
    fn ensure_worker(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if !runtime::get().threaded {
            return Err(Error::invalid(
                "non-blocking collectives run on a thread, but MPI was started without \
                 MPI_THREAD_MULTIPLE; start it with that level, or leave that to allcomm::init",
            ));
        }
        if !state.has_worker {
            let queue = self.clone();
            let worker = thread::Builder::new().name("allcomm-queue".into());
            worker
                .spawn(move || drop(queue.work_until(|state| state.is_closed)))
                .map_err(|error| Error::io("starting a thread", error))?;
            state.has_worker = true;
        }
        Ok(())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    /// Waits for every call started.
    #[cold]
    pub fn drain(&self) {
        drop(self.work_until(|state| state.finished == state.started));
    }

    /// Ends the worker. Every job keeps the communicator open, so there are none.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.changed.notify_all();
    }

    /// Runs calls, or waits while another thread does, until `done`.
    fn work_until(&self, done: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        while !done(&state) {
            let next = if state.is_running { None } else { state.waiting.pop_front() };
            let Some(mut job) = next else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.is_running = true;
            drop(state);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| job.run()));
            self.finish(
                job.marks.take(),
                outcome.unwrap_or_else(|_| {
                    runtime::abort(1, "a panic interrupted a non-blocking collective")
                }),
            );
            // This may close the communicator, which takes the lock.
            drop(job);
            state = lock(&self.state);
        }
        state
    }

    fn finish(&self, marks: Option<[Event; 2]>, outcome: Result<()>) {
        let mut state = lock(&self.state);
        state.spare_marks.extend(marks);
        let number = state.finished;
        let orphan = state.orphans.iter().position(|orphan| orphan.0 == number);
        let orphan = orphan.and_then(|index| state.orphans.remove(index));
        match (outcome, &orphan) {
            (Ok(()), _) => {}
            (Err(error), None) => state.failures.push((number, error)),
            (Err(error), Some(_)) => request::report_unheard(&error),
        }
        (state.finished, state.is_running) = (number + 1, false);
        self.unfinished.fetch_sub(1, Ordering::Release);
        drop(state);
        self.changed.notify_all();
    }
}

impl Job {
    fn run(&self) -> Result<()> {
        let shape = Shape(&self.shape);
        let work = self.work.clone().and_then(|(plan, device)| {
            for (arrays, marks) in device.iter().zip(&self.marks) {
                // SAFETY: the queue keeps the side stream.
                marks.iter().try_for_each(|mark| unsafe { mark.hold(arrays.streams[0]) })?;
            }
            Ok(Work { plan, device, shape })
        });
        self.owner.engine_in_background().perform(&self.call, |engine| engine.run(&self.call, work))
    }
}

impl Ticket {
    /// The outcome, once; `None` if the call is not over and this may not wait.
    pub fn outcome(&mut self, waits: bool) -> Option<Result<usize>> {
        let is_over = |state: &State| state.finished > self.number;
        let mut state = self.queue.work_until(|state| !waits || is_over(state));
        if !is_over(&state) {
            drop(state);
            // A caller that polls may be keeping the worker from its core.
            thread::yield_now();
            return None;
        }
        Some(self.take_failure(&mut state).map_or(Ok(self.count), Err))
    }

    /// Keeps `buffers` until the call is over.
    pub fn abandon(self, buffers: Orphan) {
        let mut state = lock(&self.queue.state);
        if state.finished <= self.number {
            state.orphans.push_back((self.number, buffers));
        } else if let Some(error) = self.take_failure(&mut state) {
            request::report_unheard(&error);
        }
    }

    fn take_failure(&self, state: &mut State) -> Option<Error> {
        let index = state.failures.iter().position(|failure| failure.0 == self.number)?;
        Some(state.failures.swap_remove(index).1)
    }
}
