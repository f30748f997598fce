//! One call on host arrays.

use std::iter::empty;

use allcomm_shm::{Fields, Verdict};
use allcomm_types::Result;

use super::messages;
use super::schedule::Schedule;
use crate::engine::calls::Engine;
use crate::engine::scratch::Site;
use crate::model::call::Call;
use crate::model::describe::Work;
use crate::model::outcome::{Moved, Outcome};
use crate::model::route::Route;
use crate::progress::team::Team;

/// Agrees on `call`, and moves the pieces of all `fields`: first those that go to other nodes, and then those in this one.
///
/// # Safety
/// The schedule was made on this engine. Ranks with the same call have matching schedules and as many fields, from 1 to
/// [`Fields::MAX`]. The pieces can be read in the sources and written in the destinations. No written byte is in a second piece.
pub(crate) unsafe fn run(
    engine: &mut Engine,
    call: &Call,
    work: Work,
    schedule: &Schedule,
    fields: Fields,
) -> Outcome<()> {
    if !engine.host.is_on(Route::Shm) {
        // SAFETY: the route has a network, and the caller vouches for the pieces and the fields.
        unsafe {
            if messages::suit(&schedule.far, fields) {
                messages::run(engine, call, work, &schedule.far, fields)?;
            } else {
                schedule.far.run(engine, call, work, fields, empty())?;
            }
        }
    }
    if schedule.near.is_none() {
        // SAFETY: the caller vouches for the rank's own piece, and the ranks have agreed.
        return Ok(unsafe { Site::Host.copy_boxes(schedule.own_copies(fields)) }?);
    }
    // SAFETY: the route has shared memory, and the caller vouches for the pieces and the fields.
    if unsafe { run_in_node(engine, call, schedule, fields) }? == Verdict::Differed {
        engine.after_difference(call, Ok(()), &work.terms)?;
        unreachable!("a call on the host is never enqueued, which is the only harmless difference");
    }
    Ok(())
}

/// Compares `call` with those of this node's other ranks, and moves the pieces among them if all are equal. A difference is not
/// yet an error.
///
/// # Safety
/// The needs of [`run`] are met, and the host route has shared memory.
pub(crate) unsafe fn run_in_node(
    engine: &mut Engine,
    call: &Call,
    schedule: &Schedule,
    fields: Fields,
) -> Result<Verdict> {
    let near = schedule.near.as_ref().expect("the route has shared memory");
    let node = engine.host.own_node_mut().expect("the schedule has pieces for it");
    let mut waiter = Team { member: &engine.member, history: &engine.history }.waiter();
    // SAFETY: this node has cut the pieces, and the caller vouches for them and for the fields.
    let verdict = unsafe { node.move_pieces(&call.header(), near, fields, &mut waiter) }?;
    if verdict == Verdict::Agreed && engine.host.is_on(Route::Shm) {
        engine.moved = Some(Moved { route: Route::Shm, bytes: 0 });
    }
    Ok(verdict)
}
