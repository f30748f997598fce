//! One rank's communicator, as the program, its requests and the job share it.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};

use allcomm_device::{Event, LaunchOrder, Reservation, Stream};
use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result, lock};

use super::batch::Batch;
use super::calls::Engine;
use super::queue::{Queue, Task, Ticket};
use crate::model::call::Call;
use crate::model::describe::{DeviceArrays, Shape, Work};
use crate::model::outcome::Outcome;
use crate::model::stats::Stats;
use crate::progress::job::Closable;
use crate::progress::member::Member;
use crate::sys::losses::ErrorKeeper;

/// One rank's communicator. It is closed once the program and its requests have dropped their `Arc`s of it.
pub struct Communicator {
    pub(crate) member: Arc<Member>,
    this: Weak<Self>,
    /// A forked child must not drop it.
    parts: ManuallyDrop<Box<Collectives>>,
}

struct Collectives {
    /// Locked for the length of a call, which also keeps the exit handler out.
    engine: UnsafeCell<Mutex<Engine>>,
    queue: Arc<Queue<Queued>>,
    /// The statistics from before the queued call that has the engine, which may wait for long.
    stats_before: Mutex<Stats>,
    side: Mutex<Side>,
}

/// Where queued device calls run, so that they neither wait for the caller's later kernels nor delay them.
#[derive(Default)]
struct Side {
    stream: Option<Stream>,
    spare_marks: Vec<[Event; 2]>,
    /// The calls that have marks, and are not over.
    calls: usize,
}

impl Side {
    /// Takes back the `marks` of a call that is over. The stream has inherited the pending work of the calls' arrays, and
    /// a failure of that must not outlast those calls.
    fn finish(&mut self, marks: [Event; 2]) {
        self.spare_marks.push(marks);
        self.calls -= 1;
        if let (Some(stream), 0) = (&self.stream, self.calls) {
            stream.device().ledger().clear(stream.raw());
        }
    }
}

// SAFETY: the cell is shared as its mutex is, but for `with_engine_alone`, whose caller has it to itself.
unsafe impl Sync for Collectives {}

impl Collectives {
    #[inline(always)]
    fn engine(&self) -> &Mutex<Engine> {
        // SAFETY: nobody has it to itself while another may use it.
        unsafe { &*self.engine.get() }
    }
}

/// A non-blocking collective.
pub(crate) struct Queued {
    /// Keeps the communicator open.
    owner: Arc<Communicator>,
    call: Call,
    work: Result<(Plan<'static>, Option<DeviceArrays>)>,
    shape: Box<[usize]>,
    /// If it is of many arrays.
    batch: Option<Batch>,
    /// Where the arrays' streams had got to at the start.
    marks: Option<[Event; 2]>,
    /// Its place among the rank's launches, if it is on a GPU.
    reservation: Option<Reservation>,
}

// SAFETY: the plan points into buffers that are `Send`, and that nothing else uses until it is over.
unsafe impl Send for Queued {}

impl Communicator {
    pub(crate) fn new(member: Member) -> Arc<Self> {
        let member = Arc::new(member);
        let parts = ManuallyDrop::new(Box::new(Collectives {
            engine: Mutex::new(Engine::new(member.clone())).into(),
            queue: Queue::new(Arc::downgrade(&member)),
            stats_before: Mutex::default(),
            side: Mutex::default(),
        }));
        let communicator = Arc::new_cyclic(|this| Self { member, this: this.clone(), parts });
        let member = &communicator.member;
        member.job.open(communicator.this.clone(), &member.shared_link);
        communicator
    }

    /// Another handle on this communicator, which stays open until all are dropped.
    #[inline]
    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("a communicator lives in an Arc")
    }

    #[inline]
    pub(crate) fn member(&self) -> &Member {
        &self.member
    }

