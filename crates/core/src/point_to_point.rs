//! Sends and receives, as users call them.

use allcomm_device::driver::Direction;
use allcomm_types::{Element, ElementType, Error, Result};

use crate::buffer::{Buffer, BufferMut, Owned, Packings, Place, Raw};
use crate::link::post::MAX_PAYLOAD;
use crate::link::progress;
use crate::messages::{self, End, Label, Message, Started, Ticket};
use crate::mpi::runtime;
use crate::request::{Request, State};
use crate::{Communicator, HostRoute, device};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Send,
    Synchronous,
    Receive,
}

/// One end of a message, unchecked and without its type.
#[derive(Clone, Copy)]
struct Side<'a> {
    mode: Mode,
    element: ElementType,
    raw: Raw<'a>,
    peer: Option<usize>,
    tag: u32,
}

impl<'a> Side<'a> {
    #[inline]
    fn new<T: Element>(mode: Mode, raw: Raw<'a>, peer: impl Into<Option<usize>>, tag: u32) -> Self {
        Self { mode, element: T::TYPE, raw, peer: peer.into(), tag }
    }

    #[inline]
    fn label(&self) -> Label {
        let verb = if self.mode == Mode::Receive { "receive" } else { "send" };
        Label { verb, peer: self.peer, tag: Some(self.tag) }
    }

    #[inline]
    fn pack(&mut self) -> Packings {
        match self.mode {
            Mode::Receive => Packings::new(self.element, None, Some(&mut self.raw)),
            _ => Packings::new(self.element, Some(&mut self.raw), None),
        }
    }
}

/// Point-to-point messages.
///
/// A receive takes the oldest message from its peer with its tag. Either end may be on the host or a
/// GPU. A peer is a rank, or `None` for nobody, as at the edge of a domain: nothing is then sent, and
/// a receive gives a length of 0.
///
/// A message may be shorter than the buffer, whose rest is left alone. One that is longer, or of another
/// element type or memory order, is a [`Mismatch`](crate::ErrorKind::Mismatch): nothing is written, and
/// the message is discarded.
impl Communicator {
    #[inline]
    fn check_peer(&self, peer: usize) -> Result<()> {
        match peer < self.size() {
            true => Ok(()),
            false => Err(Error::invalid(format!("that is not one of the {} ranks", self.size()))),
        }
    }

    #[inline]
    fn end(&self, side: &Side) -> Result<Option<End>> {
        let &Side { mode, element, raw, peer: Some(peer), tag } = side else { return Ok(None) };
        let check = || {
            runtime::get().check_thread()?;
            self.check_peer(peer)?;
            let device = match raw.place {
                Place::Host => None,
                Place::Device { ordinal, stream } => {
                    let device = self.shared.facts.placement.device()?;
                    device::expect_own(device, ordinal)?;
                    (raw.len > 0).then(|| (device.clone(), stream))
                }
                other => return Err(other.unusable()),
            };
            let (sends, order) = (mode != Mode::Receive, raw.order_matters().then_some(raw.order));
            let Raw { address, len, .. } = raw;
            Ok(Some(End { sends, peer, tag, element, order, address, len, device }))
        };
        check().map_err(|error: Error| error.during(side.label()))
    }

    /// # Safety
    /// The buffer stays valid, and otherwise unused, until the operation is over.
    #[inline]
    unsafe fn begin(&self, side: &Side, end: Option<&End>, in_background: bool) -> Started {
        let (facts, Some(end)) = (&*self.shared.facts, end) else { return Started::Over(Ok(0)) };
        let shares = end.device.is_some()
            && facts.settings.host_route != HostRoute::Mpi
            && facts.topology.node_of(end.peer) == facts.topology.node();
        let mut mailbox = facts.link.mailbox();
        let started = mailbox.open().and_then(|(messages, post)| {
            let line = (&facts.link.comm, post);
            // SAFETY: the caller's promise.
            unsafe {
                match end.sends {
                    true => messages.send(line, end, side.mode == Mode::Synchronous, shares),
                    false => messages.receive(line, end),
                }
            }
        });
        if in_background && matches!(started, Ok(Started::At(_))) {
            progress::enlist(&facts.link, &mut mailbox);
        }
        started.unwrap_or_else(|error| Started::Over(Err(error.during(side.label()))))
    }

