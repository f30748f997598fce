//! The reference for host arrays.

use std::hint::black_box;

use allcomm::Result;

use super::contender::Contender;
use crate::bench::arrays::{Arrays, SrcDst, zeros};
use crate::bench::case::Case;

/// This reference shows what the memory system allows: every rank copies its larger array once.
pub struct LocalCopy {
    spare: Vec<f64>,
}

impl LocalCopy {
    pub fn new(case: Case) -> Result<Self> {
        Ok(Self { spare: zeros(case.lens.larger())? })
    }
}

impl Contender for LocalCopy {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let SrcDst { src, dst } = arrays.on_host();
        let larger = if src.len() < dst.len() { dst } else { src };
        black_box(&mut self.spare).copy_from_slice(larger);
        Ok(())
    }

    fn is_reference(&self) -> bool {
        true
    }
}
