//! A call's memory: where it is, and host copies of what can't be used where it is.

use std::ffi::c_void;
use std::slice;

use allcomm_device::{Device, DeviceView, DeviceViewMut};
use allcomm_engine::raw::Collective;
use allcomm_engine::raw::interpose::{Arrays, Signature};
use allcomm_types::{Error, ErrorKind, Result};

use crate::call::Call;
use crate::handles::IN_PLACE;
use crate::libraries::GpuRuntimes;
use crate::stack;
use crate::tally::Why;

/// Some of the program's memory, or a copy of it.
#[derive(Clone, Copy)]
struct Piece {
    address: *mut u8,
    len: usize,
    gpu: Option<usize>,
}

impl Piece {
    #[inline]
    fn new(address: *mut c_void, len: usize) -> Self {
        Self { address: address.cast(), len, gpu: None }
    }

    fn overlaps(self, other: Self) -> bool {
        let end = |piece: Self| piece.address.wrapping_add(piece.len);
        self.address.max(other.address) < end(self).min(end(other))
    }

    /// A copy on the host, and the memory that holds it.
    unsafe fn copy(self) -> Result<(Self, Vec<u128>)> {
        let (mut memory, words) = (Vec::new(), self.len.div_ceil(size_of::<u128>()));
        memory.try_reserve_exact(words).map_err(|_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no memory for a copy of {} bytes", self.len),
            )
        })?;
        memory.resize(words, 0u128);
        let copy = Self::new(memory.as_mut_ptr().cast(), self.len);
        // SAFETY: the callers promise that the piece can be read, and the copy is as long.
        unsafe {
            match self.gpu {
                None => copy.address.copy_from_nonoverlapping(self.address, self.len),
                Some(gpu) => DeviceView::from_raw_parts(
                    self.address,
                    self.len,
                    &Device::open(gpu)?.default_stream(),
                )
                .copy_to_slice(copy.bytes())?,
            }
        }
        Ok((copy, memory))
    }

    unsafe fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the callers pass only copies, which they own.
        unsafe { slice::from_raw_parts_mut(self.address, self.len) }
    }
}

/// The pieces to hand to allcomm or to MPI. The program's are valid for as long as this lives.
pub struct Buffers {
    /// `None` in place.
    src: Option<Piece>,
    dst: Piece,
    in_place: bool,
    /// They are plain runs of bytes, and can't be on a GPU that we don't know.
    pub is_readable: bool,
    /// The program's destination, once `dst` is a copy.
    home: Option<Piece>,
    copies: [Vec<u128>; 2],
}

impl Buffers {
    /// The bytes that this rank reads and writes, unless MPI would refuse the arguments.
    #[inline]
    pub fn of(
        call: &Call,
        (src, dst): (*const c_void, *mut c_void),
        (rank, size): (usize, usize),
    ) -> Result<Self, Why> {
        let Signature { collective, element, root, count, .. } = call.signature;
        let in_place = src == IN_PLACE.cast_const();
        let (sent, received) = match collective {
            _ if root.is_some_and(|root| root >= size) => return Err(Why::Invalid),
            Collective::Reduce if root != Some(rank) && in_place => return Err(Why::Invalid),
            Collective::Reduce if root != Some(rank) => (1, 0),
            Collective::ReduceScatter if in_place => (size, size),
            _ => call.signature.blocks(size),
        };
        let piece = |address: *const c_void, blocks: usize| {
            let len = count.checked_mul(element.size()).and_then(|block| block.checked_mul(blocks));
            match len.filter(|_| call.is_plain) {
                None if call.is_plain => Err(Why::Invalid),
                Some(1..) if address.is_null() || address == IN_PLACE.cast_const() => {
                    Err(Why::Invalid)
                }
                len => Ok(Piece::new(address.cast_mut(), len.unwrap_or(0))),
            }
        };
        let mut src = if in_place { None } else { Some(piece(src, sent)?) };
        let mut dst = piece(dst, received)?;
        let is_known = |piece: Piece| piece.len == 0 || stack::holds(piece.address);
        let is_on_host = src.is_none_or(is_known) && is_known(dst);
        let runtimes = if is_on_host { GpuRuntimes::NONE } else { GpuRuntimes::loaded() };
        if let Some(gpu_of) = runtimes.cuda {
            for piece in src.iter_mut().chain([&mut dst]).filter(|piece| piece.len > 0) {
                piece.gpu = gpu_of(piece.address);
            }
        }
        let is_readable = call.is_plain && !runtimes.has_other;
        Ok(Self { src, dst, in_place, is_readable, home: None, copies: Default::default() })
    }

