//! Telling a rank from its children, which inherit all the launcher's variables.

use std::fs;

use allcomm_types::{Error, Result};

use super::meeting::Store;
use crate::model::call::digest;

/// Where these are among the fields of `/proc/PID/stat` that follow the program's name.
const PARENT_FIELD: usize = 1;
const START_TIME_FIELD: usize = 19;

struct Process {
    id: u32,
    parent: u32,
    /// This differs from that of every other process, on any host.
    identity: Vec<u8>,
}

impl Process {
    fn with_id(id: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (_name, rest) = stat.rsplit_once(')')?;
        let fields = Vec::from_iter(rest.split_whitespace());
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
        let identity = digest((boot, id, fields.get(START_TIME_FIELD)?)).to_le_bytes().into();
        Some(Self { id, parent: fields.get(PARENT_FIELD)?.parse().ok()?, identity })
    }
}

/// Notes in the `store` that this process has taken that `rank`, or fails if one of its ancestors has.
pub(super) fn take_rank(store: &mut dyn Store, rank: usize) -> Result<()> {
    let Some(own) = Process::with_id(std::process::id()) else { return Ok(()) };
    let keys = [format!("allcomm/process/{rank}")];
    if let [Some(taker)] = &store.get(&keys)?[..] {
        let mut ancestors = std::iter::successors(Process::with_id(own.parent), |child| {
            Process::with_id(child.parent)
        });
        if let Some(Process { id, .. }) = ancestors.find(|ancestor| ancestor.identity == *taker) {
            return Err(Error::invalid(format!(
                "this process is a child of rank {rank} (process {id}), and not a rank itself; \
                 communicate in the parent, or start the child as a job with `allcomm run`"
            )));
        }
    }
    store.set(&keys[0], &own.identity)
}
