//! The table of collectives: for each, its buffers, its right answer, and the three ways to call it.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use allcomm::units::Bytes;
use allcomm::{Communicator, Error, Op, Result};
use allcomm_nccl_sys::{Nccl, cudaStream_t, ncclComm_t, ncclDouble, ncclResult_t, ncclSum};
use mpi::ffi::{self, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE, RSMPI_SUM as SUM};

use super::arrays::Arrays;
use super::values::{Inputs, Ramp};

const ROOT: usize = 0;

/// A rank's place in the job.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
}

impl Place {
    fn is_root(self) -> bool {
        self.rank == ROOT
    }

    /// The rank that this one sends a message to, and the one that it receives from, if any.
    fn partners(self) -> [Range<usize>; 2] {
        let Self { rank, ranks } = self;
        if rank % 2 == 0 { [rank + 1..ranks.min(rank + 2), 0..0] } else { [0..0, rank - 1..rank] }
    }
}

/// What the benchmark knows of a collective. Buffers are counted in *blocks* of equal length.
#[derive(Debug)]
pub struct Collective {
    pub name: &'static str,
    /// The blocks in a rank's source and destination. The root's larger buffer is the case's size.
    blocks: fn(Place) -> [usize; 2],
    /// Bus bandwidth over algorithm bandwidth for this many ranks, as nccl-tests defines it.
    bus_factor: fn(f64) -> f64,
    /// What belongs in a block of a rank's destination.
    pub expected: fn(&Inputs, usize) -> Ramp,
    pub ours: fn(&Communicator, &mut Arrays) -> Result<()>,
    /// Safety: all ranks call it, on host buffers of their case's lengths.
    pub mpi: unsafe fn(Operands) -> c_int,
    /// Safety: all ranks call it, on device buffers of their case's lengths and live handles.
    pub nccl: unsafe fn(&Nccl, Operands, ncclComm_t, cudaStream_t) -> ncclResult_t,
}

/// Our call, written once for all kinds of memory.
macro_rules! ours {
    (|$world:ident, $src:ident, $dst:ident| $call:expr) => {
        |$world, arrays| match arrays {
            Arrays::Host { src: $src, dst: $dst } => $call,
            Arrays::Shared { src: $src, dst: $dst } => $call,
            Arrays::Device { src: $src, dst: $dst, .. } => $call,
        }
    };
}

