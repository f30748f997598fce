//! An operation under way, which owns its buffers until it is over.

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};

use allcomm_engine::raw::Operation;
use allcomm_types::Result;

/// A non-blocking operation, from one of [`Communicator`](crate::Communicator)'s `start_` methods.
///
/// It owns its buffers `B`, and [`wait`](Self::wait) gives them back. Every error is reported by the
/// request, a bad argument too. Dropping a request never waits: the operation goes on, its buffers
/// are freed when it ends, and an error is printed. Forgetting one leaks them. If MPI was started
/// without `MPI_THREAD_MULTIPLE`, testing or waiting on another thread panics.
///
/// So nothing can touch a buffer in flight:
///
/// ```compile_fail,E0382
/// # let world = allcomm::init().unwrap();
/// let mut field = vec![1.0; 8];
/// let request = world.start_all_reduce_in_place(field, allcomm::Op::Sum);
/// field[0] = 2.0;
/// ```
///
/// A borrowed buffer could be freed under a forgotten request, and an array moves with its owner.
/// Neither is [`Owned`](crate::Owned):
///
/// ```compile_fail,E0277
/// # let world = allcomm::init().unwrap();
/// let mut field = vec![1.0; 8];
/// std::mem::forget(world.start_broadcast(&mut field, 0));
/// ```
///
/// ```compile_fail,E0277
/// # let world = allcomm::init().unwrap();
/// let request = world.start_broadcast([1.0; 8], 0);
/// ```
#[must_use = "only a request reports its operation's errors, and gives back its buffers"]
pub struct Request<B: Send + 'static> {
    /// Always initialised. The wrapper keeps a move from asserting exclusive access to a `Box`.
    buffers: MaybeUninit<B>,
    operation: Operation,
}

impl<B: Send + 'static> Request<B> {
    /// `start` may keep the addresses of [`Owned`](crate::Owned) buffers until its operation is over.
    #[inline]
    pub(crate) fn new(buffers: B, start: impl FnOnce(&mut B) -> Operation) -> Self {
        let mut buffers = MaybeUninit::new(buffers);
        // SAFETY: it was just initialised.
        let operation = start(unsafe { buffers.assume_init_mut() });
        Self { buffers, operation }
    }

    /// Whether the operation is complete. Never waits, and a message that is only tested has no deadline.
    pub fn test(&mut self) -> Result<bool> {
        self.operation.outcome(false).transpose().map(|len| len.is_some())
    }

    /// Waits for the operation, and gives back its buffers.
    pub fn wait(mut self) -> Result<B> {
        self.finish().map(|_| self.recover())
    }

    /// Waits for the operation, and keeps its buffers. Returns the number of elements in the message,
    /// or for a collective in each rank's part. It may be called again, with the same outcome.
    pub fn finish(&mut self) -> Result<usize> {
        self.operation.outcome(true).expect("a wait ends in an outcome")
    }

    /// Waits for the operation, and gives back its buffers even if it failed.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut request = world.start_broadcast(vec![7u8; 3], world.size());
    /// assert!(request.finish().is_err(), "there is no such root");
    /// assert_eq!(request.recover(), [7; 3]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn recover(mut self) -> B {
        let _ = self.finish();
        let mut request = ManuallyDrop::new(self);
        request.operation.abandon(());
        // SAFETY: the operation is over and holds nothing more, and the request is never dropped or used again.
        unsafe { request.buffers.assume_init_read() }
    }

    fn finish_if(&mut self, waits: bool) -> Result<()> {
        if waits || self.operation.failed_to_start() { self.finish().map(drop) } else { Ok(()) }
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        self.operation.abandon(Lent(std::mem::replace(&mut self.buffers, MaybeUninit::uninit())));
    }
}

/// Initialised buffers that can be moved while an operation uses them.
struct Lent<B>(MaybeUninit<B>);

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: they are initialised, and whoever held them has seen the operation end.
        unsafe { self.0.assume_init_drop() }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({:?})", self.operation)
    }
}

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
    requests.finish_all(false)?;
    requests.finish_all(true).map(|()| requests.output())
}

/// What [`wait_all`] takes. Sealed.
pub trait Requests: sealed::Finish {
    /// The buffers, arranged as the requests were.
    type Output;

    #[doc(hidden)]
    fn output(self) -> Self::Output;
}

mod sealed {
    pub trait Finish {
        /// Every wait advances all operations, so they can be waited for one by one. Unless it
        /// `waits`, it only looks for a failure to start.
        #[doc(hidden)]
        fn finish_all(&mut self, waits: bool) -> super::Result<()>;
    }
}
use sealed::Finish;

fn finish_each<R: Finish>(requests: &mut [R], waits: bool) -> Result<()> {
    let mut first = Ok(());
    for request in requests {
        first = first.and(request.finish_all(waits));
    }
    first
}

macro_rules! requests {
    ($([$($generics:tt)*] $type:ty => $output:ty, |$this:pat_param, $waits:ident| $finish:expr, $unwrap:expr;)*) => {$(
        #[allow(non_snake_case, unused_mut, reason = "a tuple's fields go by their types' names")]
        impl<$($generics)*> Finish for $type {
            fn finish_all(&mut self, $waits: bool) -> Result<()> {
                let $this = self;
                $finish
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
    [B: Send + 'static] Request<B> => B, |one, waits| one.finish_if(waits), one.recover();
    [B: Send + 'static] &mut Request<B> => usize, |one, waits| one.finish_if(waits),
        one.finish().expect("it has succeeded");
    [R: Requests, const N: usize] [R; N] => [R::Output; N], |all, waits| finish_each(all, waits), all.map(R::output);
    [R: Requests] Vec<R> => Vec<R::Output>, |all, waits| finish_each(all, waits),
        all.into_iter().map(R::output).collect();
    [R: Requests] Option<R> => Option<R::Output>, |one, waits| finish_each(one.as_mut_slice(), waits),
        one.map(R::output);
}

macro_rules! tuples {
    ($last:ident) => {};
    ($first:ident $($rest:ident)+) => {
        requests! {
            [$first: Requests, $($rest: Requests),+] ($first, $($rest),+)
                => ($first::Output, $($rest::Output),+),
                |($first, $($rest),+), waits|
                    $first.finish_all(waits)$(.and($rest.finish_all(waits)))+,
                ($first.output(), $($rest.output()),+);
        }
        tuples!($($rest)+);
    };
}

tuples!(A B C D E F G H I J K L);
