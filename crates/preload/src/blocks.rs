//! Which of the program's memory a call reads and writes on this rank.

use std::ffi::c_int;

use mpi::ffi::{self, MPI_Comm, MPI_Datatype};

use crate::call::{Call, Handles, Kind, List, Side};
use crate::datatypes::Measure;
use crate::handles;

/// So many elements of a type, at an address.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: *mut u8,
    pub count: usize,
    pub datatype: MPI_Datatype,
    pub measure: Measure,
}

impl Block {
    /// The bytes of data in it.
    #[inline]
    pub fn len(&self) -> usize {
        self.count * self.measure.size
    }
}

impl Side {
    /// Its first `count` blocks. `None` stands for one that MPI refuses.
    ///
    /// # Safety
    /// The lists are that long, and the types null or live.
    #[inline(always)]
    pub unsafe fn blocks(
        &self,
        count: usize,
        measure: impl Fn(MPI_Datatype) -> Option<Measure>,
    ) -> impl Iterator<Item = Option<Block>> {
        let has_one_type = matches!(self.datatypes, Handles::None);
        let common = (count > 0 && has_one_type).then(|| measure(self.datatype)).flatten();
        // SAFETY: the caller's promise.
        (0..count).map(
            #[inline(always)]
            move |index| unsafe {
                let count = usize::try_from(self.counts.at(index).unwrap_or(self.count)).ok()?;
                let (datatype, measure) = match self.datatypes.at(index, ffi::RSMPI_Type_f2c) {
                    None => (self.datatype, common?),
                    Some(datatype) if count == 0 => (datatype, Measure::BYTE),
                    Some(datatype) => (datatype, measure(datatype)?),
                };
                isize::try_from(count.checked_mul(measure.size)?).ok()?;
                let offset =
                    self.offsets.at(index).unwrap_or((index as i64).wrapping_mul(self.count))
                        as isize;
                let offset =
                    if has_one_type { offset.wrapping_mul(measure.extent) } else { offset };
                Some(Block {
                    address: self.address.cast::<u8>().wrapping_offset(offset),
                    count,
                    datatype,
                    measure,
                })
            },
        )
    }
}

/// A call's two buffers, each with the number of blocks that this rank uses.
pub struct Uses {
    pub src: (Side, usize),
    pub dst: (Side, usize),
    /// The call reads the destination, or may leave some of its blocks as they are.
    pub keeps_dst: bool,
    pub writes_dst: bool,
    /// A bit for each block of the destination that belongs to no neighbour.
    pub left_alone: u64,
}

