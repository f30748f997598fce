//! The calls whose costs `scale.rs` counts. Each checks its own result.

use allcomm_engine::raw::{Arguments, Collective, Communicator, Cuts, Parts};
use allcomm_types::{Datatype, ElementType, Op, Result};

use crate::common::raw;

const ROOT: usize = 9;

/// The elements of a short block, which makes 64 bytes.
const BLOCK: usize = 8;

/// A call on `f64`, unless its name says otherwise. A `len` is in elements.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Barrier,
    AllReduce {
        len: usize,
    },
    AllReduceOfBf16,
    ReduceOfMaxima,
    Broadcast,
    Scan,
    /// An all-to-all of varying parts, in which each rank sends a block to the next rank only.
    AllToAllToTheNext,
    AllGather,
    /// An all-gather of parts from nothing to one block.
    AllGatherVarying,
    ReduceScatter {
        op: Op,
        len: usize,
    },
}

pub const CALLS: [Call; 12] = [
    Call::Barrier,
    Call::AllReduce { len: 1 },
    Call::AllReduce { len: 128 },
    Call::AllReduce { len: 8192 },
    Call::AllReduceOfBf16,
    Call::ReduceOfMaxima,
    Call::Broadcast,
    Call::Scan,
    Call::AllToAllToTheNext,
    Call::AllGather,
    Call::AllGatherVarying,
    Call::ReduceScatter { op: Op::Sum, len: BLOCK },
];

impl Call {
    pub fn make(self, world: &Communicator) -> Result<()> {
        let rank = world.rank();
        let size = world.size();
        let sums = |collective, len| Case { op: Some(Op::Sum), ..Case::new(collective, len) };
        match self {
            Self::Barrier => world.barrier(),
            Self::AllReduce { len } => {
                sums(Collective::AllReduce, len).check(world, &|at| sum(size, at))
            }
            Self::AllReduceOfBf16 => all_reduce_of_bf16(world),
            Self::ReduceOfMaxima => {
                let mut case = Case::new(Collective::Reduce, 8192);
                case.op = Some(Op::Max);
                case.root = Some(ROOT);
                if rank != ROOT {
                    case.dst_len = 0;
                }
                case.check(world, &|at| value(size - 1, at))
            }
            Self::Broadcast => {
                let case = Case { root: Some(ROOT), ..Case::new(Collective::Broadcast, 8192) };
                case.check(world, &|at| value(ROOT, at))
            }
            Self::Scan => sums(Collective::Scan, 1024).check(world, &|at| sum(rank + 1, at)),
            Self::AllToAllToTheNext => {
                let only = |peer: usize| {
                    let mut counts = vec![0; size];
                    counts[peer] = BLOCK;
                    counts
                };
                let before = (rank + size - 1) % size;
                let mut case = Case::new(Collective::AllToAllVarying, BLOCK);
                case.src_counts = Some(only((rank + 1) % size));
                case.dst_counts = Some(only(before));
                case.check(world, &|at| value(before, at))
            }
            Self::AllGather => {
                let case =
                    Case { dst_len: BLOCK * size, ..Case::new(Collective::AllGather, BLOCK) };
                case.check(world, &|at| value(at / BLOCK, at % BLOCK))
            }
            Self::AllGatherVarying => {
                let counts = Vec::from_iter((0..size).map(|rank| rank % (BLOCK + 1)));
                let mut all = Vec::new();
                for (rank, &count) in counts.iter().enumerate() {
                    all.extend((0..count).map(|at| value(rank, at)));
                }
                let mut case = Case::new(Collective::AllGatherVarying, counts[rank]);
                case.dst_len = all.len();
                case.dst_counts = Some(counts);
                case.check(world, &|at| all[at])
            }
            Self::ReduceScatter { op, len } => {
                let mut case = Case::new(Collective::ReduceScatter, len);
                case.op = Some(op);
                case.src_len = len * size;
                let divisor = if op == Op::Avg { size as f64 } else { 1.0 };
                case.check(world, &|at| sum(size, len * rank + at) / divisor)
            }
        }
    }
}

/// The element `at` of a rank's source.
fn value(rank: usize, at: usize) -> f64 {
    (rank * 3 + at) as f64
}

/// The sum of the elements `at` of the first so many `ranks`.
fn sum(ranks: usize, at: usize) -> f64 {
    (3 * ranks * (ranks - 1) / 2 + ranks * at) as f64
}

/// One rank's arguments to a collective.
#[derive(Debug)]
struct Case {
    collective: Collective,
    op: Option<Op>,
    root: Option<usize>,
    src_len: usize,
    dst_len: usize,
    src_counts: Option<Vec<usize>>,
    dst_counts: Option<Vec<usize>>,
}

impl Case {
    fn new(collective: Collective, len: usize) -> Self {
        Self {
            collective,
            op: None,
            root: None,
            src_len: len,
            dst_len: len,
            src_counts: None,
            dst_counts: None,
        }
    }

    /// Makes the call, and asserts that each element of its result is as `expected`.
    fn check(&self, world: &Communicator, expected: &dyn Fn(usize) -> f64) -> Result<()> {
        let mut src = Vec::from_iter((0..self.src_len).map(|at| value(world.rank(), at)));
        let mut dst = vec![0.0; self.dst_len];
        let arguments = Arguments::new::<f64>(self.collective, Some(raw(&mut src)), raw(&mut dst));
        let arguments = Arguments { op: self.op, root: self.root, ..arguments };
        let src_parts = self.src_counts.as_deref().map(Parts::packed);
        let dst_parts = self.dst_counts.as_deref().map(Parts::packed);
        if src_parts.is_none() && dst_parts.is_none() {
            // SAFETY: the call needs the only access to both arrays, which are this function's own.
            unsafe { world.collective(arguments) }?;
        } else {
            // SAFETY: the call needs the only access to both arrays, which are this function's own.
            unsafe {
                world.collective_varying(
                    arguments,
                    Cuts { source: src_parts, destination: dst_parts },
                )
            }?;
        }
        assert!(dst.iter().enumerate().all(|(at, &found)| found == expected(at)), "{self:?}");
        Ok(())
    }
}

/// Adds ones to 256, each of which a sum in half precision would lose.
fn all_reduce_of_bf16(world: &Communicator) -> Result<()> {
    // A `bf16` is the upper half of an `f32`.
    let mine: f32 = if world.rank() == 0 { 256.0 } else { 1.0 };
    let mut halves = vec![(mine.to_bits() >> 16) as u16; 4096];
    let arguments = Arguments::new::<u16>(Collective::AllReduce, None, raw(&mut halves));
    let arguments = Arguments { element: Datatype::from(ElementType::Bf16), ..arguments };
    // SAFETY: the call needs the only access to the array, which is this function's own.
    unsafe { world.collective(arguments.op(Op::Sum)) }?;
    let sum = f32::from_bits(u32::from(halves[4095]) << 16);
    assert!((sum / (255 + world.size()) as f32 - 1.0).abs() <= 1.0 / 256.0, "{sum}");
    Ok(())
}
