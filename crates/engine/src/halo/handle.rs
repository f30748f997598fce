//! A halo, and its exchanges.
//!
//! Only neighbours take part in an exchange, so the ranks can't all stop at one point. Any error therefore ends the
//! communicator, and spreads with its close notice.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use allcomm_device::driver::RawStream;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Datatype, Error, Layout, Op, Reduction, Result};

use super::cells::Edge;
use super::decomposition::Decomposition;
use super::exchanges::{Exchanges, verb};
use super::gpu::exchange::{DeviceHalo, Exchange, Part};
use super::lane::Header;
use super::neighbours::Fields;
use crate::backend::device::backlog::{allow_foreign, capture_of};
use crate::engine::communicator::Communicator;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective, Mode};
use crate::model::outcome::Severity;
use crate::model::outcome::{Outcome, Stop};
use crate::model::packing::Packings;

/// Which cells of a field are its rank's own.
pub(super) enum Interior {
    /// Those inside a border of these widths.
    Block(Arc<Decomposition>, Box<[usize]>),
    First(usize),
}

/// One rank's plan of the cells that it shares with its neighbours.
pub struct Halo {
    pub(super) world: Arc<Communicator>,
    /// The number of the call that made it.
    pub(super) id: u32,
    pub(super) element: Datatype,
    pub(super) field: Layout,
    pub(super) owned: Interior,
    lanes: Arc<Exchanges>,
    /// The exchange that has been started, and not finished.
    started: Option<(Header, Option<Reduction>)>,
    arguments: FieldLists,
    on_device: DeviceHalo,
}

/// The fields of the call in progress. The lists are kept so that none allocates.
#[derive(Default)]
struct FieldLists {
    /// The fields, or their copies where they need one.
    addresses: Vec<*mut u8>,
    /// Theirs, if they are on a GPU.
    streams: Vec<RawStream>,
    copies: Vec<Packings>,
}

// SAFETY: the addresses are used only during the call that notes them.
unsafe impl Send for FieldLists {}

impl Halo {
    pub(super) fn new(
        world: Arc<Communicator>,
        id: u32,
        element: Datatype,
        field: Layout,
        owned: Interior,
        edges: Arc<[Edge]>,
    ) -> Result<Self> {
        let lanes = Arc::new(Exchanges::new(world.member.clone(), edges, element.size())?);
        let arguments = FieldLists { addresses: Vec::with_capacity(1), ..FieldLists::default() };
        let on_device = DeviceHalo::new(lanes.clone(), element);
        Ok(Self { world, id, element, field, owned, lanes, started: None, arguments, on_device })
    }

    /// That of its cells.
    pub fn element(&self) -> Datatype {
        self.element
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
        // SAFETY: the caller's promise.
        self.call(op.is_some(), |halo| unsafe {
            let (header, reduction) = halo.prepare(fields, op, true)?;
            if header.is_on_gpu() {
                return halo.run_on_device((header, reduction), Part::Whole, Mode::Blocking);
            }
            halo.lanes.exchange(header, Fields::Whole(&halo.arguments.addresses), reduction)?;
            halo.arguments.copies.iter_mut().for_each(|copy| copy.write_back());
            Ok(())
        })
    }

