//! Some ranks of a node, each with a slab of device memory that all of them can use.
//!
//! A slab is a board, for the kernels that meet, and then scratch memory that its route lays out.

use std::mem::{forget, offset_of, take};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use allcomm_device::driver::{Direction, IpcHandle, RawStream};
use allcomm_device::kernel::{
    BOARD, Board, Guard, Kernel, MAX_LISTED, Meeting, Payload, Piece, Pieces, SHORT,
};
use allcomm_device::{Device, Mapping, Slab, SlabRef, Stream};
use allcomm_types::{Error, ErrorKind, Result, lock};
use bytemuck::{Pod, Zeroable};

use super::signals::{Flags, Kernels, Signals};
use crate::backend::segments::share_among_threads;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SlabAddress {
    /// For threads.
    start: usize,
    ordinal: usize,
    /// For processes.
    handle: IpcHandle,
}

#[derive(Debug)]
pub(crate) struct Slabs {
    pub device: Device,
    /// The *peers*, and this rank's place among them.
    pub ranks: Vec<usize>,
    pub own: usize,
    pub share_gpu: bool,
    pub signals: Signals,
    starts: Vec<usize>,
    slab: Slab,
    mappings: Mutex<Vec<Mapping>>,
    /// Threads keep each other's slabs.
    threads: Option<Arc<Mutex<Vec<SlabRef>>>>,
    /// A graph uses them, and may do so after the communicator has gone.
    pub is_captured: AtomicBool,
}

impl Slabs {
    /// Collective. This rank's peers are `ranks`, and it brings so many bytes of `scratch`.
    pub fn set_up(
        team: Team,
        device: &Device,
        (ranks, share_gpu): (Vec<usize>, bool),
        scratch: usize,
    ) -> Outcome<Self> {
        let own = ranks.iter().position(|&rank| rank == team.comm().rank).expect("it is a peer");
        let threads = share_among_threads(team, "slabs", Mutex::<Vec<SlabRef>>::default)?;
        let begin = || {
            let slab = Slab::new(device, BOARD + scratch)?;
            let stream = device.new_stream()?;
            device.driver().load_kernels()?;
            // SAFETY: the slab is that long, and freeing it waits.
            unsafe { device.driver().fill(slab.as_ptr(), 0, BOARD, stream.raw()) }?;
            stream.synchronize()?;
            threads.iter().for_each(|kept| lock(kept).push(SlabRef::clone(&slab)));
            let handle = if threads.is_some() { [0; _] } else { slab.handle()? };
            let start = slab.as_ptr() as usize;
            let ordinal = device.ordinal();
            Ok((slab, stream, SlabAddress { start, ordinal, handle }))
        };
        let (slab, stream, address) = team.confirm(begin())?;
        let addresses = team.all_gather(address)?;
        let mut mappings = Vec::new();
        let reach = |&rank: &usize| match addresses[rank] {
            SlabAddress { handle, .. } if threads.is_none() && rank != ranks[own] => {
                mappings.push(Mapping::open(device, &handle)?);
                Ok(mappings[mappings.len() - 1].as_ptr() as usize)
            }
            SlabAddress { start, ordinal, .. } if ordinal == device.ordinal() => Ok(start),
            SlabAddress { start, ordinal, .. } => {
                device.driver().enable_peer(ordinal).map(|()| start)
            }
        };
        let starts = team.confirm(ranks.iter().map(reach).collect())?;
        let signals = match share_gpu && threads.is_none() {
            true => Signals::Flags(Flags::set_up(team, device, &ranks, own)?),
            false => {
                let quitter = share_among_threads(team, "quitter", AtomicU32::default)?;
                let timeout = team.member.settings.limits.timeout;
                Signals::Kernels(team.confirm(Kernels::new(
                    device,
                    timeout,
                    quitter.unwrap_or_default(),
                ))?)
            }
        };
        let device = device.clone();
        let mappings = Mutex::new(mappings);
        let is_captured = false.into();
        let slabs = Self {
            device,
            ranks,
            own,
            share_gpu,
            signals,
            starts,
            slab,
            mappings,
            threads,
            is_captured,
        };
        if !share_gpu {
            team.confirm(slabs.write_tokens(&stream))?;
            team.confirm(slabs.read_tokens(&stream))?;
        }
        Ok(slabs)
    }

    /// A driver can report access between two GPUs that doesn't work, so each rank writes a token to each slab.
    fn write_tokens(&self, stream: &Stream) -> Result<()> {
        let token = Self::token(self.own);
        let own = self.token_at(self.own, self.own);
        let others = (0..self.ranks.len()).filter(|&peer| peer != self.own);
        // SAFETY: each place is this rank's to write, and the stream drains before the token goes.
        let enqueued = unsafe {
            stream.copy(Direction::Up, (&raw const token).cast(), own, 8).and_then(|()| {
                let piece = |peer| Piece { src: own, dst: self.token_at(peer, self.own), bytes: 8 };
                copy(&self.device, Guard::NONE, others.map(piece), stream.raw())
            })
        };
        enqueued.and(stream.synchronize())
    }

