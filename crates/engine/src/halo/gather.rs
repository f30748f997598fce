//! Gathering a field's owned cells into one rank's *whole* array, which has no ghosts, and scattering them back.
//!
//! The cells are packed on the host, go through one varying gather or scatter, and are unpacked.

use allcomm_types::{Error, Layout, Order, Result, zeroed_vec};

use super::cells::Cells;
use super::handle::{Halo, Interior};
use crate::model::buffer::{Place, Raw};
use crate::model::call::Call;
use crate::model::collective::Collective;
use crate::model::describe::Arguments;
use crate::model::parts::{Cuts, Parts};

/// A zeroed array on the host, of cells of any type.
struct HostCells {
    words: Vec<u64>,
    len: usize,
}

impl HostCells {
    fn new(len: usize, cell_size: usize) -> Result<Self> {
        let words = len.saturating_mul(cell_size).div_ceil(size_of::<u64>());
        Ok(Self { words: zeroed_vec(words)?, len })
    }

    fn raw(&mut self) -> Raw<'static> {
        Raw::flat(self.words.as_mut_ptr(), self.len, Place::Host)
    }
}

/// One of the caller's arrays, ready for its cells to be packed or unpacked.
struct Operand<'a> {
    array: Raw<'a>,
    /// A copy of the array, unless that is in one piece on the host, and its type takes all bit patterns.
    copy: Option<HostCells>,
    /// The cells that travel: a field's owned ones, or in the whole array those of each rank in turn.
    lists: Vec<Cells>,
    packed: HostCells,
}

impl Operand<'_> {
    /// The address of the array's cells on the host.
    fn on_host(&mut self) -> *mut u8 {
        match &mut self.copy {
            Some(copy) => copy.raw().address,
            None => self.array.address,
        }
    }
}

/// The checked arguments of a gather or a scatter.
struct Operands<'a> {
    field: Operand<'a>,
    /// The whole array, on the root alone.
    whole: Option<Operand<'a>>,
    /// The number of cells that each rank owns.
    counts: Vec<usize>,
}

/// The packed cells of the `whole` array, or an empty buffer on a rank that has none.
fn packed_whole(whole: &mut Option<Operand>) -> Raw<'static> {
    match whole {
        Some(whole) => whole.packed.raw(),
        None => Raw::flat(&0u64, 0, Place::Host),
    }
}

impl Halo {
    /// Copies each rank's owned cells of `field` to their places in the root's `whole`.
    ///
    /// # Safety
    /// Both are aligned, as described and of the halo's element type. Nothing else uses `whole`, which can be
    /// written, or writes `field`.
    pub unsafe fn gather(&self, field: Raw, whole: Raw, root: usize) -> Result<()> {
        // SAFETY: the caller lends both arrays, which are as described.
        let Operands { mut field, mut whole, counts } =
            unsafe { self.operands(Collective::GatherField, field, whole, root) }?;
        // SAFETY: the caller still lends the field to read.
        unsafe { self.pack(&mut field) };
        let arguments = Arguments {
            collective: Collective::GatherVarying,
            element: self.element,
            op: None,
            root: Some(root),
            src: Some(field.packed.raw()),
            dst: packed_whole(&mut whole),
        };
        let cuts = Cuts { source: None, destination: Some(Parts::packed(&counts)) };
        // SAFETY: both buffers are our own packed cells, which outlive the call.
        unsafe { self.world.collective_varying(arguments, cuts) }?;
        match &mut whole {
            // SAFETY: the caller lets us write the whole array.
            Some(whole) => unsafe { self.unpack(whole) },
            None => Ok(()),
        }
    }

    /// The reverse of [`gather`](Self::gather).
    ///
    /// # Safety
    /// Both are aligned, as described and of the halo's element type. Nothing else uses `field`, which can be
    /// written, or writes `whole`.
    pub unsafe fn scatter(&self, whole: Raw, field: Raw, root: usize) -> Result<()> {
        // SAFETY: the caller lends both arrays, which are as described.
        let Operands { mut field, mut whole, counts } =
            unsafe { self.operands(Collective::ScatterField, field, whole, root) }?;
        if let Some(whole) = &mut whole {
            // SAFETY: the caller still lends the whole array to read.
            unsafe { self.pack(whole) };
        }
        let arguments = Arguments {
            collective: Collective::ScatterVarying,
            element: self.element,
            op: None,
            root: Some(root),
            src: Some(packed_whole(&mut whole)),
            dst: field.packed.raw(),
        };
        let cuts = Cuts { source: Some(Parts::packed(&counts)), destination: None };
        // SAFETY: both buffers are our own packed cells, which outlive the call.
        unsafe { self.world.collective_varying(arguments, cuts) }?;
        // SAFETY: the caller lets us write the field.
        unsafe { self.unpack(&mut field) }
    }

