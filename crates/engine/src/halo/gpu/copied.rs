//! Short exchanges between processes that share a GPU, with no kernel.
//!
//! Such processes take turns on the compute engine, at about 140 us a turn, and an exchange by kernels takes several turns.
//! Copy engines take none. So the cells are copied down, go through the host's lanes, and are copied up.
//!
//! The host has to wait for those copies, so an enqueued exchange can't go that way, and its neighbour may be making the
//! blocking form. Each rank therefore says in its greeting whether it *offers* to copy. An edge is copied if both its ends
//! do, and the others take the outboxes.

use std::iter::zip;
use std::sync::Arc;

use allcomm_device::Pinned;
use allcomm_device::driver::{Direction, RowsOnHost};
use allcomm_types::Result;

use super::copy_plan::{CopyPlan, RowCopy};
use super::work::{ExchangePart, GpuExchange};
use crate::backend::device::Pairs;
use crate::halo::edge::{CellKind, Edge};
use crate::halo::exchanges::Exchanges;
use crate::halo::fields::HostFields;
use crate::sys::cleanup::FreedInBackground;

/// The most nanoseconds that a rank offers to spend on copies. It is two turns, and kernels take more than that.
const MOST_TIME: usize = 280_000;

/// Which of a halo's edges are copied, and what that needs.
pub(super) struct Copying {
    /// The halo's own exchanges, which have all its edges and carry its greetings.
    halo: Arc<Exchanges>,
    cell_size: usize,
    /// The neighbours whose edges the latest exchange copies, in order.
    neighbours: Vec<usize>,
    /// The copies of all edges, once they have been planned.
    all: Option<CopiedEdges>,
    /// The copies for the last exchange in which only some neighbours offered.
    some: Option<CopiedEdges>,
}

impl Copying {
    pub fn new(halo: Arc<Exchanges>, cell_size: usize) -> Self {
        Self { halo, cell_size, neighbours: Vec::new(), all: None, some: None }
    }

    /// Whether copies are the quicker way for so many `fields`.
    pub fn is_quicker(&mut self, fields: usize) -> Result<bool> {
        let is_short = |time: usize| time.saturating_mul(fields) <= MOST_TIME;
        if let Some(all) = &self.all {
            return Ok(is_short(all.plan.time));
        }
        let edges = self.halo.edges.iter();
        if self.cell_size == 0 || !is_short(CopyPlan::time_on_host(edges.clone(), self.cell_size)) {
            return Ok(false);
        }
        let all = CopiedEdges::new(&self.halo, &Vec::from_iter(edges), self.cell_size)?;
        Ok(is_short(self.all.insert(all).plan.time))
    }

    /// Takes note of the greeting that has just ended, in which this rank `has_offered` or not. It may offer only if copies
    /// are [quicker](Self::is_quicker).
    pub fn note_greeting(&mut self, has_offered: bool) {
        self.neighbours.clear();
        if has_offered {
            self.halo.list_offering_neighbours(&mut self.neighbours);
        }
    }

    /// The neighbours whose edges the present exchange copies.
    pub fn neighbours(&self) -> &[usize] {
        &self.neighbours
    }

    /// Makes a part of the present exchange along those edges, and waits for its copies.
    ///
    /// # Safety
    /// The fields have the halo's cells, are as many as the header says, and are used by nothing else. Their streams are live.
    pub unsafe fn run(&mut self, pairs: &Pairs, exchange: &GpuExchange) -> Result<()> {
        if self.neighbours.is_empty() {
            return Ok(());
        }
        let edges = self.copied_edges()?;
        // SAFETY: the caller lends fields that have the cells of all edges, and keeps their streams live.
        unsafe { edges.run(pairs, exchange) }
    }

    fn copied_edges(&mut self) -> Result<&mut CopiedEdges> {
        if self.neighbours.len() == self.halo.edges.len() {
            return Ok(self.all.as_mut().expect("a rank plans before it offers"));
        }
        let is_planned =
            |some: &CopiedEdges| some.plan.edges.iter().map(|edge| &edge.peer).eq(&self.neighbours);
        let some = match self.some.take().filter(is_planned) {
            Some(some) => some,
            None => {
                let edges =
                    self.halo.edges.iter().filter(|edge| self.neighbours.contains(&edge.peer));
                CopiedEdges::new(&self.halo, &Vec::from_iter(edges), self.cell_size)?
            }
        };
        Ok(self.some.insert(some))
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
    fn new(halo: &Exchanges, edges: &[&Edge], cell_size: usize) -> Result<Self> {
        let plan = CopyPlan::new(edges, cell_size);
        let on_host = Exchanges::new(halo.member.clone(), plan.edges.clone(), cell_size)?;
        Ok(Self { plan, on_host, memory: None, staged: Vec::new() })
    }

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

    /// # Safety
    /// The fields have the cells that the plan was made for, are as many as the header says, and are used by nothing else.
    /// Their streams are live.
    unsafe fn run(&mut self, pairs: &Pairs, exchange: &GpuExchange) -> Result<()> {
        let GpuExchange { header, part, fields, .. } = *exchange;
        self.make_room(pairs, fields.len())?;
        let staged = HostFields::Whole(&self.staged[..fields.len()]);
        // The communicator's earlier calls come first, whichever streams they are in.
        pairs.wait()?;
        // SAFETY: the caller lends the fields and their streams. There is a staged field for each, which has the cells of
        // the plan's edges, and no copy of it is under way while the host uses it.
        unsafe {
            if part != ExchangePart::Finish {
                self.copy(pairs, exchange, CellKind::Owned)?;
            }
            match part {
                ExchangePart::Start => return self.on_host.start(header, staged),
                ExchangePart::Whole => self.on_host.exchange(header, staged, None)?,
                ExchangePart::Finish => self.on_host.finish(staged, None)?,
            }
            self.copy(pairs, exchange, CellKind::Ghosts)
        }
    }

    /// Copies the owned cells down or the ghosts up, each field's in its own stream. Even after an error no copy is left.
    ///
    /// # Safety
    /// The fields have the cells that the plan was made for, there is a staged field for each, and nothing else uses
    /// either. Their streams are live.
    unsafe fn copy(&self, pairs: &Pairs, exchange: &GpuExchange, kind: CellKind) -> Result<()> {
        let direction = if kind == CellKind::Owned { Direction::Down } else { Direction::Up };
        let driver = pairs.device().driver();
        let enqueue_all = || {
            for (number, (&field, &stream)) in zip(exchange.fields, exchange.streams).enumerate() {
                for &RowCopy { field_offset, staged_offset, rows } in &self.plan.copies[kind] {
                    let on_device = field.wrapping_add(field_offset);
                    let on_host = self.staged[number].wrapping_add(staged_offset);
                    let (src, dst) = if direction == Direction::Down {
                        (on_device, on_host)
                    } else {
                        (on_host, on_device)
                    };
                    // SAFETY: the plan's rows lie in both fields, which the caller lends until the streams have been drained.
                    unsafe {
                        driver.copy_strided(direction, src, dst, rows, RowsOnHost::Packed, stream)
                    }?;
                }
            }
            Ok(())
        };
        let enqueued = enqueue_all();
        // SAFETY: the caller keeps the streams live.
        enqueued.and(unsafe { pairs.drain(exchange.streams) })
    }
}
