//! Reading another process's memory through the kernel, which takes the right to trace that process.

use std::io;
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allcomm_types::{Error, Result};

/// What a reader needs to find a process.
///
/// A pid means another process in another pid namespace. So the process also keeps a random number, its *proof*, and a
/// reader trusts the pid only once it has read that number there.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct ProcessHandle {
    pid: libc::pid_t,
    proof: u64,
    proof_address: usize,
}

/// One rank's state for reading the other processes of its node, and for being read by them.
#[derive(Debug)]
pub(super) struct KernelReader {
    /// This process's proof, in a box so that its address doesn't change.
    proof: Box<u64>,
    /// For each rank, whether its proof has been found.
    is_proven: Vec<AtomicBool>,
}

impl KernelReader {
    pub fn new(ranks: usize) -> Result<Self> {
        let mut proof = [0; size_of::<u64>()];
        rustix::rand::getrandom(&mut proof, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::io("drawing a random number", error))?;
        Ok(Self {
            proof: Box::new(u64::from_ne_bytes(proof)),
            is_proven: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
        })
    }

    /// The handle by which others find this process.
    pub fn handle(&self) -> ProcessHandle {
        ProcessHandle {
            pid: std::process::id() as libc::pid_t,
            proof: *self.proof,
            proof_address: (&raw const *self.proof).expose_provenance(),
        }
    }

    /// Copies `len` bytes from the address `src` in the process of `rank`, whose `handle` that is.
    ///
    /// # Safety
    /// `len` bytes can be written at `dst`.
    pub unsafe fn read(
        &self,
        rank: usize,
        handle: ProcessHandle,
        src: usize,
        dst: *mut u8,
        len: usize,
    ) -> io::Result<()> {
        if !self.is_proven[rank].load(Relaxed) {
            check_proof(handle)?;
            self.is_proven[rank].store(true, Relaxed);
        }
        // SAFETY: the caller vouches for the room at `dst`.
        unsafe { read_process(handle.pid, src, dst, len) }
    }
}

/// Fails unless the handle's pid names, for this process, the one that made the handle.
fn check_proof(handle: ProcessHandle) -> io::Result<()> {
    let mut found = !handle.proof;
    let dst = (&raw mut found).cast();
    // SAFETY: `found` has room for a `u64`.
    unsafe { read_process(handle.pid, handle.proof_address, dst, size_of::<u64>()) }?;
    if found == handle.proof { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// Copies `len` bytes from the address `src` in process `pid`.
///
/// # Safety
/// `len` bytes can be written at `dst`.
unsafe fn read_process(pid: libc::pid_t, src: usize, dst: *mut u8, len: usize) -> io::Result<()> {
    let mut done = 0;
    // One call moves less than 2 GiB.
    while done < len {
        let iov_len = len - done;
        let local = libc::iovec { iov_base: dst.wrapping_add(done).cast(), iov_len };
        let remote = libc::iovec { iov_base: without_provenance_mut(src + done), iov_len };
        // SAFETY: the local range lies in the room that the caller vouches for, and the kernel checks the remote one.
        let moved = unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) };
        if moved <= 0 {
            return Err(io::Error::last_os_error());
        }
        done += moved as usize;
    }
    Ok(())
}
