//! The collectives whose blocks are all equally long. Each is one run of its plan.

use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::calls::Engine;
use crate::model::call::Call;
use crate::model::describe::{Arguments, Described, Terms, Work};
use crate::model::outcome::Outcome;

impl Engine {
    /// Makes a blocking call. Its buffers are valid, and not strided.
    #[inline]
    pub fn collective(&mut self, arguments: &Arguments) -> Result<()> {
        match self.repeats.find(arguments) {
            Some((&call, plan)) => {
                self.perform(&call, |engine| engine.run_on_host(&call, &plan, &Terms::FLAT))
            }
            None => self.new_collective(arguments),
        }
    }

    /// Makes a call whose description has not been kept.
    #[inline(never)]
    fn new_collective(&mut self, arguments: &Arguments) -> Result<()> {
        let Described { call, work } = self.describe_and_keep(arguments);
        self.perform(&call, |engine| engine.run_equal(&call, work))
    }

    /// Describes a call, and keeps the description for its repeats.
    pub(super) fn describe_and_keep<'a>(&mut self, arguments: &Arguments<'a>) -> Described<'a> {
        let described = arguments.describe(self.comm().rank, self.comm().size());
        if let Ok(work) = &described.work
            && !self.must_scan_a_copy(work)
        {
            self.repeats.keep(arguments, &described.call, &work.plan);
        }
        described
    }

    /// Does what [`run`](Self::run) does, for a plan that may be a scan in place.
    #[inline]
    pub fn run_equal(&mut self, call: &Call, work: Result<Work>) -> Outcome<()> {
        match work {
            Ok(work) if self.must_scan_a_copy(&work) => self.scan_a_copy(call, work),
            work => self.run(call, work),
        }
    }

    /// Whether `work` is a scan in place that its route can't run.
    #[inline]
    fn must_scan_a_copy(&self, work: &Work) -> bool {
        scans_in_place(&work.plan)
            && (work.device.is_some() || !self.host.can_scan_in_place(&work.plan))
    }

    /// Most routes don't scan in place, since some let a rank write its result while later ranks still read its input. So
    /// the input moves to scratch memory first. The other ranks see an ordinary scan, and need not be in place.
    fn scan_a_copy(&mut self, call: &Call, work: Work) -> Outcome<()> {
        let Plan { dst, block, .. } = work.plan;
        self.with_scratch(call, &work, block, |engine, site, copy| {
            site.keep_for_graph(dst);
            // SAFETY: the plan is valid and in place, so a block can be read at `dst`, and the scratch has room for one.
            let copied = unsafe { site.copy(dst, copy, block) };
            let plan = Plan { src: copy, ..work.plan };
            engine.run(call, copied.map(|()| Work { plan, ..work }))
        })
    }
}

#[inline]
pub(super) fn scans_in_place(plan: &Plan) -> bool {
    plan.pattern.scan.is_some() && plan.src == plan.dst && plan.block > 0
}
