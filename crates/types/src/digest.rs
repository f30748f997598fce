//! The hash by which ranks compare what is too long to send.

use std::hash::{Hash, Hasher};

use siphasher::sip::SipHasher13;

/// A hash that is the same in every process and every build, which the standard library's is not promised to be.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[test]
fn every_compiler_gives_these_digests() {
    assert_eq!(digest("world"), 0x4010_d769_2b13_ec24);
    assert_eq!(digest((7u64, [2usize, 3].as_slice(), Some(1u32))), 0x44c2_5b3d_f22f_22e6);
}
