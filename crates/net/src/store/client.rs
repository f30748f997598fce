//! One connection to a store.

use std::io;
use std::net::TcpStream;
use std::time::Duration;

use super::invitation::Invitation;
use super::request::{GET, SET, SET_AT_END};
use crate::dial::Dial;
use crate::fork::NotInherited;
use crate::frame::{self, Fields};
use crate::socket::keep_alive;

/// A store answers at once, so one that takes this long has been stopped.
const REPLY_TIME: Duration = Duration::from_secs(120);

/// A connection to a store. After an error it is of no more use.
#[derive(Debug)]
pub struct Client(NotInherited<TcpStream>);

impl Client {
    /// Makes one attempt to connect, of at most `limit`. Its errors are those of a [`Dial`].
    ///
    /// With a `link_timeout`, requests fail once the store's host has been out of reach for that long.
    pub fn connect(
        invitation: &Invitation,
        limit: Duration,
        link_timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let stream = Dial::start(invitation.address, 0)?.finish(&invitation.secret, limit)?;
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(REPLY_TIME))?;
        stream.set_write_timeout(Some(REPLY_TIME))?;
        if let Some(link_timeout) = link_timeout {
            keep_alive(&stream, link_timeout)?;
        }
        Ok(Self(stream))
    }

    /// Gives a `key` this `value`, in the place of any other.
    pub fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(&[SET, key.as_bytes(), value]).map(drop)
    }

    /// Has the store set a `key` when this connection ends, however that happens. It replaces any earlier such request.
    pub fn set_at_end(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(&[SET_AT_END, key.as_bytes(), value]).map(drop)
    }

    /// The value of each of the `keys` that has one. It doesn't wait for the others.
    pub fn get(&mut self, keys: &[String]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let mut request = vec![GET];
        request.extend(keys.iter().map(String::as_bytes));
        let reply = self.ask(&request)?;
        let values = reply.iter().map(|field| Some(frame::unpack(field)?.pop()));
        let values: Option<Vec<_>> = values.collect();
        values.filter(|values| values.len() == keys.len()).ok_or_else(frame::malformed)
    }

    fn ask(&mut self, request: &[&[u8]]) -> io::Result<Fields> {
        frame::send(&*self.0, request)?;
        frame::receive(&*self.0)
    }
}
