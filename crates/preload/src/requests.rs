//! The program's requests whose buffers are staged, and the calls that start, complete and free requests.
//!
//! The handles are MPI's own. A call takes its requests out of the table before MPI sees them, since once MPI has freed one, another
//! thread may be given the same handle. The `unsafe` functions need arguments that are as valid as MPI needs them to be.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, ptr};

use allcomm_types::{Result, lock};
use mpi::ffi::{self, MPI_Request, MPI_Status};

use crate::errors::{explain, guarded, raise_on_world};
use crate::handles::{self, ERR_IN_STATUS, ERR_PENDING};
use crate::staging::Staged;

/// By handle.
static TABLE: Mutex<BTreeMap<usize, Pending>> = Mutex::new(BTreeMap::new());

/// Those that the program has freed while they were under way. We complete them instead.
static FREED: Mutex<Vec<(usize, Pending)>> = Mutex::new(Vec::new());

/// How many there are in all, and how many of them are freed.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static FREED_COUNT: AtomicUsize = AtomicUsize::new(0);

struct Pending {
    staged: Staged,
    /// It has been started, and its result has not been uploaded.
    is_active: bool,
}

impl Pending {
    unsafe fn finish(&mut self, status: *const MPI_Status) -> Result<()> {
        // SAFETY: the callers have seen the operation end with that status.
        if mem::take(&mut self.is_active) { unsafe { self.staged.finish(status) } } else { Ok(()) }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}

/// The arguments of a call on requests. Those that it lacks are null.
pub struct Requests {
    pub number: c_int,
    pub handles: *mut MPI_Request,
    pub flag: *mut c_int,
    pub index: *mut c_int,
    pub outcount: *mut c_int,
    pub statuses: *mut MPI_Status,
}

impl Requests {
    pub const ONE: Self = {
        let none = ptr::null_mut();
        Self {
            number: 1,
            handles: ptr::null_mut(),
            flag: none,
            index: none,
            outcount: none,
            statuses: ptr::null_mut(),
        }
    };

    fn len(&self) -> usize {
        if self.handles.is_null() { 0 } else { self.number.max(0) as usize }
    }

    /// Takes the staged ones out of the table, each with its index.
    unsafe fn take(&self) -> Vec<(usize, Pending)> {
        let mut table = lock(&TABLE);
        // SAFETY: there are that many.
        (0..self.len())
            .filter_map(|at| Some((at, table.remove(&key(unsafe { *self.handles.add(at) }))?)))
            .collect()
    }

    /// Puts back those that MPI still has.
    unsafe fn give_back(&self, taken: Vec<(usize, Pending)>) {
        // SAFETY: the indices are those of the handles.
        let live = taken.into_iter().filter(|&(at, _)| unsafe { !self.is_null(at) });
        // SAFETY: as above.
        let live = Vec::from_iter(
            live.map(|(at, pending)| (key(unsafe { *self.handles.add(at) }), pending)),
        );
        lock(&TABLE).extend(live);
    }

    unsafe fn is_null(&self, at: usize) -> bool {
        // SAFETY: the callers pass an index of the handles, and the constant is never written.
        unsafe { *self.handles.add(at) == ffi::RSMPI_REQUEST_NULL }
    }

