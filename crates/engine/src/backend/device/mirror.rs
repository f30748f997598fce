//! A halo's cells of device fields, packed on the GPU and copied to pinned memory, where the exchange runs.

use std::iter::zip;
use std::ops::Range;

use allcomm_device::driver::{Direction, Fold, Listed, RawStream, Sources};
use allcomm_device::{Allocation, Device, Pinned};
use allcomm_types::{Reduction, Result};

use crate::model::cells::{Edge, GHOSTS, OWNED};

/// Each field has a part of `host` and of `packed`, laid out as [`Edge::packed`] says.
pub(crate) struct Mirror {
    device: Device,
    size: usize,
    /// Where each kind of cell lies in a part.
    kinds: [Range<usize>; 2],
    /// The owned cells, cut so that none comes twice in a range.
    distinct: Vec<Range<usize>>,
    /// Where each packed cell lies in a field.
    indices: Allocation,
    /// Behind each field's part there is as much again, for folds.
    packed: Allocation,
    host: Pinned,
    pub fields: usize,
}

/// A field's address and stream.
pub(crate) type OnDevice = (*mut u8, RawStream);

impl Mirror {
    pub fn new(device: &Device, edges: &[Edge], size: usize, fields: usize) -> Result<Self> {
        let (mut list, mut distinct) = (Vec::new(), Vec::new());
        for cells in edges.iter().map(|edge| &edge.cells[OWNED]) {
            distinct
                .extend(cells.distinct().map(|run| list.len() + run.start..list.len() + run.end));
            cells.list(&mut list);
        }
        let owned = list.len();
        edges.iter().for_each(|edge| edge.cells[GHOSTS].list(&mut list));
        let (bytes, stream) = (list.len() * size * fields, device.new_stream()?);
        let indices = Allocation::new(device, size_of_val(&list[..]))?;
        if !list.is_empty() {
            // SAFETY: both hold the list, and the stream has drained, or died, before it is freed.
            unsafe {
                stream.copy(Direction::Up, list.as_ptr().cast(), indices.as_ptr(), indices.size())
            }
            .and(stream.synchronize())?;
        }
        let (packed, host) =
            (Allocation::new(device, 2 * bytes)?, Pinned::new(device, bytes.max(1))?);
        Ok(Self {
            device: device.clone(),
            size,
            kinds: [0..owned, owned..list.len()],
            distinct,
            indices,
            packed,
            host,
            fields,
        })
    }

    fn part_bytes(&self) -> usize {
        self.kinds[GHOSTS].end * self.size
    }

    /// The packed form of field `index`.
    pub fn on_host(&self, index: usize) -> *mut u8 {
        self.host.as_ptr().wrapping_add(index * self.part_bytes())
    }

    /// The copy between those `cells` of a field and a `part` on the device.
    fn listed(&self, field: *mut u8, cells: &Range<usize>, part: *mut u8, packs: bool) -> Listed {
        let (indices, packed) = (
            self.indices.as_ptr().cast::<usize>().wrapping_add(cells.start),
            part.wrapping_add(cells.start * self.size),
        );
        Listed {
            scattered: field,
            indices,
            packed,
            count: cells.len(),
            size: self.size as u32,
            packs,
        }
    }

    /// Enqueues `work` for each field, with its parts on the device and on the host, and waits for all of it.
    fn run(
        &self,
        fields: &[OnDevice],
        work: impl Fn(OnDevice, *mut u8, *mut u8) -> Result<()>,
    ) -> Result<()> {
        assert!(fields.len() <= self.fields);
        let on_device =
            |index: usize| self.packed.as_ptr().wrapping_add(2 * index * self.part_bytes());
        let enqueued = zip(0.., fields)
            .try_for_each(|(index, &field)| work(field, on_device(index), self.on_host(index)));
        // SAFETY: the fields keep their streams alive.
        let drained = fields
            .iter()
            .map(|&(_, stream)| unsafe { self.device.driver().synchronize_stream(stream) });
        drained.fold(enqueued, Result::and)
    }

    /// Brings one `kind` of cell to the host, after the streams' earlier work.
    ///
    /// # Safety
    /// The fields have the edges' cells, and can be read.
    pub unsafe fn download(&self, fields: &[OnDevice], kind: usize) -> Result<()> {
        let (driver, cells) = (self.device.driver(), &self.kinds[kind]);
        self.run(if cells.is_empty() { &[] } else { fields }, |(field, stream), part, host| {
            let listed = self.listed(field, cells, part, true);
            // SAFETY: the caller's promise, both parts have room, and `run` waits.
            unsafe {
                driver.copy_listed(&listed, stream)?;
                driver.copy(
                    Direction::Down,
                    listed.packed,
                    host.add(cells.start * self.size),
                    cells.len() * self.size,
                    stream,
                )
            }
        })
    }

    /// Writes the ghosts from the host, or else folds into the owned cells with a `reduction`.
    ///
    /// # Safety
    /// The fields have the edges' cells, and can be written.
    pub unsafe fn upload(&self, fields: &[OnDevice], reduction: Option<Reduction>) -> Result<()> {
        let (driver, cells) =
            (self.device.driver(), &self.kinds[if reduction.is_some() { OWNED } else { GHOSTS }]);
        let (at, bytes) = (cells.start * self.size, cells.len() * self.size);
        // SAFETY: the caller's promise, the parts have room, no cell is written twice at once, and `run` waits.
        self.run(
            if cells.is_empty() { &[] } else { fields },
            |(field, stream), part, host| unsafe {
                driver.copy(Direction::Up, host.add(at), part.wrapping_add(at), bytes, stream)?;
                let Some(reduction) = reduction else {
                    return driver.copy_listed(&self.listed(field, cells, part, false), stream);
                };
                self.distinct.iter().try_for_each(|run| {
                    let totals =
                        self.listed(field, run, part.wrapping_add(self.part_bytes()), true);
                    let sources =
                        Sources::Listed(&[totals.packed, part.wrapping_add(run.start * self.size)]);
                    driver.copy_listed(&totals, stream)?;
                    driver.fold(
                        &Fold {
                            reduction,
                            sources,
                            destinations: &[totals.packed],
                            bytes: run.len() * self.size,
                        },
                        stream,
                    )?;
                    driver.copy_listed(&Listed { packs: false, ..totals }, stream)
                })
            },
        )
    }
}
