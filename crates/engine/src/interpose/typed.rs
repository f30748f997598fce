//! The all-to-all in which each block has a type of its own, as a redistribution.
//!
//! A rank knows only its own end of each block, and a copy needs both. So the ranks swap their [`TypedBlocks`], and make a
//! plan (`typed_plans`). In a later call each rank looks for a plan with the blocks that it has now, and puts its number in the
//! header. If the headers are equal, all blocks are as they were, and on the host the data have gone with that first step.
//!
//! If they are not, the ranks take a second step, as in any compared call. In it they swap their blocks again, and learn
//! whether one declines, where their arrays are, and whether some plan suits them all.

use allcomm_shm::{Fields, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::{Pattern, Plan};
use bytemuck::{Pod, Zeroable};

use super::arguments::DECLINES;
use super::calls::{Disposition, after_eager_calls, earlier_calls};
use super::interposer::Interposer;
use super::typed_plans::{PlanSet, TypedBlocks, TypedPlan, TypedPlans};
use crate::engine::calls::Engine;
use crate::model::call::{Call, MemoryKind};
use crate::model::collective::Collective;
use crate::model::describe::{DeviceArrays, Work};
use crate::model::outcome::{Outcome, Stop};
use crate::redistribution::{gpu, host};
use crate::sys::output::warn_once;

/// One rank's buffers, and its blocks in them.
#[derive(Clone, Copy, Debug)]
pub struct TypedArrays<'a> {
    /// The address from which the sent blocks' offsets count.
    pub src: *const u8,
    /// The address from which the received blocks' offsets count.
    pub dst: *mut u8,
    /// The GPU that both are on, which the interposer [takes](Interposer::takes_gpu).
    pub gpu: Option<usize>,
    /// The blocks for each rank.
    pub blocks: &'a [TypedBlocks],
}

/// What a rank that doesn't decline brings to a call.
#[derive(Clone, Copy)]
struct Offer<'a> {
    arrays: TypedArrays<'a>,
    device: Option<DeviceArrays>,
    /// The plans that have its blocks.
    matching: PlanSet,
}

/// What one rank tells another in the second step. A rank that declines sends only zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Report {
    blocks: TypedBlocks,
    matching: PlanSet,
    has_arrays: u32,
    is_on_gpu: u32,
}

impl Interposer {
    /// Makes an all-to-all of regular blocks with all ranks, unless one declines it by passing no `arrays`, or some block has
    /// no common shape at its two ends. For arrays on a GPU, it first waits for the default stream.
    ///
    /// # Safety
    /// The ranks are [in one node](Self::is_in_one_node). There are blocks for each, which are where `arrays` says. The sent
    /// ones can be read and the received ones written, and no received byte is part of any block a second time.
    pub unsafe fn all_to_all_typed(&self, arrays: Option<TypedArrays>) -> Result<Disposition> {
        self.with_engine(|engine| {
            let plans = &mut *self.typed_plans.borrow_mut();
            let offer = arrays.and_then(|arrays| {
                // A rank whose GPU fails declines the call.
                let device = arrays.gpu.map(|gpu| self.await_gpu(gpu)).transpose().ok()?;
                Some(Offer { arrays, device, matching: plans.matching(arrays.blocks) })
            });
            let plain = after_eager_calls(engine, Call::bare(Collective::AllToAllVarying));
            engine.perform(&plain, |engine| {
                // SAFETY: the ranks are in one node, and the caller lends the offer's blocks.
                unsafe {
                    match try_latest_plan(engine, plans, &plain, offer)? {
                        Some(disposition) => Ok(disposition),
                        None => find_plan_and_run(engine, plans, &plain, offer),
                    }
                }
            })
        })
    }
}

impl Offer<'_> {
    /// The `plain` call, for ranks that all run this `plan` on the same kind of memory.
    fn call(&self, plain: &Call, plan: &TypedPlan) -> Call {
        let memory = if self.device.is_some() { MemoryKind::Device } else { MemoryKind::Host };
        Call { count: plan.number, memory, ..*plain }
    }

    fn fields(&self) -> Fields<'_> {
        Fields {
            sources: std::slice::from_ref(&self.arrays.src),
            destinations: std::slice::from_ref(&self.arrays.dst),
        }
    }

    /// Runs a `plan` on which the ranks have agreed.
    ///
    /// # Safety
    /// The plan is one of this engine's that match the offer, whose blocks are lent.
    unsafe fn run(
        &self,
        engine: &mut Engine,
        plain: &Call,
        plan: &TypedPlan,
    ) -> Outcome<Disposition> {
        let Some(schedule) = &plan.schedule else { return Ok(Disposition::Declined) };
        let call = self.call(plain, plan);
        let nothing = Plan::empty(engine.comm().rank, engine.comm().size());
        let work = Work { device: self.device, ..Work::on_host(nothing) };
        if self.device.is_none() {
            // SAFETY: the call names the plan, whose pieces are the blocks that the caller lends.
            unsafe { host::run(engine, &call, work, schedule, self.fields()) }?;
        } else {
            engine.set_up_devices()?;
            // SAFETY: the call names the plan, whose pieces are the blocks that the caller lends on that GPU.
            match unsafe { gpu::run(engine, &call, work, schedule, self.fields()) } {
                // The GPU may have no room for packed copies, which a program that runs on plain MPI doesn't expect to need.
                Err(Stop::Refused(error)) => {
                    warn_once!("an MPI_Alltoallw on the GPU goes by way of the host: {error}");
                    return Ok(Disposition::NeedsHost);
                }
                outcome => outcome?,
            }
        }
        engine.count_as(schedule.bytes);
        Ok(Disposition::Done)
    }
}

