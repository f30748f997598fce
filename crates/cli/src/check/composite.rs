//! The sequences for users' types, unknown counts, and what a task farm needs.

use allcomm::{Halo, Op, Parts, Source, wait_all, wait_any};
use bytemuck::{Pod, Zeroable};

use super::sequences::{Sequence, Sequences};
use super::storage::{BLANK, Outcome, Storage, equal, fails_with, sums, values};

/// A user's type. It has 12 bytes, so no cut at a power of two falls between two of them.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    pub from: u32,
    pub to: u32,
    pub index: u32,
}

pub fn records(from: usize, to: usize, len: usize) -> Vec<Record> {
    (0..len as u32).map(|index| Record { from: from as u32, to: to as u32, index }).collect()
}

/// Returns the records of `part(0)`, `part(1)` and so on for each of the `ranks`, one after another.
fn joined(ranks: usize, part: impl Fn(usize) -> Vec<Record>) -> Vec<Record> {
    (0..ranks).flat_map(part).collect()
}

impl<'a, S: Storage> Sequences<'a, S> {
    pub fn composite() -> Vec<Sequence<'a, S>> {
        vec![
            Sequence { name: "structs", run: Self::structs },
            Sequence { name: "bools", run: Self::bools },
            Sequence { name: "unknown counts", run: Self::counted },
            Sequence { name: "sparse exchange", run: Self::sparse },
            Sequence { name: "many arrays", run: Self::many },
            Sequence { name: "messages from anybody", run: Self::wildcards },
        ]
    }

    /// Structs go through a collective, a message and a halo, and pass for no other type.
    fn structs(&self) -> Outcome {
        let Self { world, storage, rank, size, next, previous, .. } = *self;
        let tag = 4;
        for len in [1, 50, self.long / size] {
            let src = storage.array(&joined(size, |to| records(rank, to, len)))?;
            let mut dst = storage.array(&records(0, 0, size * len))?;
            world.all_to_all(&src, &mut dst)?;
            S::holds(&dst, &joined(size, |from| records(from, rank, len)))?;

            let src = storage.array(&records(rank, next, size * len))?;
            world.send_receive(&src, next, &mut dst, previous, tag)?;
            S::holds(&dst, &records(previous, rank, size * len))?;

            let ghost_ids = Vec::from_iter(next * len..(next + 1) * len);
            let mut halo = Halo::indexed(world, len, &ghost_ids)?;
            let mut field =
                storage.array(&[records(rank, 0, len), records(size, size, len)].concat())?;
            halo.exchange(&mut field)?;
            S::holds(&field, &[records(rank, 0, len), records(next, 0, len)].concat())?;
        }
        let mixed = if rank == 0 {
            world.broadcast(&mut storage.array(&[[0u32; 3]])?, 0)
        } else {
            world.broadcast(&mut storage.array(&records(0, 0, 1))?, 0)
        };
        if size == 1 {
            return Ok(mixed?);
        }
        fails_with("a broadcast of two types", mixed, &["[u32; 3]", "Record"])
    }

    fn bools(&self) -> Outcome {
        let Self { world, storage, rank, size, .. } = *self;
        let src = storage.array(&[true, false, rank == 0])?;
        let mut dst = storage.array(&[false; 3])?;
        for (op, expected) in [
            (Op::BitAnd, [true, false, size == 1]),
            (Op::BitOr, [true, false, true]),
            (Op::BitXor, [size % 2 == 1, false, true]),
        ] {
            world.all_reduce(&src, &mut dst, op)?;
            S::holds(&dst, &expected)?;
        }
        world.exclusive_scan(&src, &mut dst, Op::BitAnd)?;
        S::holds(&dst, &[true, rank == 0, rank <= 1])
    }

    fn counted(&self) -> Outcome {
        let Self { world, storage, rank, size, .. } = *self;
        let root = size - 1;
        for longest in [0, 3, self.long / size] {
            // A part is empty, half as long as the longest, or the longest.
            let len = |from: usize, to: usize| (from + 2 * to + 1) % 3 * longest / 2;
            let part = |from, to| records(from, to, len(from, to));
            let check = |array: S::Array<Record>, counts: Vec<usize>, to: usize| {
                equal("the counts", counts, (0..size).map(|from| len(from, to)).collect())?;
                S::holds(&array, &joined(size, |from| part(from, to)))
            };

            // The gathers take the parts that are meant for rank 0.
            let src = storage.array(&part(rank, 0))?;
            let (whole, counts) = world.all_gather_counted(&src)?;
            check(whole, counts, 0)?;
            let at_root = world.gather_counted(&src, root)?;
            equal("a result", at_root.is_some(), rank == root)?;
            if let Some((whole, counts)) = at_root {
                check(whole, counts, 0)?;
            }

            let src = storage.array(&joined(size, |to| part(rank, to)))?;
            let sent = Vec::from_iter((0..size).map(|to| len(rank, to)));
            let (whole, counts) = world.all_to_all_counted(&src, Parts::packed(&sent))?;
            check(whole, counts, rank)?;
        }
        Ok(())
    }

    /// Each rank sends to the next, and the odd ones to rank 0 too.
    fn sparse(&self) -> Outcome {
        let Self { world, rank, size, .. } = *self;
        let receivers_and_lens = |from: usize| {
            let mut parts = vec![((from + 1) % size, self.long / size + from)];
            if from % 2 == 1 && from + 1 < size {
                parts.push((0, from));
            }
            parts
        };
        let mut expected_senders = Vec::new();
        let mut expected = Vec::new();
        for from in 0..size {
            for (to, len) in receivers_and_lens(from) {
                if to == rank {
                    expected_senders.push((from, len));
                    expected.extend(records(from, to, len));
                }
            }
        }

        let parts = receivers_and_lens(rank);
        let src = Vec::from_iter(parts.iter().flat_map(|&(to, len)| records(rank, to, len)));
        let (received, senders) = world.all_to_all_sparse(&self.storage.array(&src)?, &parts)?;
        equal("the senders", senders, expected_senders)?;
        S::holds(&received, &expected)
    }

    /// A started call and a blocking one each reduce many short arrays and a long one.
    fn many(&self) -> Outcome {
        let Self { world, size, .. } = *self;
        let lens = Vec::from_iter((0..70).chain([self.long / size]));
        let own_arrays = || lens.iter().map(|&len| self.own(len)).collect::<Result<Vec<_>, _>>();
        let request = world.start_all_reduce_many(own_arrays()?, Op::Sum);
        let mut blocking = own_arrays()?;
        world.all_reduce_many(&mut blocking, Op::Sum)?;
        for arrays in [blocking, request.wait()?] {
            for (array, &len) in arrays.iter().zip(&lens) {
                S::holds(array, &sums(size, len))?;
            }
        }
        Ok(())
    }

    /// Every rank sends to every rank, with its own rank as the tag.
    fn wildcards(&self) -> Outcome {
        let Self { world, rank, size, .. } = *self;
        // Until here, the others' messages belong to the sequences before.
        world.start_barrier().wait()?;
        let room = self.long / size + 1;
        let len_from = |from: usize| if from.is_multiple_of(2) { 1 } else { room };
        let mut receives = Vec::new();
        for _ in 0..size {
            receives.push(world.start_receive_any(self.storage.blank(room)?, Source::Any, None));
        }
        let mut sends = Vec::new();
        for to in 0..size {
            sends.push(world.start_send(self.own(len_from(rank))?, to, rank as u32));
        }

        let mut senders = Vec::new();
        while let Some(index) = wait_any(&mut receives) {
            let mut request = receives.swap_remove(index);
            let len = request.finish()?;
            let message = request.message().ok_or("a receive gave no message")?;
            let from = message.source();
            equal("the tag", message.tag() as usize, from)?;
            equal("the length", len, len_from(from))?;
            S::holds(&request.wait()?, &[values(from, len), vec![BLANK; room - len]].concat())?;
            senders.push(from);
        }
        senders.sort_unstable();
        equal("the senders", senders, (0..size).collect())?;
        wait_all(sends)?;
        equal("a message too many", world.try_probe(None, None)?, None)?;
        Ok(world.barrier()?)
    }
}