    /// An [`exchange`](Self::exchange) of device fields that returns with its work in their streams. If they
    /// `are_foreign`, a graph can't keep them.
    ///
    /// # Safety
    /// As for that, until the streams have got past the work, and for as long as a graph that captures it is launched.
    pub unsafe fn enqueue<'a>(
        &mut self,
        fields: impl Iterator<Item = Raw<'a>>,
        op: Option<Op>,
        are_foreign: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(op.is_some(), |halo| unsafe {
            let (header, reduction) = halo.prepare(fields, op, true)?;
            let Some(&stream) = halo.arguments.streams.last() else {
                return Err(halo.invalid("passed no field on a GPU".into()).into());
            };
            are_foreign
                .then(|| allow_foreign(halo.world.member().placement.device()?, stream))
                .transpose()?;
            halo.run_on_device((header, reduction), Part::Whole, Mode::Enqueued)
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
            match header.is_on_gpu() {
                true => halo.run_on_device((header, reduction), Part::Start, Mode::Blocking)?,
                false => halo.lanes.start(header, Fields::Whole(&halo.arguments.addresses))?,
            }
            halo.started = Some((header, reduction));
            if header.folds() {
                halo.world.member().accumulations.fetch_add(1, Relaxed);
            }
            Ok(())
        })
    }

    /// Ends the exchange that was last [started](Self::start), into as many `fields`.
    ///
    /// # Safety
    /// As for [`exchange`](Self::exchange).
    pub unsafe fn finish<'a>(&mut self, fields: impl Iterator<Item = Raw<'a>>) -> Result<()> {
        let Some((header, reduction)) = self.take_started() else {
            return Err(Error::invalid("no exchange has been started on this halo"));
        };
        // SAFETY: the caller's promise, and their number is checked.
        self.call(reduction.is_some(), |halo| unsafe {
            let count = halo.note(fields, true)?;
            let started = header.fields;
            if count != started {
                let what = format!("started with {started} field(s), but finishes with {count}");
                return Err(halo.invalid(what).into());
            }
            match (header.is_on_gpu(), halo.arguments.streams.is_empty()) {
                (true, false) => {
                    return halo.run_on_device((header, reduction), Part::Finish, Mode::Blocking);
                }
                (false, true) => {
                    halo.lanes.finish(Fields::Whole(&halo.arguments.addresses), reduction)?;
                }
                _ => {
                    return Err(halo
                        .invalid("started and finishes in different kinds of memory".into())
                        .into());
                }
            }
            halo.arguments.copies.iter_mut().for_each(|copy| copy.write_back());
            Ok(())
        })
    }

    /// Gives up the exchange that was last [started](Self::start), if it is unfinished. The neighbours still get their
    /// cells. What they have sent for an accumulation is lost, which will fail the job.
    #[inline]
    pub fn abandon(&mut self) {
        if self.take_started().is_some_and(|(header, _)| header.folds()) {
            self.world.member().lose_accumulation();
        }
    }

    #[inline]
    fn take_started(&mut self) -> Option<(Header, Option<Reduction>)> {
        let (header, reduction) = self.started.take()?;
        if header.folds() {
            self.world.member().accumulations.fetch_sub(1, Relaxed);
        }
        Some((header, reduction))
    }

    #[inline]
    fn call(&mut self, folds: bool, body: impl FnOnce(&mut Self) -> Outcome<()>) -> Result<()> {
        let verb = verb(folds);
        self.world.enter().map_err(|error| error.during(verb))?;
        let _timer = Timer::call(verb, Phase::Copies);
        let allowed = self.world.member().comm().check_thread().map_err(Stop::Broken);
        let outcome = allowed.and_then(|()| body(self));
        self.arguments.copies.clear();
        outcome.map_err(|stop| self.explain(verb, stop))
    }

    /// Only what the route can't do is refused, and that is the same on all ranks.
    #[cold]
    fn explain(&self, verb: &'static str, stop: Stop) -> Error {
        if let Stop::Broken(error) = &stop {
            self.lanes.give_up(error);
        }
        let (Stop::Refused(error) | Stop::Broken(error)) = stop;
        self.world.member().present(error.during(verb), Severity::Broken)
    }

    #[cold]
    pub(super) fn invalid(&self, what: String) -> Error {
        Error::invalid(format!("rank {} {what}", self.world.rank())).blaming([self.world.rank()])
    }

    /// Fails unless `raw` is flat and as long as `layout`, or has its shape and order.
    #[inline]
    pub(super) fn check(&self, name: &str, raw: &Raw, layout: &Layout) -> Result<()> {
        if raw.is_order_guessed && raw.shape != layout.shape() {
            raw.expect_known_order()?;
        }
        let is_shaped = raw.shape.len() > 1 && layout.shape().len() > 1;
        if raw.len == layout.len()
            && (!is_shaped
                || raw.shape == layout.shape()
                    && (raw.order == layout.order() || !raw.order_matters()))
        {
            return Ok(());
        }
        let shape = layout.shape();
        let order = layout.order();
        let len = layout.len();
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

    /// Checks the `fields`, and copies those that need it. Returns their number.
    #[inline]
    unsafe fn note<'a>(
        &mut self,
        fields: impl Iterator<Item = Raw<'a>>,
        are_written: bool,
    ) -> Result<u16> {
        self.arguments.addresses.clear();
        self.arguments.streams.clear();
        for mut raw in fields {
            self.check("field", &raw, &self.field)?;
            if Packings::are_needed(&self.element, &raw, are_written) {
                let (src, dst) =
                    if are_written { (None, Some(&mut raw)) } else { (Some(&mut raw), None) };
                // SAFETY: the callers' promise.
                self.arguments.copies.push(unsafe { Packings::new(&self.element, src, dst) });
            }
            match raw.place {
                Place::Host => {}
                Place::Device { ordinal, stream } => {
                    self.world.member().placement.device_at(ordinal)?;
                    self.arguments.streams.push(stream);
                }
                other => return Err(other.unusable()),
            }
            self.arguments.addresses.push(raw.address);
        }
        let count = self.arguments.addresses.len();
        if ![0, count].contains(&self.arguments.streams.len()) {
            return Err(self.invalid("passed fields on the host and on the GPU in one call".into()));
        }
        u16::try_from(count)
            .map_err(|_| self.invalid(format!("passed more than {} fields", u16::MAX)))
    }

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
        let reduction = op.map(|op| self.element.reduction(op)).transpose()?;
        if self.started.is_some() {
            return Err(self.invalid(
                "began an exchange before it had finished the last one that it started on this halo; finish \
                 that first, or start the fields together"
                    .into(),
            ));
        }
        // SAFETY: the callers' promise.
        let header = Header::new(self.id, unsafe { self.note(fields, are_written) }?, op);
        Ok((
            if self.arguments.streams.is_empty() { header } else { header.on_gpu(false) },
            reduction,
        ))
    }

    /// It takes its place among the communicator's collectives, whose route it shares. The first sets that up.
    unsafe fn run_on_device(
        &mut self,
        (header, reduction): (Header, Option<Reduction>),
        part: Part,
        mode: Mode,
    ) -> Outcome<()> {
        let mut engine = self.world.engine()?;
        let FieldLists { addresses, streams, .. } = &self.arguments;
        engine.expect_working()?;
        // SAFETY: the fields keep their streams alive.
        let capture = unsafe { capture_of(self.world.member(), streams, mode) }?;
        let header = header.on_gpu(capture.is_some());
        if engine.devices().is_none_or(|(_, devices)| !devices.has_halos) {
            // A neighbour whose fields are on the host would never join the collective.
            self.lanes.greet(header)?;
            let call = Call::bare(Collective::FirstExchange);
            engine.perform(&call, |engine| {
                engine.agree(&call, Ok(()), &"")?;
                engine.set_up_host()?;
                engine.set_up_devices()?;
                let (team, devices) = engine.devices().expect("they were just set up");
                devices.set_up_halos(team)
            })?;
        }
        let (team, devices) = engine.devices().expect("they have been set up");
        let exchange =
            Exchange { header, reduction, part, mode, fields: addresses, streams, capture };
        // SAFETY: the callers' promise, and the fields have been checked.
        unsafe { self.on_device.run(team, devices, exchange) }
    }
}

impl Drop for Halo {
    fn drop(&mut self) {
        self.abandon();
    }
}
