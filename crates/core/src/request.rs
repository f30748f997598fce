//! An operation under way, which owns its buffers until it is over.

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::time::Duration;

use allcomm_engine::raw::{self, Message, Operation};
use allcomm_types::Result;

/// A non-blocking operation, from one of [`Communicator`](crate::Communicator)'s `start_` methods.
///
/// It owns its buffers `B`, and [`wait`](Self::wait) gives them back. Every error is reported by the
/// request, a bad argument too. Dropping a request never waits: the operation goes on, and its buffers
/// are freed when it ends. If it fails then, or is a receive that has a message, the job ends in failure.
/// Forgetting one leaks the buffers. If MPI was started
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
    pub(crate) operation: Operation,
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

    /// A [`test`](Self::test) that waits up to `timeout`. If that passes, the operation goes on. `ALLCOMM_TIMEOUT` and its warning
    /// don't apply meanwhile, so the wait may be longer than that.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut request = world.start_receive(vec![0u8], world.rank(), 0);
    /// assert!(!request.wait_timeout(std::time::Duration::from_millis(1))?, "nothing has been sent");
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<bool> {
        raw::wait_any(|visitor| visitor(0, &mut self.operation), Some(timeout));
        self.test()
    }

    /// Withdraws a receive that no message has matched, and says whether it did. It is then over, with no elements and no
    /// [`message`](Self::message). Anything else goes on. Dropping a receive withdraws it too, but loses a message that has matched.
    pub fn cancel(&mut self) -> bool {
        self.operation.cancel()
    }

    /// The message that a receive has taken or refused, once a test or a wait has found it over.
    pub fn message(&self) -> Option<Message> {
        self.operation.message()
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
