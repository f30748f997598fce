//! One call on GPU arrays.

use allcomm_device::driver::RawStream;
use allcomm_device::kernel::Guard;
use allcomm_device::{Device, StridedCopy};
use allcomm_shm::Fields;
use allcomm_types::plan::{Pattern, Plan};

use super::packed::keep_for_graph;
use super::schedule::Schedule;
use crate::backend::device::copy_strided;
use crate::engine::calls::Engine;
use crate::engine::scratch::{ArrayCopy, Site};
use crate::model::call::Call;
use crate::model::describe::Work;
use crate::model::outcome::Outcome;

/// Agrees on `call`, and makes or enqueues the moves of the pieces of all `fields`.
///
/// # Safety
/// Ranks with the same call have matching schedules and as many fields. Until the work is over, the pieces can be read in the
/// sources and written in the destinations, which are where `work` says. No written byte is in a second piece.
pub(crate) unsafe fn run(
    engine: &mut Engine,
    call: &Call,
    work: Work,
    schedule: &Schedule,
    fields: Fields,
) -> Outcome<()> {
    set_up_route(engine, call, &work)?;
    if engine.set_up_devices()?.lets_kernels_read_peers() {
        // SAFETY: the caller vouches for the schedule and the fields, and the route has said that it serves.
        return unsafe { read_peers(engine, call, work, schedule, fields) };
    }
    // SAFETY: the caller vouches for the pieces and the fields.
    unsafe { schedule.with_all.run(engine, call, work, fields, schedule.own_copies(fields)) }
}

/// Agrees on `call` and sets up the device route, if this is the communicator's first call on a GPU.
pub(super) fn set_up_route(engine: &mut Engine, call: &Call, work: &Work) -> Outcome<()> {
    if engine.devices().is_none() {
        let checked = Site::of(&engine.member, work.device).map(drop);
        engine.agree(call, checked, &work.terms)?;
        engine.set_up_devices()?;
    }
    Ok(())
}

/// Has one kernel copy all of this rank's incoming pieces from their senders' arrays.
///
/// # Safety
/// The needs of [`run`] are met, and the device route lets kernels read other ranks' arrays.
unsafe fn read_peers(
    engine: &mut Engine,
    call: &Call,
    work: Work,
    schedule: &Schedule,
    fields: Fields,
) -> Outcome<()> {
    let site = match Site::of(&engine.member, work.device) {
        Ok(site) => site,
        Err(error) => return engine.run(call, Err(error)),
    };
    keep_for_graph(&site, fields);
    engine.with_tables(|engine, tables| {
        let sources = &mut tables.summaries;
        sources.resize(work.plan.size * fields.count(), 0);
        let gathering = Plan {
            pattern: Pattern::ALL_GATHER,
            block: size_of_val(fields.sources),
            src: fields.sources.as_ptr().cast(),
            dst: sources.as_mut_ptr().cast(),
            ..work.plan
        };
        engine.on_host(call, &gathering, Ok(()), &work.terms)?;

        let read = |device: &Device, stream: RawStream, guard: Guard| {
            let from_peers = schedule.with_all.incoming.iter().flat_map(|piece| {
                let theirs = &sources[piece.peer * fields.count()..];
                let arrays = theirs.iter().zip(fields.destinations);
                arrays.map(|(&src, &dst)| ArrayCopy {
                    copy: piece.copy,
                    src: src as *const u8,
                    dst,
                })
            });
            let copies = schedule.own_copies(fields).chain(from_peers);
            let copies =
                copies.map(|ArrayCopy { copy, src, dst }| StridedCopy::new(&copy, src, dst));
            // SAFETY: the route calls this with a live stream, at a place where every rank's arrays are the call's. Each
            // sender's matching piece lies in the source whose address it has sent.
            unsafe { copy_strided(device, guard, copies, stream) }
        };
        engine.run_reading_peers(call, work, &read)
    })
}
