//! One group's share of a rank's connections over UCX.

use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result};
use smallbox::smallbox;

use super::network::UcxNetwork;
use super::tags::{ANY_SENDER, EXACT};
use super::transfer::{Role, UcxTransfer};
use crate::transport::comm::tags;
use crate::transport::interface::{Capabilities, Group, Subgroup, Sweep, Transfer, Transport};

#[derive(Debug)]
pub(crate) struct UcxTransport {
    network: Arc<UcxNetwork>,
    group: Group,
}

impl UcxTransport {
    pub fn boxed(network: &Arc<UcxNetwork>, group: &Group) -> Box<dyn Transport> {
        Box::new(Self { network: network.clone(), group: group.clone() })
    }
}

impl Transport for UcxTransport {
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
        self.network.description.transport.clone()
    }

    fn describe_interface(&self) -> Option<String> {
        Some(self.network.description.interface.clone())
    }

    fn describe_mpi(&self) -> String {
        "none; the routes that are named after it use UCX".into()
    }

    unsafe fn send(&self, to: usize, tag: i32, src: *const u8, len: usize) -> Result<Transfer> {
        let to = self.group.in_job(to);
        let from = self.group.in_job(self.group.rank);
        let on_wire = self.network.tags.of(self.group.context, tag, from);
        let role = match tag {
            tags::PACKETS => Role::Packet { to: to as u16 },
            _ => Role::Send { to: to as u16, tag: on_wire },
        };
        // SAFETY: the caller keeps the bytes until the transfer is complete or dropped, and its drop ends the request.
        let transfer = unsafe {
            UcxTransfer::start(&self.network, role, |session| session.send(to, on_wire, src, len))
        }?;
        Ok(smallbox!(transfer))
    }

    unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        len: usize,
    ) -> Result<Transfer> {
        let from = from.map(|from| self.group.in_job(from));
        let on_wire = self.network.tags.of(self.group.context, tag, from.unwrap_or(0));
        let mask = if from.is_some() { EXACT } else { ANY_SENDER };
        let role = Role::Receive { from: from.map(|from| from as u16) };
        // SAFETY: the caller lends the bytes until the transfer is complete or dropped, and its drop ends the request.
        let transfer = unsafe {
            UcxTransfer::start(&self.network, role, |session| {
                session.receive(on_wire, mask, dst, len)
            })
        }?;
        Ok(smallbox!(transfer))
    }

    fn split(&self, subgroup: Option<&Subgroup>) -> Result<Option<Box<dyn Transport>>> {
        Ok(subgroup.map(|subgroup| Self::boxed(&self.network, &subgroup.group)))
    }

    fn ended(&self) -> Error {
        Error::new(ErrorKind::Unavailable, "the process is exiting")
    }

    fn lost_ranks(&self, known: usize) -> Vec<u32> {
        self.network.lost_ranks(known)
    }

    fn why_lost(&self, rank: usize) -> Option<String> {
        self.network.why_lost(self.group.in_job(rank))
    }

    /// The pieces of messages are never strays, since a rank that leaves drains them.
    unsafe fn sweep(&self) -> Option<Box<dyn Sweep>> {
        if let Some(session) = &mut *self.network.session() {
            for tag in 0..tags::PIECES {
                session.discard(self.network.tags.of(self.group.context, tag, 0));
            }
        }
        None
    }

    fn activity(&self) -> u64 {
        self.network.session().as_ref().map_or(0, |session| session.activity)
    }
}
