//! The way of every call on arrays: to allcomm, to the real MPI with its device buffers staged, or to an error handler.

use std::ffi::{c_int, c_void};
use std::mem;
use std::panic::catch_unwind;
use std::time::Instant;

use mpi::ffi;

use crate::call::{Call, Form, Kind};
use crate::errors::{explain, guarded, raise};
use crate::libraries::GpuRuntimes;
use crate::staging::{Staged, Swaps};
use crate::takeover::Takeover;
use crate::tally::Why;
use crate::{handles, layer, memory, requests};

/// Makes the call in MPI.
type Real<'a> = &'a mut dyn FnMut(Swaps) -> c_int;

/// Makes a call on these `buffers`, whose arguments `describe` collects if they are needed.
///
/// # Safety
/// The arguments are those of an MPI call, and as valid as MPI needs them to be.
#[inline(always)]
pub unsafe fn intercept<const KIND: usize>(
    buffers: &[*mut c_void],
    describe: impl FnOnce() -> Call,
    mut real: impl FnMut(Swaps) -> c_int,
) -> c_int {
    let kind = Kind::ALL[KIND];
    let is_on_host =
        || !buffers.iter().any(|&it| memory::may_be_on_gpu(it)) && !requests::are_any_freed();
    if !kind.is_collective() && (GpuRuntimes::are_surely_none() || is_on_host()) {
        return real(Swaps::default());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let mut call = describe();
        let code = match (kind.is_collective(), call.form) {
            (true, Form::Blocking) => collective::<KIND>(&mut call, &mut real),
            (true, _) => counted(&call, &mut real),
            (false, _) => pass(&call, &mut real),
        };
        requests::reap();
        code
    }
}

/// Passes a collective that doesn't block, and counts it.
unsafe fn counted(call: &Call, real: Real) -> c_int {
    let tally = catch_unwind(layer::get).ok().flatten().and_then(|layer| layer.tally.as_ref());
    let start = tally.map(|tally| (tally, Instant::now()));
    // SAFETY: the caller's promise.
    let code = unsafe { pass(call, real) };
    start.inspect(|(tally, start)| tally.add(Some(Why::NotBlocking), start.elapsed()));
    code
}

/// Each kind has its own copy of the way to a short call, inlined whole, which keeps the arguments in registers.
#[inline(never)]
unsafe fn collective<const KIND: usize>(call: &mut Call, real: Real) -> c_int {
    let Ok(Some(layer)) = catch_unwind(layer::get) else { return real(Swaps::default()) };
    // The error handler is left out, since the default one would end the parent's job.
    if layer.takes_over
        && let Err(error) = layer.origin.check()
    {
        return explain(error);
    }
    let start = layer.tally.as_ref().map(|tally| (tally, Instant::now()));
    let comm = call.comm;
    let mut takeover = Takeover::new(layer, call);
    // SAFETY: the caller's promise, and only a live communicator can fail.
    let (passed, code) = unsafe {
        let passed = match guarded(
            #[inline(always)]
            || takeover.run(Kind::ALL[KIND]),
        ) {
            Ok(passed) => passed,
            Err(code) => return raise(comm, code),
        };
        let code = match (passed, takeover.swaps()) {
            (None, _) => 0,
            (Some(_), None) => pass(takeover.call(), real),
            (Some(_), Some(swaps)) => real(swaps),
        };
        match code {
            0 => (
                passed,
                guarded(|| takeover.finish()).map_or_else(|code| raise(comm, code), |()| 0),
            ),
            _ => (passed, code),
        }
    };
    if let Some((tally, start)) = start {
        tally.add(passed, start.elapsed());
    }
    code
}

/// Hands the call to MPI, with its device buffers staged unless that takes them.
unsafe fn pass(call: &Call, real: Real) -> c_int {
    let is_on_gpu = |address| !matches!(call.kind, Kind::Barrier) && memory::may_be_on_gpu(address);
    let needs_host = || layer::stages() || (cfg!(open_mpi) && call.computes_unstaged_in_open_mpi());
    if !((is_on_gpu(call.src.address) || is_on_gpu(call.dst.address)) && needs_host()) {
        return real(Swaps::default());
    }
    // SAFETY: the caller's promise, only a live communicator can fail, and any bits are a status.
    unsafe {
        let prepare = |mut staged: Staged| {
            // MPI doesn't say how much of a receiver's room the root has filled.
            staged.keeps_dst |= call.kind == Kind::Broadcast;
            if call.form == Form::Persistent {
                Ok(staged)
            } else {
                staged.prepare().map(|()| staged)
            }
        };
        let staged = match guarded(|| Staged::new(call)?.map(prepare).transpose()) {
            Ok(Some(staged)) => staged,
            Ok(None) => return real(Swaps::default()),
            Err(code) => return raise(call.comm, code),
        };
        let mut own = mem::zeroed();
        let status = handles::is_ignored(call.status).then_some(&raw mut own);
        let code = real(Swaps { status, ..staged.swaps(call) });
        let finish = || match call.request.at(0, ffi::RSMPI_Request_f2c) {
            None => staged.finish(status.unwrap_or(call.status)),
            Some(request) => requests::keep(request, staged, call.form == Form::Started),
        };
        if code == 0 {
            guarded(finish).map_or_else(|code| raise(call.comm, code), |()| 0)
        } else {
            code
        }
    }
}
