//! Messages on a connection whose other end has proved the secret.
//!
//! A *frame* is a list of fields, each a string of bytes. The frame and each of its fields begin with their length, as a
//! little-endian `u32`.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::socket::send_all;

const LENGTH_BYTES: usize = size_of::<u32>();

/// The most bytes in a frame. That is room for the addresses of 100,000 ranks.
const LONGEST: usize = 64 << 20;

/// The contents of a frame.
pub type Fields = Vec<Vec<u8>>;

/// Joins `fields` into one string, from which [`unpack`] gets them back.
pub fn pack(fields: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for field in fields {
        bytes.extend((field.as_ref().len() as u32).to_le_bytes());
        bytes.extend(field.as_ref());
    }
    bytes
}

/// The fields in `bytes`, or `None` if [`pack`] has not made those.
pub fn unpack(mut bytes: &[u8]) -> Option<Fields> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (len, rest) = bytes.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        fields.push(field.to_vec());
        bytes = rest;
    }
    Some(fields)
}

/// Sends one frame. On a socket that doesn't block, the frame must fit its buffer, as a few KiB do.
pub fn send(socket: impl AsFd, fields: &[impl AsRef<[u8]>]) -> io::Result<()> {
    let body = pack(fields);
    if body.len() > LONGEST {
        return Err(malformed());
    }
    send_all(socket, &pack(&[body]))
}

/// Waits for one frame, on a socket that blocks. The socket's own timeout gives the error `TimedOut`.
pub fn receive(socket: impl AsFd) -> io::Result<Fields> {
    Reader::default().read(socket)?.ok_or(io::ErrorKind::TimedOut.into())
}

/// Reads frames that may arrive in parts. It never reads past the end of one.
#[derive(Debug, Default)]
pub struct Reader {
    /// The frame's length and as much of its body as has come, and then room for the rest.
    bytes: Vec<u8>,
    filled: usize,
}

impl Reader {
    /// Reads what has come, and returns the frame once it is whole. A closed connection is the error `UnexpectedEof`.
    pub fn read(&mut self, socket: impl AsFd) -> io::Result<Option<Fields>> {
        loop {
            let body = match self.bytes[..self.filled].first_chunk() {
                Some(len) => u32::from_le_bytes(*len) as usize,
                None => 0,
            };
            if body > LONGEST {
                return Err(malformed());
            }
            if self.filled == LENGTH_BYTES + body {
                let Self { bytes, .. } = std::mem::take(self);
                return unpack(&bytes[LENGTH_BYTES..]).map(Some).ok_or_else(malformed);
            }
            self.bytes.resize(LENGTH_BYTES + body, 0);
            match recv(&socket, &mut self.bytes[self.filled..], RecvFlags::empty()) {
                Ok((0, _)) => {
                    let message = "the other end has closed the connection";
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
                }
                Ok((len, _)) => self.filled += len,
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub(crate) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message is too long, or not in allcomm's form")
}
