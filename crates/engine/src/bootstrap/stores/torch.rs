//! A client of the `TCPStore` that torchrun's agent runs, so that a rank needs no PyTorch to meet the others there.
//!
//! A request is one byte for its kind, and then its strings, each behind its length as a `u64`.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use allcomm_types::Result;

use super::meeting::Store;
use super::reaching::{ATTEMPT, Place, Presence, reach};

/// The kinds of request that are needed. PyTorch has had these numbers since 2.2.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;

/// What a client sends first, to show that it is one.
const MAGIC: u32 = 0x3C85_F7CE;

/// The reply to a check of keys that all have values.
const READY: u8 = 0;

/// The store refuses longer values itself.
const LONGEST_VALUE: u64 = 8 << 20;

/// So many requests are sent before their replies are read, which the sockets' buffers have room for.
const KEYS_AT_ONCE: usize = 256;

/// The store answers at once, so one that takes this long has been stopped or cut off.
const REPLY_TIME: Duration = Duration::from_secs(120);

pub(super) struct TorchStore {
    stream: BufReader<TcpStream>,
    place: Place,
}

impl TorchStore {
    pub fn connect(place: Place, timeout: Option<Duration>) -> Result<Self> {
        let stream = reach(&place, Presence::Running, timeout, open)?;
        Ok(Self { stream: BufReader::new(stream), place })
    }

    /// Says of each of the `keys` whether it has a value. The `earlier` requests, which have no reply, go first.
    fn check(&mut self, mut earlier: Vec<u8>, keys: &[String]) -> io::Result<Vec<bool>> {
        for key in keys {
            earlier.push(CHECK);
            earlier.extend(1u64.to_le_bytes());
            push_string(&mut earlier, key.as_bytes());
        }
        self.stream.get_mut().write_all(&earlier)?;
        let mut replies = vec![0; keys.len()];
        self.stream.read_exact(&mut replies)?;
        Ok(replies.into_iter().map(|reply| reply == READY).collect())
    }

    /// Asks only for the keys that have values, since the store ends a connection that asks for any other.
    fn get_some(&mut self, keys: &[String]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let are_set = self.check(Vec::new(), keys)?;
        let mut requests = Vec::new();
        for (key, _) in keys.iter().zip(&are_set).filter(|(_, is_set)| **is_set) {
            requests.push(GET);
            push_string(&mut requests, key.as_bytes());
        }
        self.stream.get_mut().write_all(&requests)?;
        let mut values = Vec::new();
        for is_set in are_set {
            values.push(if is_set { Some(self.read_string()?) } else { None });
        }
        Ok(values)
    }

    fn read_string(&mut self) -> io::Result<Vec<u8>> {
        let mut len = [0; size_of::<u64>()];
        self.stream.read_exact(&mut len)?;
        let len = u64::from_le_bytes(len);
        if len > LONGEST_VALUE {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not PyTorch's TCPStore"));
        }
        let mut bytes = vec![0; len as usize];
        self.stream.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

fn open(address: SocketAddr) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, ATTEMPT)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(REPLY_TIME))?;
    stream.set_write_timeout(Some(REPLY_TIME))?;
    stream.write_all(&[[VALIDATE].as_slice(), &MAGIC.to_le_bytes()].concat())?;
    Ok(stream)
}

fn push_string(request: &mut Vec<u8>, bytes: &[u8]) {
    request.extend((bytes.len() as u64).to_le_bytes());
    request.extend(bytes);
}

impl Store for TorchStore {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let mut request = vec![SET];
        push_string(&mut request, key.as_bytes());
        push_string(&mut request, value);
        // The check's reply shows that the store has the value, before the connection is perhaps closed.
        self.check(request, &[key.into()]).map(drop).map_err(|error| self.place.lost(error))
    }

    fn get(&mut self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut values = Vec::new();
        for some in keys.chunks(KEYS_AT_ONCE) {
            values.extend(self.get_some(some).map_err(|error| self.place.lost(error))?);
        }
        Ok(values)
    }
}
