//! The driver's calls for graphs.

use std::ffi::c_void;
use std::{ptr, thread};

use allcomm_cuda_sys as sys;
use allcomm_types::Result;

use super::status::{call, check};
use crate::background::mark_background_thread;
use crate::driver::{Attached, RawGraph, RawStream};

/// A capture that is under way.
pub(super) struct ActiveCapture {
    pub id: u64,
    graph: sys::CUgraph,
}

/// The capture that `stream` is part of, if any.
///
/// # Safety
/// The context is current, and the stream is live.
#[inline]
pub(super) unsafe fn capture_of(
    api: &sys::Cuda,
    stream: RawStream,
) -> Result<Option<ActiveCapture>> {
    let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut id = 0;
    let mut graph = ptr::null_mut();
    let nodes = ptr::null_mut();
    let count = ptr::null_mut();
    // SAFETY: the caller keeps the context and the stream, and the outputs can be written or are optional.
    unsafe {
        call!(
            api,
            cuStreamGetCaptureInfo_v2(
                stream.0 as _,
                &mut status,
                &mut id,
                &mut graph,
                nodes,
                count
            )
        )
    }?;
    if status == sys::CU_STREAM_CAPTURE_STATUS_INVALIDATED {
        check(api, sys::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the stream's capture")?;
    }
    Ok((status == sys::CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(ActiveCapture { id, graph }))
}

/// Has the graph that `stream` is being captured to keep `object`.
///
/// # Safety
/// The context is current, and the stream is live.
pub(super) unsafe fn attach(api: &sys::Cuda, stream: RawStream, object: Attached) -> Result<()> {
    /// Drops the object on a new thread, since the driver's own may make no driver call. With no thread to be had, it leaks.
    ///
    /// # Safety
    /// `object` is a boxed [`Attached`], which nothing uses afterwards.
    unsafe extern "C" fn release(object: *mut c_void) {
        let address = object as usize;
        let free = move || {
            mark_background_thread();
            // SAFETY: it came from `Box::into_raw`, and the driver calls this once.
            drop(unsafe { Box::from_raw(address as *mut Attached) });
        };
        drop(thread::Builder::new().name("allcomm-release".into()).spawn(free));
    }
    let object = Box::into_raw(Box::new(object)).cast();
    let mut handle = ptr::null_mut();
    let is_unordered = sys::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
    // SAFETY: the caller keeps the context and the stream. The graph takes over the only reference, and a failure leaks it.
    unsafe {
        let graph = capture_of(api, stream)?.map_or(ptr::null_mut(), |capture| capture.graph);
        call!(api, cuUserObjectCreate(&mut handle, object, Some(release), 1, is_unordered))?;
        call!(api, cuGraphRetainUserObject(graph, handle, 1, sys::CU_GRAPH_USER_OBJECT_MOVE))
    }
}

/// Ends the capture. The graph is uploaded now, so that its first launch is as quick as the others.
///
/// # Safety
/// The context is current, and the stream is live.
pub(super) unsafe fn finish(api: &sys::Cuda, stream: RawStream) -> Result<RawGraph> {
    let mut graph = ptr::null_mut();
    let mut executable = ptr::null_mut();
    // SAFETY: the caller keeps the context and the stream, and each handle is used only between its making and its destruction.
    unsafe {
        call!(api, cuStreamEndCapture(stream.0 as _, &mut graph))?;
        let made = call!(api, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        api.cuGraphDestroy(graph);
        made?;
        if let Err(error) = call!(api, cuGraphUpload(executable, stream.0 as _)) {
            api.cuGraphExecDestroy(executable);
            return Err(error);
        }
    }
    Ok(RawGraph(executable as usize))
}
