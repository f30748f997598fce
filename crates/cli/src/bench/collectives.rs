//! The table of collectives: for each, its buffers, its right answer, and the ways to call it.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use allcomm::{Communicator, DeviceArray, Op, Result};
use allcomm_nccl_sys::{Nccl, cudaStream_t, ncclComm_t, ncclDouble, ncclResult_t, ncclSum};
use allcomm_types::units::Bytes;
use mpi::ffi::{self, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE, RSMPI_SUM as SUM};

use super::arrays::Arrays;
use super::place::{Place, ROOT};
use super::values::{Inputs, Ramp};
use crate::error;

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
    pub enqueued: Option<Enqueued>,
    /// Safety: all ranks call it, on host buffers of their case's lengths.
    pub mpi: unsafe fn(Operands) -> c_int,
    /// Safety: all ranks call it, on device buffers of their case's lengths and live handles.
    pub nccl: unsafe fn(&Nccl, Operands, ncclComm_t, cudaStream_t) -> ncclResult_t,
}

type Enqueued = fn(&Communicator, [&mut DeviceArray<f64>; 2]) -> Result<()>;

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
        enqueued: Some(|world, [src, dst]| world.enqueue_all_reduce(src, dst, Op::Sum)),
        // SAFETY: `src` and `dst` are host buffers of one block each.
        mpi: |o| unsafe { ffi::MPI_Allreduce(o.src, o.dst, o.count(), DOUBLE, SUM, WORLD) },
        // SAFETY: `src` and `dst` are device buffers of one block each.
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
        enqueued: Some(|world, [src, dst]| world.enqueue_all_gather(src, dst)),
        // SAFETY: on the host, `src` holds a block and `dst` one for each rank.
        mpi: |o| unsafe {
            ffi::MPI_Allgather(o.src, o.count(), DOUBLE, o.dst, o.count(), DOUBLE, WORLD)
        },
        // SAFETY: on the device, `src` holds a block and `dst` one for each rank.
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
        enqueued: Some(|world, [src, dst]| world.enqueue_reduce_scatter(src, dst, Op::Sum)),
        // SAFETY: on the host, `src` holds a block for each rank and `dst` one.
        mpi: |o| unsafe {
            ffi::MPI_Reduce_scatter_block(o.src, o.dst, o.count(), DOUBLE, SUM, WORLD)
        },
        // SAFETY: on the device, `src` holds a block for each rank and `dst` one.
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
        enqueued: Some(|world, [src, dst]| {
            world.enqueue_broadcast(if world.rank() == ROOT { src } else { dst }, ROOT)
        }),
        // SAFETY: the root's `src` and each other rank's `dst` hold a block, on the host.
        mpi: |o| unsafe { ffi::MPI_Bcast(o.only(), o.count(), DOUBLE, ROOT as c_int, WORLD) },
        // SAFETY: the root's `src` and each other rank's `dst` hold a block, on the device.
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
        enqueued: Some(|world, [src, dst]| world.enqueue_reduce(src, dst, Op::Sum, ROOT)),
        // SAFETY: on the host, `src` holds a block, and so does the root's `dst`, the only one written.
        mpi: |o| unsafe {
            ffi::MPI_Reduce(o.src, o.dst, o.count(), DOUBLE, SUM, ROOT as c_int, WORLD)
        },
        // SAFETY: on the device, `src` holds a block, as does the root's `dst`, the only one written.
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
        enqueued: Some(|world, [src, dst]| world.enqueue_gather(src, dst, ROOT)),
        // SAFETY: on the host, `src` holds a block, and the root's `dst` one for each rank.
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
        // SAFETY: on the device, `src` holds a block, and the root's `dst` one for each rank.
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
        enqueued: Some(|world, [src, dst]| world.enqueue_scatter(src, dst, ROOT)),
        // SAFETY: on the host, the root's `src` holds a block for each rank, and `dst` one.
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
        // SAFETY: on the device, the root's `src` holds a block for each rank, and `dst` one.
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
        enqueued: Some(|world, [src, dst]| world.enqueue_all_to_all(src, dst)),
        // SAFETY: `src` and `dst` are host buffers with a block for each rank.
        mpi: |o| unsafe {
            ffi::MPI_Alltoall(o.src, o.count(), DOUBLE, o.dst, o.count(), DOUBLE, WORLD)
        },
        // SAFETY: `src` and `dst` are device buffers with a block for each rank.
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
        enqueued: None,
        // SAFETY: a sender's `src` and a receiver's `dst` hold a block, on the host.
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
        // SAFETY: a sender's `src` and a receiver's `dst` hold a block, on the device.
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
    ///
    /// # Safety
    /// The handles are live. On the device, `src` holds a block for each of `to`, and `dst` one for
    /// each of `from`.
    unsafe fn grouped(
        self,
        nccl: &Nccl,
        [to, from]: [Range<usize>; 2],
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        let n = self.block;
        let at = |buffer: *mut c_void, index| {
            buffer.cast::<f64>().wrapping_add(index * self.block).cast()
        };
        // SAFETY: each transfer is one block, at an index that its buffer has, and the handles are
        // live. The group's end reports any error within it.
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
            return Err(error::invalid(format!("{} needs two ranks or more", collective.name)));
        }
        let block = bytes.div_ceil(blocks * size_of::<f64>());
        if c_int::try_from(block * blocks).is_err() {
            let size = Bytes(bytes);
            return Err(error::invalid(format!(
                "{size} is too large: MPI counts elements in 32 bits, so stay under 16 GiB"
            )));
        }
        Ok(Self { collective, place, block, bytes: block * blocks * size_of::<f64>() })
    }

    /// The elements in this rank's source and destination.
    pub fn lens(&self) -> [usize; 2] {
        (self.collective.blocks)(self.place).map(|blocks| blocks * self.block)
    }

    /// What the ranks pass to the call of this number.
    pub fn inputs(&self, call: usize) -> Inputs {
        Inputs { place: self.place, block: self.block, call }
    }

    /// Checks every element of this rank's destination.
    pub fn check(&self, inputs: &Inputs, dst: &[f64]) -> Result<()> {
        inputs.check(dst, self.collective.expected)
    }

    pub fn bus_factor(&self) -> f64 {
        (self.collective.bus_factor)(self.place.ranks as f64)
    }

    pub fn operands(&self, src: *mut f64, dst: *mut f64) -> Operands {
        Operands { src: src.cast(), dst: dst.cast(), block: self.block, place: self.place }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANKS: usize = 3;

    fn case(name: &str, rank: usize) -> Case {
        Case::new(Collective::named(name).unwrap(), 240, Place { rank, ranks: RANKS }).unwrap()
    }

    fn sources(name: &str, call: usize) -> [Vec<f64>; RANKS] {
        std::array::from_fn(|rank| {
            let case = case(name, rank);
            let mut src = vec![0.0; case.lens()[0]];
            case.inputs(call).fill(&mut src);
            src
        })
    }

    fn sum(sources: &[Vec<f64>]) -> Vec<f64> {
        (0..sources[0].len()).map(|i| sources.iter().map(|src| src[i]).sum()).collect()
    }

    #[test]
    fn only_the_right_result_of_this_call_passes() {
        let results = [
            ("all-reduce", sum(&sources("all-reduce", 5))),
            ("all-gather", sources("all-gather", 5).concat()),
            ("reduce-scatter", sum(&sources("reduce-scatter", 5))[10..20].to_vec()),
            ("broadcast", sources("broadcast", 5)[0].clone()),
        ];
        for (name, right) in results {
            let case = case(name, 1);
            let inputs = case.inputs(5);
            assert_eq!(right.len(), case.lens()[1], "{name}");
            case.check(&inputs, &right).unwrap();
            assert!(case.check(&case.inputs(6), &right).is_err(), "{name}: a stale result passed");
            for index in 0..right.len() {
                for value in [right[index].next_up(), f64::NAN] {
                    let mut wrong = right.clone();
                    wrong[index] = value;
                    let error = case.check(&inputs, &wrong).unwrap_err().to_string();
                    assert!(error.contains(&format!("element {index} is")), "{name}: {error}");
                }
            }
        }
    }
}
