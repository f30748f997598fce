//! MPI's own form of each collective, on `MPI_COMM_WORLD`, where an error ends the job.

use std::ffi::{c_int, c_void};
use std::ptr;

use allcomm::table::Collective;
use mpi::ffi::{self, RSMPI_DOUBLE as DOUBLE, RSMPI_SUM as SUM};

use super::blocks::{Blocks, Input};
use super::bursts::Form;
use super::plain_counted::Cuts;
use crate::bench::arrays::SrcDst;
use crate::bench::place::{Place, ROOT};
use crate::bench::programs::handles::{Grouping, Sum, allcomm_in_place};

/// Calls MPI's blocking function, or calls the non-blocking one and waits, as the [`Form`] says. It adds the communicator
/// to the arguments.
macro_rules! call_mpi {
    ($form:expr, $blocking:ident or $started:ident($($argument:expr),*)) => {
        if $form == Form::Blocking {
            ffi::$blocking($($argument,)* ffi::RSMPI_COMM_WORLD);
        } else {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::$started($($argument,)* ffi::RSMPI_COMM_WORLD, &mut request);
            ffi::MPI_Wait(&mut request, ffi::RSMPI_STATUS_IGNORE);
        }
    };
}

pub(super) use call_mpi;

/// One collective, with its counts as MPI takes them.
pub struct PlainCollective {
    collective: Collective,
    input: Input,
    place: Place,
    lens: SrcDst<usize>,
    sent: Cuts,
    received: Cuts,
    /// The first call with a closure makes this.
    operator: Option<Sum>,
}

impl PlainCollective {
    pub fn new(blocks: &Blocks) -> Self {
        let Blocks { collective, input, place, lens, .. } = *blocks;
        let sent = Cuts::of_lens(&blocks.sent);
        let received = Cuts::of_lens(&blocks.received);
        Self { collective, input, place, lens, sent, received, operator: None }
    }

    /// Makes the call. It is called only while MPI is running.
    pub fn call(&mut self, form: Form, src: &mut [f64], dst: &mut [f64]) {
        assert_eq!(SrcDst { src: src.len(), dst: dst.len() }, self.lens);
        let mut from = src.as_mut_ptr().cast();
        let mut to = dst.as_mut_ptr().cast();
        if self.input == Input::InPlace {
            from = allcomm_in_place();
            // Only a root reduces in place.
            if self.collective == Collective::Reduce && !self.place.is_root() {
                from = to;
                to = ptr::null_mut();
            }
        }
        // SAFETY: the addresses are those of arrays with the lengths of the call's blocks.
        unsafe { self.call_at(form, from, to) };
        // MPI leaves this result undefined.
        if self.collective == Collective::ExclusiveScan && self.place.rank == 0 {
            dst.fill(0.0);
        }
    }

    /// # Safety
    /// `src` and `dst` must be what MPI needs of this rank: each an array with the call's blocks, or `MPI_IN_PLACE`, or
    /// else one that it doesn't look at.
    #[rustfmt::skip]
    unsafe fn call_at(&mut self, form: Form, src: *mut c_void, dst: *mut c_void) {
        let root = ROOT as c_int;
        let len_out = self.sent.counts[ROOT];
        let len_in = self.received.counts[ROOT];
        let lens_out = self.sent.counts.as_ptr();
        let starts_out = self.sent.offsets.as_ptr();
        let lens_in = self.received.counts.as_ptr();
        let starts_in = self.received.offsets.as_ptr();
        // SAFETY: MPI is running, and all ranks make the same call. The lists have an entry for each rank, and the caller
        // vouches that the arrays hold the blocks that they describe.
        unsafe {
            match self.collective {
                Collective::AllReduce => call_mpi!(form,
                    MPI_Allreduce or MPI_Iallreduce(src, dst, len_out, DOUBLE, SUM)),
                Collective::Reduce => call_mpi!(form,
                    MPI_Reduce or MPI_Ireduce(src, dst, len_out, DOUBLE, SUM, root)),
                Collective::ReduceScatter => call_mpi!(form,
                    MPI_Reduce_scatter_block or MPI_Ireduce_scatter_block(src, dst, len_in, DOUBLE, SUM)),
                Collective::Scan => call_mpi!(form,
                    MPI_Scan or MPI_Iscan(src, dst, len_out, DOUBLE, SUM)),
                Collective::ExclusiveScan => call_mpi!(form,
                    MPI_Exscan or MPI_Iexscan(src, dst, len_out, DOUBLE, SUM)),
                Collective::Broadcast => call_mpi!(form,
                    MPI_Bcast or MPI_Ibcast(if self.place.is_root() { src } else { dst }, len_in, DOUBLE, root)),
                Collective::AllGather => call_mpi!(form,
                    MPI_Allgather or MPI_Iallgather(src, len_out, DOUBLE, dst, len_in, DOUBLE)),
                Collective::Gather => call_mpi!(form,
                    MPI_Gather or MPI_Igather(src, len_out, DOUBLE, dst, len_in, DOUBLE, root)),
                Collective::Scatter => call_mpi!(form,
                    MPI_Scatter or MPI_Iscatter(src, len_out, DOUBLE, dst, len_in, DOUBLE, root)),
                Collective::AllToAll => call_mpi!(form,
                    MPI_Alltoall or MPI_Ialltoall(src, len_out, DOUBLE, dst, len_in, DOUBLE)),
                Collective::ReduceScatterVarying => call_mpi!(form,
                    MPI_Reduce_scatter or MPI_Ireduce_scatter(src, dst, lens_out, DOUBLE, SUM)),
                Collective::AllGatherVarying => call_mpi!(form,
                    MPI_Allgatherv or MPI_Iallgatherv(src, len_out, DOUBLE, dst, lens_in, starts_in, DOUBLE)),
                Collective::GatherVarying => call_mpi!(form,
                    MPI_Gatherv or MPI_Igatherv(src, len_out, DOUBLE, dst, lens_in, starts_in, DOUBLE, root)),
                Collective::ScatterVarying => call_mpi!(form,
                    MPI_Scatterv or MPI_Iscatterv(src, lens_out, starts_out, DOUBLE, dst, len_in, DOUBLE, root)),
                Collective::AllToAllVarying => call_mpi!(form,
                    MPI_Alltoallv or MPI_Ialltoallv(src, lens_out, starts_out, DOUBLE, dst, lens_in, starts_in, DOUBLE)),
                Collective::AllReduceWith => {
                    let sum = self.operator.get_or_insert_with(|| Sum::new(Grouping::Commutative));
                    call_mpi!(form, MPI_Allreduce or MPI_Iallreduce(src, dst, len_out, DOUBLE, sum.handle()));
                }
                other => unreachable!("the benchmark lacks MPI's form of {other}"),
            }
        }
    }
}