    /// The status of request `at`, if a call that returned `code` has completed it.
    unsafe fn status_of(
        &self,
        at: usize,
        statuses: *mut MPI_Status,
        code: c_int,
    ) -> Option<*const MPI_Status> {
        // SAFETY: with these codes MPI has written the outputs.
        unsafe {
            let slot = match self.outcount.as_ref() {
                _ if code != 0 && code != ERR_IN_STATUS => return None,
                Some(&count) => (0..count.max(0) as usize)
                    .position(|slot| *self.index.add(slot) as usize == at)?,
                None if !self.index.is_null() => (*self.index as usize == at).then_some(0)?,
                None if self.flag.is_null() || *self.flag != 0 || self.is_null(at) => at,
                None => return None,
            };
            let status = statuses.add(slot).cast_const();
            (code == 0 || status.read_unaligned().MPI_ERROR != ERR_PENDING).then_some(status)
        }
    }
}

fn key(request: MPI_Request) -> usize {
    request.0 as usize
}

/// Whether no request is staged.
#[inline]
pub fn are_all_mpis() -> bool {
    COUNT.load(Relaxed) == 0
}

#[inline]
pub fn are_any_freed() -> bool {
    FREED_COUNT.load(Relaxed) > 0
}

/// Keeps the mirrors of a `request` that MPI has just made.
pub unsafe fn keep(request: MPI_Request, staged: Staged, is_active: bool) -> Result<()> {
    // SAFETY: the request is live, any bits are a status, and the outputs can be written.
    unsafe {
        let mut is_over = 0;
        let mut status = mem::zeroed();
        // MPI may have one handle for all that are complete from the start.
        if is_active
            && ffi::PMPI_Request_get_status(request, &mut is_over, &mut status) == 0
            && is_over != 0
        {
            return staged.finish(&status);
        }
    }
    COUNT.fetch_add(1, Relaxed);
    lock(&TABLE).insert(key(request), Pending { staged, is_active });
    Ok(())
}

pub unsafe fn start(it: &Requests, real: impl FnOnce(*mut MPI_Status) -> c_int) -> c_int {
    if are_all_mpis() {
        return real(it.statuses);
    }
    // SAFETY: the caller's promise, and MPI refuses to start one that is active.
    unsafe {
        let mut taken = it.take();
        let mut idle = taken.iter_mut().map(|it| &mut it.1).filter(|it| !it.is_active);
        let prepared =
            guarded(|| idle.try_for_each(|it| it.staged.prepare().map(|()| it.is_active = true)));
        // Open MPI changes the handle of a buffered send whose last message has yet to leave.
        let code = prepared.map(|()| real(it.statuses));
        it.give_back(taken);
        code.unwrap_or_else(raise_on_world)
    }
}

/// Any of the waits and tests.
#[inline]
pub unsafe fn complete(it: &Requests, mut real: impl FnMut(*mut MPI_Status) -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    if are_all_mpis() { real(it.statuses) } else { unsafe { complete_staged(it, &mut real) } }
}

/// `MPI_Request_get_status` differs only in leaving the handle.
pub use complete as look;

unsafe fn complete_staged(it: &Requests, real: &mut dyn FnMut(*mut MPI_Status) -> c_int) -> c_int {
    // SAFETY: the caller's promise, and any bits are a status.
    unsafe {
        let mut taken = it.take();
        let lacks_statuses = !taken.is_empty() && handles::is_ignored(it.statuses);
        let mut own = vec![mem::zeroed(); if lacks_statuses { it.len() } else { 0 }];
        let statuses = if lacks_statuses { own.as_mut_ptr() } else { it.statuses };
        let code = real(statuses);
        let finish = |(at, pending): &mut (usize, Pending)| {
            it.status_of(*at, statuses, code).map_or(Ok(()), |status| pending.finish(status))
        };
        let finished = guarded(|| taken.iter_mut().try_for_each(finish));
        it.give_back(taken);
        reap();
        finished.map_or_else(raise_on_world, |()| code)
    }
}

pub unsafe fn free(it: &Requests, real: impl FnOnce(*mut MPI_Status) -> c_int) -> c_int {
    // SAFETY: the caller's promise, and the constant is never written.
    unsafe {
        match (!are_all_mpis()).then(|| it.take().pop()).flatten() {
            Some((_, pending)) if pending.is_active => {
                FREED_COUNT.fetch_add(1, Relaxed);
                lock(&FREED).push((key(it.handles.replace(ffi::RSMPI_REQUEST_NULL)), pending));
                reap();
                0
            }
            _ => real(it.statuses),
        }
    }
}

/// A call from which the program may learn that a freed request is over, though it has no buffer and no request.
#[inline]
pub unsafe fn learn(real: impl FnOnce() -> c_int) -> c_int {
    let code = real();
    // SAFETY: the program is in a call to MPI.
    unsafe { reap() };
    code
}

/// Finishes the freed requests that are over. It follows each call from which the program could learn that they are.
///
/// # Safety
/// The program is in a call to MPI.
#[inline]
pub unsafe fn reap() {
    // SAFETY: the caller's promise.
    are_any_freed().then(|| unsafe { finish_freed() });
}

#[cold]
unsafe fn finish_freed() {
    let mut failure = None;
    // SAFETY: only we have these requests, and any bits are a status.
    lock(&FREED).retain_mut(|(handle, pending)| unsafe {
        let mut request = ffi::MPI_Request(*handle as _);
        let mut is_over = 0;
        let mut status = mem::zeroed();
        ffi::PMPI_Request_get_status(request, &mut is_over, &mut status);
        if is_over != 0 {
            if let Err(error) = pending.finish(&status) {
                failure = Some(error);
            }
            ffi::PMPI_Request_free(&mut request);
            FREED_COUNT.fetch_sub(1, Relaxed);
        }
        is_over == 0
    });
    // No call of the program's can return this error, and its array lacks data that it will take to be there.
    if let Some(error) = failure {
        explain(
            error.during("a freed request's data could not be put on the GPU, so the job ends"),
        );
        // SAFETY: MPI is running, and the constant is never written.
        unsafe { ffi::PMPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    }
}
