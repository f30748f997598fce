//! What a launcher tells its ranks of the store.

use std::net::SocketAddr;

use allcomm_types::{Error, Result};

use crate::secret::Secret;

/// The variable in which a launcher gives its ranks their invitation.
pub const STORE_VARIABLE: &str = "ALLCOMM_STORE";

/// Where a store is, and the secret that it asks for.
#[derive(Clone, Debug)]
pub struct Invitation {
    /// Where the store listens.
    pub address: SocketAddr,
    /// What a client must prove.
    pub secret: Secret,
}

impl Invitation {
    /// The text for [`STORE_VARIABLE`]. It has the secret in it, so no message may quote it.
    pub fn encode(&self) -> String {
        format!("{}@{}", self.secret.to_hex(), self.address)
    }

    /// Reads what [`encode`](Self::encode) has made.
    pub fn decode(text: &str) -> Result<Self> {
        let decode = || {
            let (secret, address) = text.split_once('@')?;
            Some(Self { address: address.parse().ok()?, secret: Secret::from_hex(secret)? })
        };
        decode().ok_or_else(|| {
            Error::invalid(format!(
                "{STORE_VARIABLE} is not as this release's `allcomm run` sets it; use the launcher of \
                 the program's own release, or unset the variable"
            ))
        })
    }
}
