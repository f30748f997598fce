//! Short exchanges between processes that share a GPU, with no kernel.
//!
//! Such processes take turns on the compute engine, at about 140 us a turn, and an exchange by kernels takes several turns.
//! Copy engines take none. So the cells are copied down, go through the host's lanes, and are copied up.
//!
//! The host has to wait for those copies, so an enqueued exchange can't go that way, and its neighbour may be making the
//! blocking form. Each rank therefore says in its greeting whether it *offers* to copy. An edge is copied if both its ends
//! do, and the others take the outboxes.
//! A program seldom changes its form, so a rank whose edges were all copied last time begins its downloads before it greets.
//!
//! An accumulation folds in the order of the edges. The host does that if all of a rank's edges are copied. Otherwise the
//! copied values join the others in the packed memory, and the kernel folds them all.

use std::iter::zip;
use std::sync::Arc;

use allcomm_device::Pinned;
use allcomm_device::driver::{Direction, Rows};
use allcomm_types::Result;

use super::copy_plan::{Arrivals, CopyPlan, RowCopy};
use super::owned_block::OwnedBlock;
use super::work::{ExchangePart, ExchangeWork, GpuExchange};
use crate::backend::device::Pairs;
use crate::halo::edge::{ByKind, Edge};
use crate::halo::exchanges::Exchanges;
use crate::halo::fields::HostFields;
use crate::halo::header::ExchangeHeader;
use crate::sys::cleanup::FreedInBackground;

/// The most nanoseconds that a rank offers to spend on copies. It is two turns, and kernels take more than that.
const MOST_TIME: usize = 280_000;

/// Which of a halo's edges are copied, and what that needs.
pub(super) struct Copying {
    /// The halo's own exchanges, which have all its edges and carry its greetings.
    halo: Arc<Exchanges>,
    cell_size: usize,
    owned: OwnedBlock,
    /// The neighbours whose edges the latest exchange copies, in order.
    neighbours: Vec<usize>,
    /// Whether the downloads of all edges for the present exchange are in its streams already.
    is_downloading: bool,
    /// For each kind of cell that is sent, the nanoseconds that the copies of all edges take for a field, once that is known.
    time: ByKind<Option<usize>>,
    /// Those copies, unless they would take too long even for one field.
    of_all_edges: ByKind<Option<CopiedEdges>>,
    /// The copies of the last exchange in which only some neighbours offered.
    of_some_edges: ByKind<Option<CopiedEdges>>,
}

impl Copying {
    pub fn new(halo: Arc<Exchanges>, cell_size: usize, owned: OwnedBlock) -> Self {
        Self {
            halo,
            cell_size,
            owned,
            neighbours: Vec::new(),
            is_downloading: false,
            time: ByKind::default(),
            of_all_edges: ByKind::default(),
            of_some_edges: ByKind::default(),
        }
    }

    /// Whether copies are the quicker way for an exchange with that `header`.
    pub fn is_quicker(&mut self, header: ExchangeHeader) -> Result<bool> {
        // A plan's rows are those of the halo's own type.
        if header.is_mixed() {
            return Ok(false);
        }
        let is_short = |time: usize| time.saturating_mul(header.fields.into()) <= MOST_TIME;
        if let Some(time) = self.time[header.sent()] {
            return Ok(is_short(time));
        }
        let edges = self.halo.edges.iter();
        if self.cell_size == 0 || !is_short(CopyPlan::time_on_host(edges.clone(), self.cell_size)) {
            return Ok(false);
        }
        let arrivals = if header.accumulates() { Arrivals::Folded } else { Arrivals::Ghosts };
        let plan = CopyPlan::new(&Vec::from_iter(edges), self.cell_size, arrivals, &self.owned)?;
        let time = plan.time;
        if time <= MOST_TIME {
            self.of_all_edges[header.sent()] = Some(self.adopt(plan)?);
        }
        self.time[header.sent()] = Some(time);
        Ok(is_short(time))
    }

    fn adopt(&self, plan: CopyPlan) -> Result<CopiedEdges> {
        let on_host = Exchanges::new(self.halo.member.clone(), plan.edges.clone(), self.cell_size)?;
        // The greeting has counted these cells already.
        let on_host = on_host.uncounted();
        Ok(CopiedEdges { plan, on_host, memory: None, staged: Vec::new() })
    }