    #[inline]
    fn used(&self) -> impl Iterator<Item = Piece> {
        self.src.into_iter().chain([self.dst]).filter(|piece| piece.len > 0)
    }

    #[inline]
    pub fn gpu(&self) -> Option<usize> {
        self.dst.gpu.or(self.src.and_then(|src| src.gpu))
    }

    fn copy_src(&mut self) -> Result<Piece> {
        // SAFETY: each piece is a copy of ours, or the program's memory for the call in progress.
        let (copy, memory) = unsafe { self.src.unwrap_or(self.dst).copy() }?;
        self.copies[0] = memory;
        Ok(*self.src.insert(copy))
    }

    /// Replaces each piece that is on a GPU, or not aligned to `align` bytes, by a copy.
    pub fn bring_to_host(&mut self, align: usize) -> Result<()> {
        let is_awkward = |piece: Piece| {
            piece.len > 0 && (piece.gpu.is_some() || !piece.address.addr().is_multiple_of(align))
        };
        if self.src.is_some_and(is_awkward) {
            self.copy_src()?;
        }
        if is_awkward(self.dst) {
            // SAFETY: `dst` is a copy of ours, or the program's memory for the call in progress.
            let (copy, memory) = unsafe { self.dst.copy() }?;
            (self.home, self.dst, self.copies[1]) = (Some(self.dst), copy, memory);
        }
        Ok(())
    }

    /// Makes the pieces fit allcomm's rules, by copies where they don't. `is_own` accepts this rank's GPU.
    #[inline]
    pub fn adapt(&mut self, call: &Call, is_own: impl FnOnce(usize) -> bool) -> Result<()> {
        let (element, gpu) = (call.signature.element, self.gpu());
        let align = element.size() >> usize::from(element.is_complex());
        let is_personal =
            matches!(call.signature.collective, Collective::AllToAll | Collective::ReduceScatter);
        let needs_own_src =
            call.on_truths || self.src.map_or(is_personal, |src| src.overlaps(self.dst));
        let fits = |piece: Piece| piece.gpu == gpu && piece.address.addr() & (align - 1) == 0;
        if call.signature.count == 0
            || (!needs_own_src && self.used().all(fits) && gpu.is_none_or(is_own))
        {
            return Ok(());
        }
        if needs_own_src {
            let copy = self.copy_src()?;
            // SAFETY: `self.copies` owns that memory, and nothing else refers to it.
            let integers = unsafe { copy.bytes() }.chunks_mut(element.size());
            for integer in integers.filter(|_| call.on_truths) {
                let truth = integer.iter().any(|&byte| byte != 0);
                integer.fill(0);
                integer[if cfg!(target_endian = "little") { 0 } else { element.size() - 1 }] =
                    truth.into();
            }
        }
        self.bring_to_host(align)
    }

    #[inline]
    pub fn for_allcomm(&self) -> Arrays {
        Arrays {
            src: self.src.map(|src| src.address.cast_const()),
            dst: self.dst.address,
            gpu: self.gpu(),
        }
    }

    #[inline]
    pub fn for_mpi(&self) -> (*const c_void, *mut c_void) {
        let src = self.src.filter(|_| !self.in_place).map_or(IN_PLACE, |src| src.address.cast());
        (src, self.dst.address.cast())
    }

    /// Gives the program its result, if that is in a copy.
    #[inline]
    pub fn write_back(&self) -> Result<()> {
        let Some(Piece { address, len, gpu }) = self.home else { return Ok(()) };
        // SAFETY: the program's destination can be written, and `dst` is a copy that is as long.
        unsafe {
            match gpu {
                None => address.copy_from_nonoverlapping(self.dst.address, len),
                Some(gpu) => DeviceViewMut::from_raw_parts(
                    address,
                    len,
                    &Device::open(gpu)?.default_stream(),
                )
                .copy_from_slice(self.dst.bytes())?,
            }
        }
        Ok(())
    }
}
