//! What a halo keeps for device fields, and the steps of an exchange on each path.

use std::sync::Arc;

use allcomm_device::Device;
use allcomm_device::driver::Direction;
use allcomm_types::{Datatype, Error, Reduction, Result};

use super::copied::Copying;
use super::outboxes;
use super::owned_block::OwnedBlock;
use super::packed::{Launch, PackedCells, Room};
use super::work::{ExchangePart, ExchangeWork, GpuExchange};
use crate::backend::device::{Devices, Nccl, Outboxes, PairPath, Pairs, Turn};
use crate::halo::exchanges::Exchanges;
use crate::halo::fields::HostFields;
use crate::halo::header::ExchangeHeader;
use crate::model::call::{Call, Mode};
use crate::model::outcome::{Outcome, Stop};
use crate::progress::team::Team;
use crate::sys::cleanup::FreedInBackground;

/// Packed cells, which are freed only once the GPU's work so far is over.
type SharedPackedCells = Arc<FreedInBackground<PackedCells>>;

/// One rank's state of a halo, for device fields.
pub(crate) struct DeviceHalo {
    /// The same halo's exchanges on the host, which carry the greetings, and on some routes the cells.
    on_host: Arc<Exchanges>,
    element: Datatype,
    /// The packed memory for each size of element that has been exchanged. Only mixed exchanges have other sizes than the halo's.
    packed: Vec<SharedPackedCells>,
    /// Graphs have memory of their own, since they may be launched while a started exchange has cells in the other.
    packed_for_graphs: Vec<SharedPackedCells>,
    /// The number of exchanges so far, by which kernels tell graphs apart.
    exchange_count: u32,
    copying: Copying,
}

impl DeviceHalo {
    pub fn new(on_host: Arc<Exchanges>, element: Datatype, owned: OwnedBlock) -> Self {
        let copying = Copying::new(on_host.clone(), element.size(), owned);
        Self {
            on_host,
            element,
            packed: Vec::new(),
            packed_for_graphs: Vec::new(),
            exchange_count: 0,
            copying,
        }
    }

    /// Makes or enqueues an exchange, or a part of one. The communicator's `devices` have been
    /// [set up for halos](Devices::set_up_pairs).
    ///
    /// # Safety
    /// The fields have the edges' cells, are as many as the header says, and stay valid and free of other access until the
    /// work is over. Their streams are live, and part of the exchange's capture if it has one.
    pub unsafe fn run(
        &mut self,
        team: Team,
        devices: &mut Devices,
        exchange: GpuExchange,
    ) -> Outcome<()> {
        if let Some(capture) = &exchange.capture {
            devices.allow_capture()?;
            for &field in exchange.fields {
                capture.keep_memory(field);
            }
        }
        let mut pairs = devices.pairs(team);
        self.expect_element_to_fit(pairs.path, exchange.header).map_err(Stop::Refused)?;
        if self.on_host.edges.is_empty() {
            return Ok(());
        }
        let packed = self.packed_cells(pairs.device(), &exchange)?;
        pairs.await_launch_order()?;
        if let Some(capture) = &exchange.capture {
            capture.keep(packed.clone());
        }
        if exchange.part != ExchangePart::Finish {
            self.exchange_count = self.exchange_count.wrapping_add(1);
        }
        let edges = self.on_host.edges.clone();
        // SAFETY: the caller keeps the fields and their streams. The packed memory is this halo's, with room for the fields,
        // and its exchanges take turns.
        let work = unsafe { ExchangeWork::new(&exchange, &edges, &packed) };
        let outcome = match pairs.path {
            PairPath::Outboxes(outboxes) => self.through_outboxes(&mut pairs, &work, outboxes),
            PairPath::Nccl(nccl) => self.over_nccl(&mut pairs, &work, nccl),
            // Where MPI forbids the proxy's thread, even an enqueued exchange waits.
            PairPath::Host if exchange.mode != Mode::Blocking && team.comm().is_threaded() => {
                self.through_proxy(&mut pairs, &work)
            }
            PairPath::Host => self.through_host(&mut pairs, &work),
        };
        if outcome.is_err() && exchange.mode == Mode::Blocking {
            // SAFETY: the caller keeps the streams live.
            unsafe { pairs.drain_after_failure(exchange.streams) };
        }
        Ok(outcome?)
    }