/// Takes the first step, with the plan that this rank used last for its blocks. Returns `None` if the second must follow.
///
/// # Safety
/// The ranks are in one node, the `plans` are this engine's, and the offer's blocks are lent.
unsafe fn try_latest_plan(
    engine: &mut Engine,
    plans: &mut TypedPlans,
    plain: &Call,
    offer: Option<Offer>,
) -> Outcome<Option<Disposition>> {
    let Some(offer) = offer else {
        let declining = Call { digest: plain.digest | DECLINES, ..*plain };
        let all_decline = engine.run_if_agreed(&declining, None)?;
        return Ok(all_decline.then_some(Disposition::Declined));
    };
    let Some(place) = plans.latest_in(offer.matching) else {
        engine.run_if_agreed(plain, None)?;
        return Ok(None);
    };
    let plan = plans.at(place);
    let call = offer.call(plain, plan);
    if let Some(schedule) = &plan.schedule
        && offer.device.is_none()
    {
        // SAFETY: the ranks are in one node, and the call names the plan, whose pieces are the blocks that the caller lends.
        let verdict = unsafe { host::run_in_node(engine, &call, schedule, offer.fields()) }?;
        if verdict == Verdict::Differed {
            return Ok(None);
        }
        engine.count_as(schedule.bytes);
        plans.use_at(place);
        return Ok(Some(Disposition::Done));
    }
    if !engine.run_if_agreed(&call, None)? {
        return Ok(None);
    }
    // SAFETY: the plan is among those that match the offer, whose blocks the caller lends.
    unsafe { offer.run(engine, plain, plans.use_at(place)) }.map(Some)
}

/// Takes the second step, and then runs a plan that all ranks have, or a new one.
///
/// # Safety
/// The `plans` are this engine's, and the offer's blocks are lent.
#[cold]
unsafe fn find_plan_and_run(
    engine: &mut Engine,
    plans: &mut TypedPlans,
    plain: &Call,
    offer: Option<Offer>,
) -> Outcome<Disposition> {
    let reports = swap_reports(engine, plain, offer)?;
    let all_have_arrays = reports.iter().all(|report| report.has_arrays != 0);
    let Some(offer) = offer.filter(|_| all_have_arrays) else { return Ok(Disposition::Declined) };
    if reports.iter().any(|report| report.is_on_gpu != reports[0].is_on_gpu) {
        return Ok(Disposition::NeedsHost);
    }
    let sets = reports.iter().map(|report| report.matching);
    let place = match plans.latest_in(sets.fold(offer.matching, PlanSet::intersection)) {
        Some(place) => place,
        None => {
            let theirs = Vec::from_iter(reports.iter().map(|report| report.blocks));
            plans.add(engine, offer.arrays.blocks, &theirs)?
        }
    };
    // SAFETY: the plan matches the offer, or has just been made of its blocks, which the caller lends.
    unsafe { offer.run(engine, plain, plans.use_at(place)) }
}

/// Returns each rank's report for this one, or refuses the call if the ranks' `plain` calls differ.
fn swap_reports(engine: &mut Engine, plain: &Call, offer: Option<Offer>) -> Outcome<Vec<Report>> {
    let size = engine.comm().size();
    let mut own = vec![Report::zeroed(); size];
    if let Some(Offer { arrays, device, matching }) = offer {
        for (report, &blocks) in own.iter_mut().zip(arrays.blocks) {
            *report =
                Report { blocks, matching, has_arrays: 1, is_on_gpu: device.is_some().into() };
        }
    }
    let mut theirs = vec![Report::zeroed(); size];
    let plan = Plan {
        pattern: Pattern::ALL_TO_ALL,
        block: size_of::<Report>(),
        src: own.as_ptr().cast(),
        dst: theirs.as_mut_ptr().cast(),
        ..Plan::empty(engine.comm().rank, size)
    };
    let note = format!("earlier calls={}", earlier_calls(engine, plain));
    engine.on_host(plain, &plan, Ok(()), &note)?;
    Ok(theirs)
}
