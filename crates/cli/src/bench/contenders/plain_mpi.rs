//! The peers that call MPI.
//!
//! A call that fails ends the job, so no buffer is freed while a copy may still be using it.

use std::ffi::c_int;
use std::ops::DerefMut;

use allcomm::{Result, Stream};
use mpi::ffi::{
    self, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE, RSMPI_STATUS_IGNORE as IGNORE,
    RSMPI_SUM as SUM,
};

use super::contender::Contender;
use crate::bench::arrays::{Arrays, SrcDst, zeros};
use crate::bench::case::{Case, Timed};
use crate::bench::cuda::{self, Pinned};
use crate::bench::place::{Pairing, ROOT};

/// This peer is the plain MPI call on `MPI_COMM_WORLD`, where an error ends the job. It is made
/// only in a job that has MPI.
pub struct PlainMpi(pub Case);

impl PlainMpi {
    fn exchange(&self, src: &mut [f64], dst: &mut [f64]) {
        let Self(case) = self;
        assert_eq!(SrcDst { src: src.len(), dst: dst.len() }, case.lens);
        let src = src.as_mut_ptr().cast();
        let dst = dst.as_mut_ptr().cast();
        let count = case.block_len as c_int;
        let root = ROOT as c_int;
        // SAFETY: MPI is running, and all ranks make the same call. The buffers have the case's
        // lengths: a block of `count` doubles for each one that this rank sends or receives.
        unsafe {
            match case.timed {
                Timed::AllReduce => ffi::MPI_Allreduce(src, dst, count, DOUBLE, SUM, WORLD),
                Timed::AllGather => {
                    ffi::MPI_Allgather(src, count, DOUBLE, dst, count, DOUBLE, WORLD)
                }
                Timed::ReduceScatter => {
                    ffi::MPI_Reduce_scatter_block(src, dst, count, DOUBLE, SUM, WORLD)
                }
                Timed::Broadcast => {
                    let buffer = if case.place.is_root() { src } else { dst };
                    ffi::MPI_Bcast(buffer, count, DOUBLE, root, WORLD)
                }
                Timed::Reduce => ffi::MPI_Reduce(src, dst, count, DOUBLE, SUM, root, WORLD),
                Timed::Gather => {
                    ffi::MPI_Gather(src, count, DOUBLE, dst, count, DOUBLE, root, WORLD)
                }
                Timed::Scatter => {
                    ffi::MPI_Scatter(src, count, DOUBLE, dst, count, DOUBLE, root, WORLD)
                }
                Timed::AllToAll => ffi::MPI_Alltoall(src, count, DOUBLE, dst, count, DOUBLE, WORLD),
                Timed::SendRecv => match case.place.pairing() {
                    Pairing::SendsTo(to) => {
                        ffi::MPI_Send(src, count, DOUBLE, to as c_int, 0, WORLD)
                    }
                    Pairing::ReceivesFrom(from) => {
                        ffi::MPI_Recv(dst, count, DOUBLE, from as c_int, 0, WORLD, IGNORE)
                    }
                    Pairing::Idle => return,
                },
            };
        }
    }
}

impl Contender for PlainMpi {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let SrcDst { src, dst } = arrays.on_host();
        self.exchange(src, dst);
        Ok(())
    }
}

/// This peer copies the source to the host, calls MPI, and copies the result back. Its host buffers
/// are made once.
pub struct CopyMpi<'a, Buffer> {
    mpi: PlainMpi,
    stream: &'a Stream,
    src: Buffer,
    dst: Buffer,
}

impl<'a> CopyMpi<'a, Vec<f64>> {
    pub fn pageable(case: Case, stream: &'a Stream) -> Result<Self> {
        let src = zeros(case.lens.src)?;
        let dst = zeros(case.lens.dst)?;
        Ok(Self { mpi: PlainMpi(case), stream, src, dst })
    }
}

impl<'a> CopyMpi<'a, Pinned> {
    pub fn pinned(case: Case, stream: &'a Stream) -> Result<Self> {
        let src = Pinned::zeros(stream.device(), case.lens.src)?;
        let dst = Pinned::zeros(stream.device(), case.lens.dst)?;
        Ok(Self { mpi: PlainMpi(case), stream, src, dst })
    }
}

impl<Buffer: DerefMut<Target = [f64]>> Contender for CopyMpi<'_, Buffer> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        let SrcDst { src, dst } = arrays.on_device();
        // SAFETY: both arrays stay borrowed until the next line has waited for the copy.
        unsafe { cuda::copy_down(src, &mut self.src, self.stream) }?;
        cuda::wait(self.stream)?;
        self.mpi.exchange(&mut self.src, &mut self.dst);
        // SAFETY: both arrays stay borrowed until the next line has waited for the copy.
        unsafe { cuda::copy_up(&self.dst, dst, self.stream) }?;
        cuda::wait(self.stream)
    }
}
