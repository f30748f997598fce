//! An operation under way, which owns its buffers until it is over.

use std::fmt;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allcomm_engine::raw::{self, Message, Operation};
use allcomm_types::{Result, lock};

/// A non-blocking operation, from one of [`Communicator`](crate::Communicator)'s `start_` methods.
///
/// It owns its buffers `B`, and [`wait`](Self::wait) gives them back. Every error is reported by the
/// request, a bad argument too. Dropping a request never waits: the operation goes on, and its buffers
/// are freed when it ends. If it fails then, or is a receive that has a message, the job ends in failure.
/// Forgetting one leaks the buffers, and keeps the communicator open until the job ends. If MPI was started
/// without `MPI_THREAD_MULTIPLE`, testing or waiting on another thread panics.
///
/// A call whose blocking form returns a value has an `R` too, which is what `wait` gives then: its buffers and that value,
/// or the value alone if it has no buffers.
///
/// Nothing can touch a buffer in flight:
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
pub struct Request<B: Send + 'static, R = B> {
    /// They are `None` only once the request has been used up.
    buffers: Option<Lent<B>>,
    /// It makes the result of an operation that has succeeded. For most it is the identity, which takes no memory.
    make_result: Option<Box<dyn FnOnce(B) -> R + Send + Sync>>,
    pub(crate) operation: Operation,
}

impl<B: Send + 'static> Request<B> {
    /// Makes the request for the operation that `start` gives. That may keep the addresses of [`Owned`](crate::Owned)
    /// buffers until it is over.
    #[inline]
    pub(crate) fn new(buffers: B, start: impl FnOnce(&mut B) -> Operation) -> Self {
        Self::with_result(buffers, start, |buffers| buffers)
    }
}

impl<B: Send + 'static, R> Request<B, R> {
    /// Does what [`new`](Request::new) does, for a request whose result is what `make_result` makes of the buffers.
    #[inline]
    pub(crate) fn with_result(
        buffers: B,
        start: impl FnOnce(&mut B) -> Operation,
        make_result: impl FnOnce(B) -> R + Send + Sync + 'static,
    ) -> Self {
        let mut buffers = Lent::new(buffers);
        let operation = start(buffers.get_mut());
        Self { buffers: Some(buffers), make_result: Some(Box::new(make_result)), operation }
    }

    /// Does what [`new`](Request::new) does, for an operation that puts a value in the cell if it succeeds. The result
    /// is what `combine` makes of the buffers and that value.
    pub(crate) fn with_value<V: Send + 'static>(
        buffers: B,
        start: impl FnOnce(&mut B, ValueCell<V>) -> Operation,
        combine: impl FnOnce(B, V) -> R + Send + Sync + 'static,
    ) -> Self {
        let value = Arc::new(Mutex::new(None));
        let cell = ValueCell(value.clone());
        let make_result = move |buffers| {
            let value = lock(&value).take().expect("an operation that succeeds leaves its value");
            combine(buffers, value)
        };
        Self::with_result(buffers, |buffers| start(buffers, cell), make_result)
    }

    /// Whether the operation is complete. Never waits, and a message that is only tested has no deadline.
    pub fn test(&mut self) -> Result<bool> {
        match self.operation.test() {
            Some(outcome) => outcome.map(|_| true),
            None => Ok(false),
        }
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
        raw::wait_any(1, |_, visitor| visitor(&mut self.operation), Some(timeout));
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

    /// Waits for the operation, and gives back its buffers, with its value if it has one.
    #[inline]
    pub fn wait(mut self) -> Result<R> {
        self.take_result()
    }

    /// Does what [`wait`](Self::wait) does, without moving the request, which is then used up.
    #[inline]
    pub(crate) fn take_result(&mut self) -> Result<R> {
        self.finish()?;
        let make_result = self.make_result.take().expect("only this call takes it");
        Ok(make_result(self.take_buffers()))
    }

    /// Takes the buffers of an operation that is over.
    fn take_buffers(&mut self) -> B {
        self.buffers.take().expect("they are taken only once").into_inner()
    }

    /// Waits for the operation, and keeps its buffers. Returns the number of elements in the message,
    /// or for a collective in each rank's part; where parts differ in length, in this rank's source. It may be called
    /// again, with the same outcome.
    pub fn finish(&mut self) -> Result<usize> {
        self.operation.wait()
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
        // The caller has asked for the buffers whatever the outcome, so an error counts as reported.
        let _ = self.finish();
        self.take_buffers()
    }
}

impl<B: Send + 'static, R> Drop for Request<B, R> {
    fn drop(&mut self) {
        self.operation.abandon(self.buffers.take());
    }
}

impl<B: Send + 'static, R> fmt::Debug for Request<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({:?})", self.operation)
    }
}

/// Where an operation leaves its value for its request.
pub(crate) struct ValueCell<V>(Arc<Mutex<Option<V>>>);

impl<V> ValueCell<V> {
    pub fn put(self, value: V) {
        *lock(&self.0) = Some(value);
    }
}

/// Buffers that can be moved while an operation uses them. They are always initialised: the wrapper only keeps a move from
/// asserting exclusive access to a `Box`.
struct Lent<B>(MaybeUninit<B>);

impl<B> Lent<B> {
    fn new(buffers: B) -> Self {
        Self(MaybeUninit::new(buffers))
    }

    fn get_mut(&mut self) -> &mut B {
        // SAFETY: the buffers are initialised for as long as their wrapper exists.
        unsafe { self.0.assume_init_mut() }
    }

    fn into_inner(self) -> B {
        let wrapper = std::mem::ManuallyDrop::new(self);
        // SAFETY: the buffers are initialised, and the wrapper is neither used again nor dropped.
        unsafe { wrapper.0.assume_init_read() }
    }
}

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: the buffers are initialised, and this is their last use.
        unsafe { self.0.assume_init_drop() }
    }
}
