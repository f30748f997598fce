//! A future that a connection owns and polls itself, with no waker.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

pub(crate) type Operation<T> = Option<Pin<Box<dyn Future<Output = T> + Send>>>;

/// Empties `operation` when it ends.
pub(crate) fn poll<T>(operation: &mut Operation<T>) -> Option<T> {
    let Poll::Ready(value) =
        operation.as_mut()?.as_mut().poll(&mut Context::from_waker(Waker::noop()))
    else {
        return None;
    };
    *operation = None;
    Some(value)
}