    /// Enqueues the downloads of an exchange that this rank is about to offer to copy, if they will probably be needed. They
    /// then run during the greeting. If a neighbour doesn't offer, they are wasted, and end before the exchange's later work
    /// in the same streams.
    ///
    /// # Safety
    /// The `work` is of this halo, and its streams are waited for before its call returns.
    pub unsafe fn download_early(&mut self, pairs: &Pairs, work: &ExchangeWork) -> Result<()> {
        let GpuExchange { header, fields, part, .. } = *work.exchange();
        // The communicator's earlier calls come first, and a neighbour may hold those up until it has been greeted.
        if self.copies_all_edges()
            && pairs.is_idle()
            && let Some(edges) = &self.of_all_edges[header.sent()]
            && edges.staged.len() >= fields.len()
        {
            // SAFETY: the caller's work is of this halo, and there is a staged field for each of its fields. The host uses
            // those only after a wait for the streams.
            unsafe { edges.enqueue(pairs, work, Direction::Down, edges.plan.downloads(part)) }?;
            self.is_downloading = true;
        }
        Ok(())
    }

    fn copies_all_edges(&self) -> bool {
        self.neighbours.len() == self.halo.edges.len()
    }

    /// Takes note of the greeting that has just ended, in which this rank `has_offered` or not. It may offer only if copies
    /// are [quicker](Self::is_quicker).
    pub fn note_greeting(&mut self, has_offered: bool) {
        self.neighbours.clear();
        if has_offered {
            self.halo.list_offering_neighbours(&mut self.neighbours);
        }
        self.is_downloading &= self.copies_all_edges();
    }

    /// The neighbours whose edges the present exchange copies.
    pub fn neighbours(&self) -> &[usize] {
        &self.neighbours
    }

    /// Makes a `part` of the present exchange along those edges, and waits for its copies.
    ///
    /// # Safety
    /// The `work` is of this halo.
    pub unsafe fn run(
        &mut self,
        pairs: &Pairs,
        work: &ExchangeWork,
        part: ExchangePart,
    ) -> Result<()> {
        if self.neighbours.is_empty() {
            return Ok(());
        }
        // The communicator's earlier calls come first, whichever streams they are in.
        pairs.wait()?;
        let is_downloading = std::mem::take(&mut self.is_downloading);
        let edges = self.copied_edges(work.exchange().header)?;
        // SAFETY: the caller's work is of this halo, for whose edges the plan was made. Downloads that were enqueued early
        // had staged fields, and were for this part, since an exchange whose edges are all copied is run in one piece.
        unsafe {
            if is_downloading {
                pairs.drain(work.exchange().streams)?;
            } else {
                edges.download(pairs, work, part)?;
            }
            edges.exchange_and_upload(pairs, work, part)
        }
    }

    fn copied_edges(&mut self, header: ExchangeHeader) -> Result<&mut CopiedEdges> {
        let sent = header.sent();
        if self.copies_all_edges() {
            return Ok(self.of_all_edges[sent].as_mut().expect("a rank plans before it offers"));
        }
        let is_planned = |copied: &CopiedEdges| {
            copied.plan.edges.iter().map(|edge| &edge.peer).eq(&self.neighbours)
        };
        let copied = match self.of_some_edges[sent].take().filter(is_planned) {
            Some(copied) => copied,
            None => {
                let is_copied = |edge: &&Edge| self.neighbours.contains(&edge.peer);
                let edges = Vec::from_iter(self.halo.edges.iter().filter(is_copied));
                let arrivals =
                    if header.accumulates() { Arrivals::Packed } else { Arrivals::Ghosts };
                self.adopt(CopyPlan::new(&edges, self.cell_size, arrivals, &self.owned)?)?
            }
        };
        Ok(self.of_some_edges[sent].insert(copied))
    }
}

/// Some edges of a halo, as a halo of staged fields on the host.
struct CopiedEdges {
    plan: CopyPlan,
    on_host: Exchanges,
    /// The staged fields, one after another.
    memory: Option<Arc<FreedInBackground<Pinned>>>,
    /// The address of each staged field that there is room for.
    staged: Vec<*mut u8>,
}

// SAFETY: the addresses lie in the pinned memory, which any thread may use, and which moves with them.
unsafe impl Send for CopiedEdges {}

impl CopiedEdges {
    fn make_room(&mut self, pairs: &Pairs, fields: usize) -> Result<()> {
        if self.staged.len() < fields {
            let bytes = self.plan.staged_bytes;
            let memory = Pinned::new(pairs.device(), (fields * bytes).max(1))?;
            self.staged =
                (0..fields).map(|field| memory.as_ptr().wrapping_add(field * bytes)).collect();
            let cleanup = &self.on_host.member.job.cleanup;
            self.memory = Some(FreedInBackground::new(memory, pairs.device(), cleanup));
        }
        Ok(())
    }

