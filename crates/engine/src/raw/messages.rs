//! Sends and receives.

use std::time::{Duration, Instant};

use allcomm_device::driver::Direction;
use allcomm_types::{Datatype, Error, Plain, Result};

use super::operation::{Operation, Standing};
use crate::engine::communicator::Communicator;
use crate::model::buffer::{Place, Raw};
use crate::model::packing::Packings;
use crate::p2p::message::Message;
use crate::p2p::messages::{Messages, Started};
use crate::p2p::shape::Shape;
use crate::p2p::wire::{ANY, End, MAX_UNANSWERED, Manner};
use crate::progress::leaving::peers::Waiting;
use crate::progress::link::LinkGuard;
use crate::progress::waits::label::{Flow, Label};
use crate::progress::waits::message_wait::{self, Pauses, early_spins};

/// What one end of a message does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Sends, and if the message is short needs no receive.
    Send,
    /// Sends, and lasts until a receive has accepted the message.
    Synchronous,
    /// Receives.
    Receive,
}

/// One end of a message.
#[derive(Clone, Copy, Debug)]
pub struct Side<'a> {
    /// What it does.
    pub mode: Mode,
    /// Of the buffer.
    pub element: Datatype,
    /// The buffer.
    pub raw: Raw<'a>,
    /// `None` is nobody.
    pub peer: Option<usize>,
    /// Any number.
    pub tag: u32,
    /// Whether a receive takes any rank in place of its peer, and any tag.
    takes_any: [bool; 2],
    must_fill: bool,
}

impl<'a> Side<'a> {
    /// With the element type of `T`.
    #[inline]
    pub fn new<T: Plain>(
        mode: Mode,
        raw: Raw<'a>,
        peer: impl Into<Option<usize>>,
        tag: u32,
    ) -> Self {
        Self {
            mode,
            element: Datatype::of::<T>(),
            raw,
            peer: peer.into(),
            tag,
            takes_any: [false; 2],
            must_fill: false,
        }
    }

    /// With another element type.
    #[inline]
    pub fn of(self, element: Datatype) -> Self {
        Self { element, ..self }
    }

    /// A receive that refuses a message unless it fills the buffer, for a front end that returns no length.
    pub fn whole(self) -> Self {
        Self { must_fill: true, ..self }
    }

    /// A receive for which `None` is any rank, or any tag.
    pub fn wildcard<T: Plain>(raw: Raw<'a>, from: Option<usize>, tag: Option<u32>) -> Self {
        let exact = Self::new::<T>(Mode::Receive, raw, from.unwrap_or(0), tag.unwrap_or(0));
        Self { takes_any: [from.is_none(), tag.is_none()], ..exact }
    }

    #[inline]
    fn label(&self) -> Label {
        let verb = if self.mode == Mode::Receive { "receive" } else { "send" };
        let [any_rank, any_tag] = self.takes_any;
        let flow = if self.mode == Mode::Receive { Flow::In } else { Flow::Out };
        Label {
            verb,
            flow,
            peer: self.peer.filter(|_| !any_rank),
            tag: (!any_tag).then_some(self.tag),
        }
    }

    /// # Safety
    /// The buffer is valid.
    #[inline]
    unsafe fn pack(&mut self) -> Packings {
        let raw = Some(&mut self.raw);
        let receives = self.mode == Mode::Receive;
        let (src, dst) = if receives { (None, raw) } else { (raw, None) };
        // SAFETY: the caller's promise.
        unsafe { Packings::new(&self.element, src, dst) }
    }
}

impl Communicator {
    #[inline]
    fn check(&self, peer: Option<usize>) -> Result<()> {
        self.enter()?;
        self.member().comm().check_thread()?;
        match peer.is_none_or(|peer| peer < self.size()) {
            true => Ok(()),
            false => Err(Error::invalid(format!("that is not one of the {} ranks", self.size()))),
        }
    }

