//! Reading another process's memory through the kernel.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};

/// How a reader finds a process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Sender {
    pid: i64,
    /// A pid means another process in another pid namespace. It is the sender if it holds this
    /// random number at this address.
    proof: [u64; 2],
}

/// What a rank knows about the processes of its node.
#[derive(Debug)]
pub(crate) struct Remote {
    pid: libc::pid_t,
    proof: Box<u64>,
    proven: Vec<AtomicBool>,
}

impl Remote {
    pub fn new(ranks: usize) -> Result<Self> {
        let mut proof = [0; 8];
        rustix::rand::getrandom(&mut proof, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::io("drawing a random number", error))?;
        let pid = std::process::id() as _;
        let proof = Box::new(u64::from_ne_bytes(proof));
        Ok(Self { pid, proof, proven: (0..ranks).map(|_| false.into()).collect() })
    }

    /// This process.
    pub fn sender(&self) -> Sender {
        Sender { pid: self.pid.into(), proof: [*self.proof, &raw const *self.proof as u64] }
    }

    /// Copies from `src` in the process of `rank`, and says whether that worked.
    ///
    /// # Safety
    /// `len` bytes can be written at `dst`.
    pub unsafe fn read(
        &self,
        (rank, sender): (usize, Sender),
        src: *const u8,
        dst: *mut u8,
        len: usize,
    ) -> bool {
        let pid = sender.pid as libc::pid_t;
        let [proof, at] = sender.proof;
        if !self.proven[rank].load(Relaxed) {
            let mut found = !proof;
            // SAFETY: `found` has room for eight bytes.
            if !unsafe { read(pid, at as _, (&raw mut found).cast(), 8) } || found != proof {
                return false;
            }
            self.proven[rank].store(true, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { read(pid, src, dst, len) }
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
