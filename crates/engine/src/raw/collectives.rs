//! The collectives.

use allcomm_shm::Share;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, Result};

use super::communicator::Communicator;
use super::operation::{Operation, Standing};
use crate::backend::device::backlog::allow_foreign;
use crate::backend::segments::allocate_share;
use crate::engine::{exact, varying};
use crate::model::buffer::Raw;
use crate::model::call::{Call, Collective, Mode};
use crate::model::describe::{Arguments, Work};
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
        unsafe { arguments.packed(|arguments| self.instance.engine()?.collective(arguments)) }
    }

    /// A collective with `parts` for the source or the destination, or both.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub unsafe fn varying(&self, arguments: Arguments, parts: [Option<Parts>; 2]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            arguments.packed(|arguments| {
                varying::perform(&mut *self.instance.engine()?, arguments, parts)
            })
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
        let (packings, started) = unsafe { (arguments.pack(), self.instance.start(&arguments)) };
        let progress = started.map_or_else(
            |error| Standing::Over(Err(error)),
            |(ticket, len)| Standing::Collective(ticket, len),
        );
        Operation::new(&self.instance, progress, packings)
    }

    /// Takes part in a call that this rank can't make, so that the others hear of its `error`.
    #[cold]
    pub fn refuse(&self, collective: Collective, error: Error) -> Error {
        self.instance
            .engine()
            .map_or_else(|error| error, |mut engine| engine.refuse(&Call::bare(collective), error))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        let (call, work) =
            (Call::bare(Collective::Barrier), Work::barrier(self.rank(), self.size()));
        self.perform(&call, |engine| engine.run(&call, Ok(work)))
    }

    /// The exact sum of `x`, or of its products with `y`.
    ///
    /// # Safety
    /// Both are buffers of `f64` as described, which nothing writes during the call.
    pub unsafe fn exact(&self, x: Raw, y: Option<Raw>) -> Result<f64> {
        let collective = if y.is_some() { Collective::ExactDot } else { Collective::ExactSum };
        // SAFETY: the caller's promise.
        unsafe { exact::perform(&mut *self.instance.engine()?, collective, x, y) }
    }

    /// The threads that this rank shares an exact sum of `len` terms between.
    pub fn exact_threads(&self, len: usize) -> usize {
        self.member().placement.adder.threads(len)
    }

    /// So many `bytes` of zeros that collectives can read in place.
    pub fn shared_memory(&self, bytes: Result<usize>) -> Result<Share> {
        let call = Call::bare(Collective::SharedArray);
        self.perform(&call, |engine| {
            let (bytes, _timer) = (engine.agree(&call, bytes, &"")?, Timer::of(Phase::SetUp));
            engine.set_up_host()?;
            // Threads read any array in place.
            allocate_share(
                engine.team(),
                bytes,
                !engine.host().is_on(Route::Mpi) && engine.comm().fabric().is_none(),
            )
        })
    }
}