    #[inline]
    fn complete(&self, side: &Side, started: Started) -> Result<usize> {
        match started {
            Started::Over(outcome) => outcome,
            Started::At(slot) => messages::wait_for(&self.shared.facts, side.label(), slot),
        }
    }

    fn transfer(&self, mut side: Side) -> Result<usize> {
        let mut packings = side.pack();
        let mut end = self.end(&side)?;
        // A short message from a GPU comes down first, so that it too needs no receive.
        let mut landing;
        if let Some(end) = end.as_mut().filter(|end| end.sends && end.bytes() <= MAX_PAYLOAD)
            && let Some((device, stream)) = end.device.take()
        {
            landing = [0u8; MAX_PAYLOAD];
            let (driver, src) = (device.driver(), end.address);
            end.address = landing.as_mut_ptr();
            // SAFETY: both hold the message, and the stream has drained, or died, by the end.
            unsafe {
                (driver.copy(Direction::Down, src, end.address, end.bytes(), stream))
                    .and_then(|()| driver.synchronize_stream(stream))
                    .map_err(|error| error.during(side.label()))?;
            }
        }
        // SAFETY: the buffer is borrowed until the operation is complete.
        unsafe {
            let len = self.complete(&side, self.begin(&side, end.as_ref(), false))?;
            packings.write_back();
            Ok(len)
        }
    }

    fn exchange(&self, mut send: Side, mut receive: Side) -> Result<usize> {
        let (_copy, mut packings) = (send.pack(), receive.pack());
        let (out, incoming) = (self.end(&send)?, self.end(&receive)?);
        // SAFETY: both buffers are borrowed until both operations are complete.
        unsafe {
            let sending = self.begin(&send, out.as_ref(), false);
            if let Started::Over(Err(error)) = sending {
                return Err(error);
            }
            let receiving = self.begin(&receive, incoming.as_ref(), false);
            let received = self.complete(&receive, receiving).inspect(|_| packings.write_back());
            let sent = self.complete(&send, sending);
            received.and_then(|len| sent.map(|_| len))
        }
    }

    /// # Safety
    /// The buffer is [`Owned`] by the request that gets the result.
    unsafe fn start_side(&self, mut side: Side) -> (State, Packings) {
        let packings = side.pack();
        // SAFETY: a request keeps its buffers and their copies until its state is over.
        let state =
            match self.end(&side).map(|end| unsafe { self.begin(&side, end.as_ref(), true) }) {
                Err(error) => State::Over(Err(error)),
                Ok(Started::Over(outcome)) => State::Over(outcome),
                Ok(Started::At(slot)) => {
                    State::Message(Ticket { owner: self.shared.clone(), label: side.label(), slot })
                }
            };
        (state, packings)
    }

