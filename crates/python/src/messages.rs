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
    let (py, world) = (handle.py(), handle.get().world(handle.py())?);
    let side = side(&world, &array, sends, path)?;
    // SAFETY: the array keeps its memory until the call is over.
    call(py, || unsafe { world.transfer(side) })
}

/// For a receive that `is_wild`, `None` is any rank or any tag.
#[pyfunction]
pub fn start_transfer(
    handle: &Bound<Handle>,
    array: Array,
    sends: bool,
    peer: Option<usize>,
    tag: Option<u32>,
    is_wild: bool,
) -> PyResult<Operation> {
    let (py, world) = (handle.py(), handle.get().world(handle.py())?);
    Operation::start(py, [Some(array)], |[array]| {
        let array = array.as_ref().expect("it was just given");
        let side = match (tag, is_wild && !sends) {
            (_, true) => Side::wildcard::<u8>(array.raw(&world, Order::C, true)?, peer, tag)
                .of(array.element),
            (Some(tag), false) => side(&world, array, sends, (peer, tag))?,
            (None, false) => return Err(mistake("the tag is missing")),
        };
        // SAFETY: the operation keeps the array until it is over.
        begin(py, || unsafe { world.start_transfer(side) })
    })
}

#[pyfunction]
pub fn exchange(
    handle: &Bound<Handle>,
    arrays: [Array; 2],
    peers: [Option<usize>; 2],
    tag: u32,
) -> PyResult<usize> {
    let (py, world) = (handle.py(), handle.get().world(handle.py())?);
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
