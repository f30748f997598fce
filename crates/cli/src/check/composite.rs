//! The sequences for users' types and operators, unknown counts, and what a task farm needs.

use std::time::Duration;

use allcomm::{ErrorKind, Halo, Op, Parts, Result, Source, wait_all, wait_any};
use bytemuck::{Pod, Zeroable};

use super::sequences::{Sequence, Sequences};
use super::storage::{
    BLANK, Host, Outcome, Storage, equal, flat, holds, holds_values, sums, values,
};

/// No cut at a power of two falls between two of these.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Record {
    from: u32,
    to: u32,
    index: u32,
}

fn records(from: usize, to: usize, len: usize) -> Vec<Record> {
    (0..len as u32).map(|index| Record { from: from as u32, to: to as u32, index }).collect()
}

impl<'a, S: Storage> Sequences<'a, S> {
    pub fn composite() -> [Sequence<'a, S>; 6] {
        [
            ("structs", Self::structs),
            ("bools", Self::bools),
            ("unknown counts", Self::counted),
            ("sparse exchange", Self::sparse),
            ("many arrays", Self::many),
            ("messages from anybody", Self::wildcards),
        ]
    }

    fn structs(&self) -> Outcome {
        let world = self.world;
        let [me, next, previous] = self.ranks();
        let p = self.world.size();
        for len in [1, 50, self.long / p] {
            let mine =
                flat(self.storage, &Vec::from_iter((0..p).flat_map(|to| records(me, to, len))))?;
            let mut dst = flat(self.storage, &records(0, 0, p * len))?;
            world.all_to_all(&mine, &mut dst)?;
            holds_values::<S, _>(
                &dst,
                &Vec::from_iter((0..p).flat_map(|from| records(from, me, len))),
            )?;
            world.send_receive(
                &flat(self.storage, &records(me, next, p * len))?,
                next,
                &mut dst,
                previous,
                4,
            )?;
            holds_values::<S, _>(&dst, &records(previous, me, p * len))?;
            let mut halo =
                Halo::indexed(world, len, &Vec::from_iter(next * len..(next + 1) * len))?;
            let mut field =
                flat(self.storage, &[records(me, 0, len), records(p, p, len)].concat())?;
            halo.exchange(&mut field)?;
            holds_values::<S, _>(&field, &[records(me, 0, len), records(next, 0, len)].concat())?;
        }
        let outcome = match me {
            0 => world.broadcast(&mut flat(self.storage, &[[0u32; 3]])?, 0),
            _ => world.broadcast(&mut flat(self.storage, &records(0, 0, 1))?, 0),
        };
        let names_both = outcome
            .err()
            .map(|error| ["[u32; 3]", "Record"].map(|it| error.to_string().contains(it)));
        equal("an error that names both types", names_both, (p > 1).then_some([true; 2]))
    }

    fn bools(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        let mine = flat(self.storage, &[true, false, me == 0])?;
        let mut dst = flat(self.storage, &[false; 3])?;
        for (op, expected) in [
            (Op::BitAnd, [true, false, p == 1]),
            (Op::BitOr, [true, false, true]),
            (Op::BitXor, [p % 2 == 1, false, true]),
        ] {
            world.all_reduce(&mine, &mut dst, op)?;
            holds_values::<S, _>(&dst, &expected)?;
        }
        world.exclusive_scan(&mine, &mut dst, Op::BitAnd)?;
        holds_values::<S, _>(&dst, &[true, me == 0, me <= 1])
    }

    fn counted(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        for most in [0, 3, self.long / p] {
            let len = |from: usize, to: usize| (from + 2 * to + 1) % 3 * most / 2;
            let is = |(array, counts): (S::Array<Record>, Vec<usize>), to| {
                equal("the counts", counts, (0..p).map(|from| len(from, to)).collect())?;
                holds_values::<S, _>(
                    &array,
                    &Vec::from_iter((0..p).flat_map(|from| records(from, to, len(from, to)))),
                )
            };
            let part = flat(self.storage, &records(me, 0, len(me, 0)))?;
            is(world.all_gather_counted(&part)?, 0)?;
            let gathered = world.gather_counted(&part, p - 1)?;
            equal("a result", gathered.is_some(), me == p - 1)?;
            gathered.map_or(Ok(()), |gathered| is(gathered, 0))?;
            let counts = Vec::from_iter((0..p).map(|to| len(me, to)));
            let parts = flat(
                self.storage,
                &Vec::from_iter((0..p).flat_map(|to| records(me, to, counts[to]))),
            )?;
            is(world.all_to_all_counted(&parts, Parts::packed(&counts))?, me)?;
        }
        Ok(())
    }

    /// Each rank sends to the next, and the odd ones to rank 0 too.
    fn sparse(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        let parts = |from: usize| {
            let first = (from % 2 == 1 && from + 1 < p).then_some((0, from));
            Vec::from_iter([((from + 1) % p, self.long / p + from)].into_iter().chain(first))
        };
        let src = Vec::from_iter(parts(me).into_iter().flat_map(|(to, len)| records(me, to, len)));
        let (arrived, from) = world.all_to_all_sparse(&flat(self.storage, &src)?, &parts(me))?;
        let to_me =
            |from| parts(from).into_iter().find(|part| part.0 == me).map(|part| (from, part.1));
        equal("the senders", &from, &(0..p).filter_map(to_me).collect())?;
        holds_values::<S, _>(
            &arrived,
            &Vec::from_iter(from.iter().flat_map(|&(from, len)| records(from, me, len))),
        )
    }

