//! The peers that a user can ask for, and the kinds of array that they take.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use crate::memory::{Memory, write_name};

/// The kind of array that our call is timed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ArrayKind {
    Host,
    /// Ours are shared arrays, and the peers' ordinary ones
    Shared,
    Device,
}

impl ArrayKind {
    pub fn memory(self) -> Memory {
        if self == Self::Device { Memory::Device } else { Memory::Host }
    }
}

/// A peer is another way to do a call's work, with which ours is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Peer {
    /// Host: the plain MPI call
    Mpi,
    /// Host, for reference: every rank copies its larger array once
    Copy,
    /// Device: copy down, MPI, copy up, through pageable buffers
    CopyMpi,
    /// Device: the same through pinned buffers
    CopyMpiPinned,
    /// Device: the plain NCCL call, and the wait for its stream
    Nccl,
    /// Device, for reference: every rank copies its source down and its destination up, at once
    PcieFloor,
    /// Device, for reference: rank 0 alone copies as many bytes as all ranks' larger arrays hold
    DeviceCopy,
}

impl Peer {
    pub fn memory(self) -> Memory {
        match self {
            Self::Mpi | Self::Copy => Memory::Host,
            _ => Memory::Device,
        }
    }

    pub fn needs_mpi(self) -> bool {
        matches!(self, Self::Mpi | Self::CopyMpi | Self::CopyMpiPinned)
    }

    pub fn is_default(self) -> bool {
        !matches!(self, Self::Copy | Self::DeviceCopy)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(self, f)
    }
}
