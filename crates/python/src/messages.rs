//! Sends, receives and probes.
//!
//! A peer of `None` is nobody, except where a function says that it is any rank.

use allcomm_engine::raw::{Communicator, MessageEnd, Role};
use allcomm_types::Order;
use pyo3::prelude::*;

use crate::array::{Access, Array, HostBytes};
use crate::handle::Handle;
use crate::request::{Envelope, Operation};
use crate::wait::{self, call, duration, mistake};

fn sending<'a>(
    world: &Communicator,
    array: &'a Array,
    to: Option<usize>,
    tag: u32,
) -> PyResult<MessageEnd<'a>> {
    let raw = array.raw(world, Order::C, Access::Read)?;
    Ok(MessageEnd::new::<u8>(Role::Send, raw, to, tag).of(array.element))
}

fn receiving<'a>(
    world: &Communicator,
    out: &'a Array,
    source: Option<usize>,
    tag: u32,
) -> PyResult<MessageEnd<'a>> {
    let raw = out.raw(world, Order::C, Access::Write)?;
    Ok(MessageEnd::new::<u8>(Role::Receive, raw, source, tag).of(out.element))
}

#[pyfunction]
pub fn send(handle: &Bound<Handle>, array: Array, to: Option<usize>, tag: u32) -> PyResult<()> {
    let py = handle.py();
    let world = handle.get().world(py)?;
    let send = sending(&world, &array, to, tag)?;
    // SAFETY: `array` keeps its memory until the call is over.
    call(py, || unsafe { world.transfer(send) })?;
    Ok(())
}

/// Returns the number of elements that it has received.
#[pyfunction]
pub fn receive(
    handle: &Bound<Handle>,
    out: Array,
    source: Option<usize>,
    tag: u32,
) -> PyResult<usize> {
    let py = handle.py();
    let world = handle.get().world(py)?;
    let receive = receiving(&world, &out, source, tag)?;
    // SAFETY: `out` is writable, and keeps its memory until the call is over.
    call(py, || unsafe { world.transfer(receive) })
}

/// Returns the number of elements that it has received.
#[pyfunction]
pub fn send_receive(
    handle: &Bound<Handle>,
    array: Array,
    to: Option<usize>,
    out: Array,
    source: Option<usize>,
    tag: u32,
) -> PyResult<usize> {
    let py = handle.py();
    let world = handle.get().world(py)?;
    let send = sending(&world, &array, to, tag)?;
    let receive = receiving(&world, &out, source, tag)?;
    if HostBytes::of(&send.raw, array.element).overlaps(HostBytes::of(&receive.raw, out.element)) {
        return Err(mistake("the source and the destination overlap"));
    }
    // SAFETY: the arrays lie apart unless one is strided, and keep their memory until the call is over.
    call(py, || unsafe { world.exchange(send, receive) })
}

/// Starts the send or the receive that `describe` makes of the `array`.
fn start(
    handle: &Bound<Handle>,
    array: Array,
    describe: impl for<'a> FnOnce(&Communicator, &'a Array) -> PyResult<MessageEnd<'a>>,
) -> PyResult<Operation> {
    let py = handle.py();
    let world = handle.get().world(py)?;
    Operation::start(py, array, |array| {
        let transfer = describe(&world, array)?;
        // SAFETY: the operation holds the array until it is over.
        wait::start(py, || unsafe { world.start_transfer(transfer) })
    })
}

#[pyfunction]
pub fn start_send(
    handle: &Bound<Handle>,
    array: Array,
    to: Option<usize>,
    tag: u32,
) -> PyResult<Operation> {
    start(handle, array, |world, array| sending(world, array, to, tag))
}

/// Starts a receive. If the message `must_fill` the array, a shorter one is refused.
#[pyfunction]
pub fn start_receive(
    handle: &Bound<Handle>,
    out: Array,
    source: Option<usize>,
    tag: u32,
    must_fill: bool,
) -> PyResult<Operation> {
    start(handle, out, |world, out| {
        let receive = receiving(world, out, source, tag)?;
        Ok(if must_fill { receive.whole() } else { receive })
    })
}

/// Starts a receive, as [`start_receive`] does, for which `None` is any rank or any tag.
#[pyfunction]
pub fn start_receive_any(
    handle: &Bound<Handle>,
    out: Array,
    source: Option<usize>,
    tag: Option<u32>,
    must_fill: bool,
) -> PyResult<Operation> {
    start(handle, out, |world, out| {
        let raw = out.raw(world, Order::C, Access::Write)?;
        let receive = MessageEnd::wildcard::<u8>(raw, source, tag).of(out.element);
        Ok(if must_fill { receive.whole() } else { receive })
    })
}

/// Waits for a message, and drops it. `None` is any rank or any tag.
#[pyfunction]
pub fn discard(
    handle: &Bound<Handle>,
    source: Option<usize>,
    tag: Option<u32>,
) -> PyResult<Envelope> {
    let message = handle.get().call(handle.py(), |world| world.discard(source, tag))?;
    Ok(Envelope::of(message))
}

/// Waits for a message without receiving it, or until the `timeout`. `None` is any rank or any tag.
#[pyfunction]
pub fn probe(
    handle: &Bound<Handle>,
    source: Option<usize>,
    tag: Option<u32>,
    timeout: Option<f64>,
) -> PyResult<Option<Envelope>> {
    let timeout = duration(timeout)?;
    let message = handle.get().call(handle.py(), |world| match timeout {
        Some(timeout) => world.probe_timeout(source, tag, timeout),
        None => world.probe("probe", source, tag).map(Some),
    })?;
    Ok(message.map(Envelope::of))
}
