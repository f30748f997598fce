//! The arguments of an MPI call on arrays, whatever its language and its width of counts.

use std::ffi::{c_int, c_void};
use std::ptr;

use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op, MPI_Request, MPI_Status};

use crate::handles::IN_PLACE;

/// What a call does with its two buffers. Forms with varying counts or types are of the same kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Send,
    Receive,
    Exchange,
    Replace,
    /// Reads both, and writes the destination, on this rank alone.
    Update,
    Convert,
    // The rest are collectives.
    Barrier,
    Broadcast,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Reduce,
    AllReduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    NeighbourAllGather,
    NeighbourAllToAll,
}

impl Kind {
    /// By number, which a constant parameter can be.
    pub const ALL: [Self; 19] = {
        use Kind::*;
        [
            Send,
            Receive,
            Exchange,
            Replace,
            Update,
            Convert,
            Barrier,
            Broadcast,
            Gather,
            Scatter,
            AllGather,
            AllToAll,
            Reduce,
            AllReduce,
            ReduceScatter,
            Scan,
            ExclusiveScan,
            NeighbourAllGather,
            NeighbourAllToAll,
        ]
    };

    #[inline]
    pub fn is_collective(self) -> bool {
        self >= Self::Barrier
    }

    #[inline]
    pub fn is_reduction(self) -> bool {
        (Self::Reduce..=Self::ExclusiveScan).contains(&self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Blocking,
    Started,
    Persistent,
}

/// A count or an offset for each block.
#[derive(Clone, Copy)]
pub enum List {
    None,
    Narrow(*const c_int),
    Wide(*const i64),
}

impl From<*const c_int> for List {
    fn from(first: *const c_int) -> Self {
        Self::Narrow(first)
    }
}

impl From<*const i64> for List {
    fn from(first: *const i64) -> Self {
        Self::Wide(first)
    }
}

impl List {
    #[inline]
    pub fn is_given(self) -> bool {
        !matches!(self, Self::None)
    }

    /// # Safety
    /// If it is given and not null, it is that long. A null one has only -1, which is no count.
    #[inline]
    pub unsafe fn at(self, index: usize) -> Option<i64> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::None => None,
                Self::Narrow(first) if !first.is_null() => Some(first.add(index).read().into()),
                Self::Wide(first) if !first.is_null() => Some(first.add(index).read()),
                _ => Some(-1),
            }
        }
    }
}

/// The program's handles of type `H`.
#[derive(Clone, Copy)]
pub enum Handles<H> {
    None,
    C(*const H),
    Fortran(*const c_int),
}

impl<H> From<*const H> for Handles<H> {
    fn from(first: *const H) -> Self {
        Self::C(first)
    }
}

impl<H> From<*mut H> for Handles<H> {
    fn from(first: *mut H) -> Self {
        Self::C(first)
    }
}

impl<H: Copy> Handles<H> {
    /// # Safety
    /// If they are given and not null, there are that many. `convert` takes Fortran's to C's.
    #[inline]
    pub unsafe fn at(self, index: usize, convert: unsafe extern "C" fn(c_int) -> H) -> Option<H> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::C(first) if !first.is_null() => Some(*first.add(index)),
                Self::Fortran(first) => Some(convert(*first.add(index))),
                _ => None,
            }
        }
    }
}

/// A buffer, which has a block for one rank or for each.
#[derive(Clone, Copy)]
pub struct Side {
    pub address: *mut c_void,
    pub count: i64,
    pub datatype: MPI_Datatype,
    pub counts: List,
    /// In bytes if there are `datatypes`, and else in extents.
    pub offsets: List,
    pub datatypes: Handles<MPI_Datatype>,
}

impl Side {
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.address == IN_PLACE
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub form: Form,
    pub src: Side,
    pub dst: Side,
    pub op: MPI_Op,
    pub root: c_int,
    pub comm: MPI_Comm,
    pub status: *mut MPI_Status,
    pub request: Handles<MPI_Request>,
}

impl Call {
    /// With no buffers yet. One that has no type holds bytes.
    #[inline(always)]
    pub fn new(kind: Kind, form: Form) -> Self {
        // SAFETY: the constants are never written.
        let (datatype, op, comm) =
            unsafe { (ffi::RSMPI_UINT8_T, ffi::RSMPI_SUM, ffi::RSMPI_COMM_SELF) };
        let address = ptr::null_mut();
        let datatypes = Handles::None;
        let side = Side {
            address,
            count: 0,
            datatype,
            counts: List::None,
            offsets: List::None,
            datatypes,
        };
        Self {
            kind,
            form,
            src: side,
            dst: side,
            op,
            root: 0,
            comm,
            status: ptr::null_mut(),
            request: Handles::None,
        }
    }

    /// Whether MPI will find the communicator null.
    #[inline]
    pub fn lacks_comm(&self) -> bool {
        // SAFETY: the constant is never written.
        self.comm == unsafe { ffi::RSMPI_COMM_NULL } || self.comm.0 as usize == 0
    }

    /// Whether a CUDA-aware Open MPI would reduce or convert its arrays on the CPU where they are. Its component that first copies them
    /// to the host has only the blocking reductions with one count.
    pub fn computes_unstaged_in_open_mpi(&self) -> bool {
        // Only the calls that pack to or unpack from an external form have a wide position.
        let is_external = matches!(
            (self.kind, self.src.offsets, self.dst.offsets),
            (Kind::Update, _, List::Wide(_)) | (Kind::Convert, List::Wide(_), _)
        );
        // `MPI_Pack`, which is of the same kind, has a position.
        let is_reduce_local = self.kind == Kind::Update && !self.dst.offsets.is_given();
        let is_covered = self.form == Form::Blocking && !self.is_varying();
        is_external || is_reduce_local || (self.kind.is_reduction() && !is_covered)
    }

    /// Whether it is a form with a count for each rank.
    #[inline]
    pub fn is_varying(&self) -> bool {
        self.src.counts.is_given() || self.dst.counts.is_given()
    }
}