    /// What every call of the program's does first.
    #[inline]
    pub(crate) fn enter(&self) -> Result<()> {
        let job = &self.member.job;
        job.begin_call();
        job.origin.check()?;
        job.cleanup.free_orphans();
        Ok(())
    }

    /// Numbers a blocking call, runs its `body` on the engine, and records how it went.
    #[inline(always)]
    pub(crate) fn perform<T>(
        &self,
        call: &Call,
        body: impl FnOnce(&mut Engine) -> Outcome<T>,
    ) -> Result<T> {
        self.engine()?.perform(call, body)
    }

    /// The engine, for a blocking call, which comes after those that have been started.
    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<MutexGuard<'_, Engine>> {
        self.enter()?;
        if !self.parts.queue.is_empty() {
            self.parts.queue.drain();
        }
        Ok(self.lock_engine())
    }

    /// Runs `body` on the engine without locking it. Unlocking would wait until an eager call's record has been stored.
    ///
    /// # Safety
    /// No call has ever been started, and meanwhile nothing else uses or closes the communicator.
    #[inline(always)]
    #[cfg(all(feature = "mpi", feature = "cuda"))]
    pub(crate) unsafe fn with_engine_alone<T>(&self, body: impl FnOnce(&mut Engine) -> T) -> T {
        struct Unwinding<'a>(&'a mut Engine);
        impl Drop for Unwinding<'_> {
            fn drop(&mut self) {
                self.0.poison();
            }
        }
        // SAFETY: the caller's promise.
        let engine = unsafe { &mut *self.parts.engine.get() }.get_mut();
        let guard = Unwinding(engine.unwrap_or_else(|poisoned| poisoned.into_inner()));
        let value = body(guard.0);
        std::mem::forget(guard);
        value
    }

    #[inline(always)]
    fn lock_engine(&self) -> MutexGuard<'_, Engine> {
        self.parts.engine().lock().unwrap_or_else(|poisoned| {
            let mut engine = poisoned.into_inner();
            engine.poison();
            engine
        })
    }

    /// This rank's calls so far.
    pub fn stats(&self) -> Stats {
        if self.member.job.origin.is_inherited() {
            return Stats::default();
        }
        let before = lock(&self.parts.stats_before);
        let collectives = match self.parts.engine().try_lock() {
            Err(TryLockError::WouldBlock) => before.clone(),
            Err(TryLockError::Poisoned(engine)) => engine.get_ref().stats(),
            Ok(engine) => engine.stats(),
        };
        collectives.with_messages(self.member.link().messages.traffic)
    }

    /// Queues a collective whose blocks are all equally long.
    ///
    /// # Safety
    /// The buffers' memory stays valid, and otherwise unused, until the call is over.
    pub(crate) unsafe fn queue_call(
        &self,
        call: Call,
        work: Result<Work>,
        batch: Option<Batch>,
    ) -> Result<Ticket<Queued>> {
        self.enter()?;
        let comm = self.member.comm();
        let queue = &self.parts.queue;
        let has_worker = match comm.is_threaded() {
            true => queue.ensure_worker(&self.member.job.recorder),
            false => Err(Error::invalid(
                "non-blocking collectives run on a thread, but MPI was started without MPI_THREAD_MULTIPLE; start it \
                 with that level, or leave that to allcomm::init with ALLCOMM_THREAD_LEVEL unset",
            )),
        };
        if let Err(error) = has_worker {
            return Err(self.engine()?.refuse(&call, error));
        }
        let shape = if let Ok(Work { shape: Shape::Axes(axes), .. }) = work {
            axes.into()
        } else {
            Box::default()
        };
        let mut marks = None;
        let work = work.and_then(|Work { plan, device, .. }| {
            let device = device.map(|arrays| self.move_aside(arrays, &mut marks)).transpose()?;
            let Plan { pattern, rank, size, block, src, dst, .. } = plan;
            Ok((Plan { pattern, rank, size, block, src, dst, varying: None }, device))
        });
        let is_on_device = matches!(work, Ok((_, Some(_))));
        let reservation = is_on_device.then(|| self.member.job.launches.reserve(self.member.id()));
        Ok(queue.push(Queued { owner: self.share(), call, work, shape, batch, marks, reservation }))
    }

    /// Leaves the job to find out whether the program ever waits for the started calls that have failed.
    fn hand_over_failures(&self) {
        if self.parts.queue.first_failure().is_some() {
            self.member.job.losses.watch(Arc::<Queue<Queued>>::downgrade(&self.parts.queue));
        }
    }

    /// Marks the work so far on the arrays' streams, and moves the arrays to the side stream.
    fn move_aside(
        &self,
        arrays: DeviceArrays,
        marks: &mut Option<[Event; 2]>,
    ) -> Result<DeviceArrays> {
        let device = self.member.placement.device_at(arrays.ordinal)?;
        let Side { stream, spare_marks, calls } = &mut *lock(&self.parts.side);
        let side = match stream {
            Some(side) => side,
            none => none.insert(device.new_stream()?),
        };
        let marks = marks.insert(match spare_marks.pop() {
            Some(marks) => marks,
            None => [Event::new(device)?, Event::new(device)?],
        });
        *calls += 1;
        for (mark, stream) in marks.iter().zip(arrays.streams) {
            side.depend_on(stream)?;
            // SAFETY: the arrays keep their streams alive.
            unsafe { mark.record_raw(stream) }?;
        }
        Ok(DeviceArrays { streams: [side.raw(); 2], is_started: true, ..arrays })
    }
}