    #[inline]
    fn end(&self, side: &Side) -> Result<Option<End>> {
        let &Side {
            element,
            ref raw,
            peer: Some(peer),
            tag,
            takes_any: [any_rank, takes_any_tag],
            ..
        } = side
        else {
            return Ok(None);
        };
        let check = || {
            self.check(Some(peer))?;
            let device = match raw.place {
                Place::Host => None,
                Place::Device { ordinal, stream } => {
                    let device = self.member().placement.device_at(ordinal)?;
                    (raw.len > 0).then(|| (device.clone(), stream))
                }
                other => return Err(other.unusable()),
            };
            Ok(Some(End {
                peer: if any_rank { ANY } else { peer },
                tag,
                takes_any_tag,
                element,
                order: raw.order_matters().then_some(raw.order),
                shape: Shape::of(raw),
                must_fill: side.must_fill,
                address: raw.address,
                len: raw.len,
                device,
            }))
        };
        check().map_err(|error: Error| error.during(side.label()))
    }

    /// # Safety
    /// The buffer stays valid, and otherwise unused, until the operation is over.
    #[inline]
    unsafe fn begin(
        &self,
        link: &mut LinkGuard,
        side: &Side,
        end: Option<&End>,
        (blocks, spins): (bool, u32),
    ) -> Started {
        let Some(end) = end else { return Started::Over(Ok(0)) };
        let manner = Manner { synchronous: side.mode == Mode::Synchronous, blocks };
        // SAFETY: the caller keeps the buffer valid, and otherwise unused, until the operation is over.
        let started = link.contact(end.wanted().0).and_then(|()| unsafe {
            if side.mode == Mode::Receive {
                return link.receive(end, blocks, spins);
            }
            link.catch_up()?;
            link.open()?.send(end, manner)
        });
        started.unwrap_or_else(|error| {
            Started::Over(Err(message_wait::present(self.member(), link, side.label(), error)))
        })
    }

