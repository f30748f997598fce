//! Reading another process's memory through the kernel.

use std::ffi::c_void;

use allcomm_types::{Error, Result};

/// How a reader finds a process.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Sender {
    pid: libc::pid_t,
    /// A pid means another process in another pid namespace. It is the sender if it holds this
    /// random number at this address.
    proof: (u64, *const u8),
}

/// What a rank knows about the processes of its node.
#[derive(Debug)]
pub(crate) struct Remote {
    pid: libc::pid_t,
    proof: Box<u64>,
    proven: Vec<bool>,
}

impl Remote {
    pub fn new(ranks: usize) -> Result<Self> {
        let mut proof = [0; 8];
        rustix::rand::getrandom(&mut proof, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::io("drawing a random number", error))?;
        let (pid, proof) = (std::process::id() as _, Box::new(u64::from_ne_bytes(proof)));
        Ok(Self { pid, proof, proven: vec![false; ranks] })
    }

    /// This process.
    pub fn sender(&self) -> Sender {
        Sender { pid: self.pid, proof: (*self.proof, (&raw const *self.proof).cast()) }
    }

    /// Copies from `src` in the process of `rank`, and says whether that worked.
    ///
    /// # Safety
    /// `len` bytes can be written at `dst`.
    pub unsafe fn read(
        &mut self,
        (rank, sender): (usize, Sender),
        src: *const u8,
        dst: *mut u8,
        len: usize,
    ) -> bool {
        let (Sender { pid, proof }, mut found) = (sender, !sender.proof.0);
        // SAFETY: `found` has room for eight bytes, and the caller vouches for `dst`.
        unsafe {
            self.proven[rank] = self.proven[rank]
                || (read(pid, proof.1, (&raw mut found).cast(), 8) && found == proof.0);
            self.proven[rank] && read(pid, src, dst, len)
        }
    }
}

/// Copies from `src` in process `pid`, and says whether that worked.
///
/// # Safety
/// `len` bytes can be written at `dst`.
unsafe fn read(pid: libc::pid_t, src: *const u8, dst: *mut u8, len: usize) -> bool {
    let mut done = 0;
    // One call moves less than 2 GiB.
    while done < len {
        let rest = |start: *const u8| libc::iovec {
            iov_base: start.wrapping_add(done) as *mut c_void,
            iov_len: len - done,
        };
        // SAFETY: the caller's promise; the kernel checks the other process's side.
        match unsafe { libc::process_vm_readv(pid, &rest(dst), 1, &rest(src), 1, 0) } {
            ..=0 => return false,
            moved => done += moved as usize,
        }
    }
    true
}
