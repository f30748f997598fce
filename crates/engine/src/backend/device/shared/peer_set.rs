//! Sets of the ranks that share slabs, in the form that the kernels use.

/// Some peers. A peer is numbered by its place in the list of ranks that share slabs, and has the bit of that number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerSet(u64);

impl PeerSet {
    pub const NONE: Self = Self(0);

    /// The peers from 0 up to `count`, which is not 0.
    pub fn first(count: usize) -> Self {
        Self(u64::MAX >> (u64::BITS as usize - count))
    }

    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn with(self, peer: usize) -> Self {
        Self(self.0 | 1 << peer)
    }

    pub fn without(self, peer: usize) -> Self {
        Self(self.0 & !(1 << peer))
    }

    /// The peers in ascending order.
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let end = (u64::BITS - self.0.leading_zeros()) as usize;
        (0..end).filter(move |peer| self.0 >> peer & 1 == 1)
    }
}

/// What a stream is doing at its meetings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Awaiting {
    /// The peers that it is being kept waiting for.
    pub peers: PeerSet,
    /// A number that changes when it moves on.
    pub step: u32,
}

impl Awaiting {
    pub const NOBODY: Self = Self { peers: PeerSet::NONE, step: 0 };
}
