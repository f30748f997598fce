//! What one rank checks about a call's streams before the ranks agree on the call, so that its failures join the agreement.

use std::sync::Arc;

use allcomm_device::driver::RawStream;
use allcomm_device::{Capture, Device};
use allcomm_types::{Error, Result};

use super::devices::Devices;
use super::streams::drain::drain;
use crate::model::call::Mode;
use crate::model::describe::DeviceArrays;
use crate::progress::member::Member;

/// Returns the graph capture that a call on `arrays` joins, if any.
///
/// For a blocking call it waits for the arrays' streams, unless the route of `devices` is known to run on them. It fails if
/// they hold the results of work that has failed.
pub(crate) fn prepare(
    devices: Option<&Devices>,
    member: &Member,
    arrays: DeviceArrays,
) -> Result<Option<Arc<Capture>>> {
    let device = member.placement.device_at(arrays.ordinal)?;
    if let Some(devices) = devices {
        devices.backlog.rendezvous.publish_streams(member.comm().rank, arrays.streams);
    }
    // SAFETY: the buffers are borrowed for the call, and keep their streams alive.
    let capture = unsafe { capture_of(member, &arrays.streams, arrays.mode) }?;
    if arrays.mode == Mode::Blocking && devices.is_none_or(Devices::drives_blocking_calls) {
        // SAFETY: the buffers are borrowed for the call, and keep their streams alive.
        unsafe { drain(device, &arrays.streams) }?;
        if let Some(devices) = devices {
            devices.check()?;
        }
    }
    match devices {
        Some(devices) => devices.backlog.check_others(&arrays.streams)?,
        None => device.ledger().check(&arrays.streams)?,
    }
    Ok(capture)
}

/// The capture that a call in this `mode` joins, if its arrays' `streams` are part of one.
///
/// # Safety
/// The streams are live.
#[inline]
pub(crate) unsafe fn capture_of(
    member: &Member,
    streams: &[RawStream],
    mode: Mode,
) -> Result<Option<Arc<Capture>>> {
    let device = member.placement.device()?;
    let (&last, others) = streams.split_last().expect("an array has a stream");
    // SAFETY: the caller keeps every stream live.
    let capture_on = |stream| unsafe { Capture::of(device, stream) };
    let capture = capture_on(last)?;
    let id = capture.as_deref().map(Capture::id);
    for &other in others.iter().filter(|&&other| other != last) {
        if capture_on(other)?.as_deref().map(Capture::id) != id {
            return Err(Error::invalid(
                "the arrays are on different streams, which are not part of one graph capture",
            ));
        }
    }
    let Some(capture) = capture else { return Ok(None) };
    if mode == Mode::Blocking {
        return Err(Error::invalid(
            "the stream is being captured, so this call can't wait for it; use an enqueue_ form",
        ));
    }
    // This communicator's work in that graph would be neither watched nor kept in order.
    if capture.owner().is_some_and(|owner| owner != member.id()) {
        return Err(Error::invalid(
            "the stream is being captured by another communicator, whose graph can hold only its own calls",
        ));
    }
    Ok(Some(capture))
}

/// Fails if `stream` is part of a capture that safe code has begun, whose graph could outlive another library's array.
///
/// # Safety
/// The stream is live.
pub(crate) unsafe fn allow_foreign(device: &Device, stream: RawStream) -> Result<()> {
    // SAFETY: the caller keeps the stream live.
    let capture = unsafe { Capture::of(device, stream) }?;
    if capture.is_some_and(|capture| capture.owner().is_some()) {
        return Err(Error::invalid(
            "a graph can't keep another library's array alive; use a DeviceArray, or capture with that library",
        ));
    }
    Ok(())
}