    /// The bytes of an element in the packed memory, for the exchange with that `header`.
    fn element_size(&self, header: ExchangeHeader) -> usize {
        if header.is_mixed() { header.fields.into() } else { self.element.size() }
    }

    fn expect_element_to_fit(&self, path: PairPath, header: ExchangeHeader) -> Result<()> {
        match path {
            PairPath::Outboxes(outboxes) if self.element_size(header) > outboxes.size() => {
                let element = if header.is_mixed() {
                    "cell of all fields".into()
                } else {
                    self.element.to_string()
                };
                Err(Error::invalid(format!(
                    "ALLCOMM_CHUNK_SIZE leaves {} bytes for each neighbour, less than one {element}",
                    outboxes.size()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Packed memory with room for the fields of `exchange`.
    fn packed_cells(
        &mut self,
        device: &Device,
        exchange: &GpuExchange,
    ) -> Result<SharedPackedCells> {
        let element_size = self.element_size(exchange.header);
        let all_kept =
            if exchange.capture.is_some() { &mut self.packed_for_graphs } else { &mut self.packed };
        let kept = all_kept.iter().find(|packed| packed.room.element_size == element_size);
        let before =
            kept.map_or(Room { element_size, elements: 0, components: 1 }, |kept| kept.room);
        let elements = before.elements.max(exchange.elements_per_cell());
        let components = match exchange.reduction {
            Some(reduction) => element_size / reduction.element().size(),
            None => before.components,
        };
        let room = Room { element_size, elements, components };
        if let Some(packed) = kept
            && room == before
        {
            return Ok(packed.clone());
        }
        let packed = PackedCells::new(device, &self.on_host.edges, room)?;
        let packed = FreedInBackground::new(packed, device, &self.on_host.member.job.cleanup);
        all_kept.retain(|packed| packed.room.element_size != element_size);
        all_kept.push(packed.clone());
        Ok(packed)
    }

    /// The present exchange, as the neighbours' kernels compare it.
    fn call_of(&self, exchange: &GpuExchange) -> Call {
        Call {
            element: Some(self.element),
            op: exchange.reduction.map(Reduction::op),
            ..Call::of_exchange(exchange.header.halo, self.exchange_count, exchange.fields.len())
        }
    }

    /// Makes an exchange on `peer` or `ipc`. Its cells take the `outboxes`, but for those of the edges that are copied.
    fn through_outboxes(
        &mut self,
        pairs: &mut Pairs,
        work: &ExchangeWork,
        outboxes: &Outboxes,
    ) -> Result<()> {
        let exchange = work.exchange();
        let GpuExchange { header, part, mode, .. } = *exchange;
        if part != ExchangePart::Finish {
            let could_copy = outboxes.do_ranks_take_turns() && mode == Mode::Blocking;
            let offers = could_copy && self.copying.is_quicker(header)?;
            if offers {
                // SAFETY: the work was made from this halo's edges. Only a blocking call offers, and that waits for its
                // streams on every path, even after an error.
                unsafe { self.copying.download_early(pairs, work) }?;
            }
            self.on_host.greet(if offers { header.offering_copies() } else { header })?;
            self.copying.note_greeting(offers);
        }
        let has_rest = work.without(self.copying.neighbours()).edges().next().is_some();
        // A start copies first, since that waits for all enqueued work. So does an accumulation, whose kernel folds the
        // copied values too. Ghosts are copied last, over what kernels have left. But the kernels may wait for another
        // neighbour's stream, so the cells are sent before.
        let (copies_before, copies_after) = match part {
            _ if header.accumulates() || !has_rest => (Some(part), None),
            ExchangePart::Start => (Some(part), None),
            ExchangePart::Whole => (Some(ExchangePart::Start), Some(ExchangePart::Finish)),
            ExchangePart::Finish => (None, Some(part)),
        };
        if let Some(part) = copies_before {
            // SAFETY: the work was made from this halo's edges and packed memory.
            unsafe { self.copying.run(pairs, work, part) }?;
        }
        if has_rest {
            let rest = work.without(self.copying.neighbours());
            let call = self.call_of(exchange);
            on_gpus(pairs, &rest, |turn| outboxes::enqueue(&rest, outboxes, turn, &call))?;
        }
        if let Some(part) = copies_after {
            // SAFETY: the work was made from this halo's edges and packed memory.
            unsafe { self.copying.run(pairs, work, part) }?;
        }
        Ok(())
    }

    fn over_nccl(&self, pairs: &mut Pairs, work: &ExchangeWork, nccl: &Nccl) -> Result<()> {
        let GpuExchange { header, part, .. } = *work.exchange();
        if part != ExchangePart::Finish {
            self.on_host.greet(header)?;
        }
        on_gpus(pairs, work, |turn| work.over_nccl(nccl, turn))
    }

    /// Enqueues an exchange through the host, whose part the proxy will do.
    fn through_proxy(&self, pairs: &mut Pairs, work: &ExchangeWork) -> Result<()> {
        let GpuExchange { header, reduction, mode, .. } = *work.exchange();
        work.enqueue(pairs, mode, |turn| {
            download(work, turn)?;
            let deferred = self.on_host.defer();
            let packed = work.packed().clone();
            let task = turn.run_on_proxy(work.neighbours(), move |go_ahead| {
                go_ahead?;
                // SAFETY: the pinned cells have the edges' cells of the header's fields. The task runs after the download, and
                // the upload waits for it.
                unsafe { deferred.exchange(header, host_fields(&packed, header)?, reduction) }
            })?;
            turn.hold_for_task(task)?;
            upload(work, turn)
        })
    }

    /// Makes an exchange through the host, and waits for each step.
    fn through_host(&self, pairs: &mut Pairs, work: &ExchangeWork) -> Result<()> {
        let GpuExchange { header, reduction, part, .. } = *work.exchange();
        if part != ExchangePart::Finish {
            work.enqueue(pairs, Mode::Blocking, |turn| download(work, turn))?;
            pairs.skip_proxy(work.neighbours());
            pairs.wait()?;
        }
        let cells = host_fields(work.packed(), header)?;
        // SAFETY: the pinned cells have the edges' cells of the header's fields. The download is over, and the upload has not
        // been enqueued.
        unsafe {
            match part {
                ExchangePart::Start => return self.on_host.start(header, cells),
                ExchangePart::Whole => self.on_host.exchange(header, cells, reduction)?,
                ExchangePart::Finish => self.on_host.finish(header, cells, reduction)?,
            }
        }
        work.enqueue(pairs, Mode::Blocking, |turn| upload(work, turn))?;
        pairs.wait()
    }
}

/// Makes an exchange whose cells stay on the GPUs, once the neighbours have greeted. `transfer` enqueues their way.
fn on_gpus(
    pairs: &mut Pairs,
    work: &ExchangeWork,
    transfer: impl FnOnce(&mut Turn) -> Result<()>,
) -> Result<()> {
    let GpuExchange { part, mode, .. } = *work.exchange();
    match part {
        ExchangePart::Whole => work.enqueue(pairs, mode, transfer)?,
        ExchangePart::Start => {
            work.enqueue(pairs, Mode::Blocking, |turn| work.pack(Launch::of(turn)))?;
            return pairs.enqueue_aside(transfer);
        }
        ExchangePart::Finish => work.enqueue(pairs, mode, |turn| work.unpack(Launch::of(turn)))?,
    }
    if mode == Mode::Blocking { pairs.wait() } else { Ok(()) }
}

/// The pinned copy of the `packed` cells of the exchange with that `header`, as an exchange on the host takes it.
fn host_fields(packed: &PackedCells, header: ExchangeHeader) -> Result<HostFields<'static>> {
    let size = header.unit(packed.room.element_size);
    Ok(HostFields::Packed { start: packed.host_address()?, size, count: header.fields.into() })
}

/// Enqueues the packing of the cells that this rank sends, and their copy to the host.
fn download(work: &ExchangeWork, turn: &Turn) -> Result<()> {
    let header = work.exchange().header;
    let elements = work.exchange().elements_per_cell();
    let stream = turn.stream();
    work.pack(Launch::of(turn))?;
    // SAFETY: the work's packed memory has room for its fields, and the host reads it only once the copy is over.
    unsafe { work.packed().copy_with_host(Direction::Down, header.sent(), elements, stream) }
}

/// Enqueues the copy of the cells that have come from the host, and their unpacking.
fn upload(work: &ExchangeWork, turn: &Turn) -> Result<()> {
    let header = work.exchange().header;
    let elements = work.exchange().elements_per_cell();
    let stream = turn.stream();
    // SAFETY: the work's packed memory has room for its fields, and the host has written it before the copy runs.
    unsafe { work.packed().copy_with_host(Direction::Up, header.received(), elements, stream) }?;
    work.unpack(Launch::of(turn))
}
