//! Calls into the engine: without the GIL, and with Python's signal handlers still running.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use allcomm_engine::raw::Operation;
use allcomm_types::{Error, ErrorKind, Result};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

thread_local! {
    /// Whether this thread is in the engine now.
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    /// Whether it has been in the engine since the package last asked.
    static HAS_ENTERED: Cell<bool> = const { Cell::new(false) };
    /// What a signal's handler, or other Python code, has raised during the call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs the handlers of the signals that have come, and says whether one has raised.
pub fn is_interrupted() -> bool {
    if !IS_IN_CALL.get() {
        return false;
    }
    let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) else { return false };
    RAISED.set(Some(raised));
    true
}

/// Tells whether this thread has made a [`call`] since it last asked. If it has not, an exception is
/// about an argument, and the other ranks have yet to hear of it.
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

/// Dropping this ends a call, even if its body has panicked.
struct InCall;

impl Drop for InCall {
    fn drop(&mut self) {
        IS_IN_CALL.set(false);
    }
}

/// Runs `body`, which may wait, and must use Python only through [`call_back`].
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
    if let Some(raised) = RAISED.take() {
        return Err(raised);
    }
    outcome.map_err(|error| exception(py, error))
}

/// Runs Python code for the body of a [`call`]. If it raises, that exception is the call's, whatever the body returns.
///
/// The code may make calls of its own.
pub fn call_back<T>(code: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    let raised = RAISED.take();
    IS_IN_CALL.set(false);
    let outcome = match raised {
        Some(raised) => Err(raised),
        None => Python::attach(code),
    };
    IS_IN_CALL.set(true);
    outcome.map_err(|raised| {
        RAISED.set(Some(raised));
        Error::invalid("Python has raised an exception")
    })
}

/// Makes a [`call`] whose `body` starts an operation.
///
/// The operation is returned even if a signal's handler has raised, since it may be using its arrays.
/// Its outcome then shows the wait that the signal has ended.
pub fn start(py: Python, body: impl FnOnce() -> Operation) -> PyResult<Operation> {
    let mut started = None;
    let outcome = call(py, || {
        started = Some(body());
        Ok(())
    });
    started.ok_or_else(|| outcome.expect_err("nothing has been started"))
}

/// Returns the `allcomm.Error` for an `error` of the engine's.
#[cold]
pub fn exception(py: Python, error: Error) -> PyErr {
    let class_name = match error.kind() {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::PeerFailed => "PeerFailedError",
        ErrorKind::PeerLeft => "PeerLeftError",
        ErrorKind::Timeout => "TimeoutError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Mpi => "MpiError",
        ErrorKind::Device => "DeviceError",
        _ => "Error",
    };
    let make = || {
        let class = py.import("allcomm._errors")?.getattr(class_name)?;
        class.call1((error.to_string(), error.ranks()))
    };
    match make() {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    }
}

/// Returns the exception for an argument that can't be used.
#[cold]
pub fn mistake(why: impl ToString) -> PyErr {
    PyValueError::new_err(why.to_string())
}

/// Converts a time in seconds. Infinity, like `None`, is no limit.
pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let seconds = seconds.unwrap_or(f64::INFINITY);
    if seconds == f64::INFINITY {
        return Ok(None);
    }
    match Duration::try_from_secs_f64(seconds) {
        Ok(duration) => Ok(Some(duration)),
        Err(_) => Err(mistake(format!("{seconds} is not a time in seconds"))),
    }
}
