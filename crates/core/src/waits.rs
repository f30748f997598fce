//! Waiting for all of several requests, or for any.

use std::time::Duration;

use allcomm_engine::raw::{self, Operation, Visitor};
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
/// assert_eq!(sum, [world.size()]);
/// assert_eq!(news, [0.5]);
/// # Ok::<(), allcomm::Error>(())
/// ```
pub fn wait_all<R: Requests>(mut requests: R) -> Result<R::Output> {
    wait_for_each(&mut requests, Operation::failed_to_start)?;
    // Every wait advances all operations, so they can be waited for one by one.
    wait_for_each(&mut requests, |_| true)?;
    Ok(requests.take_output())
}

/// Waits for each operation that `is_chosen`, and returns the first of their errors.
fn wait_for_each(requests: &mut impl Visit, is_chosen: impl Fn(&Operation) -> bool) -> Result<()> {
    let mut first_error = None;
    requests.visit(&mut |operation| {
        if is_chosen(operation)
            && let Err(error) = operation.wait()
        {
            first_error.get_or_insert(error);
        }
    });
    first_error.map_or(Ok(()), Err)
}

/// Waits until one of the `requests` is over, well or not, and returns its index in their array, `Vec` or tuple. That request then
/// gives its outcome at once. Those that have given theirs are left out, and with none left the answer is `None`. No request is
/// passed over for long, however quick the others are. Working through a long list takes time about in proportion to its length,
/// if finished requests are left in it, replaced, or taken out by `swap_remove`.
///
/// If the wait for a message passes `ALLCOMM_TIMEOUT`, the first is over, with that error.
///
/// ```
/// # let world = allcomm::init()?;
/// let mut replies = Vec::from_iter((0..3).map(|tag| world.start_receive(vec![0], world.rank(), tag)));
/// world.send(&[42], world.rank(), 1)?;
/// let index = allcomm::wait_any(&mut replies).expect("some are under way");
/// assert_eq!(index, 1);
/// assert_eq!(replies.swap_remove(index).wait()?, [42]);
/// # Ok::<(), allcomm::Error>(())
/// ```
pub fn wait_any<R: Requests>(requests: &mut R) -> Option<usize> {
    raw::wait_any(requests.items(), |index, visitor| requests.visit_item(index, visitor), None)
}

/// A [`wait_any`] that gives `None` after `timeout`, and the requests go on. `ALLCOMM_TIMEOUT` and its warning don't apply meanwhile.
pub fn wait_any_timeout<R: Requests>(requests: &mut R, timeout: Duration) -> Option<usize> {
    let items = requests.items();
    raw::wait_any(items, |index, visitor| requests.visit_item(index, visitor), Some(timeout))
}

/// What [`wait_all`] and [`wait_any`] take. Sealed.
pub trait Requests: sealed::Visit {
    /// The buffers, arranged as the requests were.
    type Output;

    /// Takes the buffers of requests that have all succeeded. The requests are too large to be moved for nothing.
    #[doc(hidden)]
    fn take_output(&mut self) -> Self::Output;
}

mod sealed {
    use super::Visitor;

    pub trait Visit {
        /// The number of items in the outermost list. A request is a list of one.
        #[doc(hidden)]
        fn items(&self) -> usize;

        /// Shows each operation of the item with that `index`.
        #[doc(hidden)]
        fn visit_item(&mut self, index: usize, visitor: Visitor);

        /// Shows each operation.
        #[doc(hidden)]
        fn visit(&mut self, visitor: Visitor) {
            for index in 0..self.items() {
                self.visit_item(index, visitor);
            }
        }
    }
}
use sealed::Visit;

impl<B: Send + 'static, R> Visit for Request<B, R> {
    fn items(&self) -> usize {
        1
    }

    fn visit_item(&mut self, _index: usize, visitor: Visitor) {
        visitor(&mut self.operation);
    }
}

impl<B: Send + 'static, R> Requests for Request<B, R> {
    type Output = R;

    fn take_output(&mut self) -> R {
        self.take_result().expect("it has succeeded")
    }
}

impl<B: Send + 'static, R> Visit for &mut Request<B, R> {
    fn items(&self) -> usize {
        1
    }

    fn visit_item(&mut self, _index: usize, visitor: Visitor) {
        visitor(&mut self.operation);
    }
}

impl<B: Send + 'static, R> Requests for &mut Request<B, R> {
    type Output = usize;

    fn take_output(&mut self) -> usize {
        self.finish().expect("it has succeeded")
    }
}

impl<R: Requests, const N: usize> Visit for [R; N] {
    fn items(&self) -> usize {
        N
    }

    fn visit_item(&mut self, index: usize, visitor: Visitor) {
        self[index].visit(visitor);
    }
}

impl<R: Requests, const N: usize> Requests for [R; N] {
    type Output = [R::Output; N];

    fn take_output(&mut self) -> Self::Output {
        self.each_mut().map(R::take_output)
    }
}

impl<R: Requests> Visit for Vec<R> {
    fn items(&self) -> usize {
        self.len()
    }

    fn visit_item(&mut self, index: usize, visitor: Visitor) {
        self[index].visit(visitor);
    }
}

impl<R: Requests> Requests for Vec<R> {
    type Output = Vec<R::Output>;

    fn take_output(&mut self) -> Self::Output {
        self.iter_mut().map(R::take_output).collect()
    }
}

impl<R: Requests> Visit for Option<R> {
    fn items(&self) -> usize {
        self.as_slice().len()
    }

    fn visit_item(&mut self, index: usize, visitor: Visitor) {
        self.as_mut_slice()[index].visit(visitor);
    }
}

impl<R: Requests> Requests for Option<R> {
    type Output = Option<R::Output>;

    fn take_output(&mut self) -> Self::Output {
        self.as_mut().map(R::take_output)
    }
}

/// Implements both traits for the tuple of these fields, and for each shorter one that ends alike, down to a pair.
macro_rules! tuples {
    ($last_field:ident: $last_type:ident) => {};
    ($first_field:ident: $first_type:ident, $($field:ident: $type:ident),+) => {
        impl<$first_type: Requests, $($type: Requests),+> Visit for ($first_type, $($type),+) {
            fn items(&self) -> usize {
                let ($first_field, $($field),+) = self;
                [$first_field as &dyn Visit, $($field),+].len()
            }

            fn visit_item(&mut self, index: usize, visitor: Visitor) {
                let ($first_field, $($field),+) = self;
                [$first_field as &mut dyn Visit, $($field),+][index].visit(visitor);
            }
        }

        impl<$first_type: Requests, $($type: Requests),+> Requests for ($first_type, $($type),+) {
            type Output = ($first_type::Output, $($type::Output),+);

            fn take_output(&mut self) -> Self::Output {
                let ($first_field, $($field),+) = self;
                ($first_field.take_output(), $($field.take_output()),+)
            }
        }

        tuples!($($field: $type),+);
    };
}

tuples!(a: A, b: B, c: C, d: D, e: E, f: F, g: G, h: H, i: I, j: J, k: K, l: L);
