//! Many copies within GPU memory, in few kernels.

use allcomm_device::driver::RawStream;
use allcomm_device::kernel::{CopyPiece, Guard, Kernel, Pieces, StridedCopies};
use allcomm_device::{Device, StridedCopy};
use allcomm_types::Result;

/// Enqueues the copies, in as few kernels as will hold them. Those that would change nothing are left out.
///
/// # Safety
/// `stream` is live, and each piece's two ranges stay valid, and free of conflicting access, until the copies are over.
pub(crate) unsafe fn copy_pieces(
    device: &Device,
    pieces: impl Iterator<Item = CopyPiece>,
    stream: RawStream,
) -> Result<()> {
    // SAFETY: the caller keeps the stream and the ranges, and this guard has no board.
    unsafe { copy_guarded(device, Guard::NONE, pieces, stream) }
}

/// Does what [`copy_pieces`] does, in kernels that do nothing once the rank of the `guard` has given up.
///
/// # Safety
/// `stream` is live. The guard's board and each piece's two ranges stay valid, and the ranges free of conflicting access,
/// until the copies are over.
pub(crate) unsafe fn copy_guarded(
    device: &Device,
    guard: Guard,
    pieces: impl Iterator<Item = CopyPiece>,
    stream: RawStream,
) -> Result<()> {
    let mut pieces = pieces.filter(|piece| piece.bytes > 0 && piece.src != piece.dst).peekable();
    while pieces.peek().is_some() {
        let batch =
            Pieces { guard, pieces: std::array::from_fn(|_| pieces.next().unwrap_or_default()) };
        // SAFETY: the caller keeps the stream, and all the memory that the kernel uses.
        unsafe { device.driver().launch(Kernel::Pieces(&batch), stream) }?;
    }
    Ok(())
}

/// Enqueues copies of boxes, in as few kernels as will hold them. They do nothing once the rank of the `guard` has given up.
///
/// # Safety
/// `stream` is live. The guard's board and each copy's two boxes stay valid, and the boxes free of conflicting access, until the
/// copies are over.
pub(crate) unsafe fn copy_strided(
    device: &Device,
    guard: Guard,
    copies: impl Iterator<Item = StridedCopy>,
    stream: RawStream,
) -> Result<()> {
    let mut copies = copies.peekable();
    while copies.peek().is_some() {
        let copies = std::array::from_fn(|_| copies.next().unwrap_or_default());
        // SAFETY: the caller keeps the stream, and all the memory that the kernel uses.
        unsafe {
            device.driver().launch(Kernel::Strided(&StridedCopies { guard, copies }), stream)
        }?;
    }
    Ok(())
}
