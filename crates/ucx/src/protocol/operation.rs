//! A future that a connection owns and polls itself, with no waker.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// This is `None` while no operation is under way.
pub(crate) type Operation<T> = Option<Pin<Box<dyn Future<Output = T> + Send>>>;

/// Polls `operation`. If it has ended, this empties it and returns its value.
pub(crate) fn poll<T>(operation: &mut Operation<T>) -> Option<T> {
    let future = operation.as_mut()?;
    let mut context = Context::from_waker(Waker::noop());
    let Poll::Ready(value) = future.as_mut().poll(&mut context) else { return None };
    *operation = None;
    Some(value)
}
