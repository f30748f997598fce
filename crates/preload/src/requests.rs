//! The program's requests whose buffers are staged, and the calls that start, complete and free requests.
//!
//! The handles are MPI's own, and a table has the mirrors of each. A call takes its requests out of the
//! table before MPI sees them, since once MPI has freed one, another thread may be given the same handle.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, ptr};

use allcomm_types::{Result, lock};
use mpi::ffi::{self, MPI_Request, MPI_Status};

use crate::call::Form;
use crate::errors::{SUCCESS, end_job, guarded, raise_on_world};
use crate::handles::{self, ERR_IN_STATUS, ERR_PENDING};
use crate::staging::Staged;

static TABLE: Mutex<BTreeMap<Key, StagedRequest>> = Mutex::new(BTreeMap::new());

/// The requests that the program has freed while they were under way. We complete them instead.
static FREED: Mutex<Vec<Freed>> = Mutex::new(Vec::new());

/// The number of staged requests, wherever they are.
static STAGED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The length of [`FREED`], which can be read without its lock.
static FREED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The handle of a request, as a number that can be ordered and shared between threads.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key(usize);

impl Key {
    fn of(request: MPI_Request) -> Self {
        Self(request.0 as usize)
    }

    fn request(self) -> MPI_Request {
        ffi::MPI_Request(self.0 as _)
    }
}

/// The mirrors of one request.
struct StagedRequest {
    staged: Staged,
    /// The request has been started, and its result has not been uploaded.
    is_active: bool,
}

impl StagedRequest {
    fn new(staged: Staged, is_active: bool) -> Self {
        STAGED_COUNT.fetch_add(1, Relaxed);
        Self { staged, is_active }
    }

    /// Downloads what a persistent request reads, unless it is active. MPI refuses to start it then.
    ///
    /// # Safety
    /// The program is starting the request.
    unsafe fn begin(&mut self) -> Result<()> {
        if !self.is_active {
            // SAFETY: starting lends MPI the buffers, and MPI doesn't use an idle request's mirrors.
            unsafe { self.staged.prepare() }?;
            self.is_active = true;
        }
        Ok(())
    }

    /// Uploads the result, unless that has been done.
    ///
    /// # Safety
    /// The request's operation has ended, with that `status`.
    unsafe fn finish(&mut self, status: *const MPI_Status) -> Result<()> {
        if !mem::take(&mut self.is_active) {
            return Ok(());
        }
        // SAFETY: the caller has seen the operation end with that status, and the program, which has yet
        // to learn of that, still lends the buffers.
        unsafe { self.staged.finish(status) }
    }
}

impl Drop for StagedRequest {
    fn drop(&mut self) {
        STAGED_COUNT.fetch_sub(1, Relaxed);
    }
}

/// A staged request that a call has taken out of the table.
struct Taken {
    /// Its index among the call's handles.
    index: usize,
    pending: StagedRequest,
}

/// A request that the program has freed, and that is ours to complete.
struct Freed {
    key: Key,
    pending: StagedRequest,
}

/// The arguments of a call on requests. Those that it lacks are null. They are *valid* if they are as
/// MPI needs them to be.
pub struct Requests {
    pub number: c_int,
    pub handles: *mut MPI_Request,
    pub flag: *mut c_int,
    pub index: *mut c_int,
    pub outcount: *mut c_int,
    pub statuses: *mut MPI_Status,
}

impl Requests {
    /// A call on one request, whose arguments have yet to be filled in.
    pub const ONE: Self = Self {
        number: 1,
        handles: ptr::null_mut(),
        flag: ptr::null_mut(),
        index: ptr::null_mut(),
        outcount: ptr::null_mut(),
        statuses: ptr::null_mut(),
    };

    fn len(&self) -> usize {
        if self.handles.is_null() { 0 } else { self.number.max(0) as usize }
    }

    /// Returns the handle at `index`, unless it is null.
    ///
    /// # Safety
    /// The arguments are valid, and have a handle at `index`.
    unsafe fn key_at(&self, index: usize) -> Option<Key> {
        // SAFETY: the caller vouches for a handle there.
        let request = unsafe { *self.handles.add(index) };
        // SAFETY: the constant is never written.
        (request != unsafe { ffi::RSMPI_REQUEST_NULL }).then_some(Key::of(request))
    }

    /// Takes the staged requests out of the table.
    ///
    /// # Safety
    /// The arguments are valid.
    unsafe fn take(&self) -> Vec<Taken> {
        let mut table = lock(&TABLE);
        let mut taken = Vec::new();
        for index in 0..self.len() {
            // SAFETY: the caller's arguments are valid, so there are that many handles.
            if let Some(key) = unsafe { self.key_at(index) }
                && let Some(pending) = table.remove(&key)
            {
                taken.push(Taken { index, pending });
            }
        }
        taken
    }