    /// Sends `src`. Up to 3968 bytes this doesn't wait for the receive; beyond that it does, and fails
    /// if the receiver refuses the message.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut room = [0; 8];
    /// world.send(&[1, 2, 3], world.rank(), 7)?;
    /// assert_eq!(world.receive(&mut room, world.rank(), 7)?, 3);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn send<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<()> {
        self.transfer(Side::new::<T>(Mode::Send, src.raw(), to, tag)).map(drop)
    }

    /// [`send`](Self::send), always waiting until a receive has accepted the message.
    pub fn send_synchronous<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<()> {
        self.transfer(Side::new::<T>(Mode::Synchronous, src.raw(), to, tag)).map(drop)
    }

    /// Receives into the start of `dst`, and returns the number of elements.
    pub fn receive<T: Element>(
        &self,
        dst: &mut (impl BufferMut<T> + ?Sized),
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<usize> {
        self.transfer(Side::new::<T>(Mode::Receive, dst.raw_mut(), from, tag))
    }

    /// Sends and receives at once, so that a ring of ranks can't deadlock. Returns the number of elements
    /// received.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (rank, size) = (world.rank(), world.size());
    /// let (above, below) = ((rank + 1 < size).then_some(rank + 1), rank.checked_sub(1));
    /// let (top, mut ghost) = (vec![1.0; 100], vec![0.0; 100]);
    /// let len = world.send_receive(&top, above, &mut ghost, below, 0)?;
    /// assert_eq!(len, if rank == 0 { 0 } else { 100 });
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn send_receive<T: Element, U: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        dst: &mut (impl BufferMut<U> + ?Sized),
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<usize> {
        let send = Side::new::<T>(Mode::Send, src.raw(), to, tag);
        self.exchange(send, Side::new::<U>(Mode::Receive, dst.raw_mut(), from, tag))
    }

    /// Waits for a message that no receive has taken, and describes it. Here `None` matches any rank, or
    /// any tag. The next receive from its source with its tag gets that message.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// world.send(&[0.5; 12], world.rank(), 3)?;
    /// let message = world.probe(None, None)?;
    /// let mut values = vec![0.0; message.len()];
    /// world.receive(&mut values, message.source(), message.tag())?;
    /// assert_eq!(values, [0.5; 12]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn probe(&self, from: Option<usize>, tag: Option<u32>) -> Result<Message> {
        let (facts, label) = (&*self.shared.facts, Label { verb: "probe", peer: from, tag });
        let find = || {
            runtime::get().check_thread()?;
            from.map_or(Ok(()), |peer| self.check_peer(peer))?;
            facts.link.mailbox().open()?;
            messages::until(facts, label, |messages| messages.probe(&facts.link.comm, from, tag))?
        };
        find().map_err(|error| error.during(label))
    }

    /// Starts a [`send`](Self::send). From a GPU, even a short one lasts until it is received.
    ///
    /// Messages advance whenever this rank waits or tests in allcomm, on any communicator, and with
    /// `MPI_THREAD_MULTIPLE` ten times a second besides.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (rank, size) = (world.rank(), world.size());
    /// let (mut face, mut ghost) = (vec![1.0; 1000], vec![0.0; 1000]);
    /// for _step in 0..3 {
    ///     let receive = world.start_receive(ghost, (rank + size - 1) % size, 0);
    ///     let send = world.start_send(face, (rank + 1) % size, 0);
    ///     // Update the interior.
    ///     (ghost, face) = allcomm::wait_all((receive, send))?;
    /// }
    /// assert_eq!(ghost, face);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_send<T: Element, B: Owned<T>>(
        &self,
        src: B,
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Request<B> {
        // SAFETY: the request owns it.
        Request::new(src, |src| unsafe {
            self.start_side(Side::new::<T>(Mode::Send, B::raw(src), to, tag))
        })
    }

    /// Starts a [`send_synchronous`](Self::send_synchronous).
    pub fn start_send_synchronous<T: Element, B: Owned<T>>(
        &self,
        src: B,
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Request<B> {
        // SAFETY: the request owns it.
        Request::new(src, |src| unsafe {
            self.start_side(Side::new::<T>(Mode::Synchronous, B::raw(src), to, tag))
        })
    }

    /// Starts a [`receive`](Self::receive). [`Request::finish`] gives the message's length. Dropping
    /// the request withdraws the receive, unless a message has matched it.
    pub fn start_receive<T: Element, B: Owned<T> + BufferMut<T>>(
        &self,
        dst: B,
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Request<B> {
        // SAFETY: the request owns it.
        Request::new(dst, |dst| unsafe {
            self.start_side(Side::new::<T>(Mode::Receive, dst.raw_mut(), from, tag))
        })
    }
}
