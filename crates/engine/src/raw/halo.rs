//! A halo, and its exchanges.
//!
//! Only neighbours take part in an exchange, so the ranks can't all stop at one point. Any error therefore ends the
//! communicator, and spreads with its close notice.

use std::sync::Arc;
use std::time::Instant;

use allcomm_device::driver::RawStream;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{ElementType, Error, Layout, Op, Reduction, Result};

use super::communicator::Communicator;
use crate::backend::device::mirror::{Mirror, OnDevice};
use crate::model::buffer::{Place, Raw};
use crate::model::cells::Edge;
use crate::model::decomposition::Decomposition;
use crate::model::packing::Packings;
use crate::p2p::halos::Fields;
use crate::p2p::lane::Header;
use crate::p2p::messages::Messages;
use crate::progress::link::Guard;
use crate::progress::message_wait::{self, Label};

/// Which cells of a field are its rank's own.
pub(super) enum Interior {
    /// Those inside a border of these widths.
    Block(Arc<Decomposition>, Box<[usize]>),
    First(usize),
}

/// One rank's plan of the cells that it shares with its neighbours.
pub struct Halo {
    pub(super) world: Communicator,
    /// The number of the call that made it.
    pub(super) id: u32,
    pub(super) element: ElementType,
    pub(super) field: Layout,
    pub(super) owned: Interior,
    edges: Arc<[Edge]>,
    slot: usize,
    /// The exchange that has been started, and not finished.
    started: Option<(Header, Option<Reduction>)>,
    arguments: FieldLists,
    mirror: Option<Mirror>,
}

/// The fields of the call in progress. The lists are kept so that none allocates.
#[derive(Default)]
struct FieldLists {
    /// The fields, their copies if they are strided, or their mirrors.
    on_host: Vec<*mut u8>,
    on_device: Vec<OnDevice>,
    copies: Vec<Packings>,
}

// SAFETY: the addresses are used only during the call that notes them.
unsafe impl Send for FieldLists {}

impl FieldLists {
    #[inline]
    fn fields(&self) -> Fields<'_> {
        Fields { addresses: &self.on_host, are_packed: !self.on_device.is_empty() }
    }
}

#[inline]
fn verb(folds: bool) -> &'static str {
    if folds { "halo accumulation" } else { "halo exchange" }
}

impl Halo {
    pub(super) fn new(
        world: Communicator,
        id: u32,
        element: ElementType,
        field: Layout,
        owned: Interior,
        edges: Arc<[Edge]>,
    ) -> Result<Self> {
        let slot =
            world.member().link.control().messages.halos.add(edges.clone(), element.size())?;
        let arguments = FieldLists { on_host: Vec::with_capacity(1), ..FieldLists::default() };
        Ok(Self {
            world,
            id,
            element,
            field,
            owned,
            edges,
            slot,
            started: None,
            arguments,
            mirror: None,
        })
    }

    /// That of this rank's fields.
    pub fn layout(&self) -> &Layout {
        &self.field
    }

