//! Sends, receives and probes.

use allcomm_engine::raw::{Communicator, Mode, Side};
use allcomm_types::Order;
use pyo3::prelude::*;

use crate::array::{Array, overlap};
use crate::handle::Handle;
use crate::request::Operation;
use crate::wait::{begin, call, duration, mistake};

/// A `peer` of `None` is nobody.
fn side<'a>(
    world: &Communicator,
    array: &'a Array,
    sends: bool,
    (peer, tag): (Option<usize>, u32),
) -> PyResult<Side<'a>> {
    let mode = if sends { Mode::Send } else { Mode::Receive };
    Ok(Side::new::<u8>(mode, array.raw(world, Order::C, !sends)?, peer, tag).of(array.element))
}

#[pyfunction]
pub fn transfer(
    handle: &Bound<Handle>,
    array: Array,
    sends: bool,
    path: (Option<usize>, u32),
) -> PyResult<usize> {
    let py = handle.py();
    let world = handle.get().world(handle.py())?;
    let side = side(&world, &array, sends, path)?;
    // SAFETY: the array keeps its memory until the call is over.
    call(py, || unsafe { world.transfer(side) })
}

/// Starts the end of a message that `side_of` makes of the `array`.
fn start(
    handle: &Bound<Handle>,
    array: Array,
    side_of: impl for<'a> FnOnce(&Communicator, &'a Array) -> PyResult<Side<'a>>,
) -> PyResult<Operation> {
    let py = handle.py();
    let world = handle.get().world(py)?;
    Operation::start(py, [Some(array)], |[array]| {
        let side = side_of(&world, array.as_ref().expect("it was just given"))?;
        // SAFETY: the operation keeps the array's memory until it is over.
        begin(py, || unsafe { world.start_transfer(side) })
    })
}

#[pyfunction]
pub fn start_send(
    handle: &Bound<Handle>,
    array: Array,
    to: Option<usize>,
    tag: u32,
) -> PyResult<Operation> {
    start(handle, array, |world, array| side(world, array, true, (to, tag)))
}

/// If it `is_wild`, `None` is any rank or any tag. If it `must_fill` the array, a shorter message is refused.
#[pyfunction]
pub fn start_receive(
    handle: &Bound<Handle>,
    array: Array,
    source: Option<usize>,
    tag: Option<u32>,
    is_wild: bool,
    must_fill: bool,
) -> PyResult<Operation> {
    start(handle, array, |world, array| {
        let receive = if is_wild {
            Side::wildcard::<u8>(array.raw(world, Order::C, true)?, source, tag).of(array.element)
        } else {
            let tag = tag.ok_or_else(|| mistake("the tag is missing"))?;
            side(world, array, false, (source, tag))?
        };
        Ok(if must_fill { receive.whole() } else { receive })
    })
}

/// Drops a message, and returns its source, its tag and its count. `None` is any rank or any tag.
#[pyfunction]
pub fn discard(
    handle: &Bound<Handle>,
    source: Option<usize>,
    tag: Option<u32>,
) -> PyResult<(usize, u32, usize)> {
    let message = handle.get().call(handle.py(), |world| world.discard(source, tag))?;
    Ok((message.source(), message.tag(), message.len()))
}

#[pyfunction]
pub fn exchange(
    handle: &Bound<Handle>,
    arrays: [Array; 2],
    peers: [Option<usize>; 2],
    tag: u32,
) -> PyResult<usize> {
    let py = handle.py();
    let world = handle.get().world(handle.py())?;
    let send = side(&world, &arrays[0], true, (peers[0], tag))?;
    let receive = side(&world, &arrays[1], false, (peers[1], tag))?;
    if overlap([(&send.raw, send.element), (&receive.raw, receive.element)]) {
        return Err(mistake("the source and the destination overlap"));
    }
    // SAFETY: the arrays keep their memory until the call is over.
    call(py, || unsafe { world.exchange(send, receive) })
}

/// The source, the tag and the count of a message that is waiting. `None` is any rank or any tag.
#[pyfunction]
pub fn probe(
    handle: &Bound<Handle>,
    source: Option<usize>,
    tag: Option<u32>,
    timeout: Option<f64>,
) -> PyResult<Option<(usize, u32, usize)>> {
    let timeout = duration(timeout)?;
    let found = handle.get().call(handle.py(), |world| match timeout {
        Some(timeout) => world.probe_timeout(source, tag, timeout),
        None => world.probe("probe", source, tag).map(Some),
    })?;
    Ok(found.map(|message| (message.source(), message.tag(), message.len())))
}
