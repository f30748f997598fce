//! The collectives that only move data. Ranks may pass different types, so they are compared in bytes.

use allcomm_engine::interpose::{Arrays, MAX_EAGER, Part, Signature};
use allcomm_types::plan::Span;

use super::{ON_HOST, Passed, Ranks, Takeover, valid};
use crate::blocks::Block;
use crate::call::{Call, Kind, Side};
use crate::datatypes::Measure;

/// Longer data with gaps are left to MPI, which packs, moves and unpacks them all at once.
const MAX_PACKED: usize = 64 << 10;

impl Takeover<'_> {
    #[inline(always)]
    pub(super) unsafe fn broadcast(&mut self, ranks: Ranks, mut signature: Signature) -> Passed {
        // SAFETY: the caller's promise. The root reads its block, and the others write as much of theirs as it has.
        unsafe {
            let mut block = valid!(self.whole(&self.call.dst, 1));
            let unpacks = signature.root != Some(ranks.rank);
            signature.block = block.len();
            if ranks.interposer.is_eager() {
                let transfer = |payload, len| {
                    self.bring_to_host()?;
                    block.address = self.call.dst.address.cast();
                    block.transfer(payload, len, [unpacks, self.is_foreign])
                };
                signature.block = ranks.interposer.broadcast_eagerly(&signature, transfer)?;
            }
            let mut passed = None;
            let mut copy = None;
            let is_short = signature.block <= MAX_PACKED;
            if !ranks.interposer.is_eager() || signature.block > MAX_EAGER {
                passed = self.with_all((ranks, [false, true]), &mut signature, |this, gpu| {
                    block.address = this.call.dst.address.cast();
                    let dst = match block.as_run() {
                        Some(run) => run,
                        None if !is_short => return Ok(None),
                        None if gpu.is_some() => return Ok(Some(ON_HOST)),
                        None if unpacks => *copy.insert(this.copies.room(block.len())?),
                        None => this.copies.of(&block, false)?,
                    };
                    Ok(Some(Arrays { src: None, dst, gpu }))
                })?;
            }
            if signature.block < block.len() {
                self.filled.push(signature.block);
            }
            copy.filter(|_| passed.is_none())
                .map(|copy| block.transfer(copy, signature.block, [true, false]))
                .transpose()?;
            Ok(passed)
        }
    }

    /// An all-gather or an all-to-all of equal blocks.
    #[inline(always)]
    pub(super) unsafe fn move_blocks(
        &mut self,
        kind: Kind,
        ranks: Ranks,
        mut signature: Signature,
    ) -> Passed {
        let in_place = self.call.src.is_in_place();
        let is_personal = kind == Kind::AllToAll;
        let sent = if is_personal { ranks.size } else { 1 };
        // SAFETY: the caller's promise, and each copy is as long as its block.
        unsafe {
            let mut dst = valid!(self.whole(&self.call.dst, ranks.size));
            let src = if in_place { None } else { Some(valid!(self.whole(&self.call.src, sent))) };
            let block = dst.len() / ranks.size;
            let mut copy = None;
            signature.block = block;
            let passed =
                self.with_all((ranks, [!in_place, true]), &mut signature, |this, gpu| {
                    dst.address = this.call.dst.address.cast();
                    let src = src.map(|src| Block { address: this.call.src.address.cast(), ..src });
                    let from = src.map(|src| src.as_run());
                    let to = dst.as_run();
                    let overlap = from.flatten().zip(to).is_some_and(|(from, to)| {
                        from.max(to)
                            < from.wrapping_add(sent * block).min(to.wrapping_add(dst.len()))
                    });
                    let has_gaps = to.is_none() || from == Some(None);
                    let copies_src = overlap || from == Some(None) || (in_place && is_personal);
                    match () {
                        () if src.is_some_and(|src| src.len() != sent * block)
                            || (has_gaps && dst.len() > MAX_PACKED) =>
                        {
                            return Ok(None);
                        }
                        () if gpu.is_some() && (has_gaps || copies_src) => {
                            return Ok(Some(ON_HOST));
                        }
                        () => {}
                    }
                    let from = if copies_src {
                        Some(this.copies.of(&src.unwrap_or(dst), false)?)
                    } else {
                        from.flatten()
                    };
                    let to = match to {
                        Some(run) => run,
                        None if from.is_none() => *copy.insert(this.copies.of(&dst, false)?),
                        None => *copy.insert(this.copies.room(dst.len())?),
                    };
                    Ok(Some(Arrays { src: from.map(<*mut u8>::cast_const), dst: to, gpu }))
                })?;
            copy.filter(|_| passed.is_none())
                .map(|copy| dst.transfer(copy, dst.len(), [true, false]))
                .transpose()?;
            Ok(passed)
        }
    }

    /// An all-gather of varying parts, on the host.
    pub(super) unsafe fn gather_parts(&mut self, ranks: Ranks, signature: Signature) -> Passed {
        let spans = &mut ranks.state.lists.borrow_mut().spans;
        let side = self.call.dst;
        spans.clear();
        // SAFETY: the caller's promise, and each copy is as long as what it stands for.
        unsafe {
            let mut is_flat = true;
            let mut total = 0usize;
            for block in side.blocks(ranks.size, |it| self.layer.types.measure(it)) {
                let block = valid!(block);
                let run =
                    block.as_run().and_then(|run| run.addr().checked_sub(side.address.addr()));
                is_flat = is_flat && (run.is_some() || block.len() == 0);
                total = total.saturating_add(block.len());
                spans.push(Span { at: run.unwrap_or(0), len: block.len() });
            }
            let layer = self.layer;
            let blocks = || side.blocks(ranks.size, |it| layer.types.measure(it)).flatten();
            let src = match self.call.src.is_in_place() {
                true => valid!(blocks().nth(ranks.rank)),
                false => valid!(self.whole(&self.call.src, 1)),
            };
            let mut dst = side.address.cast::<u8>();
            let run = src.as_run();
            let declines = src.len() != spans[ranks.rank].len
                || ((!is_flat || run.is_none()) && total > MAX_PACKED);
            if !is_flat && !declines {
                dst = self.copies.room(total)?;
                spans
                    .iter_mut()
                    .fold(0, |at, span| std::mem::replace(span, Span { at, ..*span }).len + at);
            }
            let block = spans.iter().map(|span| span.len).fold(0, usize::max);
            let mut signature = Signature { block, parts: Some(spans), ..signature };
            let passed = self.with_all((ranks, [true; 2]), &mut signature, |this, gpu| {
                let mut src = || run.map_or_else(|| this.copies.of(&src, false), Ok);
                (!declines)
                    .then(|| src().map(|src| Arrays { src: Some(src), dst, gpu }))
                    .transpose()
            })?;
            if !is_flat && passed.is_none() {
                blocks().zip(spans.iter()).try_for_each(|(block, span)| {
                    block.transfer(dst.add(span.at), span.len, [true, false])
                })?;
            }
            Ok(passed)
        }
    }

    /// Lists so many `blocks` of a side, if they are valid and of a predefined type. That halves the cost of a short call.
    #[inline(always)]
    unsafe fn list_plain(&self, side: &Side, blocks: usize, parts: &mut Vec<Part>) -> bool {
        // SAFETY: the caller's promise.
        let measure = (blocks > 0).then(|| unsafe { self.layer.types.measure(side.datatype) });
        let Some(Some(Measure { size, is_plain: true, .. })) = measure else { return blocks == 0 };
        for index in 0..blocks {
            // SAFETY: the lists have an entry for each block.
            let (count, offset) = unsafe { (side.counts.at(index), side.offsets.at(index)) };
            let Ok(count) = u32::try_from(count.unwrap_or(side.count)) else { return false };
            let offset = offset.map_or(index * count as usize, |offset| offset as usize);
            let address = side.address.cast::<u8>().wrapping_add(offset.wrapping_mul(size));
            parts.push(Part { address, len: count as usize * size });
        }
        true
    }

    /// A gather or a scatter of equal blocks on the host. Long ones are cut into rounds, with all ranks waiting.
    #[inline(always)]
    pub(super) unsafe fn root_blocks(
        &mut self,
        kind: Kind,
        ranks: Ranks,
        signature: Signature,
    ) -> Passed {
        let Call { src, dst, .. } = &*self.call;
        let is_root = signature.root == Some(ranks.rank);
        let (own, all) = if kind == Kind::Gather { (src, dst) } else { (dst, src) };
        // SAFETY: the caller's promise.
        unsafe {
            let block = valid!(self.whole(if is_root { all } else { own }, 1)).len();
            if block <= MAX_EAGER {
                return self.exchange(kind, ranks, signature);
            }
            let all = if is_root { Some(valid!(self.whole(all, ranks.size))) } else { None };
            let own =
                if is_root && own.is_in_place() { None } else { Some(valid!(self.whole(own, 1))) };
            let all = all.map_or(Some(std::ptr::null_mut()), |all| all.as_run());
            let own = match own {
                Some(own) => own.as_run().filter(|_| own.len() == block),
                None => all.map(|all| all.wrapping_add(ranks.rank * block)),
            };
            let arrays = own.zip(all).map(|(own, all)| {
                let (src, dst) = if kind == Kind::Gather { (own, all) } else { (all, own) };
                Arrays { src: Some(src), dst, gpu: None }
            });
            self.with_all((ranks, [true; 2]), &mut Signature { block, ..signature }, |_, _| {
                Ok(arrays)
            })
        }
    }

    /// A gather or a scatter of any kind, or an all-to-all of varying parts, on the host.
    #[inline(always)]
    pub(super) unsafe fn exchange(
        &mut self,
        kind: Kind,
        ranks: Ranks,
        signature: Signature,
    ) -> Passed {
        let Ranks { rank, size, .. } = ranks;
        let layer = self.layer;
        let all = if signature.root.is_none_or(|root| root == rank) { size } else { 0 };
        let [sent, received] = if kind == Kind::Gather {
            [1, all]
        } else {
            [all, if kind == Kind::Scatter { 1 } else { size }]
        };
        let [keeps_src, keeps_dst] = [self.call.src.is_in_place(), self.call.dst.is_in_place()];
        let may_keep = if kind == Kind::Scatter { [false, all > 0] } else { [all > 0, false] };
        valid!(
            ((may_keep[0] || sent == 0 || !keeps_src)
                && (may_keep[1] || received == 0 || !keeps_dst))
                .then_some(())
        );
        let swaps = keeps_src && kind == Kind::AllToAll;
        let foreign = self.is_foreign;
        let src = if swaps { &self.call.dst } else { &self.call.src };
        let dst = &self.call.dst;
        let lists = &mut *ranks.state.lists.borrow_mut();
        let outgoing = &mut lists.outgoing;
        let incoming = &mut lists.incoming;
        let mut unpacks = false;
        outgoing.clear();
        incoming.clear();
        // SAFETY: the caller's promise, and each copy is as long as its block.
        unsafe {
            let is_usual = !(foreign || keeps_src || keeps_dst) && self.staged.is_none();
            if is_usual
                && self.list_plain(src, sent, outgoing)
                && self.list_plain(dst, received, incoming)
            {
                return ranks
                    .interposer
                    .exchange_eagerly(&signature, outgoing, incoming)
                    .map(|()| None);
            }
            outgoing.clear();
            incoming.clear();
            let run = |block: &Block| block.as_run().filter(|_| !foreign || block.len() == 0);
            for block in
                src.blocks(if src.is_in_place() { 0 } else { sent }, |it| layer.types.measure(it))
            {
                let block = valid!(block);
                let address = run(&block)
                    .filter(|_| !swaps)
                    .map_or_else(|| self.copies.of(&block, foreign), Ok)?;
                outgoing.push(Part { address, len: block.len() });
            }
            let blocks =
                || dst.blocks(if keeps_dst { 0 } else { received }, |it| layer.types.measure(it));
            for block in blocks() {
                let (block, run) = valid!(block.map(|block| (block, run(&block))));
                unpacks |= run.is_none();
                incoming.push(Part {
                    address: run.map_or_else(|| self.copies.room(block.len()), Ok)?,
                    len: block.len(),
                });
            }
            // A root's own part stays where it is.
            let stays = all > 0
                && signature.root.is_some()
                && if kind == Kind::Gather { keeps_src } else { keeps_dst };
            match kind {
                Kind::Gather if stays => outgoing.push(incoming[rank]),
                Kind::Scatter if stays => incoming.push(outgoing[rank]),
                _ => {}
            }
            ranks.interposer.exchange_eagerly(&signature, outgoing, incoming)?;
            for (index, (block, part)) in blocks()
                .flatten()
                .zip(incoming.iter())
                .enumerate()
                .take(if unpacks { size } else { 0 })
            {
                if run(&block).is_none() && !(stays && index == rank) {
                    block.transfer(part.address, part.len, [true, foreign])?;
                }
            }
        }
        self.filled.extend(incoming.iter().map(|part| part.len).take(if self.staged.is_some() {
            size
        } else {
            0
        }));
        Ok(None)
    }
}