    /// Has all ranks check the arguments of the `collective`. If that fails on any rank, it fails on all.
    ///
    /// # Safety
    /// The `field`, and on the root the `whole`, are aligned, as described and of the halo's type, and can be read.
    unsafe fn operands<'a>(
        &self,
        collective: Collective,
        field: Raw<'a>,
        whole: Raw<'a>,
        root: usize,
    ) -> Result<Operands<'a>> {
        let size = self.world.size();
        let call = Call {
            element: Some(self.element),
            root: Some(root as u32),
            digest: self.id,
            ..Call::bare(collective)
        };
        let root_check = if root < size {
            Ok(())
        } else {
            Err(Error::invalid(format!("root {root} is not one of the {size} ranks")))
        };
        let owned = self.owned_cells();
        self.world.perform(&call, |engine| {
            engine.agree(&call, root_check, &format_args!("halo=that from call {}", self.id))?;
            let counts = engine.team().all_gather(owned.len())?;
            let prepare = || {
                let mut on_root = None;
                if self.world.rank() == root {
                    // SAFETY: the caller lends the root's whole array to read.
                    on_root = Some(unsafe { self.whole_operand(whole, &counts) }?);
                }
                // SAFETY: the caller lends the field to read, and the owned cells lie in the halo's layout.
                let field = unsafe { self.operand("field", field, &self.layout, vec![owned]) }?;
                Ok(Operands { field, whole: on_root, counts })
            };
            engine.team().all_ok(prepare())
        })
    }

    fn owned_cells(&self) -> Cells {
        let ranges = self.interior.ranges(&self.layout);
        Cells::block(self.element.size(), self.layout.shape(), self.layout.order(), &ranges)
    }

    /// Checks the root's whole `array`, given the `counts` of cells that the ranks own.
    ///
    /// # Safety
    /// The array is aligned, as described and of the halo's type, and can be read.
    unsafe fn whole_operand<'a>(&self, array: Raw<'a>, counts: &[usize]) -> Result<Operand<'a>> {
        let cell_size = self.element.size();
        let mut lists = Vec::new();
        let layout = match &self.interior {
            Interior::First(_) => {
                let total = counts.iter().copied().fold(0, usize::saturating_add);
                // An array of another length is refused below, and until then the shorter one can't overflow.
                lists.push(Cells::consecutive(cell_size, 0..total.min(array.len)));
                Layout::new([total], Order::C)
            }
            Interior::Block { grid, .. } => {
                let shape = Vec::from_iter(grid.axes().iter().map(|axis| axis.cells));
                let layout = Layout::new(shape, grid.order());
                layout.bytes(self.element)?;
                for rank in 0..counts.len() {
                    let block = Vec::from_iter(grid.owned(rank));
                    lists.push(Cells::block(cell_size, layout.shape(), grid.order(), &block));
                }
                layout
            }
        };
        // SAFETY: the caller lends the array to read, and the lists lie in this layout.
        unsafe { self.operand("whole", array, &layout, lists) }
    }

    /// Checks an `array` against its `layout`, and makes the memory that its `lists` of cells need.
    ///
    /// # Safety
    /// The array is aligned, as described and of the halo's type, and can be read. The lists lie in the layout.
    unsafe fn operand<'a>(
        &self,
        name: &str,
        array: Raw<'a>,
        layout: &Layout,
        lists: Vec<Cells>,
    ) -> Result<Operand<'a>> {
        self.check_layout(name, &array, layout)?;
        // The check lets a guess pass only where it is the layout's own order.
        let array = Raw { is_order_guessed: false, ..array };
        let mut copy = None;
        if array.place != Place::Host || self.element.is_restricted() {
            let copy = copy.insert(HostCells::new(array.len, self.element.size())?);
            // SAFETY: the caller lends the array to read, and the copy is ours and as long.
            unsafe { self.world.copy_range(self.element, array, 0..array.len, copy.raw(), 0) }?;
        }
        let packed = HostCells::new(lists.iter().map(Cells::len).sum(), self.element.size())?;
        Ok(Operand { array, copy, lists, packed })
    }

    /// Packs the cells of an `operand` that travel.
    ///
    /// # Safety
    /// Its array can still be read.
    unsafe fn pack(&self, operand: &mut Operand) {
        let array = [operand.on_host()];
        let mut packed = operand.packed.raw().address;
        for cells in &operand.lists {
            // SAFETY: the caller lends the array, the check has shown that it has these cells, and all lists have room.
            unsafe { cells.pack(&array, 0..cells.len(), packed) };
            packed = packed.wrapping_add(cells.len() * self.element.size());
        }
    }

    /// Writes the packed cells of an `operand` to its array.
    ///
    /// # Safety
    /// That array can be written, and nothing else uses it.
    unsafe fn unpack(&self, operand: &mut Operand) -> Result<()> {
        let array = [operand.on_host()];
        let mut packed = operand.packed.raw().address;
        for cells in &operand.lists {
            // SAFETY: the caller lets us write the array, which the check has shown to have these cells, and all are packed.
            unsafe { cells.unpack(&array, 0..cells.len(), packed) };
            packed = packed.wrapping_add(cells.len() * self.element.size());
        }
        let Some(copy) = &mut operand.copy else { return Ok(()) };
        let array = operand.array;
        // SAFETY: the caller lets us write the array, and the copy is ours and as long.
        unsafe { self.world.copy_range(self.element, copy.raw(), 0..array.len, array, 0) }
    }
}