    /// Puts back the requests that MPI still has, under their present handles.
    ///
    /// # Safety
    /// The arguments are valid, and the requests were [taken](Self::take) for them.
    unsafe fn give_back(&self, taken: Vec<Taken>) {
        for Taken { index, pending } in taken {
            // SAFETY: the caller's arguments had a handle at this index when the request was taken.
            if let Some(key) = unsafe { self.key_at(index) } {
                lock(&TABLE).insert(key, pending);
            }
        }
    }

    /// Returns the status of the request at `index`, if a call that returned `code` has completed it.
    ///
    /// # Safety
    /// The arguments are valid and have a handle at `index`. MPI has just made the call, with `statuses`
    /// that are not ignored.
    unsafe fn status_of(
        &self,
        index: usize,
        statuses: *mut MPI_Status,
        code: c_int,
    ) -> Option<*const MPI_Status> {
        if code != SUCCESS && code != ERR_IN_STATUS {
            return None;
        }
        // SAFETY: with these codes, MPI has written those of the caller's outputs that are not null.
        let slot = unsafe {
            if let Some(&count) = self.outcount.as_ref() {
                // The call has completed some requests.
                (0..count.max(0) as usize).find(|&slot| *self.index.add(slot) as usize == index)?
            } else if let Some(&completed) = self.index.as_ref() {
                // It has completed any one.
                (completed as usize == index).then_some(0)?
            } else {
                // It has completed all, unless it is a test that says otherwise.
                let is_over =
                    self.flag.is_null() || *self.flag != 0 || self.key_at(index).is_none();
                is_over.then_some(index)?
            }
        };
        let status = statuses.wrapping_add(slot).cast_const();
        // SAFETY: MPI has written that slot of the caller's statuses, which Fortran aligns only as integers.
        let is_pending =
            code != SUCCESS && unsafe { status.read_unaligned() }.MPI_ERROR == ERR_PENDING;
        (!is_pending).then_some(status)
    }
}

#[inline]
pub fn are_none_staged() -> bool {
    STAGED_COUNT.load(Relaxed) == 0
}

#[inline]
pub fn are_any_freed() -> bool {
    FREED_COUNT.load(Relaxed) > 0
}

/// What MPI says of a request whose operation is over.
struct Completion {
    /// The code with which `MPI_Request_get_status` returned.
    code: c_int,
    status: MPI_Status,
}

/// Returns how the operation of `request` has ended, if it has, and leaves the request as it is.
///
/// # Safety
/// The request is live.
unsafe fn completion_of(request: MPI_Request) -> Option<Completion> {
    let mut is_over = 0;
    // SAFETY: a status is plain integers, for which zeros are valid.
    let mut status = unsafe { mem::zeroed() };
    // SAFETY: the caller's request is live, and both outputs can be written.
    let code = unsafe { ffi::PMPI_Request_get_status(request, &mut is_over, &mut status) };
    (is_over != 0).then_some(Completion { code, status })
}

/// Keeps the mirrors of a `request`, until it is completed or freed.
///
/// # Safety
/// MPI has just made the request, in a call of that `form` on those mirrors.
pub unsafe fn keep(request: MPI_Request, staged: Staged, form: Form) -> Result<()> {
    let is_active = form == Form::Started;
    // MPI may have one handle for all the requests that are complete from the start. One that has failed goes in the table,
    // since its result must not be uploaded as if it were right.
    if is_active
        // SAFETY: the caller's request is new, so it is live.
        && let Some(Completion { code: SUCCESS, status }) = unsafe { completion_of(request) }
    {
        // SAFETY: the operation on these mirrors has ended with this status, and the program is still in its call.
        return unsafe { staged.finish(&status) };
    }
    lock(&TABLE).insert(Key::of(request), StagedRequest::new(staged, is_active));
    Ok(())
}

/// Makes the `real` call of `MPI_Start` or `MPI_Startall`.
///
/// # Safety
/// The arguments are [valid](Requests), and are those that `real` passes to MPI.
pub unsafe fn start(call: &Requests, real: impl FnOnce(*mut MPI_Status) -> c_int) -> c_int {
    if are_none_staged() {
        return real(call.statuses);
    }
    // SAFETY: the caller's arguments are valid.
    let mut taken = unsafe { call.take() };
    // SAFETY: the program is starting each of these requests.
    let begun = guarded(|| taken.iter_mut().try_for_each(|taken| unsafe { taken.pending.begin() }));
    let code = begun.map(|()| real(call.statuses));
    // Open MPI changes the handle of a buffered send whose last message has yet to leave.
    // SAFETY: the requests were taken for the caller's arguments.
    unsafe { call.give_back(taken) };
    code.unwrap_or_else(raise_on_world)
}