    fn many(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        let lens = Vec::from_iter((0..70).chain([self.long / p]));
        let mine = || {
            lens.iter().map(|&len| flat(self.storage, &values(me, len))).collect::<Result<Vec<_>>>()
        };
        let started = world.start_all_reduce_many(mine()?, Op::Sum);
        let mut blocking = mine()?;
        world.all_reduce_many(&mut blocking, Op::Sum)?;
        let all = blocking.into_iter().chain(started.wait()?);
        all.zip(lens.iter().cycle())
            .try_for_each(|(array, &len)| holds::<S>(&array, &sums(0..p, len)))
    }

    /// Every rank sends to every rank, under its own number as the tag.
    fn wildcards(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        // Until here, the others' messages belong to the sequences before.
        world.start_barrier().wait()?;
        let room = self.long / p + 1;
        let len = |from: usize| [1, self.long / p + 1][from % 2];
        let receive = |_| {
            Ok(world.start_receive_any(flat(self.storage, &vec![BLANK; room])?, Source::Any, None))
        };
        let mut receives = (0..p).map(receive).collect::<Result<Vec<_>>>()?;
        let send =
            |to| Ok(world.start_send(flat(self.storage, &values(me, len(me)))?, to, me as u32));
        let sends = (0..p).map(send).collect::<Result<Vec<_>>>()?;
        let mut senders = Vec::new();
        while let Some(index) = wait_any(&mut receives) {
            let mut request = receives.swap_remove(index);
            let received = request.finish()?;
            let message = request.message().ok_or("a receive gave no message")?;
            let from = message.source();
            equal("the tag and the length", (message.tag() as usize, received), (from, len(from)))?;
            holds::<S>(
                &request.wait()?,
                &[values(from, received), vec![BLANK; room - received]].concat(),
            )?;
            senders.push(from);
        }
        senders.sort_unstable();
        equal("the senders", senders, (0..p).collect())?;
        wait_all(sends)?;
        equal("a message too many", world.try_probe(None, None)?, None)?;
        Ok(world.barrier()?)
    }
}

impl<'a> Sequences<'a, Host> {
    pub fn on_host() -> [Sequence<'a, Host>; 4] {
        [
            ("closures", Self::closures),
            ("extremes with their ranks", Self::with_rank),
            ("serde values", Self::serde_values),
            ("deadlines of their own", Self::timeouts),
        ]
    }

    fn closures(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        // Any other order or grouping gives other bits.
        let op = |a: Record, b: Record| Record {
            from: a.from.wrapping_mul(31) ^ b.from,
            to: b.to,
            index: a.index.wrapping_add(b.index),
        };
        for len in [0, 1, 7, 300, self.long + 1] {
            let mut dst = records(0, 0, len);
            world.all_reduce_with(&records(me + 1, me, len), &mut dst, op)?;
            let fold = |all: Vec<Record>, next: Vec<Record>| {
                all.into_iter().zip(next).map(|(a, b)| op(a, b)).collect()
            };
            let expected =
                (0..p).map(|rank| records(rank + 1, rank, len)).reduce(fold).unwrap_or_default();
            holds_values::<Host, _>(&dst.into(), &expected)?;
        }
        Ok(())
    }

    fn with_rank(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        let value = |rank: usize, index: usize| ((rank + index) * (index % 5) % 3) as f32;
        for (len, is_max) in
            [1, 70, self.long + 1].into_iter().flat_map(|len| [(len, true), (len, false)])
        {
            let src = Vec::from_iter((0..len).map(|at| value(me, at)));
            let mut dst = vec![-1.0; len];
            let mut ranks = vec![p; len];
            match is_max {
                true => world.max_with_rank_by_element(&src, &mut dst, &mut ranks)?,
                false => world.min_with_rank_by_element(&src, &mut dst, &mut ranks)?,
            }
            let best = |at| {
                (0..p).min_by_key(|&rank| value(rank, at) as i32 * if is_max { -1 } else { 1 })
            };
            let found = |at: usize| Some((dst[at], ranks[at]));
            let expected = |at| best(at).map(|rank| (value(rank, at), rank));
            let wrong = (0..len).find(|&at| found(at) != expected(at)).unwrap_or(0);
            equal(&format!("element {wrong} of {len}"), found(wrong), expected(wrong))?;
        }
        Ok(())
    }

    fn serde_values(&self) -> Outcome {
        let world = self.world;
        let [me, next, previous] = self.ranks();
        let p = self.world.size();
        let value = |rank: usize| ("x".repeat(100 * rank), Some(rank));
        let all = Vec::from_iter((0..p).map(value));
        equal("the root's", world.broadcast_value(Some(&value(me)), p - 1)?, value(p - 1))?;
        equal(
            "the gathered",
            world.gather_value(&value(me), 0)?.as_ref(),
            (me == 0).then_some(&all),
        )?;
        equal("all ranks'", world.all_gather_value(&value(me))?, all)?;
        world.send_value(&Some(me), next, 5)?;
        world.send_value("text", next, 5)?;
        equal("the message", world.receive_value(Source::Any, Some(5))?.0, Some(previous))?;
        let outcome = world.receive_value::<u32>(previous, Some(5));
        equal("the outcome", outcome.map_err(|error| error.kind()), Err(ErrorKind::Mismatch))
    }

    fn timeouts(&self) -> Outcome {
        let world = self.world;
        let [me, next, previous] = self.ranks();
        let mut request = world.start_receive(vec![BLANK], previous, 6);
        equal("a receive with no send", request.wait_timeout(Duration::from_millis(1))?, false)?;
        equal(
            "a probe with no send",
            world.probe_timeout(None, Some(6), Duration::from_millis(1))?,
            None,
        )?;
        world.barrier()?;
        (0..2).try_for_each(|_| world.send(&values(me, 1), next, 6))?;
        equal("the first", request.wait()?, values(previous, 1))?;
        equal("the second", world.receive_vec(Source::Any, Some(6))?.0, values(previous, 1))
    }
}
