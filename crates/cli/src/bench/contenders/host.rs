//! The peers for host arrays.

use std::hint::black_box;

use allcomm::Result;

use super::contender::Contender;
use crate::bench::arrays::{Arrays, zeros};
use crate::bench::collectives::Case;

/// The plain MPI call, on `MPI_COMM_WORLD`, where an error ends the job.
pub struct PlainMpi(pub Case);

impl PlainMpi {
    pub(super) fn exchange(&self, src: &mut [f64], dst: &mut [f64]) {
        let Self(case) = self;
        assert_eq!([src.len(), dst.len()], case.lens());
        // SAFETY: these are host buffers of the case's lengths, and all ranks take the same turns.
        unsafe { (case.collective.mpi)(case.operands(src.as_mut_ptr(), dst.as_mut_ptr())) };
    }
}

impl Contender for PlainMpi {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let [src, dst] = arrays.on_host();
        self.exchange(src, dst);
        Ok(())
    }
}

/// Every rank copies its larger array once: what the memory system allows.
pub struct LocalCopy {
    spare: Vec<f64>,
}

impl LocalCopy {
    pub fn new(case: Case) -> Result<Self> {
        let [src, dst] = case.lens();
        Ok(Self { spare: zeros(src.max(dst))? })
    }
}

impl Contender for LocalCopy {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let [src, dst] = arrays.on_host();
        black_box(&mut self.spare).copy_from_slice(if src.len() < dst.len() { dst } else { src });
        Ok(())
    }

    fn is_reference(&self) -> bool {
        true
    }
}
