//! The transport between ranks that are threads. A transfer is one copy, from the sender's buffer to the receiver's.

use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result};

use super::interface::{Capabilities, Group, Subgroup, Transfer, Transport};
use super::matching::{Key, MatchQueues};
use super::shared_process::SharedProcess;

/// What connects the ranks of one `run_threads`.
#[derive(Debug)]
pub(crate) struct Fabric {
    /// One for each rank of the job.
    mailboxes: Box<[Arc<MatchQueues>]>,
    pub process: SharedProcess,
}

impl Fabric {
    pub fn new(ranks: usize) -> Arc<Self> {
        Arc::new(Self {
            mailboxes: (0..ranks).map(|_| Arc::default()).collect(),
            process: SharedProcess::new(ranks),
        })
    }

    /// One rank's transport for a `group` of the job's ranks.
    pub fn transport(self: &Arc<Self>, group: &Group) -> Box<dyn Transport> {
        Box::new(ThreadTransport { fabric: self.clone(), group: group.clone() })
    }
}

#[derive(Debug)]
struct ThreadTransport {
    fabric: Arc<Fabric>,
    group: Group,
}

impl ThreadTransport {
    fn mailbox_of(&self, rank: usize) -> &Arc<MatchQueues> {
        &self.fabric.mailboxes[self.group.in_job(rank)]
    }
}

impl Transport for ThreadTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_threaded: true,
            has_collectives: false,
            // Threads stand in for a network in the tests of scale, so they send no more than MPI's ranks would.
            connects_all_pairs: false,
            reports_deaths: false,
            ranks_end_together: true,
        }
    }

    fn describe(&self) -> String {
        "copies inside the process".into()
    }

    fn describe_mpi(&self) -> String {
        "none: the ranks are threads".into()
    }

    unsafe fn send(&self, to: usize, tag: i32, src: *const u8, len: usize) -> Result<Transfer> {
        let Group { rank, context, .. } = self.group;
        self.fabric.process.count_send(self.group.in_job(rank), len);
        // SAFETY: the caller keeps the bytes unchanged until the transfer is complete or withdrawn, as its drop does.
        Ok(unsafe { self.mailbox_of(to).send(rank, Key { context, tag }, src, len) })
    }

    unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        len: usize,
    ) -> Result<Transfer> {
        let Group { rank, context, .. } = self.group;
        // SAFETY: the caller lends the bytes until the transfer is complete or withdrawn, as its drop does.
        Ok(unsafe { self.mailbox_of(rank).receive(from, Key { context, tag }, dst, len) })
    }

    fn split(&self, subgroup: Option<&Subgroup>) -> Result<Option<Box<dyn Transport>>> {
        Ok(subgroup.map(|subgroup| self.fabric.transport(&subgroup.group)))
    }

    fn ended(&self) -> Error {
        Error::new(ErrorKind::Unavailable, "this rank of run_threads has returned")
    }

    fn shared_process(&self) -> Option<&SharedProcess> {
        Some(&self.fabric.process)
    }
}