impl Task for Queued {
    fn run(&mut self) -> Result<()> {
        let shape = Shape::Axes(&self.shape);
        let parts = &self.owner.parts;
        let work = self.work.clone().and_then(|(plan, device)| {
            for (arrays, marks) in device.iter().zip(&self.marks) {
                // SAFETY: the owner keeps the side stream.
                marks.iter().try_for_each(|mark| unsafe { mark.hold(arrays.streams[0]) })?;
            }
            Ok(Work { plan, device, shape })
        });
        let mut stats = lock(&parts.stats_before);
        let mut engine = self.owner.lock_engine();
        *stats = engine.stats();
        drop(stats);
        let outcome = engine.perform(&self.call, |engine| match &self.batch {
            // SAFETY: the promise made to `queue_call`.
            Some(batch) => unsafe { batch.run(engine, &self.call, work) },
            None => engine.run(&self.call, work),
        });
        if let Some(marks) = self.marks.take() {
            lock(&parts.side).finish(marks);
        }
        match (outcome, self.reservation.take()) {
            (Err(error), Some(place)) if place.was_awaited() => Err(LaunchOrder::explain(error)),
            (outcome, _) => outcome,
        }
    }
}

impl ErrorKeeper for Queue<Queued> {
    fn unreported(&self) -> Option<Error> {
        self.first_failure()
    }
}

impl Closable for Communicator {
    fn try_close(&self) -> bool {
        let is_free = self.parts.queue.is_empty();
        match self.parts.engine().try_lock() {
            Ok(mut engine) if is_free => engine.close("exited"),
            Err(TryLockError::Poisoned(poisoned)) if is_free => {
                let mut engine = poisoned.into_inner();
                engine.poison();
                engine.close("panicked");
            }
            _ => return false,
        }
        // The program still holds the halo, but can no longer finish with it.
        if self.member.accumulations.load(Relaxed) > 0 {
            self.member.lose_accumulation();
        }
        self.hand_over_failures();
        true
    }

    fn give_up(&self, cause: &Error) {
        self.member.give_up_for_program(cause);
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.member.job.origin.is_inherited() {
            // A call that a panic cut short must not be reported to the others as complete.
            drop(self.lock_engine());
            self.parts.queue.close();
            self.hand_over_failures();
            // SAFETY: they are not used again.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}
