//! Calls into the engine: without the GIL, and with Python's signal handlers still running.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use allcomm_engine::raw::Operation;
use allcomm_types::{Error, Result};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    static HAS_ENTERED: Cell<bool> = const { Cell::new(false) };
    /// What a handler has raised during the call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs the handlers of the signals that have come, and says whether one has raised.
pub fn is_interrupted() -> bool {
    let raised = IS_IN_CALL.get().then(|| Python::try_attach(|py| py.check_signals().err()));
    raised.flatten().flatten().map(|error| RAISED.set(Some(error))).is_some()
}

/// Whether this thread has made a [`call`] since it last asked.
#[pyfunction]
pub fn take_has_entered() -> bool {
    HAS_ENTERED.take()
}

/// A closure that holds addresses. It never leaves its thread.
struct OnThisThread<F>(F);

// SAFETY: `detach` asks for this only to keep Python's objects out, and `call` runs it on the thread that made it.
unsafe impl<F> Send for OnThisThread<F> {}

impl<T, F: FnOnce() -> T> OnThisThread<F> {
    fn run(self) -> T {
        self.0()
    }
}

struct InCall;

impl Drop for InCall {
    fn drop(&mut self) {
        IS_IN_CALL.set(false);
    }
}

/// Runs `body`, which must not use Python, and may wait.
#[inline]
pub fn call<T: Send>(py: Python, body: impl FnOnce() -> Result<T>) -> PyResult<T> {
    if IS_IN_CALL.replace(true) {
        let why =
            "a signal's handler can't use allcomm while the call that it has interrupted waits";
        return Err(exception(py, Error::invalid(why)));
    }
    HAS_ENTERED.set(true);
    let in_call = InCall;
    let body = OnThisThread(body);
    let outcome = py.detach(move || body.run());
    drop(in_call);
    RAISED.take().map_or_else(|| outcome.map_err(|error| exception(py, error)), Err)
}

/// A [`call`] that starts an operation. That is given even if a handler has raised, since it may be using its arrays; the wait
/// that the signal has ended is in its outcome.
pub fn begin(py: Python, start: impl FnOnce() -> Operation) -> PyResult<Operation> {
    let mut started = None;
    let outcome = call(py, || Ok(_ = started.insert(start())));
    started.ok_or_else(|| outcome.expect_err("nothing has been started"))
}

/// The `allcomm.Error` for the engine's.
#[cold]
pub fn exception(py: Python, error: Error) -> PyErr {
    let arguments = (format!("{:?}", error.kind()), error.to_string(), error.ranks());
    let made = py.import("allcomm._errors").and_then(|it| it.call_method1("of_kind", arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}

/// The exception for an argument that can't be used.
#[cold]
pub fn mistake(why: impl ToString) -> PyErr {
    PyValueError::new_err(why.to_string())
}

/// A time in seconds. Infinity, like `None`, is no limit.
pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let parse = |seconds| {
        let refused = |_| mistake(format!("{seconds} is not a time in seconds"));
        Duration::try_from_secs_f64(seconds).map_err(refused)
    };
    seconds.filter(|&seconds| seconds != f64::INFINITY).map(parse).transpose()
}