impl Uses {
    /// # Safety
    /// The arguments are as valid as MPI needs them to be, and the communicator is not null.
    pub unsafe fn of(call: &Call) -> Self {
        use Kind::*;
        let Call { kind, mut src, mut dst, root, comm, .. } = *call;
        let [mut rank, mut size, mut is_inter] = [0; 3];
        // SAFETY: the caller's promise, and every output can be written.
        let peers = unsafe {
            ffi::PMPI_Comm_rank(comm, &mut rank);
            ffi::PMPI_Comm_size(comm, &mut size);
            ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
            let mut peers = size;
            (is_inter != 0).then(|| ffi::PMPI_Comm_remote_size(comm, &mut peers));
            peers as usize
        };
        let is_root = root == if is_inter == 0 { rank } else { handles::ROOT };
        let leaf = usize::from(root >= 0);
        let all = if is_root { peers } else { 0 };
        let in_place = src.is_in_place();
        let mut left_alone = 0;
        let (reads, writes) = match kind {
            Barrier => (0, 0),
            Send => (1, 0),
            Receive | Replace => (0, 1),
            // SAFETY: the constant is never written.
            Exchange => (1, usize::from(root != unsafe { ffi::RSMPI_PROC_NULL })),
            Update | Convert => {
                // SAFETY: the caller's promise.
                unsafe {
                    narrow_packed(&mut src, &call.dst, comm);
                    narrow_packed(&mut dst, &call.src, comm);
                }
                (1, 1)
            }
            AllReduce | Scan | ExclusiveScan => (1, 1),
            Broadcast => (0, leaf.max(is_root.into())),
            Gather => (leaf, all),
            Scatter => (all, leaf),
            AllGather => (1, peers),
            AllToAll => (peers, peers),
            Reduce => (leaf, is_root.into()),
            ReduceScatter => {
                let count = |rank: c_int| {
                    // SAFETY: the program passes a count for each rank.
                    unsafe { call.src.counts.at(rank as usize) }.unwrap_or(call.src.count)
                };
                src.count = (0..size).map(count).fold(0, i64::saturating_add);
                src.counts = List::None;
                dst.count = if in_place { src.count } else { count(rank) };
                (1, 1)
            }
            NeighbourAllGather | NeighbourAllToAll => {
                // SAFETY: the caller's promise.
                let [sources, destinations] = unsafe { degrees(comm, rank, &mut left_alone) };
                (
                    if kind == NeighbourAllGather { destinations.min(1) } else { destinations },
                    sources,
                )
            }
        };
        let only_reads = kind == Broadcast && is_root;
        let used = |side: Side, blocks| (side, if side.is_in_place() { 0 } else { blocks });
        let keeps = matches!(
            kind,
            Replace | Update | ExclusiveScan | NeighbourAllGather | NeighbourAllToAll
        );
        Self {
            src: used(src, reads),
            dst: used(dst, writes),
            keeps_dst: keeps || in_place || only_reads,
            writes_dst: !only_reads,
            left_alone,
        }
    }
}

/// If `packed` has a position, cuts it down to the bytes from there on that the `other` side takes. With 64-bit addresses, no type is
/// longer in `external32` than in the native form.
unsafe fn narrow_packed(packed: &mut Side, other: &Side, comm: MPI_Comm) {
    // SAFETY: the caller's arguments are valid, and the output can be written.
    unsafe {
        let Some(position) = packed.offsets.at(0) else { return };
        let bytes =
            Measure::of(other.datatype).map(|it| other.count.saturating_mul(it.size as i64));
        let mut most = 0;
        packed.count = packed.count.saturating_sub(position);
        if bytes.is_some_and(|bytes| (1..1 << 30).contains(&bytes))
            && ffi::PMPI_Pack_size(other.count as c_int, other.datatype, comm, &mut most) == 0
        {
            packed.count = packed.count.min(most.into());
        }
    }
}

/// How many neighbours `rank` receives from and sends to. Those past a grid's closed edges get their bits in `absent`.
unsafe fn degrees(comm: MPI_Comm, rank: c_int, absent: &mut u64) -> [usize; 2] {
    let [mut topology, mut sources, mut destinations] = [0; 3];
    let [cartesian, graph, distributed] = handles::TOPOLOGIES;
    // SAFETY: the caller's communicator is live, and every output can be written.
    unsafe {
        ffi::PMPI_Topo_test(comm, &mut topology);
        if topology == cartesian {
            ffi::PMPI_Cartdim_get(comm, &mut sources);
            for axis in 0..sources.min(32) {
                let [mut before, mut after] = [0; 2];
                ffi::PMPI_Cart_shift(comm, axis, 1, &mut before, &mut after);
                let [before, after] =
                    [before, after].map(|it| u64::from(it == ffi::RSMPI_PROC_NULL));
                *absent |= (before | after << 1) << (2 * axis);
            }
            (sources, destinations) = (2 * sources, 2 * sources);
        } else if topology == graph {
            ffi::PMPI_Graph_neighbors_count(comm, rank, &mut sources);
            destinations = sources;
        } else if topology == distributed {
            ffi::PMPI_Dist_graph_neighbors_count(comm, &mut sources, &mut destinations, &mut 0);
        }
    }
    [sources as usize, destinations as usize]
}
