//! The reductions and scans. MPI makes all ranks pass one predefined type.

use allcomm_engine::interpose::{Arrays, Signature};
use allcomm_types::Result;
use allcomm_types::plan::Span;

use super::{ON_HOST, Passed, Ranks, Takeover, valid};
use crate::blocks::Block;
use crate::call::{Kind, Side};
use crate::datatypes::Measure;
use crate::handles::Arithmetic;

/// What this rank reads and writes, in bytes.
#[derive(Clone, Copy)]
struct Operands {
    arithmetic: Arithmetic,
    read: usize,
    written: usize,
}

impl Takeover<'_> {
    #[inline(always)]
    pub(super) unsafe fn reduce(
        &mut self,
        kind: Kind,
        ranks: Ranks,
        signature: Signature,
        arithmetic: Arithmetic,
    ) -> Passed {
        let Ranks { rank, size, .. } = ranks;
        let in_place = self.call.src.is_in_place();
        let bytes = |count: i64| {
            usize::try_from(count)
                .ok()?
                .checked_mul(arithmetic.size)
                .filter(|&len| len.saturating_mul(size) <= isize::MAX as usize)
        };
        let mut lists = self.call.is_varying().then(|| ranks.state.lists.borrow_mut());
        let mut signature = Signature { block: valid!(bytes(self.call.dst.count)), ..signature };
        let mut own = None;
        let mut read = signature.block * if kind == Kind::ReduceScatter { size } else { 1 };
        if let Some(spans) = lists.as_mut().map(|lists| &mut lists.spans) {
            spans.clear();
            for part in 0..size {
                // SAFETY: there is a count for each rank.
                let len = valid!(unsafe { self.call.src.counts.at(part) }.and_then(bytes));
                spans.push(Span { at: read, len });
                read += len;
                signature.block = signature.block.max(len);
            }
            own = Some(spans[rank].len);
            signature.parts = Some(&spans[..]);
        }
        let is_leaf = signature.root.is_some_and(|root| root != rank);
        let written = if is_leaf || (kind == Kind::ExclusiveScan && rank == 0) {
            0
        } else {
            own.unwrap_or(signature.block)
        };
        let src = if in_place { &self.call.dst } else { &self.call.src };
        let dst = &self.call.dst;
        let is_there =
            |side: &Side, len| len == 0 || !(side.address.is_null() || side.is_in_place());
        valid!(
            (is_there(src, read) && is_there(dst, written) && !(is_leaf && in_place)).then_some(())
        );
        let operands = Operands { arithmetic, read, written };
        let mut copy = None;
        // SAFETY: the caller's promise, and a copy of the result is as long as it.
        unsafe {
            let passed = if ranks.interposer.folds_eagerly(&signature) {
                self.bring_to_host()?;
                ranks
                    .interposer
                    .fold_eagerly(&signature, self.arrays(operands, None, &mut copy)?)
                    .map(|()| None)?
            } else {
                let uses = [!in_place, !is_leaf];
                self.with_all((ranks, uses), &mut signature, |this, gpu| {
                    this.arrays(operands, gpu, &mut copy).map(Some)
                })?
            };
            if let (None, Some(copy)) = (passed, copy) {
                let dst = self.call.dst.address.cast::<u8>();
                match arithmetic.is_padded() && !self.is_foreign {
                    // A program may keep something of its own in the padding.
                    true => (0..written)
                        .step_by(16)
                        .for_each(|at| dst.add(at).copy_from_nonoverlapping(copy.add(at), 12)),
                    false => {
                        bytes_at(dst, written).transfer(copy, written, [true, self.is_foreign])?;
                    }
                }
            }
            Ok(passed)
        }
    }

    /// The buffers, with copies of those that can't be used as they are. If the result will be in one, that is `copy`.
    #[inline(always)]
    unsafe fn arrays(
        &mut self,
        Operands { arithmetic, read, written }: Operands,
        gpu: Option<usize>,
        copy: &mut Option<*mut u8>,
    ) -> Result<Arrays> {
        let element = arithmetic.reduction.element();
        let in_place = self.call.src.is_in_place();
        let mut dst = self.call.dst.address.cast::<u8>();
        let mut src = if in_place { dst } else { self.call.src.address.cast() };
        let align = element.size() >> usize::from(element.is_complex());
        let is_awkward = |address: *mut u8, len| {
            len > 0 && (self.is_foreign || address.addr() & (align - 1) != 0)
        };
        let copies_dst = is_awkward(dst, written) || (arithmetic.is_padded() && written > 0);
        let overlap = src.max(dst) < src.wrapping_add(read).min(dst.wrapping_add(written));
        let may_be_one = src == dst && matches!(self.call.kind, Kind::Reduce | Kind::AllReduce);
        let copies_src = is_awkward(src, read)
            || arithmetic.on_truths
            || (overlap && !may_be_one && !copies_dst);
        if gpu.is_some() && (copies_src || copies_dst) {
            return Ok(ON_HOST);
        }
        if copies_src {
            // SAFETY: the program's source has that many bytes, as the copy does, which nothing else refers to.
            let integers = unsafe {
                src = self.copies.of(&bytes_at(src, read), self.is_foreign)?;
                std::slice::from_raw_parts_mut(src, if arithmetic.on_truths { read } else { 0 })
            };
            for integer in integers.chunks_mut(element.size()) {
                let truth = integer.iter().any(|&byte| byte != 0);
                integer.fill(0);
                integer[if cfg!(target_endian = "little") { 0 } else { element.size() - 1 }] =
                    truth.into();
            }
        }
        if copies_dst {
            dst = *copy.insert(self.copies.room(written)?);
        }
        Ok(Arrays { src: Some(src), dst, gpu })
    }
}

fn bytes_at(address: *mut u8, count: usize) -> Block {
    // SAFETY: the constant is never written.
    Block { address, count, datatype: unsafe { mpi::ffi::RSMPI_UINT8_T }, measure: Measure::BYTE }
}