    /// Fills the ghosts of `fields`, or with an `op` folds the ghosts into their owners.
    ///
    /// # Safety
    /// Each is aligned, as described and of the halo's element type. It can be written, and nothing else uses it.
    #[inline]
    pub unsafe fn exchange<'a>(
        &mut self,
        fields: impl Iterator<Item = Raw<'a>>,
        op: Option<Op>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the exchange is attended to its end.
        self.call(op.is_some(), |halo| unsafe {
            let (header, reduction) = halo.prepare(fields, op, true)?;
            let control = halo.begin(header, reduction, true)?;
            halo.complete(control, reduction, true)?;
            halo.write_back(reduction)
        })
    }

    /// Begins an [`exchange`](Self::exchange), and is done with the `fields` on return.
    ///
    /// # Safety
    /// As for that, but they need only be readable.
    pub unsafe fn start<'a>(
        &mut self,
        fields: impl Iterator<Item = Raw<'a>>,
        op: Option<Op>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(op.is_some(), |halo| unsafe {
            let (header, reduction) = halo.prepare(fields, op, false)?;
            halo.world.hand_over(halo.begin(header, reduction, false)?);
            halo.started = Some((header, reduction));
            Ok(())
        })
    }

    /// Ends the exchange that was last [started](Self::start), into as many `fields`.
    ///
    /// # Safety
    /// As for [`exchange`](Self::exchange).
    pub unsafe fn finish<'a>(&mut self, fields: impl Iterator<Item = Raw<'a>>) -> Result<()> {
        let Some((header, reduction)) = self.started.take() else {
            return Err(Error::invalid("no exchange has been started on this halo"));
        };
        // SAFETY: the caller's promise, and their number is checked.
        self.call(reduction.is_some(), |halo| unsafe {
            let (count, started) = (halo.note(fields, true)?, header.fields);
            if count != started {
                return Err(halo.invalid(format!(
                    "started with {started} field(s), but finishes with {count}"
                )));
            }
            halo.complete(halo.world.member().link.control(), reduction, false)?;
            halo.write_back(reduction)
        })
    }

    #[inline]
    fn call(&mut self, folds: bool, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let verb = verb(folds);
        self.world.instance.enter().map_err(|error| error.during(verb))?;
        let _timer = Timer::call(verb, Phase::Copies);
        let outcome = self.world.member().comm().check_thread().and_then(|()| body(self));
        self.arguments.copies.clear();
        outcome.map_err(|error| self.give_up(verb, error))
    }

    #[cold]
    fn give_up(&self, verb: &'static str, error: Error) -> Error {
        let member = self.world.member();
        let mut control = member.link.control();
        control.messages.halos.fail(&error);
        member.give_up(&mut control, &error);
        member.present(error.during(verb), false)
    }

    #[cold]
    pub(super) fn invalid(&self, what: String) -> Error {
        Error::invalid(format!("rank {} {what}", self.world.rank())).blaming([self.world.rank()])
    }

    /// Fails unless `raw` is flat and as long as `layout`, or has its shape and order.
    #[inline]
    pub(super) fn check(&self, name: &str, raw: &Raw, layout: &Layout) -> Result<()> {
        let is_shaped = raw.shape.len() > 1 && layout.shape().len() > 1;
        if raw.len == layout.len()
            && (!is_shaped
                || raw.shape == layout.shape()
                    && (raw.order == layout.order() || !raw.order_matters()))
        {
            return Ok(());
        }
        let (shape, order, len) = (layout.shape(), layout.order(), layout.len());
        Err(self.invalid(match is_shaped {
            true => format!(
                "passed a {name} of shape {:?} in {} order, but needs {shape:?} in {order} order",
                raw.shape, raw.order
            ),
            false => format!(
                "passed a {name} of {} elements, but needs {len}, for a shape of {shape:?}",
                raw.len
            ),
        }))
    }

    /// Checks the `fields`, and finds or makes their form on the host. Returns their number.
    #[inline]
    unsafe fn note<'a>(
        &mut self,
        fields: impl Iterator<Item = Raw<'a>>,
        are_written: bool,
    ) -> Result<u16> {
        self.arguments.on_host.clear();
        self.arguments.on_device.clear();
        for mut raw in fields {
            self.check("field", &raw, &self.field)?;
            if raw.place == Place::Strided {
                let (src, dst) =
                    if are_written { (None, Some(&mut raw)) } else { (Some(&mut raw), None) };
                // SAFETY: the callers' promise.
                self.arguments.copies.push(unsafe { Packings::new(self.element, src, dst) });
            }
            match raw.place {
                Place::Host => self.arguments.on_host.push(raw.address),
                Place::Device { ordinal, stream } => {
                    self.note_on_device(raw.address, ordinal, stream)?
                }
                other => return Err(other.unusable()),
            }
        }
        let (on_host, on_device) = (self.arguments.on_host.len(), self.arguments.on_device.len());
        let count = u16::try_from(on_host + on_device)
            .map_err(|_| self.invalid(format!("passed more than {} fields", u16::MAX)))?;
        if on_device > 0 {
            if on_host > 0 {
                return Err(
                    self.invalid("passed fields on the host and on the GPU in one call".into())
                );
            }
            let mirror = match self.mirror.take().filter(|mirror| mirror.fields >= on_device) {
                Some(mirror) => mirror,
                None => Mirror::new(
                    self.world.member().placement.device()?,
                    &self.edges,
                    self.element.size(),
                    on_device,
                )?,
            };
            self.arguments.on_host.extend((0..on_device).map(|index| mirror.on_host(index)));
            self.mirror = Some(mirror);
        }
        Ok(count)
    }

    fn note_on_device(
        &mut self,
        address: *mut u8,
        ordinal: usize,
        stream: RawStream,
    ) -> Result<()> {
        self.world
            .member()
            .placement
            .device_at(ordinal)
            .map(|_| self.arguments.on_device.push((address, stream)))
    }

    #[inline]
    fn mirror(&self) -> Option<&Mirror> {
        self.mirror.as_ref().filter(|_| !self.arguments.on_device.is_empty())
    }

    /// Has what is to be sent at hand on the host.
    #[inline]
    unsafe fn prepare<'a>(
        &mut self,
        fields: impl Iterator<Item = Raw<'a>>,
        op: Option<Op>,
        are_written: bool,
    ) -> Result<(Header, Option<Reduction>)> {
        if op == Some(Op::Avg) {
            return Err(self.invalid(
                "passed the average, but cells differ in their numbers of ghosts; use the sum"
                    .into(),
            ));
        }
        let reduction = op.map(|op| Reduction::new(self.element, op)).transpose()?;
        self.started = None;
        // SAFETY: the callers' promise, and the fields have been checked by the time of the download.
        unsafe {
            let header = Header::new(self.id, self.note(fields, are_written)?, op);
            self.mirror()
                .map(|mirror| mirror.download(&self.arguments.on_device, header.kinds()[0]))
                .transpose()?;
            Ok((header, reduction))
        }
    }

    #[inline]
    unsafe fn begin(
        &self,
        header: Header,
        reduction: Option<Reduction>,
        stays: bool,
    ) -> Result<Guard<'_>> {
        let mut control = self.world.member().link.control();
        if control.open()?.halos.is_moving(self.slot) {
            // The last exchange was never finished, and still has the buffers.
            control = self.wait(control, reduction, [None; 2])?;
        }
        let Messages { halos, outbox, traffic, .. } = control.open()?;
        // SAFETY: the fields have been checked and counted, and the callers vouch for the rest.
        unsafe {
            halos.begin((self.slot, header), self.arguments.fields(), stays, &outbox.comm, traffic)
        }?;
        Ok(control)
    }

    #[inline]
    unsafe fn complete(
        &self,
        mut control: Guard,
        reduction: Option<Reduction>,
        has_stayed: bool,
    ) -> Result<()> {
        let (fields, start) =
            (self.arguments.fields(), self.world.member().settings.stats.then(Instant::now));
        // A GPU folds for itself.
        let folds = reduction.filter(|_| !fields.are_packed);
        control.open()?;
        let mut control = self.wait(
            control,
            reduction,
            [has_stayed.then_some(fields), folds.is_none().then_some(fields)],
        )?;
        if let Some(reduction) = folds {
            // SAFETY: it is over, and the fields are those that the callers have checked.
            unsafe { control.messages.halos.accumulate(self.slot, fields.addresses, reduction) };
        }
        start.inspect(|start| control.messages.traffic.add_wait(false, start.elapsed()));
        self.world.hand_over(control);
        Ok(())
    }

    /// Attends the exchange with the `fields` of the call in progress, or none.
    #[inline]
    fn wait<'a>(
        &'a self,
        control: Guard<'a>,
        reduction: Option<Reduction>,
        fields: [Option<Fields>; 2],
    ) -> Result<Guard<'a>> {
        let (slot, verb, _timer) =
            (self.slot, verb(reduction.is_some()), Timer::of(Phase::Waiting));
        let label =
            |messages: &Messages| Label { verb, peer: messages.halos.awaited(slot), tag: None };
        let attend = |Messages { halos, outbox, activity, .. }: &mut Messages| {
            // SAFETY: `note` has checked the fields, which are borrowed until the call returns.
            unsafe { halos.attend(slot, fields, &outbox.comm, activity) }
                .map(|is_over| is_over.then_some(()))
                .transpose()
        };
        let (control, outcome) =
            message_wait::until_with(self.world.member(), control, [false, true], label, attend);
        outcome.flatten().map(|()| control)
    }

    #[inline]
    unsafe fn write_back(&mut self, reduction: Option<Reduction>) -> Result<()> {
        // SAFETY: the callers' fields can be written, and have been checked.
        unsafe {
            self.arguments.copies.iter_mut().for_each(|copy| copy.write_back());
            self.mirror()
                .map_or(Ok(()), |mirror| mirror.upload(&self.arguments.on_device, reduction))
        }
    }
}

impl Drop for Halo {
    fn drop(&mut self) {
        let member = self.world.member();
        if !member.job.origin.is_inherited() {
            member.link.control().messages.halos.remove(self.slot);
            if let Some(mirror) = self.mirror.take() {
                // Freeing on a GPU waits for all its work.
                member.job.cleanup.in_background(move || drop(mirror));
            }
        }
    }
}
