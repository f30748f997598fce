//! Operations that have been started.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use allcomm_engine::raw;
use allcomm_types::{Error, Result, lock};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::Array;
use crate::wait::{call, duration};

/// The operations that the program may still hold. It is locked only with the GIL, so a forked child finds it free.
static HELD: Mutex<Vec<Weak<State>>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "allcomm._native")]
pub struct Operation(Arc<State>);

struct State {
    started: Mutex<raw::Operation>,
    /// A capsule of its arrays. Unlike them it can be dropped on any thread, where that is put off until one has the GIL.
    arrays: Mutex<Option<Py<PyCapsule>>>,
    is_abandoned: AtomicBool,
}

impl State {
    /// Lets it go on unattended, unless a thread is waiting for it.
    fn abandon(&self) {
        if let Ok(mut started) = self.started.try_lock() {
            self.is_abandoned.store(true, Relaxed);
            let arrays = lock(&self.arrays).take();
            started.abandon(arrays);
        }
    }
}

/// At the exit: drops the operations that are still held. Python would do so only after the job's outcome is known.
pub fn abandon_all() {
    let held = std::mem::take(&mut *lock(&HELD));
    for state in held.iter().filter_map(Weak::upgrade) {
        state.abandon();
    }
}

impl Operation {
    /// Has `start` begin it on the `arrays`, which it then keeps.
    pub fn start<const N: usize>(
        py: Python,
        arrays: [Option<Array>; N],
        start: impl FnOnce(&[Option<Array>; N]) -> PyResult<raw::Operation>,
    ) -> PyResult<Self> {
        const NAME: &std::ffi::CStr = c"allcomm.arrays";
        let capsule = PyCapsule::new_with_value(py, arrays, NAME)?;
        // SAFETY: the capsule has just been given a value of this type.
        let started = start(unsafe { capsule.pointer_checked(Some(NAME))?.cast().as_ref() })?;
        let state = Arc::new(State {
            started: Mutex::new(started),
            arrays: Mutex::new(Some(capsule.unbind())),
            is_abandoned: AtomicBool::new(false),
        });
        let mut held = lock(&HELD);
        if held.len() == held.capacity() {
            held.retain(|state| state.strong_count() > 0);
            // With room for as many again, the sweeps cost each operation a constant time.
            let alive = held.len();
            held.reserve(alive);
        }
        held.push(Arc::downgrade(&state));
        Ok(Self(state))
    }

    fn started(&self) -> Result<MutexGuard<'_, raw::Operation>> {
        let in_use = |_| Error::invalid("the request is being waited for, or is listed twice");
        let started = self.0.started.try_lock().map_err(in_use)?;
        if self.0.is_abandoned.load(Relaxed) {
            return Err(Error::invalid("the request was dropped when allcomm's exit handler ran"));
        }
        Ok(started)
    }
}

/// A source and a tag.
type Envelope = (usize, u32);

#[pymethods]
impl Operation {
    /// Its count of elements, with the source and the tag of what a receive has matched. `None` if it isn't over by the `timeout`.
    fn wait(
        &self,
        py: Python,
        timeout: Option<f64>,
    ) -> PyResult<Option<(usize, Option<Envelope>)>> {
        let timeout = duration(timeout)?;
        let outcome = call(py, || {
            let mut started = self.started()?;
            if timeout.is_some_and(|timeout| !timeout.is_zero()) {
                raw::wait_any(|visit| visit(0, &mut started), timeout);
            }
            let count = started.outcome(timeout.is_none()).transpose()?;
            Ok(count.map(|count| (count, started.message().map(|it| (it.source(), it.tag())))))
        })?;
        let _arrays = lock(&self.0.arrays).take_if(|_| outcome.is_some());
        Ok(outcome)
    }

    fn cancel(&self, py: Python) -> PyResult<bool> {
        call(py, || Ok(self.started()?.cancel()))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

/// The index of one that is over and has not been waited for.
#[pyfunction]
pub fn wait_any(
    py: Python,
    operations: Vec<Py<Operation>>,
    timeout: Option<f64>,
) -> PyResult<Option<usize>> {
    let timeout = duration(timeout)?;
    call(py, || {
        let mut all = operations.iter().map(|it| it.get().started()).collect::<Result<Vec<_>>>()?;
        Ok(raw::wait_any(
            |visit| all.iter_mut().enumerate().for_each(|(at, it)| visit(at, it)),
            timeout,
        ))
    })
}