    /// Brings down the cells that a `part` of an exchange begins with.
    ///
    /// # Safety
    /// The `work` is of the halo that the plan was made for.
    unsafe fn download(
        &mut self,
        pairs: &Pairs,
        work: &ExchangeWork,
        part: ExchangePart,
    ) -> Result<()> {
        self.make_room(pairs, work.exchange().fields.len())?;
        // SAFETY: the caller's work is of the plan's halo, and there is now a staged field for each of its fields.
        unsafe { self.copy(pairs, work, Direction::Down, self.plan.downloads(part)) }
    }

    /// Makes the rest of a `part` of an exchange.
    ///
    /// # Safety
    /// The `work` is of the halo that the plan was made for, and the part's downloads are over.
    unsafe fn exchange_and_upload(
        &self,
        pairs: &Pairs,
        work: &ExchangeWork,
        part: ExchangePart,
    ) -> Result<()> {
        let GpuExchange { header, fields, reduction, .. } = *work.exchange();
        let staged = HostFields::Whole(&self.staged[..fields.len()]);
        let reduction = reduction.filter(|_| self.plan.arrivals == Arrivals::Folded);
        // SAFETY: the work is of the halo that the plan was made for. There is a staged field for each of its fields, which
        // has the cells of the plan's edges, and no copy of it is under way while the host uses it.
        unsafe {
            match part {
                ExchangePart::Start => return self.on_host.start(header, staged),
                ExchangePart::Whole => self.on_host.exchange(header, staged, reduction)?,
                ExchangePart::Finish => self.on_host.finish(header, staged, reduction)?,
            }
            self.copy(pairs, work, Direction::Up, &self.plan.uploads)
        }
    }

    /// Makes some of the plan's `copies` for each field. Even after an error no copy is left.
    ///
    /// # Safety
    /// The `work` is of the halo that the plan was made for. There is a staged field for each of its fields, which nothing
    /// else uses.
    unsafe fn copy(
        &self,
        pairs: &Pairs,
        work: &ExchangeWork,
        direction: Direction,
        copies: &[RowCopy],
    ) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the work and the staged fields, and the streams are drained next.
        let enqueued = unsafe { self.enqueue(pairs, work, direction, copies) };
        // SAFETY: the work was promised live streams.
        enqueued.and(unsafe { pairs.drain(work.exchange().streams) })
    }

    /// Enqueues some of the plan's `copies` for each field, in the field's own stream.
    ///
    /// # Safety
    /// The `work` is of the halo that the plan was made for. There is a staged field for each of its fields, which nothing
    /// else uses until the work's streams have been waited for.
    unsafe fn enqueue(
        &self,
        pairs: &Pairs,
        work: &ExchangeWork,
        direction: Direction,
        copies: &[RowCopy],
    ) -> Result<()> {
        let GpuExchange { fields, streams, .. } = *work.exchange();
        let driver = pairs.device().driver();
        let is_to_packed = direction == Direction::Up && self.plan.arrivals == Arrivals::Packed;
        for (number, (&field, &stream)) in zip(fields, streams).enumerate() {
            for copy in copies {
                let (on_device, rows) = if is_to_packed {
                    place_in_packed(work, copy, number)
                } else {
                    (field.wrapping_add(copy.field_offset), copy.rows)
                };
                let on_host = self.staged[number].wrapping_add(copy.staged_offset);
                let (src, dst) = if direction == Direction::Down {
                    (on_device, on_host)
                } else {
                    (on_host, on_device)
                };
                // SAFETY: the rows lie in the staged field, and in the field or the packed memory. The work keeps those
                // until its streams have been waited for.
                unsafe {
                    driver.copy_strided(direction, src, dst, rows, self.plan.staging, stream)
                }?;
            }
        }
        Ok(())
    }
}

/// Where the rows of an upload of [`Arrivals::Packed`] lie for the field with that `number`. The plan is for a lone field,
/// but a packed cell has all fields side by side.
fn place_in_packed(work: &ExchangeWork, upload: &RowCopy, number: usize) -> (*mut u8, Rows) {
    let fields = work.exchange().fields.len();
    let size = work.packed().room.element_size;
    let first_cell = work.packed().address(upload.field_offset / size, fields);
    let rows = Rows { stride: (fields * size) as isize, ..upload.rows };
    (first_cell.wrapping_add(number * size), rows)
}
