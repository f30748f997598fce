//! A message that is strided at both ends: each rank sends the first column of a matrix to the next rank in a ring.

use std::ffi::c_int;

use allcomm::{Communicator, Result};
use mpi::datatype::{MutView, UserDatatype, View};
use mpi::point_to_point::send_receive_into;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, Equivalence};
use ndarray::Array2;

use super::bursts::{Side, Workload, names_of};
use super::messages::Ring;
use super::sizes::block_len;
use crate::bench::arrays::{SrcDst, zeros};
use crate::bench::place::Place;
use crate::bench::programs::plain_messages;
use crate::bench::values::{Ramp, Verdict, wrong_element};

/// The matrices are in C order, so this is the stride.
const COLUMNS: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Way {
    /// Loops pack the column into a buffer, and unpack it from another.
    Packed,
    /// The column goes from matrix to matrix, as a vector type.
    Types,
}

const WAYS: [Way; 2] = [Way::Packed, Way::Types];

pub struct Strided<'a> {
    world: &'a Communicator,
    ring: Ring,
    rows: usize,
    packed: SrcDst<Vec<f64>>,
    /// The first call that needs this type makes it.
    column_type: Option<UserDatatype>,
}

impl<'a> Strided<'a> {
    pub fn new(world: &'a Communicator, place: Place, bytes: usize) -> Result<Self> {
        let rows = block_len(bytes, 1);
        let packed = SrcDst { src: zeros(rows)?, dst: zeros(rows)? };
        Ok(Self { world, ring: Ring::of(place), rows, packed, column_type: None })
    }

    fn pack_by_hand(&mut self, src: &[f64], dst: &mut [f64]) {
        let Self { ring, packed, .. } = self;
        for (value, row) in packed.src.iter_mut().zip(src.chunks_exact(COLUMNS)) {
            *value = row[0];
        }
        plain_messages::send_receive(&packed.src, ring.next, &mut packed.dst, ring.previous);
        for (value, row) in packed.dst.iter().zip(dst.chunks_exact_mut(COLUMNS)) {
            row[0] = *value;
        }
    }

    fn send_typed(&mut self, src: &[f64], dst: &mut [f64]) {
        assert!(src.len() == self.rows * COLUMNS && dst.len() == src.len());
        let column = self.column_type.get_or_insert_with(|| {
            let double = f64::equivalent_datatype();
            UserDatatype::vector(self.rows as c_int, 1, COLUMNS as c_int, &double)
        });
        // SAFETY: one column lies inside a matrix of that length, and its elements are doubles.
        let src = unsafe { View::with_count_and_datatype(src, 1, column) };
        // SAFETY: the destination is a matrix of the same length.
        let mut dst = unsafe { MutView::with_count_and_datatype(dst, 1, column) };
        let world = SimpleCommunicator::world();
        let next = world.process_at_rank(self.ring.next as c_int);
        let previous = world.process_at_rank(self.ring.previous as c_int);
        send_receive_into(&src, &next, &mut dst, &previous);
    }
}

fn elements(matrix: &mut Array2<f64>) -> &mut [f64] {
    matrix.as_slice_mut().expect("the matrix is in C order")
}

impl Workload for Strided<'_> {
    type Buffers = SrcDst<Array2<f64>>;

    fn ways(&self) -> Vec<String> {
        names_of(&WAYS)
    }

    fn allocate(&self) -> Result<Self::Buffers> {
        let shape = [self.rows, COLUMNS];
        Ok(SrcDst { src: Array2::zeros(shape), dst: Array2::zeros(shape) })
    }

    fn fill(&mut self, _: Side, matrices: &mut Self::Buffers, number: usize) -> Result<()> {
        Ramp::of(self.world.rank(), number).write(elements(&mut matrices.src));
        Ok(())
    }

    fn call(&mut self, side: Side, matrices: &mut Self::Buffers) -> Result<()> {
        let SrcDst { src, dst } = matrices;
        let Side::Peer(way) = side else {
            let Ring { next, previous } = self.ring;
            self.world.send_receive(&src.column(0), next, &mut dst.column_mut(0), previous, 0)?;
            return Ok(());
        };
        match WAYS[way] {
            Way::Packed => self.pack_by_hand(elements(src), elements(dst)),
            Way::Types => self.send_typed(elements(src), elements(dst)),
        }
        Ok(())
    }

    fn check(&mut self, _: Side, matrices: &mut Self::Buffers, number: usize) -> Verdict {
        let ramp = Ramp::of(self.ring.previous, number);
        for (index, &value) in elements(&mut matrices.dst).iter().enumerate() {
            // Nothing ever writes the other columns.
            let expected = if index.is_multiple_of(COLUMNS) { ramp.at(index) } else { 0.0 };
            if value != expected {
                return Err(wrong_element(index, value, expected));
            }
        }
        Ok(())
    }
}
