//! The checks that take more than one call: messages, requests, groups and shaped results.
//!
//! Each *sequence* is written once, for host and device arrays, and fails with what it found.

use allcomm::{
    Communicator, CutAxis, DeviceArray, ErrorKind, Layout, Op, Order, Result, Stream, layout_of,
    wait_all,
};

use super::storage::{BLANK, Host, Outcome, Storage, equal, fails_with, gathered, sums, values};

/// A message of up to this many `u64` travels in one packet.
const PACKET_LEN: usize = 496;

/// What one rank needs for the sequences of one pass.
pub struct Sequences<'a, S> {
    pub world: &'a Communicator,
    pub storage: &'a S,
    /// This many elements take several rounds of any pipeline.
    pub long: usize,
    pub rank: usize,
    pub size: usize,
    /// This rank's neighbours in a ring.
    pub next: usize,
    pub previous: usize,
}

pub struct Sequence<'a, S> {
    pub name: &'static str,
    pub run: fn(&Sequences<'a, S>) -> Outcome,
}

impl<'a, S: Storage> Sequences<'a, S> {
    pub fn new(world: &'a Communicator, storage: &'a S, long: usize) -> Self {
        let rank = world.rank();
        let size = world.size();
        let next = (rank + 1) % size;
        let previous = (rank + size - 1) % size;
        Self { world, storage, long, rank, size, next, previous }
    }

