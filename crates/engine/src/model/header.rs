//! A [`Call`] packed into the three words in which ranks compare it.
//!
//! | word | high half | low half |
//! |---|---|---|
//! | 0 | the hash of an element type that is not a number | a byte each: collective, element type, operator, flags |
//! | 1 | the count, which takes the whole word | |
//! | 2 | the root, or the number of a halo's exchange | the digest |

use allcomm_shm::Header;
use allcomm_types::{Datatype, ElementType, Op, Order, Signature};
use bytemuck::{Pod, Zeroable};

use super::call::{Call, MemoryKind, Mode};
use super::collective::Collective;

/// The byte of an element type or an operator that the call doesn't have.
const ABSENT: u8 = u8::MAX;

/// The byte of an element type that is not a number.
const NOT_A_NUMBER: u8 = u8::MAX - 1;

/// The root of a call that has none.
const NO_ROOT: u32 = u32::MAX;

// The positions of the flags. The mode takes two bits.
const FORTRAN_BIT: u32 = 0;
const DEVICE_BIT: u32 = 1;
const FAILED_BIT: u32 = 2;
const MODE_BIT: u32 = 3;

#[inline(always)]
fn join_halves(high: u32, low: u32) -> u64 {
    u64::from(high) << u32::BITS | u64::from(low)
}

fn high_half(word: u64) -> u32 {
    (word >> u32::BITS) as u32
}

impl Call {
    /// Packs the call. Elements that are not numbers are counted in bytes, so that equal headers mean equal lengths even
    /// if two types' hashes collide.
    #[inline(always)]
    pub fn header(&self) -> Header {
        let mut type_hash = 0;
        let mut count = self.count;
        let element = match &self.element {
            None => ABSENT,
            Some(Datatype::Number(number)) => *number as u8,
            Some(Datatype::Other(signature, _)) => {
                type_hash = signature.hash;
                count *= u64::from(signature.size);
                NOT_A_NUMBER
            }
        };
        let op = self.op.map_or(ABSENT, |op| op as u8);
        let flags = u8::from(self.order == Order::Fortran) << FORTRAN_BIT
            | u8::from(self.memory == MemoryKind::Device) << DEVICE_BIT
            | u8::from(self.failed) << FAILED_BIT
            | (self.mode as u8) << MODE_BIT;
        let bytes = u32::from_le_bytes([self.collective as u8, element, op, flags]);
        let root = self.root.or(self.exchange).unwrap_or(NO_ROOT);
        [join_halves(type_hash, bytes), count, join_halves(root, self.digest)]
    }

    /// Unpacks a [`header`](Self::header). Of an element type that is not a number, only the hash comes back.
    pub fn from_header(header: Header) -> Self {
        let [kinds, count, root_and_digest] = header;
        let [collective, element, op, flags] = (kinds as u32).to_le_bytes();
        let is_set = |bit: u32| flags >> bit & 1 != 0;
        let collective =
            Collective::ALL.get(usize::from(collective)).copied().unwrap_or(Collective::Init);
        let element = if element == NOT_A_NUMBER {
            Some(Datatype::Other(Signature::of_bytes(high_half(kinds)), None))
        } else {
            ElementType::ALL.get(usize::from(element)).map(|&number| number.into())
        };
        let mode = match flags >> MODE_BIT {
            0 => Mode::Blocking,
            1 => Mode::Enqueued,
            _ => Mode::Captured,
        };
        let mut root = Some(high_half(root_and_digest)).filter(|&root| root != NO_ROOT);
        let exchange = if collective == Collective::Exchange { root.take() } else { None };
        Self {
            collective,
            element,
            op: Op::ALL.get(usize::from(op)).copied(),
            root,
            exchange,
            count,
            order: if is_set(FORTRAN_BIT) { Order::Fortran } else { Order::C },
            memory: if is_set(DEVICE_BIT) { MemoryKind::Device } else { MemoryKind::Host },
            mode,
            digest: root_and_digest as u32,
            failed: is_set(FAILED_BIT),
        }
    }
}

/// A whole call as plain bytes, which ranks gather to report a mismatch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PackedCall {
    header: Header,
    /// What the header leaves out of an element type that is not a number. It is all zeros for any other.
    signature: Signature,
}

impl PackedCall {
    pub fn of(call: &Call) -> Self {
        let signature = match call.element {
            Some(Datatype::Other(signature, _)) => signature,
            _ => Signature::zeroed(),
        };
        Self { header: call.header(), signature }
    }

    pub fn unpack(self) -> Call {
        let mut call = Call::from_header(self.header);
        if self.signature.size > 0 {
            call.element = Some(Datatype::Other(self.signature, None));
            call.count /= u64::from(self.signature.size);
        }
        call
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
            let collective = *random.choice(Collective::ALL).unwrap();
            let mut root = random.bool().then(|| random.u32(..u32::MAX));
            let exchange = if collective == Collective::Exchange { root.take() } else { None };
            let call = Call {
                collective,
                element: elements.get(random.usize(..20)).copied(),
                op: Op::ALL.get(random.usize(..10)).copied(),
                root,
                exchange,
                count: random.u64(..1 << 58),
                order: if random.bool() { Order::C } else { Order::Fortran },
                memory: if random.bool() { MemoryKind::Host } else { MemoryKind::Device },
                mode: [Mode::Blocking, Mode::Enqueued, Mode::Captured][random.usize(..3)],
                digest: random.u32(..),
                failed: random.bool(),
            };
            assert_eq!(PackedCall::of(&call).unpack(), call);
        }
    }
}
