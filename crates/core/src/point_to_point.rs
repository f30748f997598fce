//! Sends and receives, as users call them.

use allcomm_engine::raw::{MessageEnd, Role};
use allcomm_types::{Plain, Result};

use crate::buffer::{Buffer, BufferMut, Owned};
use crate::communicator::Communicator;
use crate::request::Request;

/// Point-to-point messages.
///
/// A receive takes the oldest message from its peer with its tag. Either end may be on the host or a
/// GPU. A peer is a rank, or `None` for nobody, as at the edge of a domain: nothing is then sent, and
/// a receive gives a length of 0.
///
/// A message may be shorter than the buffer, whose rest is left alone. One that is longer, or of another
/// element type or memory order, is a [`Mismatch`](crate::ErrorKind::Mismatch): nothing is written, and
/// the message is discarded. So is one whose rows would not line up with the buffer's, if both have several axes.
///
/// A message that is never received makes the job fail, unless the receiver [discards](Self::discard) it.
impl Communicator {
    /// Sends `src`. Up to 3968 bytes this doesn't wait for the receive, unless 64 MiB of such messages are
    /// still on their way. A longer one does, and fails if the receiver refuses the message.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut room = [0; 8];
    /// world.send(&[1, 2, 3], world.rank(), 7)?;
    /// assert_eq!(world.receive(&mut room, world.rank(), 7)?, 3);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn send<T: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<()> {
        let side = MessageEnd::new::<T>(Role::Send, src.raw(), to, tag);
        // SAFETY: a buffer describes itself, and its borrow keeps it unchanged until the call is over.
        unsafe { self.raw.transfer(side) }.map(drop)
    }

    /// [`send`](Self::send), always waiting until a receive has accepted the message.
    pub fn send_synchronous<T: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<()> {
        let side = MessageEnd::new::<T>(Role::Synchronous, src.raw(), to, tag);
        // SAFETY: a buffer describes itself, and its borrow keeps it unchanged until the call is over.
        unsafe { self.raw.transfer(side) }.map(drop)
    }

    /// Receives into the start of `dst`, and returns the number of elements.
    pub fn receive<T: Plain>(
        &self,
        dst: &mut (impl BufferMut<T> + ?Sized),
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<usize> {
        let side = MessageEnd::new::<T>(Role::Receive, dst.raw_mut(), from, tag);
        // SAFETY: a buffer describes itself, and its mutable borrow keeps all else from it until the call is over.
        unsafe { self.raw.transfer(side) }
    }

    /// Sends and receives at once, so that a ring of ranks can't deadlock. Returns the number of elements
    /// received.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let rank = world.rank();
    /// let size = world.size();
    /// let above = (rank + 1 < size).then_some(rank + 1);
    /// let below = rank.checked_sub(1);
    /// let top = vec![1.0; 100];
    /// let mut ghost = vec![0.0; 100];
    /// let len = world.send_receive(&top, above, &mut ghost, below, 0)?;
    /// assert_eq!(len, if rank == 0 { 0 } else { 100 });
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn send_receive<T: Plain, U: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        dst: &mut (impl BufferMut<U> + ?Sized),
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<usize> {
        let send = MessageEnd::new::<T>(Role::Send, src.raw(), to, tag);
        let receive = MessageEnd::new::<U>(Role::Receive, dst.raw_mut(), from, tag);
        // SAFETY: the buffers describe themselves, and are borrowed until the call is over, the destination mutably.
        unsafe { self.raw.exchange(send, receive) }
    }

    /// Starts a [`send`](Self::send). From a GPU, even a short one lasts until it is received.
    ///
    /// Messages advance whenever this rank waits or tests in allcomm, on any communicator. A thread of ours
    /// also advances those inside a node, and with `MPI_THREAD_MULTIPLE` all others: every millisecond at first,
    /// and ten times a second at least.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let rank = world.rank();
    /// let size = world.size();
    /// let mut face = vec![1.0; 1000];
    /// let mut ghost = vec![0.0; 1000];
    /// for _step in 0..3 {
    ///     let receive = world.start_receive(ghost, (rank + size - 1) % size, 0);
    ///     let send = world.start_send(face, (rank + 1) % size, 0);
    ///     // Update the interior.
    ///     (ghost, face) = allcomm::wait_all((receive, send))?;
    /// }
    /// assert_eq!(ghost, face);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_send<T: Plain, B: Owned<T>>(
        &self,
        src: B,
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Request<B> {
        Request::new(src, |src| {
            let side = MessageEnd::new::<T>(Role::Send, B::raw(src), to, tag);
            // SAFETY: the buffer describes itself, and the request owns it until the operation is over or takes it along.
            unsafe { self.raw.start_transfer(side) }
        })
    }

    /// Starts a [`send_synchronous`](Self::send_synchronous).
    pub fn start_send_synchronous<T: Plain, B: Owned<T>>(
        &self,
        src: B,
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Request<B> {
        Request::new(src, |src| {
            let side = MessageEnd::new::<T>(Role::Synchronous, B::raw(src), to, tag);
            // SAFETY: the buffer describes itself, and the request owns it until the operation is over or takes it along.
            unsafe { self.raw.start_transfer(side) }
        })
    }

    /// Starts a [`receive`](Self::receive). [`Request::finish`] gives the message's length. Dropping
    /// the request withdraws the receive. If a message has matched it, that is lost, and the job will fail.
    pub fn start_receive<T: Plain, B: Owned<T> + BufferMut<T>>(
        &self,
        dst: B,
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Request<B> {
        Request::new(dst, |dst| {
            let side = MessageEnd::new::<T>(Role::Receive, dst.raw_mut(), from, tag);
            // SAFETY: the buffer describes itself, and the request owns it until the operation is over or takes it along.
            unsafe { self.raw.start_transfer(side) }
        })
    }
}
