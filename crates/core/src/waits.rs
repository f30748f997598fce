//! Waiting for all of several requests, or for any.

use std::time::Duration;

use allcomm_engine::raw::{self, Visitor};
use allcomm_types::Result;

use crate::request::Request;

/// Waits for several requests, of any kinds, and gives back their buffers in the same arrangement.
///
/// It takes an array, a `Vec` or a tuple of up to twelve, nested at will. A `&mut Request` stays with
/// the caller, and yields its [length](Request::finish). If one could not start, its error is returned
/// at once, since the others may depend on it. Otherwise it waits for all, and returns the first error.
///
/// ```
/// # let world = allcomm::init()?;
/// let sum = world.start_all_reduce_in_place(vec![1usize], allcomm::Op::Sum);
/// let news = world.start_broadcast(vec![0.5], 0);
/// let (sum, news) = allcomm::wait_all((sum, news))?;
/// assert_eq!((sum[0], news[0]), (world.size(), 0.5));
/// # Ok::<(), allcomm::Error>(())
/// ```
pub fn wait_all<R: Requests>(mut requests: R) -> Result<R::Output> {
    // Every wait advances all operations, so they can be waited for one by one.
    for waits in [false, true] {
        let mut first = Ok(());
        requests.visit(&mut |_, operation| {
            if (waits || operation.failed_to_start())
                && let Some(Err(error)) = operation.outcome(true)
                && first.is_ok()
            {
                first = Err(error);
            }
        });
        first?;
    }
    Ok(requests.output())
}

/// Waits until one of the `requests` is over, well or not, and returns its index in their array, `Vec` or tuple. That request then
/// gives its outcome at once. Those that have given theirs are left out, and with none left the answer is `None`. No request is
/// passed over for long, however quick the others are.
///
/// If the wait for a message passes `ALLCOMM_TIMEOUT`, the first is over, with that error.
///
/// ```
/// # let world = allcomm::init()?;
/// let mut replies = Vec::from_iter((0..3).map(|tag| world.start_receive(vec![0], world.rank(), tag)));
/// world.send(&[42], world.rank(), 1)?;
/// let index = allcomm::wait_any(&mut replies).expect("some are under way");
/// assert_eq!((index, replies.swap_remove(index).wait()?), (1, vec![42]));
/// # Ok::<(), allcomm::Error>(())
/// ```
pub fn wait_any<R: Requests>(requests: &mut R) -> Option<usize> {
    raw::wait_any(|visitor| requests.visit(visitor), None)
}

/// A [`wait_any`] that gives `None` after `timeout`, and the requests go on. `ALLCOMM_TIMEOUT` and its warning don't apply meanwhile.
pub fn wait_any_timeout<R: Requests>(requests: &mut R, timeout: Duration) -> Option<usize> {
    raw::wait_any(|visitor| requests.visit(visitor), Some(timeout))
}

/// What [`wait_all`] and [`wait_any`] take. Sealed.
pub trait Requests: sealed::Visit {
    /// The buffers, arranged as the requests were.
    type Output;

    #[doc(hidden)]
    fn output(self) -> Self::Output;
}

mod sealed {
    pub trait Visit {
        /// Shows each operation, with its index in the outermost list.
        #[doc(hidden)]
        fn visit(&mut self, visitor: super::Visitor);
    }
}
use sealed::Visit;

fn visit_each<'a, R: Visit + ?Sized + 'a>(
    all: impl IntoIterator<Item = &'a mut R>,
    visitor: Visitor,
) {
    for (index, requests) in all.into_iter().enumerate() {
        requests.visit(&mut |_, operation| visitor(index, operation));
    }
}

macro_rules! requests {
    ($([$($generics:tt)*] $type:ty => $output:ty, |$this:pat_param, $visitor:ident| $visit:expr, $unwrap:expr;)*) => {$(
        #[allow(non_snake_case, unused_mut, reason = "a tuple's fields go by their types' names")]
        impl<$($generics)*> Visit for $type {
            fn visit(&mut self, $visitor: Visitor) {
                let $this = self;
                $visit
            }
        }

        #[allow(non_snake_case, reason = "a tuple's fields go by their types' names")]
        impl<$($generics)*> Requests for $type {
            type Output = $output;

            fn output(self) -> $output {
                let $this = self;
                $unwrap
            }
        }
    )*};
}

requests! {
    [B: Send + 'static] Request<B> => B, |one, visitor| visitor(0, &mut one.operation), one.recover();
    [B: Send + 'static] &mut Request<B> => usize, |one, visitor| visitor(0, &mut one.operation),
        one.finish().expect("it has succeeded");
    [R: Requests, const N: usize] [R; N] => [R::Output; N], |all, visitor| visit_each(all, visitor), all.map(R::output);
    [R: Requests] Vec<R> => Vec<R::Output>, |all, visitor| visit_each(all, visitor),
        all.into_iter().map(R::output).collect();
    [R: Requests] Option<R> => Option<R::Output>, |one, visitor| visit_each(one, visitor), one.map(R::output);
}

macro_rules! tuples {
    ($last:ident) => {};
    ($first:ident $($rest:ident)+) => {
        requests! {
            [$first: Requests, $($rest: Requests),+] ($first, $($rest),+)
                => ($first::Output, $($rest::Output),+),
                |($first, $($rest),+), visitor| visit_each([$first as &mut dyn Visit, $($rest),+], visitor),
                ($first.output(), $($rest.output()),+);
        }
        tuples!($($rest)+);
    };
}

tuples!(A B C D E F G H I J K L);