pub static COLLECTIVES: &[Collective] = &[
    Collective {
        name: "all-reduce",
        blocks: |_| [1, 1],
        bus_factor: |n| 2.0 * (n - 1.0) / n,
        expected: |inputs, _| inputs.sum(0),
        ours: ours!(|world, src, dst| world.all_reduce(src, dst, Op::Sum)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe { ffi::MPI_Allreduce(o.src, o.dst, o.count(), DOUBLE, SUM, WORLD) },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            nccl.ncclAllReduce(o.src, o.dst, o.block, ncclDouble, ncclSum, comm, stream)
        },
    },
    Collective {
        name: "all-gather",
        blocks: |place| [1, place.ranks],
        bus_factor: |n| (n - 1.0) / n,
        expected: |inputs, block| inputs.of(block, 0),
        ours: ours!(|world, src, dst| world.all_gather(src, dst)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            ffi::MPI_Allgather(o.src, o.count(), DOUBLE, o.dst, o.count(), DOUBLE, WORLD)
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            nccl.ncclAllGather(o.src, o.dst, o.block, ncclDouble, comm, stream)
        },
    },
    Collective {
        name: "reduce-scatter",
        blocks: |place| [place.ranks, 1],
        bus_factor: |n| (n - 1.0) / n,
        expected: |inputs, _| inputs.sum(inputs.rank()),
        ours: ours!(|world, src, dst| world.reduce_scatter(src, dst, Op::Sum)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            ffi::MPI_Reduce_scatter_block(o.src, o.dst, o.count(), DOUBLE, SUM, WORLD)
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            nccl.ncclReduceScatter(o.src, o.dst, o.block, ncclDouble, ncclSum, comm, stream)
        },
    },
    Collective {
        name: "broadcast",
        blocks: |place| if place.is_root() { [1, 0] } else { [0, 1] },
        bus_factor: |_| 1.0,
        expected: |inputs, _| inputs.of(ROOT, 0),
        ours: ours!(|world, src, dst| {
            world.broadcast(if world.rank() == ROOT { src } else { dst }, ROOT)
        }),
        // SAFETY: the field's contract.
        mpi: |o| unsafe { ffi::MPI_Bcast(o.only(), o.count(), DOUBLE, ROOT as c_int, WORLD) },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            nccl.ncclBroadcast(o.only(), o.only(), o.block, ncclDouble, ROOT as c_int, comm, stream)
        },
    },
    Collective {
        name: "reduce",
        blocks: |place| [1, place.is_root().into()],
        bus_factor: |_| 1.0,
        expected: |inputs, _| inputs.sum(0),
        ours: ours!(|world, src, dst| world.reduce(src, dst, Op::Sum, ROOT)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            ffi::MPI_Reduce(o.src, o.dst, o.count(), DOUBLE, SUM, ROOT as c_int, WORLD)
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            nccl.ncclReduce(o.src, o.dst, o.block, ncclDouble, ncclSum, ROOT as c_int, comm, stream)
        },
    },
    Collective {
        name: "gather",
        blocks: |place| [1, if place.is_root() { place.ranks } else { 0 }],
        bus_factor: |n| (n - 1.0) / n,
        expected: |inputs, block| inputs.of(block, 0),
        ours: ours!(|world, src, dst| world.gather(src, dst, ROOT)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            ffi::MPI_Gather(
                o.src,
                o.count(),
                DOUBLE,
                o.dst,
                o.count(),
                DOUBLE,
                ROOT as c_int,
                WORLD,
            )
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            o.grouped(nccl, [ROOT..ROOT + 1, o.all_at_root()], comm, stream)
        },
    },
    Collective {
        name: "scatter",
        blocks: |place| [if place.is_root() { place.ranks } else { 0 }, 1],
        bus_factor: |n| (n - 1.0) / n,
        expected: |inputs, _| inputs.of(ROOT, inputs.rank()),
        ours: ours!(|world, src, dst| world.scatter(src, dst, ROOT)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            ffi::MPI_Scatter(
                o.src,
                o.count(),
                DOUBLE,
                o.dst,
                o.count(),
                DOUBLE,
                ROOT as c_int,
                WORLD,
            )
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            o.grouped(nccl, [o.all_at_root(), ROOT..ROOT + 1], comm, stream)
        },
    },
    Collective {
        name: "all-to-all",
        blocks: |place| [place.ranks; 2],
        bus_factor: |n| (n - 1.0) / n,
        expected: |inputs, block| inputs.of(block, inputs.rank()),
        ours: ours!(|world, src, dst| world.all_to_all(src, dst)),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            ffi::MPI_Alltoall(o.src, o.count(), DOUBLE, o.dst, o.count(), DOUBLE, WORLD)
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe {
            o.grouped(nccl, [0..o.place.ranks, 0..o.place.ranks], comm, stream)
        },
    },
    // One message from each even rank to the next.
    Collective {
        name: MESSAGES,
        blocks: |place| place.partners().map(|partner| partner.len()),
        bus_factor: |_| 1.0,
        expected: |inputs, _| inputs.of(inputs.rank() - 1, 0),
        ours: ours!(|world, src, dst| {
            match (Place { rank: world.rank(), ranks: world.size() }).partners().map(Iterator::min)
            {
                [to, None] => world.send(src, to, 0),
                [_, from] => world.receive(dst, from, 0).map(drop),
            }
        }),
        // SAFETY: the field's contract.
        mpi: |o| unsafe {
            match o.place.partners().map(Iterator::min) {
                [Some(to), _] => ffi::MPI_Send(o.src, o.count(), DOUBLE, to as c_int, 0, WORLD),
                [_, Some(from)] => ffi::MPI_Recv(
                    o.dst,
                    o.count(),
                    DOUBLE,
                    from as c_int,
                    0,
                    WORLD,
                    ffi::RSMPI_STATUS_IGNORE,
                ),
                _ => 0,
            }
        },
        // SAFETY: the field's contract.
        nccl: |nccl, o, comm, stream| unsafe { o.grouped(nccl, o.place.partners(), comm, stream) },
    },
];

