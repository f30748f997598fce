//! The three messages by which two processes prove to each other that they have the same secret.
//!
//! 1. The server sends a *challenge*: a fixed greeting, and a random nonce.
//! 2. The client sends an *answer*: a nonce of its own, a number that says who it is, and a signature of all that.
//! 3. The server sends a *verdict*: its own signature, or zeros if the client's was wrong.
//!
//! Each has a fixed length, so a stranger's bytes are only ever compared. The nonces keep a recorded answer from being
//! used again. Nothing is encrypted, here or later.

use std::io::{self, Read};
use std::net::TcpStream;

use crate::secret::{KEY_BYTES, Secret, random_bytes};
use crate::socket::send_all;

const GREETING: [u8; 8] = *b"allcomm1";
const NONCE_BYTES: usize = 16;

/// The part of an answer that comes before its signature.
const CLAIM_BYTES: usize = NONCE_BYTES + size_of::<u64>();

const REFUSAL: [u8; KEY_BYTES] = [0; KEY_BYTES];

/// A message of `N` bytes, which may arrive in parts.
#[derive(Debug)]
struct Arriving<const N: usize> {
    bytes: [u8; N],
    filled: usize,
}

impl<const N: usize> Arriving<N> {
    fn new() -> Self {
        Self { bytes: [0; N], filled: 0 }
    }

    /// Reads what has come of the message and no more, and returns it once it is whole.
    fn read(&mut self, mut stream: &TcpStream) -> io::Result<Option<[u8; N]>> {
        while self.filled < N {
            match stream.read(&mut self.bytes[self.filled..]) {
                Ok(0) => {
                    let message = "the other end has closed the connection";
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
                }
                Ok(len) => self.filled += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(self.bytes))
    }
}

fn wrong_secret() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the two ends have different tokens")
}

/// The server's side. The stream doesn't block.
#[derive(Debug)]
pub(crate) struct ServerHandshake {
    nonce: [u8; NONCE_BYTES],
    answer: Arriving<{ CLAIM_BYTES + KEY_BYTES }>,
}

impl ServerHandshake {
    /// Sends the challenge.
    pub fn begin(stream: &TcpStream) -> io::Result<Self> {
        let nonce = random_bytes();
        send_all(stream, &[GREETING.as_slice(), &nonce].concat())?;
        Ok(Self { nonce, answer: Arriving::new() })
    }

    /// Returns the client's number, once it has proved the `secret`.
    pub fn advance(&mut self, stream: &TcpStream, secret: &Secret) -> io::Result<Option<u64>> {
        let Some(answer) = self.answer.read(stream)? else { return Ok(None) };
        let (claim, signature) = answer.split_last_chunk().expect("it ends in a signature");
        if !secret.has_signed(&[b"client", &self.nonce, claim], signature) {
            send_all(stream, &REFUSAL)?;
            return Err(wrong_secret());
        }
        send_all(stream, &secret.sign(&[b"server", &self.nonce, claim]))?;
        Ok(Some(u64::from_le_bytes(*claim.last_chunk().expect("it ends in a number"))))
    }
}

/// The client's side. The stream doesn't block.
#[derive(Debug)]
pub(crate) struct ClientHandshake {
    claim: Vec<u8>,
    challenge: Arriving<{ GREETING.len() + NONCE_BYTES }>,
    has_answered: bool,
    verdict: Arriving<KEY_BYTES>,
}

impl ClientHandshake {
    pub fn new(id: u64) -> Self {
        Self {
            claim: [random_bytes::<NONCE_BYTES>().as_slice(), &id.to_le_bytes()].concat(),
            challenge: Arriving::new(),
            has_answered: false,
            verdict: Arriving::new(),
        }
    }

    /// Returns whether both ends have now proved the `secret`.
    pub fn advance(&mut self, stream: &TcpStream, secret: &Secret) -> io::Result<bool> {
        let Some(challenge) = self.challenge.read(stream)? else { return Ok(false) };
        let Some(nonce) = challenge.strip_prefix(&GREETING) else {
            let message =
                "what listens there is not allcomm, or is a release with another protocol";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        };
        if !self.has_answered {
            let signature = secret.sign(&[b"client", nonce, &self.claim]);
            send_all(stream, &[self.claim.as_slice(), &signature].concat())?;
            self.has_answered = true;
        }
        let Some(verdict) = self.verdict.read(stream)? else { return Ok(false) };
        if !secret.has_signed(&[b"server", nonce, &self.claim], &verdict) {
            return Err(wrong_secret());
        }
        Ok(true)
    }
}