    /// Then it looks for those that were written to its own, and reads each peer's from that peer's.
    fn read_tokens(&self, stream: &Stream) -> Result<()> {
        let size = self.ranks.len();
        let mut found = vec![0u64; 2 * size];
        let dst = |peer| self.token_at(self.own, size + peer);
        let pieces = (0..size).map(|peer| Piece {
            src: self.token_at(peer, peer),
            dst: dst(peer),
            bytes: 8,
        });
        // SAFETY: all ranks have finished writing, and the stream drains before `found` is read.
        let enqueued = unsafe {
            copy(&self.device, Guard::NONE, pieces, stream.raw()).and_then(|()| {
                let all = self.token_at(self.own, 0);
                stream.copy(Direction::Down, all, found.as_mut_ptr().cast(), 16 * size)
            })
        };
        enqueued.and(stream.synchronize())?;
        let Some(wrong) = (0..2 * size).find(|&at| found[at] != Self::token(at % size)) else {
            return Ok(());
        };
        let rank = self.ranks[wrong % size];
        let message = format!("data doesn't pass intact between its GPU and that of rank {rank}");
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    fn token(peer: usize) -> u64 {
        0x0123_4567_89ab_cd00 | peer as u64
    }

    /// Where short calls will put their data.
    fn token_at(&self, peer: usize, index: usize) -> *mut u8 {
        (self.starts[peer] + BOARD - SHORT + 8 * index) as *mut u8
    }

    /// A whole meeting with nobody, in a `call`.
    #[inline]
    pub fn meeting(&self, kernels: &Kernels, call: u32) -> Meeting {
        let mut boards = [null_mut(); MAX_LISTED];
        (0..self.ranks.len()).for_each(|peer| boards[peer] = self.board(peer));
        Meeting {
            guard: Guard { board: boards[self.own], call },
            status: kernels.status_on_device(),
            done: null_mut(),
            peers: 0,
            timeout_ns: kernels.timeout.as_nanos() as u64,
            header: [0; 4],
            ticket: 0,
            rank: self.own as u32,
            size: self.ranks.len() as u32,
            arrives: true,
            waits: true,
            ends_call: false,
            quits: false,
            shares_gpu: self.share_gpu,
            payload: Payload::NONE,
            boards,
        }
    }

    /// Ends a `call` that could be enqueued only in part. The stream goes on only once no peer is in its arrays.
    ///
    /// # Safety
    /// It is live.
    #[cold]
    pub unsafe fn quit(&self, call: u32, stream: RawStream) {
        if let Signals::Kernels(kernels) = &self.signals {
            let meeting = Meeting { quits: true, ..self.meeting(kernels, call) };
            // SAFETY: the caller's promise. If this fails too, the GPU is lost for all.
            let _ = unsafe { self.device.driver().launch(Kernel::Meeting(&meeting), stream) };
        }
    }

    /// The word that is not zero once a peer has given up, for the GPU.
    pub fn failure_word(&self) -> *const u8 {
        match &self.signals {
            Signals::Kernels(_) => (self.starts[self.own] + offset_of!(Board, failure)) as _,
            Signals::Flags(flags) => flags.failure_word().cast(),
        }
    }

    pub fn all(&self) -> u64 {
        u64::MAX >> (64 - self.ranks.len())
    }

    #[inline]
    pub fn board(&self, peer: usize) -> *mut Board {
        self.starts[peer] as *mut Board
    }

    /// Where the kernels count this rank's meetings with `peer`.
    pub fn meetings_with(&self, peer: usize) -> *const u32 {
        (self.starts[self.own] + offset_of!(Board, met) + 4 * peer) as *const u32
    }

    #[inline]
    pub fn scratch(&self, peer: usize, at: usize) -> *mut u8 {
        (self.starts[peer] + BOARD + at) as *mut u8
    }

    pub fn own_bytes(&self) -> usize {
        self.slab.size()
    }

    /// As for the `ipc` route's own mappings. Nothing tells a process when another's graphs have gone, so what one has
    /// used stays.
    pub fn unmap(&self, orderly: bool) {
        let mappings = take(&mut *lock(&self.mappings));
        if self.threads.is_none() && (!orderly || self.is_captured.load(Relaxed)) {
            forget((mappings, SlabRef::clone(&self.slab)));
        }
    }
}

/// Enqueues the copies, in as few kernels as will hold them. Those that would change nothing are left out.
///
/// # Safety
/// As for `Driver::launch`.
pub(crate) unsafe fn copy(
    device: &Device,
    guard: Guard,
    pieces: impl Iterator<Item = Piece>,
    stream: RawStream,
) -> Result<()> {
    let mut pieces = pieces.filter(|piece| piece.bytes > 0 && piece.src != piece.dst).peekable();
    while pieces.peek().is_some() {
        let batch =
            Pieces { guard, pieces: std::array::from_fn(|_| pieces.next().unwrap_or_default()) };
        // SAFETY: the caller's promise.
        unsafe { device.driver().launch(Kernel::Pieces(&batch), stream) }?;
    }
    Ok(())
}
