//! `all_reduce_many`, beside a call of MPI's for each array, and beside one call on a packed copy.

use std::ffi::c_int;
use std::mem;

use allcomm::{Communicator, Op, Result};
use mpi::ffi::{self, RSMPI_DOUBLE as DOUBLE, RSMPI_SUM as SUM};

use super::bursts::{Form, Side, Workload, names_of};
use super::lists::{self, List};
use super::plain_collectives::call_mpi;
use super::sizes::block_len;
use crate::bench::programs::handles::allcomm_in_place;
use crate::bench::values::{Ramp, Verdict};

/// The number of arrays in a call.
const ARRAYS: usize = 20;

#[derive(Clone, Copy, Debug)]
enum Way {
    Separate,
    Packed,
}

const WAYS: [Way; 2] = [Way::Separate, Way::Packed];

pub struct Many<'a> {
    world: &'a Communicator,
    form: Form,
    /// The length of each array.
    len: usize,
    packed: Vec<f64>,
}

impl<'a> Many<'a> {
    pub fn new(world: &'a Communicator, form: Form, bytes: usize) -> Self {
        Self { world, form, len: block_len(bytes, ARRAYS), packed: Vec::new() }
    }

    fn peer(&mut self, way: Way, arrays: &mut List) {
        match way {
            Way::Separate => {
                for array in arrays {
                    sum_by_mpi(self.form, array);
                }
            }
            Way::Packed => {
                self.packed.clear();
                for array in arrays.iter() {
                    self.packed.extend_from_slice(array);
                }
                sum_by_mpi(self.form, &mut self.packed);
                for (array, sums) in arrays.iter_mut().zip(self.packed.chunks(self.len)) {
                    array.copy_from_slice(sums);
                }
            }
        }
    }
}

fn sum_by_mpi(form: Form, array: &mut [f64]) {
    let src = allcomm_in_place();
    let dst = array.as_mut_ptr().cast();
    let count = array.len() as c_int;
    // SAFETY: the peer is chosen only while MPI is running, and the array has that many doubles.
    unsafe { call_mpi!(form, MPI_Allreduce or MPI_Iallreduce(src, dst, count, DOUBLE, SUM)) };
}

impl Workload for Many<'_> {
    type Buffers = List;

    fn ways(&self) -> Vec<String> {
        names_of(&WAYS)
    }

    fn allocate(&self) -> Result<List> {
        lists::allocate(ARRAYS, self.len)
    }

    fn fill(&mut self, _: Side, arrays: &mut List, number: usize) -> Result<()> {
        lists::write(arrays, Ramp::of(self.world.rank(), number));
        Ok(())
    }

    fn call(&mut self, side: Side, arrays: &mut List) -> Result<()> {
        let world = self.world;
        match (side, self.form) {
            (Side::Ours, Form::Blocking) => world.all_reduce_many(arrays, Op::Sum)?,
            (Side::Ours, Form::Started) => {
                *arrays = world.start_all_reduce_many(mem::take(arrays), Op::Sum).wait()?;
            }
            (Side::Peer(way), _) => self.peer(WAYS[way], arrays),
        }
        Ok(())
    }

    fn check(&mut self, _: Side, arrays: &mut List, number: usize) -> Verdict {
        lists::check(arrays, Ramp::sum_of(0..self.world.size(), number))
    }
}
