//! What the kernels take. Each `repr(C)` structure has a twin of the same name in `cuda/*.cuh`, where the
//! protocols are explained. All addresses are the GPU's.
//!
//! Two twins have other names: [`CopyPiece`] is `Piece` there, and [`ShortCall`] is `Payload`.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, AtomicU64};

use allcomm_types::Reduction;

use crate::strided::StridedCopy;

/// The most addresses that one [`Fold`] can list, as sources or as destinations, and the most ranks that can meet.
pub const MAX_LISTED: usize = 64;

/// The most bytes that a rank brings to a [`Meeting`].
pub const SHORT: usize = 64 << 10;

/// The offset of a slab's scratch memory. Before it lie a [`Board`], in the 8 KiB that are `BOARD` in `meet.cuh`, and then
/// two places for a short call's data.
pub const SCRATCH_START: usize = (8 << 10) + 2 * SHORT;

/// What the ranks that meet compare.
pub type MeetingHeader = [u64; 4];

/// A rank's state on the GPU, which starts as zeros.
#[repr(C)]
pub struct Board {
    /// Whether the board is closed, in the top bit, and the number of blocks that are at work.
    pub gate: u32,
    /// The call that is under way, or zero.
    pub holder: u32,
    /// A [`Failure`], or zero.
    pub failure: u32,
    /// The meetings so far that have carried data.
    pub short_calls: u32,
    /// The peers that the failure blames.
    pub blamed: u64,
    /// The meetings with each peer that this rank has come to.
    pub met: [u32; MAX_LISTED],
    /// The meetings that each peer has come to, which that peer writes.
    pub arrived: [u32; MAX_LISTED],
    /// Each peer's header, for an even meeting and for an odd one.
    pub headers: [[MeetingHeader; 2]; MAX_LISTED],
}

/// Why a rank's kernels have given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A peer came with another header.
    Mismatch = 1,
    /// A peer didn't come.
    Timeout,
    /// Two calls ran at once.
    Overlap,
    /// The host said so.
    Aborted,
}

impl Failure {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Mismatch, Self::Timeout, Self::Overlap, Self::Aborted];
}

/// What a rank's kernels and its host tell each other, in pinned memory. Sets of ranks have a bit for each.
#[repr(C)]
pub struct Status {
    /// The host sets this to end any wait, and to let a kernel that has given up return.
    pub aborts: AtomicU32,
    /// A [`Failure`], written after all that describes it, or zero.
    pub failure: AtomicU32,
    /// A number that changes with each long wait.
    pub waits: AtomicU32,
    /// The ranks that a kernel is being kept waiting for.
    pub awaited: AtomicU64,
    /// Those that were absent, or differed.
    pub blamed: AtomicU64,
    /// Those whose `headers` were seen, if one of them differed.
    pub compared: AtomicU64,
    /// This rank's own header, at the failure.
    pub header: [AtomicU64; 4],
    /// The headers that were seen, by rank.
    pub headers: [[AtomicU64; 4]; MAX_LISTED],
}

/// Makes a kernel do nothing once its rank has given up.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Guard {
    /// The rank's board, or null if the kernel runs in any case.
    pub board: *mut Board,
    /// A number that is not zero, and different for each call.
    pub call: u32,
}

impl Guard {
    /// The guard of a kernel that runs in any case.
    pub const NONE: Self = Self { board: null_mut(), call: 0 };
}

/// The inputs of a [`Fold`], in rank order.
#[derive(Clone, Copy, Debug)]
pub enum Sources<'a> {
    /// They are at these addresses.
    Listed(&'a [*const u8]),
    /// They are evenly spaced.
    Strided {
        /// The address of the first.
        first: *const u8,
        /// The bytes from one to the next.
        stride: usize,
        /// How many there are.
        count: usize,
    },
}

impl Sources<'_> {
    /// How many there are.
    pub fn count(&self) -> usize {
        match *self {
            Self::Listed(listed) => listed.len(),
            Self::Strided { count, .. } => count,
        }
    }
}

/// What each destination of a [`Fold`] receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Results {
    /// All get the fold of all sources.
    Same,
    /// Destination `i` gets the fold of the sources up to and including `i`.
    Prefixes,
    /// Each source has a block for each destination, side by side. Destination `i` gets the fold of the blocks `i`.
    Blocks,
}

/// A left fold of device arrays, with the same bits as on the CPU, written to several places.
#[derive(Clone, Copy, Debug)]
pub struct Fold<'a> {
    /// The arithmetic.
    pub reduction: Reduction,
    /// The inputs.
    pub sources: Sources<'a>,
    /// Each receives a result, and is disjoint from all sources. If all get the same, it may be one of them instead.
    pub destinations: &'a [*mut u8],
    /// Which result each receives.
    pub results: Results,
    /// The length of each destination, and of each block of a source.
    pub bytes: usize,
    /// What an average divides by.
    pub ranks: usize,
    /// What decides whether it runs.
    pub guard: Guard,
}

impl<'a> Fold<'a> {
    /// A fold that runs in any case, and has a source for each rank.
    pub fn new(
        reduction: Reduction,
        sources: Sources<'a>,
        destinations: &'a [*mut u8],
        bytes: usize,
    ) -> Self {
        let ranks = sources.count();
        let results = Results::Same;
        Self { reduction, sources, destinations, results, bytes, ranks, guard: Guard::NONE }
    }

    /// The number of different results.
    pub fn result_count(&self) -> usize {
        if self.results == Results::Same { 1 } else { self.destinations.len() }
    }
}

/// One copy, between ranges that don't overlap.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CopyPiece {
    /// What is read.
    pub src: *const u8,
    /// What is written.
    pub dst: *mut u8,
    /// The length of both.
    pub bytes: usize,
}

