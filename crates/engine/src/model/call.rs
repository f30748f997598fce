//! A call as plain data, and the fixed-size header in which ranks compare it.

use std::fmt;

use allcomm_shm::Header;
pub(crate) use allcomm_types::digest;
use allcomm_types::{Datatype, ElementType, Op, Order, Signature};
use bytemuck::{Pod, Zeroable};

macro_rules! collectives {
    ($($variant:ident => $name:literal,)*) => {
        /// Everything that all ranks of a communicator must call together.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Collective {
            $($variant,)*
        }

        impl Collective {
            const ALL: &[Self] = &[$(Self::$variant,)*];
            const NAMES: &[&str] = &[$($name,)*];

            /// The one that errors call by that `name`.
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            #[inline]
            pub(crate) fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        impl fmt::Display for Collective {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

collectives! {
    Init => "init",
    Info => "info",
    Barrier => "barrier",
    AllReduce => "all_reduce",
    AllGather => "all_gather",
    ReduceScatter => "reduce_scatter",
    Broadcast => "broadcast",
    Reduce => "reduce",
    Gather => "gather",
    Scatter => "scatter",
    AllToAll => "all_to_all",
    AllGatherVarying => "all_gather_varying",
    GatherVarying => "gather_varying",
    ScatterVarying => "scatter_varying",
    AllToAllVarying => "all_to_all_varying",
    Duplicate => "duplicate",
    Split => "split",
    SplitByNode => "split_by_node",
    Subset => "subset",
    Handle => "raw_handle",
    SharedArray => "shared_array",
    ExactSum => "exact_sum",
    ExactDot => "exact_dot",
    Grid => "grid",
    Halo => "halo",
    IndexedHalo => "indexed halo",
    GatherField => "gather of a field",
    ScatterField => "scatter of a field",
    Capture => "capture",
    Launch => "launch of a graph",
    FirstExchange => "first halo exchange on the GPU",
    Exchange => "halo exchange",
    Scan => "scan",
    ExclusiveScan => "exclusive_scan",
    AllReduceWith => "all_reduce_with",
    MaxWithRank => "max_with_rank",
    MinWithRank => "min_with_rank",
    AllReduceMany => "all_reduce_many",
    AllGatherCounted => "all_gather_counted",
    GatherCounted => "gather_counted",
    AllToAllCounted => "all_to_all_counted",
    AllToAllSparse => "all_to_all_sparse",
    BroadcastValue => "broadcast_value",
    GatherValue => "gather_value",
    AllGatherValue => "all_gather_value",
}

/// Where a call's arrays live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Host,
    Device,
}

/// What a call on device arrays has done when it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Blocking,
    /// Other ranks may block in the same call.
    Enqueued,
    Captured,
}

/// What must be equal on all ranks. A call's number is not part of it: every call is compared, so
/// ranks that meet are at the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub collective: Collective,
    pub element: Option<Datatype>,
    pub op: Option<Op>,
    pub root: Option<u32>,
    /// The elements that one rank sends to one other.
    pub count: u64,
    pub order: Order,
    pub memory: MemoryKind,
    pub mode: Mode,
    /// A [`digest`] of whatever else must be equal.
    pub digest: u32,
    /// This rank can't go on. It still joins the agreement, or the others would wait for it.
    pub failed: bool,
}

/// In a header, in the place of a number's type.
const OTHER: u8 = u8::MAX - 1;

impl Call {
    /// A call with no arguments.
    pub fn bare(collective: Collective) -> Self {
        Self {
            collective,
            element: None,
            op: None,
            root: None,
            count: 0,
            order: Order::C,
            memory: MemoryKind::Host,
            mode: Mode::Blocking,
            digest: 0,
            failed: false,
        }
    }

