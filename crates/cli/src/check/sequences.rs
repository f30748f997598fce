//! The cases that take more than one call: messages, requests, groups and shaped results.
//!
//! Each *sequence* is written once, for host and device arrays, and fails with what it found.

use allcomm::{
    Communicator, CutAxis, DeviceArray, ErrorKind, Layout, Op, Order, Result, Stream, wait_all,
};

use super::storage::{BLANK, Host, Outcome, Storage, equal, flat, holds, sums, values};

/// The sequences of one pass.
pub struct Sequences<'a, S> {
    pub world: &'a Communicator,
    pub storage: &'a S,
    /// Elements enough for several rounds of any pipeline.
    pub long: usize,
}

pub type Sequence<'a, S> = (&'static str, fn(&Sequences<'a, S>) -> Outcome);

impl<'a, S: Storage> Sequences<'a, S> {
    pub fn all() -> [Sequence<'a, S>; 8] {
        [
            ("messages", |s| s.ring(s.storage, s.storage)),
            ("messages to the host", |s| s.ring(s.storage, &Host)),
            ("messages from the host", |s| s.ring(&Host, s.storage)),
            ("tags", Self::tags),
            ("refused messages", Self::refusals),
            ("requests", Self::requests),
            ("groups", Self::groups),
            ("shaped results", Self::shapes),
        ]
    }

    /// This rank, and its neighbours in a ring.
    pub fn ranks(&self) -> [usize; 3] {
        let rank = self.world.rank();
        let size = self.world.size();
        [rank, (rank + 1) % size, (rank + size - 1) % size]
    }

    /// Lengths around the longest message that travels in one packet, into longer buffers.
    fn ring<Src: Storage, Dst: Storage>(&self, from: &Src, to: &Dst) -> Outcome {
        let [me, next, previous] = self.ranks();
        for len in [0, 1, 496, 497, self.long] {
            let src = flat(from, &values(me, len))?;
            let mut dst = flat(to, &vec![BLANK; len + 2])?;
            let received = self.world.send_receive(&src, next, &mut dst, previous, 1)?;
            equal("the length received", received, len)?;
            holds::<Dst>(&dst, &[values(previous, len), vec![BLANK; 2]].concat())?;
        }
        Ok(())
    }

    /// A receive passes over other tags, and takes its own in the order sent.
    fn tags(&self) -> Outcome {
        let world = self.world;
        let [me, next, previous] = self.ranks();
        let send =
            |tag, len| Ok(world.start_send(flat(self.storage, &values(me, len))?, next, tag));
        let sends: Result<Vec<_>> =
            [(7, self.long), (8, 3), (7, 2)].into_iter().map(|(tag, len)| send(tag, len)).collect();
        world.send(&flat(self.storage, &values(me, 5))?, next, u32::MAX)?;
        let synchronous =
            world.start_send_synchronous(flat(self.storage, &values(me, 1))?, next, 9);
        for (tag, len) in [(9, 1), (u32::MAX, 5), (8, 3), (7, self.long), (7, 2)] {
            let mut dst = flat(self.storage, &vec![BLANK; world.probe(None, Some(tag))?.len()])?;
            world.receive(&mut dst, previous, tag)?;
            holds::<S>(&dst, &values(previous, len))?;
        }
        Ok(wait_all((sends?, synchronous)).map(drop)?)
    }

    fn refusals(&self) -> Outcome {
        let world = self.world;
        let [me, next, previous] = self.ranks();
        for (len, room, is_signed) in
            [(3, 2, false), (self.long, self.long - 1, false), (600, 600, true)]
        {
            let mut dst = flat(self.storage, &vec![BLANK; room])?;
            let outcome = match is_signed {
                true => world.send_receive(&vec![1i64; len], next, &mut dst, previous, 2),
                false => world.send_receive(
                    &flat(self.storage, &values(me, len))?,
                    next,
                    &mut dst,
                    previous,
                    2,
                ),
            };
            equal("the outcome", outcome.map_err(|error| error.kind()), Err(ErrorKind::Mismatch))?;
            holds::<S>(&dst, &vec![BLANK; room])?;
        }
        Ok(())
    }

    /// All kinds at once, with a host request among them.
    fn requests(&self) -> Outcome {
        let world = self.world;
        let [me, next, previous] = self.ranks();
        let size = world.size();
        let len = self.long / world.size() + 1;
        let mine = |len| flat(self.storage, &values(me, len));
        let blank = |len| flat(self.storage, &vec![BLANK; len]);
        let (ghost, (_, sum), highest, (_, whole), (_, part), news, _) = wait_all((
            world.start_receive(blank(len)?, previous, 3),
            world.start_all_reduce(mine(len)?, blank(len)?, Op::Sum),
            world.start_all_reduce_in_place(vec![me], Op::Max),
            world.start_all_gather(mine(len)?, blank(size * len)?),
            world.start_reduce_scatter(mine(size * len)?, blank(len)?, Op::Sum),
            world.start_broadcast(mine(len)?, size - 1),
            world.start_send(mine(len)?, next, 3),
        ))?;
        holds::<S>(&ghost, &values(previous, len))?;
        holds::<S>(&sum, &sums(0..size, len))?;
        equal("the highest rank", highest[0], size - 1)?;
        holds::<S>(&whole, &Vec::from_iter((0..size).flat_map(|rank| values(rank, len))))?;
        holds::<S>(&part, &sums(0..size, size * len)[me * len..][..len])?;
        holds::<S>(&news, &values(size - 1, len))
    }

    fn groups(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let mut members: Vec<_> = (0..world.size()).filter(|rank| rank % 2 == me % 2).collect();
        members.reverse();
        let group = world.split(me % 2, -(me as isize))?;
        equal("the member", members.get(group.rank()), Some(&me))?;
        let gathered = group.all_gather_shaped(&flat(self.storage, &values(me, 9))?, 0)?;
        holds::<S>(&gathered, &Vec::from_iter(members.iter().flat_map(|&rank| values(rank, 9))))
    }

    fn shapes(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        for order in [Order::C, Order::Fortran] {
            let layout = |shape: &[usize]| match order {
                Order::C => Layout::new(shape, order),
                Order::Fortran => Layout::new(Vec::from_iter(shape.iter().rev().copied()), order),
            };
            let mine = |rows| self.storage.store(&values(me, rows * 5), layout(&[rows, 5]));
            let is = |array, shape: &[usize], expected: &[u64]| {
                equal("the layout", S::load(&array)?.1, layout(shape))?;
                holds::<S>(&array, expected)
            };
            let all = Vec::from_iter((0..p).flat_map(|rank| values(rank, 10)));
            is(world.all_gather_shaped(&mine(2)?, 0)?, &[2 * p, 5], &all)?;
            is(world.all_gather_shaped(&mine(2)?, 1)?, &[p, 2, 5], &all)?;
            is(world.all_gather_shaped(&mine(2)?, 3)?, &[p, 1, 1, 2, 5], &all)?;
            is(world.all_reduce_shaped(&mine(2)?, Op::Sum)?, &[2, 5], &sums(0..p, 10))?;
            let cut = |rows, axis| world.reduce_scatter_shaped(&mine(rows)?, Op::Sum, axis);
            let part = |rows: usize| sums(0..p, p * rows * 5)[me * rows * 5..][..rows * 5].to_vec();
            is(cut(3 * p, CutAxis::DropIfOne)?, &[3, 5], &part(3))?;
            is(cut(p, CutAxis::Keep)?, &[1, 5], &part(1))?;
            is(cut(p, CutAxis::DropIfOne)?, &[5], &part(1))?;
            let error = cut(p + 1, CutAxis::Keep).err().map(|error| error.to_string());
            let words = [format!("axis {}", order as u8), format!("{p} ranks")];
            let names_both = error.map(|error| words.iter().all(|words| error.contains(words)));
            equal("an error that names the axis", names_both, (p > 1).then_some(true))?;
        }
        Ok(())
    }
}

impl Sequences<'_, Stream> {
    /// A chain of calls that only enqueue, each reading the last one's result on another stream.
    pub fn enqueued(&self) -> Outcome {
        let world = self.world;
        let me = self.world.rank();
        let p = self.world.size();
        let other = self.storage.device().new_stream()?;
        let len = self.long / p + 1;
        let src = flat(self.storage, &values(me, p * len))?;
        let mut part = DeviceArray::zeros(&other, len)?;
        let mut whole = DeviceArray::zeros(self.storage, p * len)?;
        let mut highest = DeviceArray::zeros(&other, p * len)?;
        world.enqueue_reduce_scatter(&src, &mut part, Op::Sum)?;
        world.enqueue_all_gather(&part, &mut whole)?;
        world.enqueue_all_reduce(&whole, &mut highest, Op::Max)?;
        world.enqueue_all_reduce_in_place(&mut highest, Op::BitOr)?;
        world.enqueue_broadcast(&mut part, 0)?;
        holds::<Stream>(&highest, &sums(0..p, p * len))?;
        holds::<Stream>(&part, &sums(0..p, len))
    }
}
