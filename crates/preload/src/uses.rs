//! Which of the program's memory a call reads and writes on this rank.

use std::ffi::c_int;

use allcomm_engine::raw::{Blocks, Combine, Definition, InPlace, Who};
use mpi::ffi::{self, MPI_Comm};

use crate::call::{Buffer, Call, Kind, List};
use crate::datatypes::Measure;
use crate::errors::SUCCESS;
use crate::handles;

/// `MPI_Pack_size` gives an `int`, so it is asked only about data of less than this many bytes.
const MAX_SIZED_BY_MPI: i64 = 1 << 30;

/// A buffer, and how many of its blocks this rank uses.
#[derive(Clone, Copy)]
pub struct Used {
    pub buffer: Buffer,
    pub blocks: usize,
}

/// A set of blocks among the first 64 of a buffer.
#[derive(Clone, Copy, Default)]
pub struct BlockSet(u64);

impl BlockSet {
    const CAPACITY: usize = u64::BITS as usize;

    fn insert(&mut self, block: usize) {
        if block < Self::CAPACITY {
            self.0 |= 1 << block;
        }
    }

    pub fn contains(self, block: usize) -> bool {
        block < Self::CAPACITY && self.0 >> block & 1 == 1
    }
}

/// What a call does with its two buffers on this rank.
pub struct Uses {
    pub src: Used,
    pub dst: Used,
    /// The call reads the destination, or may leave some of its blocks as they are.
    pub keeps_dst: bool,
    pub writes_dst: bool,
    /// The blocks of the destination that belong to no neighbour, and are never written.
    pub left_alone: BlockSet,
}

/// This rank's place in a call's communicator.
struct Membership {
    rank: c_int,
    size: c_int,
    /// The ranks that it exchanges blocks with: those of the other group, in an intercommunicator.
    peers: usize,
    is_root: bool,
    /// It is one of the ranks that a root sends to or receives from. In an intercommunicator, those
    /// of the root's own group are not.
    is_leaf: bool,
}

impl Membership {
    /// # Safety
    /// `comm` is live.
    unsafe fn in_comm(comm: MPI_Comm, root: c_int) -> Self {
        let mut rank = 0;
        let mut size = 0;
        let mut is_inter = 0;
        // SAFETY: the caller's communicator is live, and every output can be written.
        unsafe {
            ffi::PMPI_Comm_rank(comm, &mut rank);
            ffi::PMPI_Comm_size(comm, &mut size);
            ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
        }
        let mut peers = size;
        let mut is_root = root == rank;
        if is_inter != 0 {
            // SAFETY: the caller's communicator is live and has a remote group, and the output can be written.
            unsafe { ffi::PMPI_Comm_remote_size(comm, &mut peers) };
            is_root = root == handles::ROOT;
        }
        Self { rank, size, peers: peers as usize, is_root, is_leaf: root >= 0 }
    }

    fn is_among(&self, who: Who) -> bool {
        match who {
            Who::All => self.is_leaf,
            Who::Root => self.is_root,
        }
    }
}

impl Uses {
    /// # Safety
    /// The call's arguments are [valid](Call), and its communicator is not null.
    pub unsafe fn of(call: &Call) -> Self {
        // SAFETY: the caller's communicator is valid and not null, so it is live.
        let place = unsafe { Membership::in_comm(call.comm, call.root) };
        let mut uses = Self {
            src: Used { buffer: call.src, blocks: 1 },
            dst: Used { buffer: call.dst, blocks: 1 },
            keeps_dst: call.src.is_in_place(),
            writes_dst: true,
            left_alone: BlockSet::default(),
        };
        match call.kind {
            Kind::Send => uses.dst.blocks = 0,
            Kind::Receive => uses.src.blocks = 0,
            Kind::Replace => {
                uses.src.blocks = 0;
                uses.keeps_dst = true;
            }
            Kind::SendReceive => {
                // SAFETY: the constant is never written.
                if call.source == unsafe { ffi::RSMPI_PROC_NULL } {
                    uses.dst.blocks = 0;
                }
            }
            Kind::ReduceLocal => uses.keeps_dst = true,
            Kind::Pack(_) => {
                // SAFETY: the caller's arguments are valid, and the destination is the packed buffer.
                unsafe { narrow_packed(&mut uses.dst.buffer, &call.src, call.comm) };
                uses.keeps_dst = true;
            }
            // SAFETY: the caller's arguments are valid, and the source is the packed buffer.
            Kind::Unpack(_) => unsafe { narrow_packed(&mut uses.src.buffer, &call.dst, call.comm) },
            Kind::Collective(collective) => match collective.definition() {
                // SAFETY: the caller's arguments are valid for the collective of this row.
                Some(row) => unsafe { uses.follow(row, &place) },
                None => {
                    uses.src.blocks = 0;
                    uses.dst.blocks = 0;
                }
            },
            Kind::Neighbours(blocks) => {
                // SAFETY: the caller's communicator is live, and this rank is in it.
                let neighbours = unsafe { Neighbours::of(call.comm, place.rank) };
                uses.src.blocks = match blocks {
                    Blocks::Common => neighbours.destinations.min(1),
                    Blocks::Personal => neighbours.destinations,
                };
                uses.dst.blocks = neighbours.sources;
                uses.keeps_dst = true;
                uses.left_alone = neighbours.absent;
            }
        }
        for used in [&mut uses.src, &mut uses.dst] {
            if used.buffer.is_in_place() {
                used.blocks = 0;
            }
        }
        uses
    }

