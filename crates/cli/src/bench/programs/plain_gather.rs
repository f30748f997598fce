//! Putting the blocks of a 3-D grid together on rank 0, with plain MPI.
//!
//! Return codes are not read, because an error ends the job.

use std::ffi::c_int;
use std::mem;
use std::ops::Range;

use mpi::ffi::{self, MPI_Datatype, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE};

use super::plain_messages::{TAG, no_request};

#[derive(Clone, Copy, Debug)]
pub enum Way {
    /// Each rank packs its block for `MPI_Gatherv`, and the root unpacks them all.
    Gatherv,
    /// Each rank sends a subarray of its field, which the root receives as a subarray of the whole.
    Subarrays,
}

pub const WAYS: [Way; 2] = [Way::Gatherv, Way::Subarrays];

/// A box of the `cells` of an array in C order. It is not empty.
#[derive(Clone)]
pub struct Subarray {
    pub shape: [usize; 3],
    pub cells: [Range<usize>; 3],
}

impl Subarray {
    fn len(&self) -> usize {
        self.cells.iter().map(|cells| cells.len()).product()
    }

    /// The indices of each of its rows in the array.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        let [planes, rows, columns] = &self.cells;
        planes.clone().flat_map(move |plane| {
            let starts = rows.clone().map(move |row| (plane * self.shape[1] + row) * self.shape[2]);
            starts.map(|start| start + columns.start..start + columns.end)
        })
    }

    /// Makes its datatype, which the caller frees.
    ///
    /// # Safety
    /// MPI is running.
    unsafe fn datatype(&self) -> MPI_Datatype {
        let shape = self.shape.map(|len| len as c_int);
        let lens = self.cells.each_ref().map(|cells| cells.len() as c_int);
        let starts = self.cells.each_ref().map(|cells| cells.start as c_int);
        let order = ffi::MPI_ORDER_C as c_int;
        // SAFETY: MPI is running, each list has three entries, and zero bits are a valid handle to overwrite.
        unsafe {
            let mut datatype = mem::zeroed();
            ffi::MPI_Type_create_subarray(
                3,
                shape.as_ptr(),
                lens.as_ptr(),
                starts.as_ptr(),
                order,
                DOUBLE,
                &mut datatype,
            );
            ffi::MPI_Type_commit(&mut datatype);
            datatype
        }
    }
}

/// One rank's arrays for a gather. They are kept, so that no call pays for new pages.
pub struct PlainGather {
    own: Subarray,
    packed: Vec<f64>,
    /// Every rank's block of the whole grid. This list and the arrays below are empty except on rank 0.
    blocks: Vec<Subarray>,
    all_packed: Vec<f64>,
    whole: Vec<f64>,
}

impl PlainGather {
    /// This `rank` has the cells `own` of its field, and the ranks have the `blocks` of the grid.
    ///
    /// # Safety
    /// MPI runs for as long as this is used. The blocks fill the grid, and each has as many cells as its rank's `own`.
    pub unsafe fn new(rank: usize, own: Subarray, mut blocks: Vec<Subarray>) -> Self {
        if rank != 0 {
            blocks.clear();
        }
        let total = blocks.iter().map(Subarray::len).sum();
        Self {
            packed: vec![0.0; own.len()],
            own,
            blocks,
            all_packed: vec![0.0; total],
            whole: vec![0.0; total],
        }
    }

    /// All ranks call this together. Rank 0 gets the whole grid.
    pub fn gather(&mut self, field: &[f64], way: Way) -> Option<&[f64]> {
        assert_eq!(field.len(), self.own.shape.iter().product::<usize>());
        match way {
            Way::Gatherv => self.gather_packed(field),
            Way::Subarrays => self.gather_subarrays(field),
        }
        (!self.blocks.is_empty()).then_some(&self.whole)
    }

    fn gather_packed(&mut self, field: &[f64]) {
        self.packed.clear();
        for row in self.own.rows() {
            self.packed.extend_from_slice(&field[row]);
        }
        let counts = Vec::from_iter(self.blocks.iter().map(|block| block.len() as c_int));
        let starts =
            Vec::from_iter((0..counts.len()).map(|rank| counts[..rank].iter().sum::<c_int>()));
        // SAFETY: the maker has promised that MPI is running and that the counts match, and the root has room for all blocks.
        unsafe {
            ffi::MPI_Gatherv(
                self.packed.as_ptr().cast(),
                self.packed.len() as c_int,
                DOUBLE,
                self.all_packed.as_mut_ptr().cast(),
                counts.as_ptr(),
                starts.as_ptr(),
                DOUBLE,
                0,
                WORLD,
            )
        };
        let mut at = 0;
        for row in self.blocks.iter().flat_map(Subarray::rows) {
            let len = row.len();
            self.whole[row].copy_from_slice(&self.all_packed[at..at + len]);
            at += len;
        }
    }

    fn gather_subarrays(&mut self, field: &[f64]) {
        let mut requests = vec![no_request(); self.blocks.len() + 1];
        let whole = self.whole.as_mut_ptr().cast();
        // SAFETY: the maker has promised that MPI is running, and that the blocks match and lie apart in the whole. The field has its
        // subarray's shape. MPI keeps a freed datatype for the requests that use it, which are over before the arrays are given back.
        unsafe {
            for (rank, block) in self.blocks.iter().enumerate() {
                let mut datatype = block.datatype();
                ffi::MPI_Irecv(
                    whole,
                    1,
                    datatype,
                    rank as c_int,
                    TAG,
                    WORLD,
                    &mut requests[rank + 1],
                );
                ffi::MPI_Type_free(&mut datatype);
            }
            let mut datatype = self.own.datatype();
            ffi::MPI_Isend(field.as_ptr().cast(), 1, datatype, 0, TAG, WORLD, &mut requests[0]);
            ffi::MPI_Type_free(&mut datatype);
            ffi::MPI_Waitall(
                requests.len() as c_int,
                requests.as_mut_ptr(),
                ffi::RSMPI_STATUSES_IGNORE,
            );
        }
    }
}