    pub fn basic() -> Vec<Sequence<'a, S>> {
        vec![
            Sequence { name: "messages", run: |this| this.ring(this.storage, this.storage) },
            Sequence { name: "messages to the host", run: |this| this.ring(this.storage, &Host) },
            Sequence { name: "messages from the host", run: |this| this.ring(&Host, this.storage) },
            Sequence { name: "tags", run: Self::tags },
            Sequence { name: "refused messages", run: Self::refusals },
            Sequence { name: "requests", run: Self::requests },
            Sequence { name: "groups", run: Self::groups },
            Sequence { name: "shaped results", run: Self::shapes },
        ]
    }

    /// Makes an array of this rank's first `len` values.
    pub fn own(&self, len: usize) -> Result<S::Array<u64>> {
        self.storage.array(&values(self.rank, len))
    }

    /// Sends messages of several lengths round the ring, into buffers that are longer.
    fn ring<Src: Storage, Dst: Storage>(&self, from: &Src, to: &Dst) -> Outcome {
        let Self { world, rank, next, previous, .. } = *self;
        let tag = 1;
        let spare = 2;
        for len in [0, 1, PACKET_LEN, PACKET_LEN + 1, self.long] {
            let src = from.array(&values(rank, len))?;
            let mut dst = to.blank(len + spare)?;
            let received = world.send_receive(&src, next, &mut dst, previous, tag)?;
            equal("the length received", received, len)?;
            Dst::holds(&dst, &[values(previous, len), vec![BLANK; spare]].concat())?;
        }
        Ok(())
    }

    /// A receive passes over other tags, and takes its own in the order sent.
    fn tags(&self) -> Outcome {
        let Self { world, next, previous, .. } = *self;
        let mut sends = Vec::new();
        for (tag, len) in [(7, self.long), (8, 3), (7, 2)] {
            sends.push(world.start_send(self.own(len)?, next, tag));
        }
        world.send(&self.own(5)?, next, u32::MAX)?;
        sends.push(world.start_send_synchronous(self.own(1)?, next, 9));
        for (tag, len) in [(9, 1), (u32::MAX, 5), (8, 3), (7, self.long), (7, 2)] {
            let message = world.probe(None, Some(tag))?;
            let mut dst = self.storage.blank(message.len())?;
            world.receive(&mut dst, previous, tag)?;
            S::holds(&dst, &values(previous, len))?;
        }
        wait_all(sends)?;
        Ok(())
    }

    /// A receive refuses a message that is too long or of another type, and writes nothing.
    fn refusals(&self) -> Outcome {
        let Self { world, next, previous, .. } = *self;
        let tag = 2;
        let is_refused = |outcome: Result<usize>, dst, room| {
            equal("the outcome", outcome.map_err(|error| error.kind()), Err(ErrorKind::Mismatch))?;
            S::holds(&dst, &vec![BLANK; room])
        };
        for len in [3, self.long] {
            let mut dst = self.storage.blank(len - 1)?;
            let outcome = world.send_receive(&self.own(len)?, next, &mut dst, previous, tag);
            is_refused(outcome, dst, len - 1)?;
        }
        let signed = vec![1i64; 600];
        let mut dst = self.storage.blank(signed.len())?;
        let outcome = world.send_receive(&signed, next, &mut dst, previous, tag);
        is_refused(outcome, dst, signed.len())
    }

    /// Several kinds of request are under way at once, with one on the host among them.
    fn requests(&self) -> Outcome {
        let Self { world, storage, rank, size, next, previous, .. } = *self;
        let tag = 3;
        let root = size - 1;
        let len = self.long / size + 1;
        let (received, (_, sum), highest, (_, whole), (_, part), broadcast, _) = wait_all((
            world.start_receive(storage.blank(len)?, previous, tag),
            world.start_all_reduce(self.own(len)?, storage.blank(len)?, Op::Sum),
            world.start_all_reduce_in_place(vec![rank], Op::Max),
            world.start_all_gather(self.own(len)?, storage.blank(size * len)?),
            world.start_reduce_scatter(self.own(size * len)?, storage.blank(len)?, Op::Sum),
            world.start_broadcast(self.own(len)?, root),
            world.start_send(self.own(len)?, next, tag),
        ))?;
        S::holds(&received, &values(previous, len))?;
        S::holds(&sum, &sums(size, len))?;
        equal("the highest rank", highest[0], size - 1)?;
        S::holds(&whole, &gathered(0..size, len))?;
        S::holds(&part, &sums(size, size * len)[rank * len..][..len])?;
        S::holds(&broadcast, &values(root, len))
    }

    /// The even ranks form a group, and so do the odd ones, each in reverse order.
    fn groups(&self) -> Outcome {
        let Self { world, rank, size, .. } = *self;
        let color = rank % 2;
        let len = 9;
        let members = Vec::from_iter((0..size).rev().filter(|other| other % 2 == color));
        let group = world.split(color, -(rank as isize))?;
        equal("the member", members.get(group.rank()), Some(&rank))?;
        let whole = group.all_gather_shaped(&self.own(len)?, 0)?;
        S::holds(&whole, &gathered(members, len))
    }

    fn shapes(&self) -> Outcome {
        self.shapes_in(Order::C)?;
        self.shapes_in(Order::Fortran)
    }

    fn shapes_in(&self, order: Order) -> Outcome {
        const COLUMNS: usize = 5;
        let Self { world, rank, size, .. } = *self;
        // Shapes are written here with the slowest axis first.
        let layout = |shape: &[usize]| match order {
            Order::C => Layout::new(shape, order),
            Order::Fortran => Layout::new(Vec::from_iter(shape.iter().rev().copied()), order),
        };
        let own =
            |rows| self.storage.shaped(&values(rank, rows * COLUMNS), layout(&[rows, COLUMNS]));
        let check = |array: S::Array<u64>, shape: &[usize], expected: &[u64]| {
            equal("the layout", layout_of(&array), layout(shape))?;
            S::holds(&array, expected)
        };

        let all = gathered(0..size, 2 * COLUMNS);
        check(world.all_gather_shaped(&own(2)?, 0)?, &[2 * size, COLUMNS], &all)?;
        check(world.all_gather_shaped(&own(2)?, 1)?, &[size, 2, COLUMNS], &all)?;
        check(world.all_gather_shaped(&own(2)?, 3)?, &[size, 1, 1, 2, COLUMNS], &all)?;
        check(
            world.all_reduce_shaped(&own(2)?, Op::Sum)?,
            &[2, COLUMNS],
            &sums(size, 2 * COLUMNS),
        )?;

        let cut = |rows, axis| world.reduce_scatter_shaped(&own(rows)?, Op::Sum, axis);
        let own_part = |rows: usize| {
            let len = rows * COLUMNS;
            sums(size, size * len)[rank * len..][..len].to_vec()
        };
        check(cut(3 * size, CutAxis::DropIfOne)?, &[3, COLUMNS], &own_part(3))?;
        check(cut(size, CutAxis::Keep)?, &[1, COLUMNS], &own_part(1))?;
        check(cut(size, CutAxis::DropIfOne)?, &[COLUMNS], &own_part(1))?;
        let uneven = cut(size + 1, CutAxis::Keep);
        if size == 1 {
            uneven?;
            return Ok(());
        }
        let slowest_axis = if order == Order::C { "axis 0" } else { "axis 1" };
        fails_with("an uneven cut", uneven, &[slowest_axis, &format!("{size} ranks")])
    }
}

impl<'a> Sequences<'a, Stream> {
    pub fn device_only() -> Vec<Sequence<'a, Stream>> {
        vec![Sequence { name: "enqueued calls", run: Self::enqueued }]
    }

    /// Each call of a chain only enqueues, and reads the last one's result on another stream.
    fn enqueued(&self) -> Outcome {
        let Self { world, size, .. } = *self;
        let stream = self.storage;
        let other_stream = stream.device().new_stream()?;
        let len = self.long / size + 1;
        let src = self.own(size * len)?;
        let mut part = DeviceArray::zeros(&other_stream, len)?;
        let mut whole = DeviceArray::zeros(stream, size * len)?;
        let mut highest = DeviceArray::zeros(&other_stream, size * len)?;
        world.enqueue_reduce_scatter(&src, &mut part, Op::Sum)?;
        world.enqueue_all_gather(&part, &mut whole)?;
        world.enqueue_all_reduce(&whole, &mut highest, Op::Max)?;
        world.enqueue_all_reduce_in_place(&mut highest, Op::BitOr)?;
        world.enqueue_broadcast(&mut part, 0)?;
        Stream::holds(&highest, &sums(size, size * len))?;
        Stream::holds(&part, &sums(size, len))
    }
}