/// Makes the `real` call of a wait or a test, or of `MPI_Request_get_status`, which differs only in leaving
/// the handle. `real` gets the statuses to pass.
///
/// # Safety
/// The arguments are [valid](Requests), and are those that `real` passes to MPI.
#[inline]
pub unsafe fn complete(call: &Requests, mut real: impl FnMut(*mut MPI_Status) -> c_int) -> c_int {
    if are_none_staged() {
        return real(call.statuses);
    }
    // SAFETY: the caller's arguments are valid, and `real` passes them on.
    unsafe { complete_staged(call, &mut real) }
}

/// # Safety
/// The arguments are [valid](Requests), and are those that `real` passes to MPI.
unsafe fn complete_staged(
    call: &Requests,
    real: &mut dyn FnMut(*mut MPI_Status) -> c_int,
) -> c_int {
    // SAFETY: the caller's arguments are valid.
    let mut taken = unsafe { call.take() };
    let mut own_statuses = Vec::new();
    let mut statuses = call.statuses;
    if !taken.is_empty() && handles::is_ignored(statuses) {
        // SAFETY: a status is plain integers, for which zeros are valid.
        own_statuses.resize(call.len(), unsafe { mem::zeroed() });
        statuses = own_statuses.as_mut_ptr();
    }
    let code = real(statuses);
    let finished = guarded(|| {
        for Taken { index, pending } in &mut taken {
            // SAFETY: MPI has just made the caller's call, with statuses that are not ignored.
            if let Some(status) = unsafe { call.status_of(*index, statuses, code) } {
                // SAFETY: the operation has ended with that status.
                unsafe { pending.finish(status) }?;
            }
        }
        Ok(())
    });
    // SAFETY: the requests were taken for the caller's arguments.
    unsafe { call.give_back(taken) };
    // SAFETY: the program is in a call to MPI.
    unsafe { reap() };
    match finished {
        Ok(()) => code,
        Err(failure) => raise_on_world(failure),
    }
}

/// Makes the `real` call of `MPI_Request_free`, unless the request is staged and under way.
///
/// # Safety
/// The arguments are [valid](Requests), and are those that `real` passes to MPI.
pub unsafe fn free(call: &Requests, real: impl FnOnce(*mut MPI_Status) -> c_int) -> c_int {
    if are_none_staged() {
        return real(call.statuses);
    }
    // SAFETY: the caller's arguments are valid.
    match unsafe { call.take() }.pop() {
        Some(Taken { pending, .. }) if pending.is_active => {
            // SAFETY: the caller's call has one handle, which it may write. The constant is never written.
            let request = unsafe { call.handles.replace(ffi::RSMPI_REQUEST_NULL) };
            FREED_COUNT.fetch_add(1, Relaxed);
            lock(&FREED).push(Freed { key: Key::of(request), pending });
            // SAFETY: the program is in a call to MPI.
            unsafe { reap() };
            SUCCESS
        }
        _ => real(call.statuses),
    }
}

/// Makes a `real` call from which the program may learn that a freed request is over, though it has no
/// buffer and no request.
///
/// # Safety
/// The program is in a call to MPI.
#[inline]
pub unsafe fn learn(real: impl FnOnce() -> c_int) -> c_int {
    let code = real();
    // SAFETY: the caller vouches that the program is in a call to MPI.
    unsafe { reap() };
    code
}

/// Finishes the freed requests that are over. This follows each call from which the program could learn
/// that they are.
///
/// # Safety
/// The program is in a call to MPI, so this thread may call MPI too.
#[inline]
pub unsafe fn reap() {
    if are_any_freed() {
        // SAFETY: the caller vouches that this thread may call MPI.
        unsafe { finish_freed() };
    }
}

/// # Safety
/// This thread may call MPI.
#[cold]
unsafe fn finish_freed() {
    let mut failure = None;
    lock(&FREED).retain_mut(|Freed { key, pending }| {
        let mut request = key.request();
        // SAFETY: the request is live, since only we have it.
        let Some(Completion { status, .. }) = (unsafe { completion_of(request) }) else {
            return true;
        };
        // SAFETY: the operation has ended with that status.
        if let Err(error) = unsafe { pending.finish(&status) } {
            failure = Some(error);
        }
        // SAFETY: the request is live, and leaves the list with this.
        unsafe { ffi::PMPI_Request_free(&mut request) };
        FREED_COUNT.fetch_sub(1, Relaxed);
        false
    });
    // No call of the program's can return this error, and its array lacks data that it will take to be there.
    if let Some(error) = failure {
        end_job(
            error.during("a freed request's data could not be put on the GPU, so the job ends"),
        );
    }
}