    /// Elements that are not numbers are counted in bytes, so that equal headers mean equal lengths even if two types'
    /// hashes collide.
    #[inline(always)]
    pub fn header(&self) -> Header {
        let (element, hash, count) = match &self.element {
            None => (u8::MAX, 0, self.count),
            Some(Datatype::Number(number)) => (*number as u8, 0, self.count),
            Some(Datatype::Other(it, _)) => (OTHER, it.hash, self.count * u64::from(it.size)),
        };
        let flags = u8::from(self.order == Order::Fortran)
            | u8::from(self.memory == MemoryKind::Device) << 1
            | u8::from(self.failed) << 2
            | (self.mode as u8) << 3;
        let small = [self.collective as u8, element, self.op.map_or(u8::MAX, |op| op as u8), flags];
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        [
            join(hash, u32::from_le_bytes(small)),
            count,
            join(self.root.unwrap_or(u32::MAX), self.digest),
        ]
    }

    /// Of a reduction: its operator's identity, and the bytes of that which an element has.
    pub fn identity(&self) -> ([u8; 16], usize) {
        let (element, op) = self.element.zip(self.op).expect("a reduction has both");
        (element.identity(op), element.size())
    }

    /// As call `number`, in words. An exchange has no number, but keeps its halo's own count where a root would be.
    pub fn numbered(&self, number: u64) -> String {
        match self.root {
            Some(count) if self.collective == Collective::Exchange => {
                format!("exchange {count} of the halo from call {}", self.digest)
            }
            _ => format!("{self} (call {number})"),
        }
    }

    /// The inverse of [`header`](Self::header), but for the signature.
    pub fn from_header([first, count, last]: Header) -> Self {
        let [collective, element, op, flags] = (first as u32).to_le_bytes().map(usize::from);
        let other = || Datatype::Other(Signature::of_bytes((first >> 32) as u32), None);
        let number = ElementType::ALL.get(element).map(|&number| number.into());
        Self {
            collective: Collective::ALL.get(collective).copied().unwrap_or(Collective::Init),
            element: number.or((element == usize::from(OTHER)).then(other)),
            op: Op::ALL.get(op).copied(),
            root: Some((last >> 32) as u32).filter(|&root| root != u32::MAX),
            count,
            order: if flags & 1 == 0 { Order::C } else { Order::Fortran },
            memory: if flags & 2 == 0 { MemoryKind::Host } else { MemoryKind::Device },
            mode: [Mode::Blocking, Mode::Enqueued, Mode::Captured][(flags >> 3).min(2)],
            digest: last as u32,
            failed: flags & 4 != 0,
        }
    }
}

/// A header, and what that leaves out of an element type that is not a number.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Spelled(Header, Signature);

impl Spelled {
    pub fn of(call: &Call) -> Self {
        match call.element {
            Some(Datatype::Other(signature, _)) => Self(call.header(), signature),
            _ => Self(call.header(), Signature::zeroed()),
        }
    }

    pub fn call(self) -> Call {
        let call = Call::from_header(self.0);
        let Self(_, signature) = self;
        let Some(count) = call.count.checked_div(signature.size.into()) else { return call };
        Call { element: Some(Datatype::Other(signature, None)), count, ..call }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element {
            Some(element) if self.count > 0 => {
                write!(f, "{} of {} x {element}", self.collective, self.count)
            }
            _ => self.collective.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_loses_nothing() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut elements = vec![Datatype::of::<bool>(), Datatype::of::<[f64; 3]>()];
        elements.extend(ElementType::ALL.iter().map(|&number| Datatype::from(number)));
        for _ in 0..1000 {
            let call = Call {
                collective: *random.choice(Collective::ALL).unwrap(),
                element: elements.get(random.usize(..20)).copied(),
                op: Op::ALL.get(random.usize(..10)).copied(),
                root: random.bool().then(|| random.u32(..u32::MAX)),
                count: random.u64(..1 << 58),
                order: if random.bool() { Order::C } else { Order::Fortran },
                memory: if random.bool() { MemoryKind::Host } else { MemoryKind::Device },
                mode: [Mode::Blocking, Mode::Enqueued, Mode::Captured][random.usize(..3)],
                digest: random.u32(..),
                failed: random.bool(),
            };
            assert_eq!(Spelled::of(&call).call(), call);
        }
    }
}
