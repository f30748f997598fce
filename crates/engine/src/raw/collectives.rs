//! The collectives.

use allcomm_shm::Share;
use allcomm_types::plan::Plan;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Datatype, Error, Op, Result};

use super::operation::{Operation, Standing};
use crate::backend::device::backlog::allow_foreign;
use crate::backend::segments::allocate_share;
use crate::engine::batch::Batch;
use crate::engine::communicator::Communicator;
use crate::engine::counted::{self, Allocate, Sent};
use crate::engine::custom::{self, Operator};
use crate::engine::{exact, varying};
use crate::model::buffer::Raw;
use crate::model::call::{Call, Collective, Mode};
use crate::model::describe::{Arguments, Work};
use crate::model::packing::Packings;
use crate::model::parts::Parts;
use crate::model::route::Route;

impl Communicator {
    /// A collective whose parts are all equally long.
    ///
    /// # Safety
    /// Each buffer is aligned and as described. The source can be read and the destination written, and
    /// nothing else writes the one or uses the other until the call is over.
    #[inline]
    pub unsafe fn collective(&self, arguments: Arguments) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { arguments.packed(|arguments| self.engine()?.collective(arguments)) }
    }

    /// A collective with `parts` for the source or the destination, or both.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub unsafe fn varying(&self, arguments: Arguments, parts: [Option<Parts>; 2]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            arguments.packed(|arguments| varying::perform(&mut *self.engine()?, arguments, parts))
        }
    }

    /// A [`collective`](Self::collective) on device arrays that returns with its work in their streams. If they
    /// `are_foreign`, a graph can't keep them.
    ///
    /// # Safety
    /// As for that, until the streams have got past the work, and for as long as a graph that captures it is launched.
    pub unsafe fn enqueue(&self, arguments: &Arguments, are_foreign: bool) -> Result<()> {
        let mut call = arguments.call();
        let work = arguments.uniform(&mut call, self.rank(), self.size()).and_then(|mut work| {
            if let Some(arrays) = &mut work.device {
                arrays.mode = Mode::Enqueued;
                if are_foreign {
                    let device = self.member().placement.device_at(arrays.ordinal)?;
                    // SAFETY: the arrays keep their streams alive.
                    unsafe { allow_foreign(device, arrays.streams[1]) }?;
                }
            }
            Ok(work)
        });
        self.perform(&call, |engine| engine.run(&call, work))
    }

    /// Starts a [`collective`](Self::collective).
    ///
    /// # Safety
    /// As for that, until the operation is over, or has been abandoned with whatever owns the buffers.
    pub unsafe fn start(&self, mut arguments: Arguments) -> Operation {
        // SAFETY: the caller's promise, and the operation keeps the copies as long.
        unsafe {
            let packings = arguments.pack();
            let mut call = arguments.call();
            let work = arguments.uniform(&mut call, self.rank(), self.size());
            self.queue((call, work, None), packings)
        }
    }

    /// # Safety
    /// The work's buffers are valid until the operation is over.
    unsafe fn queue(
        &self,
        (call, work, batch): (Call, Result<Work>, Option<Batch>),
        packings: Packings,
    ) -> Operation {
        // SAFETY: the caller's promise.
        let progress = match unsafe { self.queue_call(call, work, batch) } {
            Ok(ticket) => {
                Standing::Collective(ticket, call.count as usize, self.member().timed_waits.clone())
            }
            Err(error) => Standing::Over(Err(error)),
        };
        Operation::new(self, progress, packings)
    }

    /// An all-reduce of host arrays with an `operator` that no route has.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective), and for the operator's places too. A closure is safe to call as its type describes.
    pub unsafe fn custom(&self, arguments: Arguments, operator: Operator) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            arguments.packed(|arguments| custom::perform(&mut *self.engine()?, arguments, operator))
        }
    }

    /// An all-reduce of each of the `arrays`, in place.
    ///
    /// # Safety
    /// Each is a destination as [`collective`](Self::collective) needs it.
    pub unsafe fn many<'a>(
        &self,
        reduction: (Datatype, Op),
        arrays: impl ExactSizeIterator<Item = Raw<'a>>,
    ) -> Result<()> {
        let (batch, call, work) = Batch::describe(reduction, arrays, (self.rank(), self.size()));
        // SAFETY: the caller's promise.
        self.perform(&call, |engine| unsafe { batch.run(engine, &call, work) })
    }

    /// Starts a call of [`many`](Self::many).
    ///
    /// # Safety
    /// As for [`start`](Self::start), for each.
    pub unsafe fn start_many<'a>(
        &self,
        reduction: (Datatype, Op),
        arrays: impl ExactSizeIterator<Item = Raw<'a>>,
    ) -> Operation {
        let (batch, call, work) = Batch::describe(reduction, arrays, (self.rank(), self.size()));
        // SAFETY: the caller's promise.
        unsafe { self.queue((call, work, Some(batch)), Packings::default()) }
    }

    /// A collective that finds out what this rank receives, and has it allocated. It returns the number of elements from each
    /// sender, and leaves any bits in them.
    ///
    /// # Safety
    /// The source is as [`collective`](Self::collective) needs it, and so is what `allocate` gives as a destination.
    pub unsafe fn counted(
        &self,
        mut arguments: Arguments,
        sent: Sent,
        allocate: Allocate,
    ) -> Result<Vec<usize>> {
        // SAFETY: the caller's promise.
        let _copy = unsafe { Packings::new(&arguments.element, arguments.src.as_mut(), None) };
        counted::perform(&mut *self.engine()?, &arguments, sent, allocate)
    }

    /// Makes an error in any rank's `local` outcome, at the end of a `collective`, an error on all.
    pub fn confirm<T>(&self, collective: Collective, local: Result<T>) -> Result<T> {
        let call = Call::bare(collective);
        self.perform(&call, |engine| engine.agree(&call, local, &""))
    }

    /// Takes part in a call that this rank can't make, so that the others hear of its `error`.
    #[cold]
    pub fn refuse(&self, collective: Collective, error: Error) -> Error {
        self.engine()
            .map_or_else(|error| error, |mut engine| engine.refuse(&Call::bare(collective), error))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        let call = Call::bare(Collective::Barrier);
        let plan = Plan::empty(self.rank(), self.size());
        self.perform(&call, |engine| engine.run(&call, Ok(Work::on_host(plan))))
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Operation {
        let call = Call::bare(Collective::Barrier);
        let plan = Plan::empty(self.rank(), self.size());
        // SAFETY: it has no buffers.
        unsafe { self.queue((call, Ok(Work::on_host(plan)), None), Packings::default()) }
    }

    /// The exact sum of `x`, or of its products with `y`.
    ///
    /// # Safety
    /// Both are buffers of `f64` as described, which nothing writes during the call.
    pub unsafe fn exact(&self, x: Raw, y: Option<Raw>) -> Result<f64> {
        let collective = if y.is_some() { Collective::ExactDot } else { Collective::ExactSum };
        // SAFETY: the caller's promise.
        unsafe { exact::perform(&mut *self.engine()?, collective, x, y) }
    }

    /// The threads that this rank shares an exact sum of `len` terms between.
    pub fn exact_threads(&self, len: usize) -> usize {
        self.member().placement.adder.threads(len)
    }

    /// So many `bytes` of zeros that collectives can read in place.
    pub fn shared_memory(&self, bytes: Result<usize>) -> Result<Share> {
        let call = Call::bare(Collective::SharedArray);
        self.perform(&call, |engine| {
            let bytes = engine.agree(&call, bytes, &"")?;
            let _timer = Timer::of(Phase::SetUp);
            engine.set_up_host()?;
            // Threads read any array in place.
            allocate_share(
                engine.team(),
                bytes,
                !engine.host().is_on(Route::Mpi) && !engine.comm().ranks_are_threads(),
            )
        })
    }
}
