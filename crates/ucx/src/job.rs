//! A future that a connection owns and polls itself, with no waker.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

pub(crate) type Job<T> = Option<Pin<Box<dyn Future<Output = T> + Send>>>;

/// Empties `job` when it ends.
pub(crate) fn poll<T>(job: &mut Job<T>) -> Option<T> {
    let Poll::Ready(value) = job.as_mut()?.as_mut().poll(&mut Context::from_waker(Waker::noop()))
    else {
        return None;
    };
    *job = None;
    Some(value)
}