/// The one row that is not a collective.
pub const MESSAGES: &str = "send-recv";

impl Collective {
    pub fn named(name: &str) -> Option<&'static Self> {
        COLLECTIVES.iter().find(|collective| collective.name == name)
    }
}

/// The arguments of a peer's call.
#[derive(Clone, Copy)]
pub struct Operands {
    src: *mut c_void,
    dst: *mut c_void,
    block: usize,
    place: Place,
}

impl Operands {
    fn count(self) -> c_int {
        self.block as c_int
    }

    fn all_at_root(self) -> Range<usize> {
        0..if self.place.is_root() { self.place.ranks } else { 0 }
    }

    /// Sends a block to each of some ranks and receives one from each of others, as one group.
    unsafe fn grouped(
        self,
        nccl: &Nccl,
        [to, from]: [Range<usize>; 2],
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        let (n, at) = (self.block, |buffer: *mut c_void, index| {
            buffer.cast::<f64>().wrapping_add(index * self.block).cast()
        });
        // SAFETY: the contract of `Collective::nccl`. The group's end reports any error within it.
        unsafe {
            nccl.ncclGroupStart();
            for (index, peer) in to.enumerate() {
                nccl.ncclSend(at(self.src, index), n, ncclDouble, peer as c_int, comm, stream);
            }
            for (index, peer) in from.enumerate() {
                nccl.ncclRecv(at(self.dst, index), n, ncclDouble, peer as c_int, comm, stream);
            }
            nccl.ncclGroupEnd()
        }
    }

    /// The buffer of a call that takes just one, which the root sends and the others receive.
    fn only(self) -> *mut c_void {
        if self.place.is_root() { self.src } else { self.dst }
    }
}

/// A collective at one size, as one rank sees it.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: &'static Collective,
    pub place: Place,
    /// The elements in a block.
    pub block: usize,
    /// The size after rounding, which is the same on all ranks.
    pub bytes: usize,
}

impl Case {
    pub fn new(collective: &'static Collective, bytes: usize, place: Place) -> Result<Self> {
        let [src, dst] = (collective.blocks)(Place { rank: ROOT, ..place });
        let blocks = src.max(dst);
        if blocks == 0 {
            return Err(Error::invalid(format!("{} needs two ranks or more", collective.name)));
        }
        let block = bytes.div_ceil(blocks * size_of::<f64>());
        if c_int::try_from(block * blocks).is_err() {
            let size = Bytes(bytes);
            return Err(Error::invalid(format!(
                "{size} is too large: MPI counts elements in 32 bits, so stay under 16 GiB"
            )));
        }
        Ok(Self { collective, place, block, bytes: block * blocks * size_of::<f64>() })
    }

    /// The elements in this rank's source and destination.
    pub fn lens(&self) -> [usize; 2] {
        (self.collective.blocks)(self.place).map(|blocks| blocks * self.block)
    }

    pub fn bus_factor(&self) -> f64 {
        (self.collective.bus_factor)(self.place.ranks as f64)
    }

    pub fn operands(&self, src: *mut f64, dst: *mut f64) -> Operands {
        Operands { src: src.cast(), dst: dst.cast(), block: self.block, place: self.place }
    }
}