    /// Takes the numbers of blocks from a `row` of the table of collectives.
    ///
    /// # Safety
    /// Any list of counts in the source has one for each rank.
    unsafe fn follow(&mut self, row: Definition, place: &Membership) {
        let sends = place.is_among(row.senders);
        let receives = place.is_among(row.receivers);
        if row.in_place == InPlace::Always {
            // A broadcast has one buffer, which its root only reads.
            self.src.blocks = 0;
            self.dst.blocks = usize::from(sends || receives);
            self.keeps_dst |= sends;
            self.writes_dst = !sends;
        } else if row.folds() && row.is_personal() {
            // A reduce-scatter has no offsets, so its source is taken as one block. In place, that is
            // in the destination.
            let src = self.src.buffer;
            // SAFETY: the caller vouches for a count for each rank.
            let count_of =
                |rank: c_int| unsafe { src.counts.at(rank as usize) }.unwrap_or(src.count);
            let total = (0..place.size).map(count_of).fold(0, i64::saturating_add);
            self.src.buffer.count = total;
            self.src.buffer.counts = List::None;
            self.dst.buffer.count = if src.is_in_place() { total } else { count_of(place.rank) };
        } else {
            self.src.blocks = if sends { row.source_blocks(place.peers) } else { 0 };
            self.dst.blocks = if receives { row.destination_blocks(place.peers) } else { 0 };
            // MPI doesn't write the first rank's result.
            self.keeps_dst |= row.combine == Combine::ExclusiveScan;
        }
    }
}

/// Cuts a `packed` buffer down to the bytes, from its position on, that the `unpacked` one takes. With
/// 64-bit addresses, no type is longer in `external32` than in the native form.
///
/// # Safety
/// The buffers and `comm` are the valid arguments of a call that packs or unpacks.
unsafe fn narrow_packed(packed: &mut Buffer, unpacked: &Buffer, comm: MPI_Comm) {
    // SAFETY: the caller's packed buffer has its position as its one offset.
    let Some(position) = (unsafe { packed.offsets.at(0) }) else { return };
    packed.count = packed.count.saturating_sub(position);
    // SAFETY: the caller's type is null or live.
    let Some(measure) = (unsafe { Measure::of(unpacked.datatype) }) else { return };
    if !(1..MAX_SIZED_BY_MPI).contains(&unpacked.count.saturating_mul(measure.size as i64)) {
        return;
    }
    let mut most = 0;
    // SAFETY: the type has been measured, the caller's communicator is live, and the output can be written.
    let code =
        unsafe { ffi::PMPI_Pack_size(unpacked.count as c_int, unpacked.datatype, comm, &mut most) };
    if code == SUCCESS {
        packed.count = packed.count.min(most.into());
    }
}

/// A rank's neighbours in the topology of a communicator.
struct Neighbours {
    /// The number that it receives from.
    sources: usize,
    /// The number that it sends to.
    destinations: usize,
    /// Those that would lie past a grid's closed edges.
    absent: BlockSet,
}

impl Neighbours {
    /// # Safety
    /// `comm` is live, and `rank` is this process's in it.
    unsafe fn of(comm: MPI_Comm, rank: c_int) -> Self {
        let mut topology = 0;
        let mut sources = 0;
        let mut destinations = 0;
        let mut absent = BlockSet::default();
        // SAFETY: the caller's communicator is live, each query is one of its topology's, every output
        // can be written, and the constant is never written.
        unsafe {
            ffi::PMPI_Topo_test(comm, &mut topology);
            if topology == handles::CARTESIAN {
                let mut axes = 0;
                ffi::PMPI_Cartdim_get(comm, &mut axes);
                for axis in 0..axes {
                    let mut before = 0;
                    let mut after = 0;
                    ffi::PMPI_Cart_shift(comm, axis, 1, &mut before, &mut after);
                    for neighbour in [before, after] {
                        if neighbour == ffi::RSMPI_PROC_NULL {
                            absent.insert(sources as usize);
                        }
                        sources += 1;
                    }
                }
                destinations = sources;
            } else if topology == handles::GRAPH {
                ffi::PMPI_Graph_neighbors_count(comm, rank, &mut sources);
                destinations = sources;
            } else if topology == handles::DISTRIBUTED_GRAPH {
                let mut is_weighted = 0;
                ffi::PMPI_Dist_graph_neighbors_count(
                    comm,
                    &mut sources,
                    &mut destinations,
                    &mut is_weighted,
                );
            }
        }
        Self { sources: sources as usize, destinations: destinations as usize, absent }
    }
}
