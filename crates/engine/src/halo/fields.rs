//! Gathering a field's owned cells to one rank, and scattering them back.

use allcomm_types::{Error, Layout, Order, Result, zeroed_vec};

use super::cells::Cells;
use super::handle::{Halo, Interior};
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective};
use crate::model::describe::Arguments;
use crate::model::parts::Parts;

/// Room on the host for elements of any type.
struct Scratch(Vec<u64>, usize);

impl Scratch {
    fn new(len: usize, size: usize) -> Result<Self> {
        Ok(Self(zeroed_vec(len.saturating_mul(size).div_ceil(8))?, len))
    }

    fn raw(&mut self) -> Raw<'static> {
        Raw::flat(self.0.as_mut_ptr(), self.1, Place::Host)
    }
}

/// An array, and the cells of it that travel: those of each rank in turn.
struct Transit<'a> {
    raw: Raw<'a>,
    parts: Vec<Cells>,
    /// Unless it is in one piece on the host, and takes any bits.
    copy: Option<Scratch>,
    packed: Scratch,
}

impl Halo {
    /// Copies each rank's owned cells of `field` to their places in the root's `whole`.
    ///
    /// # Safety
    /// Both are aligned, as described and of the halo's element type. Nothing else uses `whole`, which can be
    /// written, or writes `field`.
    pub unsafe fn gather(&self, field: Raw, whole: Raw, root: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.redistribute(Collective::GatherField, field, whole, root) }
    }

    /// The reverse of [`gather`](Self::gather).
    ///
    /// # Safety
    /// As for that, with `field` as the one that is written.
    pub unsafe fn scatter(&self, whole: Raw, field: Raw, root: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.redistribute(Collective::ScatterField, field, whole, root) }
    }

    unsafe fn redistribute(
        &self,
        collective: Collective,
        field: Raw,
        whole: Raw,
        root: usize,
    ) -> Result<()> {
        let world = &self.world;
        let element = self.element;
        let size = self.element.size();
        let own = match &self.owned {
            Interior::First(count) => Cells::consecutive(size, 0..*count),
            Interior::Block(_, widths) => {
                let shape = self.field.shape();
                let order = self.field.order();
                let inside = shape.iter().zip(widths).map(|(extent, &width)| width..extent - width);
                Cells::block(size, (shape, order), &Vec::from_iter(inside))
            }
        };
        let call = Call {
            element: Some(element),
            root: Some(root as u32),
            digest: self.id,
            ..Call::bare(collective)
        };
        let (mut sides, counts) = world.perform(&call, |engine| {
            let is_rank = (root < world.size()).then_some(()).ok_or_else(|| {
                Error::invalid(format!("root {root} is not one of the {} ranks", world.size()))
            });
            engine.agree(&call, is_rank, &format_args!("halo=that from call {}", self.id))?;
            let counts = engine.team().all_gather(own.len())?;
            // SAFETY: the caller's promise.
            let sides = || unsafe {
                let whole =
                    (world.rank() == root).then(|| self.whole(whole, &counts)).transpose()?;
                Ok([Some(self.side("field", field, &self.field, vec![own])?), whole])
            };
            Ok((engine.team().confirm(sides())?, counts))
        })?;
        let mut parts = [None, Some(Parts::packed(&counts))];
        let gathers = collective == Collective::GatherField;
        if !gathers {
            sides.reverse();
            parts.reverse();
        }
        let [src, dst] = sides.each_mut().map(|side| {
            side.as_mut().map_or(Raw::flat(&0u64, 0, Place::Host), |side| side.packed.raw())
        });
        let collective =
            if gathers { Collective::GatherVarying } else { Collective::ScatterVarying };
        // SAFETY: the caller's promise, and the sides have been checked.
        unsafe {
            sides[0].iter_mut().for_each(|side| side.copy_parts::<true>(size));
            world.varying(
                Arguments { collective, element, op: None, root: Some(root), src: Some(src), dst },
                parts,
            )?;
            let Some(side) = &mut sides[1] else { return Ok(()) };
            side.copy_parts::<false>(size);
            side.copy.as_mut().map_or(Ok(()), |copy| {
                world.copy(element, [copy.raw(), side.raw], 0..side.raw.len, 0)
            })
        }
    }

    unsafe fn whole<'a>(&self, raw: Raw<'a>, counts: &[usize]) -> Result<Transit<'a>> {
        let size = self.element.size();
        let (layout, parts) = match &self.owned {
            Interior::First(_) => {
                let total =
                    counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
                (
                    Layout::new([total], Order::C),
                    vec![Cells::consecutive(size, 0..total.min(raw.len))],
                )
            }
            Interior::Block(grid, _) => {
                let layout = Layout::new(
                    Vec::from_iter(grid.axes().iter().map(|axis| axis.cells)),
                    grid.order(),
                );
                layout.bytes(self.element)?;
                let block = |rank| {
                    Cells::block(
                        size,
                        (layout.shape(), grid.order()),
                        &Vec::from_iter(grid.owned(rank)),
                    )
                };
                let parts = (0..counts.len()).map(block).collect();
                (layout, parts)
            }
        };
        // SAFETY: the caller's array can be read.
        unsafe { self.side("whole", raw, &layout, parts) }
    }

    unsafe fn side<'a>(
        &self,
        name: &str,
        raw: Raw<'a>,
        layout: &Layout,
        parts: Vec<Cells>,
    ) -> Result<Transit<'a>> {
        self.check(name, &raw, layout)?;
        // The check lets a guess pass only where it is the layout's own order.
        let raw = Raw { is_order_guessed: false, ..raw };
        let mut copy = (raw.place != Place::Host || self.element.is_restricted())
            .then(|| Scratch::new(raw.len, self.element.size()))
            .transpose()?;
        if let Some(copy) = &mut copy {
            // SAFETY: the caller's array can be read, and the copy is as long.
            unsafe { self.world.copy(self.element, [raw, copy.raw()], 0..raw.len, 0) }?;
        }
        let packed = Scratch::new(parts.iter().map(Cells::len).sum(), self.element.size())?;
        Ok(Transit { raw, parts, copy, packed })
    }
}

impl Transit<'_> {
    /// # Safety
    /// Unless it `PACKS`, the array can be written.
    unsafe fn copy_parts<const PACKS: bool>(&mut self, size: usize) {
        let array = [self.copy.as_mut().map_or(self.raw.address, |copy| copy.raw().address)];
        self.parts.iter().fold(self.packed.raw().address, |packed, cells| {
            // SAFETY: the caller's promise, the array has been checked, and there is room for all parts.
            unsafe { cells.copy::<PACKS>(&array, 0..cells.len(), packed) };
            packed.wrapping_add(cells.len() * size)
        });
    }
}