/// Several copies at once.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Pieces {
    /// What decides whether they run.
    pub guard: Guard,
    /// The copies, up to the first that is empty.
    pub pieces: [CopyPiece; Self::MAX],
}

impl Pieces {
    /// The most that one kernel takes.
    pub const MAX: usize = 16;
}

/// Several copies of boxes at once.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct StridedCopies {
    /// What decides whether they run.
    pub guard: Guard,
    /// The copies, up to the first that is empty.
    pub copies: [StridedCopy; 16],
}

/// Some fields of a halo's exchange. Where they are packed, each cell has its fields side by side.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fields {
    /// The fields' addresses, of which the first `count` are used.
    pub addresses: [*mut u8; Self::MAX],
    /// The number of fields here, which is not zero.
    pub count: u32,
    /// The fields in the whole exchange.
    pub stride: u32,
    /// The bytes of an element.
    pub size: u32,
}

impl Fields {
    /// The most that one kernel takes.
    pub const MAX: usize = 32;
}

/// The cells that a rank shares with one neighbour.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Face {
    /// Where they start in the list of indices.
    pub first: usize,
    /// Their number.
    pub cells: usize,
    /// Where they are packed.
    pub packed: *mut u8,
    /// Null, or a count in [`Board::met`]. For its odd meetings they are packed a `half` further on.
    pub meetings: *const u32,
}

/// Copies between the cells of fields and packed ones.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Faces {
    /// What decides whether they run.
    pub guard: Guard,
    /// The arrays.
    pub fields: Fields,
    /// Where each cell lies in a field; null if they lie in order. If the fields are written, none comes twice.
    pub indices: *const usize,
    /// The bytes from a face's place for even meetings to that for odd ones. See [`Face::meetings`].
    pub half: usize,
    /// Whether the packed cells are the ones written.
    pub packs: bool,
    /// The faces, up to the first that is empty.
    pub faces: [Face; 32],
}

/// Folds packed ghosts into their owners.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Accumulation {
    /// What decides whether it runs.
    pub guard: Guard,
    /// The arrays.
    pub fields: Fields,
    /// Where each of `count` different cells lies in a field.
    pub owners: *const usize,
    /// Where each one's ghosts start in the next list, and then the length of that.
    pub starts: *const usize,
    /// The ghosts' places among the packed cells, in the order of the fold.
    pub ghosts: *const usize,
    /// The packed cells.
    pub packed: *const u8,
    /// The number of owners.
    pub count: usize,
    /// An `ElementType`.
    pub element: u32,
    /// An `Op`, other than the average.
    pub op: u32,
}

/// A short collective, which a [`Meeting`] of all ranks runs by itself.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ShortCall {
    /// What this rank sends.
    pub src: *const u8,
    /// The destination, which gets a block from each sender, or their fold.
    pub dst: *mut u8,
    /// The bytes of `src`, at most [`SHORT`].
    pub sent: u32,
    /// Where this rank's block lies in what each sender sends.
    pub skip: u32,
    /// The bytes of a block.
    pub block: u32,
    /// The first rank that sends; for a fold, 0.
    pub first_sender: u32,
    /// How many do, or 0 if this rank receives nothing.
    pub senders: u32,
    /// An `ElementType`, if it folds.
    pub element: u32,
    /// An `Op`, if it folds.
    pub op: u32,
    /// Whether there is a payload at all.
    pub is_present: bool,
    /// Whether the blocks are folded.
    pub folds: bool,
}

impl ShortCall {
    /// The payload of a meeting that only meets.
    pub const NONE: Self = Self {
        src: null(),
        dst: null_mut(),
        sent: 0,
        skip: 0,
        block: 0,
        first_sender: 0,
        senders: 0,
        element: 0,
        op: 0,
        is_present: false,
        folds: false,
    };
}

/// Holds a stream until some peers' streams have come to the same point.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Meeting {
    /// The call's guard, which has a board.
    pub guard: Guard,
    /// This rank's status.
    pub status: *mut Status,
    /// Null, or the word that gets `ticket` at the end of the call, even after a failure.
    pub ticket_word: *mut u32,
    /// The peers that it meets, with a bit for each.
    pub peers: u64,
    /// How long it waits for them.
    pub timeout_ns: u64,
    /// What the peers' headers must equal.
    pub header: MeetingHeader,
    /// What is written to `ticket_word`.
    pub ticket: u32,
    /// This rank's place in `boards`.
    pub rank: u32,
    /// The number of boards.
    pub size: u32,
    /// Whether it does the first half of a meeting, which tells the peers and never waits.
    pub arrives: bool,
    /// Whether it does the second half, which waits for them.
    pub waits: bool,
    /// Whether it is the call's last kernel.
    pub ends_call: bool,
    /// Whether it gives up, whatever else it would do.
    pub quits: bool,
    /// Whether all boards are on one GPU.
    pub shares_gpu: bool,
    /// The data that travels with it.
    pub payload: ShortCall,
    /// Every rank's board.
    pub boards: [*mut Board; MAX_LISTED],
}

/// A kernel and its argument.
#[derive(Clone, Copy, Debug)]
pub enum Kernel<'a> {
    /// Folds arrays.
    Fold(&'a Fold<'a>),
    /// Copies ranges of bytes.
    Pieces(&'a Pieces),
    /// Copies boxes of arrays.
    Strided(&'a StridedCopies),
    /// Packs or unpacks a halo's cells.
    Faces(&'a Faces),
    /// Folds a halo's ghosts into their owners.
    Accumulation(&'a Accumulation),
    /// Waits for other ranks.
    Meeting(&'a Meeting),
}
