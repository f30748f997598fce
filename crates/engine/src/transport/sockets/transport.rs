//! One group's share of a rank's sockets.

use std::slice;
use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result};
use smallbox::smallbox;

use super::switch::Switch;
use crate::transport::interface::{Capabilities, Group, Subgroup, Sweep, Transfer, Transport};
use crate::transport::matching::Key;

#[derive(Debug)]
pub(crate) struct SocketTransport {
    switch: Arc<Switch>,
    group: Group,
}

impl SocketTransport {
    pub fn boxed(switch: &Arc<Switch>, group: &Group) -> Box<dyn Transport> {
        Box::new(Self { switch: switch.clone(), group: group.clone() })
    }

    fn key(&self, tag: i32) -> Key {
        Key { context: self.group.context, tag }
    }
}

impl Transport for SocketTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_threaded: true,
            has_collectives: false,
            connects_all_pairs: true,
            reports_deaths: true,
            ranks_end_together: false,
        }
    }

    fn describe(&self) -> String {
        "Unix sockets".into()
    }

    fn describe_mpi(&self) -> String {
        "none".into()
    }

    unsafe fn send(&self, to: usize, tag: i32, src: *const u8, len: usize) -> Result<Transfer> {
        // SAFETY: the caller keeps the bytes valid and unchanged. An empty send may have a null address.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(src, len) } };
        let to = self.group.in_job(to);
        let sending = self.switch.send(self.group.rank, to, self.key(tag), bytes)?;
        Ok(smallbox!(sending))
    }

    unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        len: usize,
    ) -> Result<Transfer> {
        // SAFETY: the caller lends the bytes until the transfer is complete or withdrawn, as its drop does.
        Ok(unsafe { self.switch.mailbox.receive(from, self.key(tag), dst, len) })
    }

    fn split(&self, subgroup: Option<&Subgroup>) -> Result<Option<Box<dyn Transport>>> {
        Ok(subgroup.map(|subgroup| Self::boxed(&self.switch, &subgroup.group)))
    }

    fn ended(&self) -> Error {
        Error::new(ErrorKind::Unavailable, "the process is exiting")
    }

    fn lost_ranks(&self, known: usize) -> Vec<u32> {
        self.switch.lost_ranks(known)
    }

    unsafe fn sweep(&self) -> Option<Box<dyn Sweep>> {
        self.switch.mailbox.drop_context(self.group.context);
        None
    }
}
