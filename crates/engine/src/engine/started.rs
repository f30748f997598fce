//! A non-blocking collective that has been described, and waits for its turn on the engine.

use std::sync::Arc;

use allcomm_device::{LaunchOrder, Reservation};
use allcomm_types::plan::Plan;
use allcomm_types::{Result, lock};

use super::calls::Engine;
use super::reentry::InsideCall;
use super::shared::SharedEngine;
use super::side_stream::Marks;
use crate::model::call::Call;
use crate::model::describe::{Described, Terms, Work};
use crate::progress::member::Member;

/// What makes a started composite call, on whichever thread its turn comes. It gets the call and the work that were
/// described at the start, owns all else that it needs, and [performs](Engine::perform) the call.
pub(crate) type CompositeBody = Box<dyn FnOnce(&mut Engine, &Call, Result<Work>) -> Result<()>>;

/// The communicator of a started call, which the call keeps open.
pub(super) trait EngineOwner: Send + Sync {
    fn shared_engine(&self) -> &SharedEngine;
}

pub(crate) struct StartedCall {
    owner: Arc<dyn EngineOwner>,
    call: Call,
    /// Its device arrays have the side stream, and its terms are in `shape`.
    work: Result<Work<'static>>,
    shape: Box<[usize]>,
    /// A call that is one run has none.
    steps: Option<CompositeBody>,
    /// A call on device arrays runs after the work before these.
    marks: Option<Marks>,
    /// The place of a call on device arrays among the rank's launches.
    reservation: Option<Reservation>,
}

// SAFETY: the pointers in its work and its steps are to buffers that are `Send`, and that nothing else uses until it is
// over. All else that the steps own is `Send`. Both are promises of `StartedCall::new`.
unsafe impl Send for StartedCall {}

impl StartedCall {
    /// # Safety
    /// The buffers of the work and of the `steps` are `Send`, and stay valid and otherwise unused until the call is over.
    /// Whatever else the steps own is `Send`.
    pub(super) unsafe fn new(
        owner: Arc<dyn EngineOwner>,
        member: &Member,
        described: Described,
        steps: Option<CompositeBody>,
    ) -> Self {
        let Described { call, work } = described;
        let shape = match work {
            Ok(Work { terms: Terms::Shape(axes), .. }) => axes.into(),
            _ => Box::default(),
        };
        let work = work.map(without_borrows);
        let mut started = Self { owner, call, work, shape, steps, marks: None, reservation: None };
        if let Err(error) = started.move_to_side_stream(member) {
            started.work = Err(error);
        }
        started
    }

    /// Readies a call on device arrays to run beside the program, and does nothing for any other.
    fn move_to_side_stream(&mut self, member: &Member) -> Result<()> {
        let Ok(Work { device: Some(arrays), .. }) = &mut self.work else { return Ok(()) };
        let device = member.placement.device_at(arrays.ordinal)?;
        self.marks = Some(lock(&self.owner.shared_engine().side_stream).take_over(device, arrays)?);
        self.reservation = Some(member.job.launches.reserve(member.id()));
        Ok(())
    }

    /// Makes the call, and waits for it.
    pub(super) fn run(&mut self) -> Result<()> {
        let shared = self.owner.shared_engine();
        let mut work =
            self.work.clone().map(|work| Work { terms: Terms::Shape(&self.shape), ..work });
        if let Ok(Work { device: Some(arrays), .. }) = work
            && let Some(marks) = &self.marks
            // SAFETY: the owner keeps the side stream.
            && let Err(error) = unsafe { marks.hold(arrays) }
        {
            work = Err(error);
        }
        let mut engine = shared.lock_for_started_call();
        let _inside = InsideCall::of(&engine.member);
        let outcome = match self.steps.take() {
            Some(steps) => steps(&mut engine, &self.call, work),
            None => engine.perform(&self.call, |engine| engine.run_equal(&self.call, work)),
        };
        if let Some(marks) = self.marks.take() {
            lock(&shared.side_stream).finish(marks);
        }
        let reservation = self.reservation.take();
        if outcome.is_err() && reservation.is_some_and(|place| place.was_awaited()) {
            return outcome.map_err(LaunchOrder::explain);
        }
        outcome
    }
}

/// The work without its terms and its spans. Only a composite call has spans, and its steps own those.
fn without_borrows(work: Work) -> Work<'static> {
    let Plan { pattern, rank, size, block, src, dst, .. } = work.plan;
    let plan = Plan { pattern, rank, size, block, src, dst, varying: None };
    Work { plan, device: work.device, terms: Terms::FLAT }
}