    #[inline]
    fn complete<'a>(
        &'a self,
        link: LinkGuard<'a>,
        side: &Side,
        started: Started,
    ) -> (LinkGuard<'a>, Result<usize>) {
        match started {
            Started::Over(outcome) => (link, outcome),
            Started::At(slot) => message_wait::wait_for(self.member(), link, side.label(), slot),
        }
    }

    /// Sends or receives, and returns the number of elements.
    ///
    /// # Safety
    /// The buffer is aligned and as described. Nothing else writes it, or for a receive uses it, until the
    /// call is over.
    pub unsafe fn transfer(&self, mut side: Side) -> Result<usize> {
        // SAFETY: the caller's promise.
        let mut packings = unsafe { side.pack() };
        let Some(mut end) = self.end(&side)? else { return Ok(0) };
        // A short message from a GPU comes down first, so that it too needs no receive.
        let mut downloaded;
        if side.mode != Mode::Receive
            && end.bytes() <= MAX_UNANSWERED
            && let Some((device, stream)) = end.device.take()
        {
            downloaded = [0u8; MAX_UNANSWERED];
            let driver = device.driver();
            let src = end.address;
            end.address = downloaded.as_mut_ptr();
            // SAFETY: both hold the message, and the stream has drained, or died, by the end.
            unsafe {
                (driver.copy(Direction::Down, src, end.address, end.bytes(), stream))
                    .and_then(|()| driver.synchronize_stream(stream))
                    .map_err(|error| error.during(side.label()))?;
            }
        }
        let mut link = self.member().link();
        // SAFETY: the caller's promise, and the operation is completed here.
        unsafe {
            let started =
                self.begin(&mut link, &side, Some(&end), (true, early_spins(self.member())));
            let (link, outcome) = self.complete(link, &side, started);
            self.member().hand_over(link);
            outcome.inspect(|_| packings.write_back())
        }
    }

    /// Sends and receives at once, and returns the number of elements received.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer), for both.
    pub unsafe fn exchange(&self, mut send: Side, mut receive: Side) -> Result<usize> {
        // SAFETY: the caller's promise, and both operations are completed here.
        unsafe {
            let _copy = send.pack();
            let mut packings = receive.pack();
            let out = self.end(&send)?;
            let incoming = self.end(&receive)?;
            if out.is_none() && incoming.is_none() {
                return Ok(0);
            }
            let mut link = self.member().link();
            // No packet is read between the two starts, so the peer's message finds its receive.
            link.expect_from(receive.peer)?;
            let sending = self.begin(&mut link, &send, out.as_ref(), (false, 0));
            if let Started::Over(Err(error)) = sending {
                return Err(error);
            }
            let receiving = self.begin(
                &mut link,
                &receive,
                incoming.as_ref(),
                (false, early_spins(self.member())),
            );
            let (link, received) = self.complete(link, &receive, receiving);
            let (link, sent) = self.complete(link, &send, sending);
            self.member().hand_over(link);
            received.inspect(|_| packings.write_back()).and_then(|len| sent.map(|_| len))
        }
    }

    /// Starts a [`transfer`](Self::transfer).
    ///
    /// # Safety
    /// As for that, until the operation is over, or has been abandoned with whatever owns the buffer.
    pub unsafe fn start_transfer(&self, mut side: Side) -> Operation {
        // SAFETY: the caller's promise.
        let packings = unsafe { side.pack() };
        let progress = match self.end(&side) {
            Ok(Some(end)) => {
                let mut link = self.member().link();
                // SAFETY: the caller's promise, and the operation keeps the copy as long.
                let started = unsafe { self.begin(&mut link, &side, Some(&end), (false, 0)) };
                self.member().hand_over(link);
                match started {
                    Started::Over(outcome) => Standing::Over(outcome),
                    Started::At(slot) => Standing::Message(self.share(), side.label(), slot),
                }
            }
            other => Standing::Over(other.map(|_| 0)),
        };
        let mut operation = Operation::new(self, progress, packings);
        operation.receives = side.mode == Mode::Receive;
        operation
    }

    /// Waits for a message that no receive has taken. Here `None` is any rank, or any tag. Errors begin with the `verb`.
    pub fn probe(
        &self,
        verb: &'static str,
        from: Option<usize>,
        tag: Option<u32>,
    ) -> Result<Message> {
        self.find(Label { verb, flow: Flow::In, peer: from, tag }, |_, _| {})
    }

    /// Waits for a message as a [`probe`](Self::probe) does, and throws it away.
    pub fn discard(&self, from: Option<usize>, tag: Option<u32>) -> Result<Message> {
        self.find(Label { verb: "discard", flow: Flow::In, peer: from, tag }, Messages::discard)
    }

    /// Says that the messages that this rank has not received when it leaves the communicator are of no use.
    pub fn discard_rest(&self) {
        if self.enter().is_ok() {
            self.member().link().messages.discard_rest();
        }
    }

    /// Waits for a message that fits the `label` and that no receive has taken, and gives it to `act`.
    fn find(&self, label: Label, act: impl FnOnce(&mut Messages, Message)) -> Result<Message> {
        let member = self.member();
        let Label { peer: from, tag, .. } = label;
        self.check(from).map_err(|error| error.during(label))?;
        let mut link = member.link();
        let mut prepare = || {
            link.open()?;
            link.contact(from)?;
            // Though all others have left, this rank may have sent itself a message.
            if from.is_none() { link.poll(Waiting::Not).map(drop) } else { Ok(()) }
        };
        prepare().map_err(|error| message_wait::present(member, &link, label, error))?;
        let (mut link, found) =
            message_wait::until(member, link, label, |messages| messages.probe(from, tag));
        let message =
            found.flatten().map_err(|error| message_wait::present(member, &link, label, error))?;
        act(&mut link.messages, message);
        member.hand_over(link);
        Ok(message)
    }

    /// A [`probe`](Self::probe) with a `timeout` in place of our deadline, after which it gives `None`.
    pub fn probe_timeout(
        &self,
        from: Option<usize>,
        tag: Option<u32>,
        timeout: Duration,
    ) -> Result<Option<Message>> {
        let member = self.member();
        let label = Label { verb: "probe", flow: Flow::In, peer: from, tag };
        self.check(from).map_err(|error| error.during(label))?;
        let start = Instant::now();
        let mut pauses = Pauses::default();
        loop {
            let mut link = member.link();
            let mut look = || {
                link.contact(from)?;
                link.inquire(from, Waiting::Not)?;
                link.poll(Waiting::Not)?;
                link.open()?.probe(from, tag).transpose()
            };
            let found =
                look().map_err(|error| message_wait::present(member, &link, label, error))?;
            member.job.progress();
            member.hand_over(link);
            if found.is_some() || start.elapsed() >= timeout {
                return Ok(found);
            }
            pauses.take(Some(member), None)?;
        }
    }
}
