//! The key that a job's processes share.

use std::fmt;

use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};

/// The variable in which the user gives every node the same token.
pub const TOKEN_VARIABLE: &str = "ALLCOMM_TOKEN";

pub(crate) const KEY_BYTES: usize = 32;

/// A key for HMAC-SHA256. It never travels, and its `Debug` form doesn't show it.
#[derive(Clone)]
pub struct Secret([u8; KEY_BYTES]);

impl Secret {
    /// A secret that nobody else has.
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// The secret of processes that have no token. Anybody can prove it.
    pub fn public() -> Self {
        Self([0; KEY_BYTES])
    }

    /// The secret of a user's token, unless that is blank. Spaces around it don't count, since a token that is read from a
    /// file often ends in a newline.
    pub fn from_token(token: &str) -> Option<Self> {
        let token = token.trim();
        if token.is_empty() { None } else { Some(Self::public().derive(&[token.as_bytes()])) }
    }

    /// The secret of the token in [`TOKEN_VARIABLE`], if there is one.
    pub fn from_environment() -> Option<Self> {
        Self::from_token(&std::env::var_os(TOKEN_VARIABLE)?.to_string_lossy())
    }

    /// Another secret, which follows from this one and the `parts`, and reveals neither.
    pub fn derive(&self, parts: &[&[u8]]) -> Self {
        Self(self.hash(parts).finalize())
    }

    /// A number that only the holders of this secret can know.
    pub fn number(&self, purpose: &str) -> u64 {
        let Self(bytes) = self.derive(&[purpose.as_bytes()]);
        u64::from_le_bytes(*bytes.first_chunk().expect("a key is longer than a number"))
    }

    pub(crate) fn sign(&self, parts: &[&[u8]]) -> [u8; KEY_BYTES] {
        self.hash(parts).finalize()
    }

    /// Checks a `signature` in constant time.
    pub(crate) fn has_signed(&self, parts: &[&[u8]], signature: &[u8; KEY_BYTES]) -> bool {
        self.hash(parts).finalize_verify(signature)
    }

    fn hash(&self, parts: &[&[u8]]) -> HMAC {
        let mut hash = HMAC::new(self.0);
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        hash
    }

    pub(crate) fn to_hex(&self) -> String {
        hex::encode(self.0)
    }

    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        hex::decode(text).ok()?.try_into().ok().map(Self)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// Bytes that nobody can guess.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    // The kernel never cuts a request of up to 256 bytes short.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("Linux has getrandom");
    bytes
}
