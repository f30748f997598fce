//! The ways in which messages travel: short ones between flat buffers, streams through the rings, and transfers.

use std::sync::Arc;
use std::time::Duration;

use allcomm_engine::raw::{
    Communicator, Config, HostRoute, MessageEnd, Place, Raw, Role, run_threads,
};
use allcomm_types::{ElementType, ErrorKind};

use crate::common::raw;

/// The elements in a view, which are several times what a ring holds.
const LEN: usize = 100_000;

/// [`LEN`] cells of an array, a `stride` apart from the `first` on.
#[derive(Clone, Copy, Debug)]
struct View {
    first: usize,
    stride: isize,
}

impl View {
    fn cell(self, index: usize) -> usize {
        self.first.checked_add_signed(index as isize * self.stride).unwrap()
    }

    fn of(&self, cells: *mut usize) -> Raw<'_> {
        let flat = Raw::flat(cells.wrapping_add(self.first), LEN, Place::Host);
        if self.stride == 1 {
            return flat;
        }
        let strides = std::slice::from_ref(&self.stride);
        Raw { shape: &[LEN], strides, place: Place::Strided, ..flat }
    }
}

#[test]
fn an_exchange_between_overlapping_views_sends_what_the_source_held_before() {
    let even = View { first: 0, stride: 2 };
    let shifted = View { first: 2, stride: 2 };
    let contiguous = View { first: 0, stride: 1 };
    let backwards = View { first: 2 * LEN, stride: -2 };
    let cases = [
        (even, even),
        (even, shifted),
        (contiguous, even),
        (even, contiguous),
        (backwards, contiguous),
    ];
    let cells_of = |rank: usize| Vec::from_iter((0..=2 * LEN).map(|cell| 3 * cell + rank));
    let run = |world: Arc<Communicator>| {
        let rank = world.rank();
        let previous = (rank + 2) % 3;
        let theirs = cells_of(previous);
        let mut wrong = Vec::new();
        for (src, dst) in cases {
            let mut cells = cells_of(rank);
            let mut expected = cells.clone();
            for index in 0..LEN {
                expected[dst.cell(index)] = theirs[src.cell(index)];
            }
            let address = cells.as_mut_ptr();
            let send = MessageEnd::new::<usize>(Role::Send, src.of(address), (rank + 1) % 3, 0);
            let receive = MessageEnd::new::<usize>(Role::Receive, dst.of(address), previous, 0);
            world.barrier()?;
            if rank == 1 {
                // Rank 0 has its message from rank 2 before rank 1 asks for its own.
                std::thread::sleep(Duration::from_millis(20));
            }
            // SAFETY: both views lie in the vector, which outlives the call, and one of them is strided.
            unsafe { world.exchange(send, receive) }?;
            if cells != expected {
                wrong.push((src, dst));
            }
        }
        Ok(wrong)
    };
    for wrong in run_threads(3, Config::new(), run).unwrap() {
        assert!(wrong.is_empty(), "{wrong:?}");
    }
}

#[test]
fn many_unfinished_streams_between_all_ranks_each_get_their_own_pieces() {
    const EACH: usize = 100;
    // With 8 bytes to an element, these are too long to go inline and too short to be read in place.
    let message = |from: usize, to: usize, tag: usize| {
        let first = (((from * 3 + to) * EACH) + tag) << 16;
        Vec::from_iter(first..first + 4200 + 37 * tag)
    };
    let run = |world: Arc<Communicator>| {
        let rank = world.rank();
        let mut buffers = Vec::new();
        let mut operations = Vec::new();
        for tag in 0..EACH {
            for peer in 0..3 {
                // The receives are started in the opposite order to the sends.
                let wanted = EACH - 1 - tag;
                let mut sent = message(rank, peer, tag);
                let mut room = vec![0; message(peer, rank, wanted).len()];
                let ends = [
                    MessageEnd::new::<usize>(Role::Send, raw(&mut sent), peer, tag as u32),
                    MessageEnd::new::<usize>(Role::Receive, raw(&mut room), peer, wanted as u32),
                ];
                // SAFETY: both vectors are kept, unused, until all operations are over.
                operations.extend(ends.map(|end| unsafe { world.start_transfer(end) }));
                buffers.push((sent, room, peer, wanted));
            }
        }
        for operation in operations.iter_mut().rev() {
            operation.wait().unwrap();
        }
        for (_, room, peer, tag) in buffers {
            assert!(room == message(peer, rank, tag), "tag {tag} from rank {peer}");
        }
        Ok(())
    };
    run_threads(3, Config::new(), run).unwrap();
}

/// One end of a message between arrays of four numbers or fewer.
#[derive(Clone, Copy, Debug)]
struct SmallEnd {
    element: ElementType,
    len: usize,
    shape: &'static [usize],
}

impl SmallEnd {
    fn at(self, role: Role, cells: &mut [u64; 4]) -> MessageEnd<'static> {
        let flat = Raw::flat(cells.as_mut_ptr(), self.len, Place::Host);
        MessageEnd::new::<u64>(role, Raw { shape: self.shape, ..flat }, 0, 0)
            .of(self.element.into())
    }
}

#[test]
fn a_short_message_is_checked_alike_whether_or_not_its_buffers_are_flat() {
    let flat = |len| SmallEnd { element: ElementType::U64, len, shape: &[] };
    let square = SmallEnd { shape: &[2, 2], ..flat(4) };
    let signed = SmallEnd { element: ElementType::I64, ..flat(4) };
    // Each case has what is sent, the room for it, whether that must be filled, and whether it fits.
    let cases = [
        (flat(4), flat(4), true, true),
        (flat(0), flat(4), false, true),
        (flat(3), flat(4), false, true),
        (flat(3), flat(4), true, false),
        (flat(4), flat(3), false, false),
        (signed, flat(4), false, false),
        (square, flat(4), true, true),
        (flat(4), square, true, true),
    ];
    let run = |world: Arc<Communicator>| {
        // The first message opens the ring, and takes the general way.
        for (sent, room, must_fill, fits) in cases.repeat(2) {
            let mut src = [1, 2, 3, 4];
            let mut dst = [0; 4];
            let receive = room.at(Role::Receive, &mut dst);
            let receive = if must_fill { receive.whole() } else { receive };
            // SAFETY: both arrays outlive their operations, and are not used meanwhile.
            let outcome = unsafe {
                let mut receiving = world.start_transfer(receive);
                world.start_transfer(sent.at(Role::Send, &mut src)).wait()?;
                receiving.wait()
            };
            let expected = if fits { Ok(sent.len) } else { Err(ErrorKind::Mismatch) };
            assert_eq!(outcome.map_err(|error| error.kind()), expected, "{sent:?} to {room:?}");
            let (written, rest) = dst.split_at(expected.unwrap_or(0));
            assert!(src.starts_with(written) && rest.iter().all(|&cell| cell == 0));
        }
        Ok(())
    };
    run_threads(1, Config::new(), run).unwrap();
}

#[test]
fn a_wait_reaches_the_newest_of_many_transfers_while_the_older_ones_are_stuck() {
    const STUCK: u32 = 50;
    let run = |world: Arc<Communicator>| {
        let mut buffers = vec![vec![world.rank(); 1000]; STUCK as usize + 1];
        let role = if world.rank() == 0 { Role::Send } else { Role::Receive };
        let mut operations = Vec::new();
        // The sender starts all and waits for the last, which the receiver takes before it starts any other.
        for (index, buffer) in (0..=STUCK).zip(&mut buffers) {
            let tag = if role == Role::Send { index } else { STUCK - index };
            let end = MessageEnd::new::<usize>(role, raw(buffer), 1 - world.rank(), tag);
            // SAFETY: the vector is kept, unused, until all operations are over.
            let mut operation = unsafe { world.start_transfer(end) };
            if tag == STUCK {
                operation.wait()?;
                world.barrier()?;
            }
            operations.push(operation);
        }
        for operation in &mut operations {
            operation.wait()?;
        }
        assert!(buffers.iter().flatten().all(|&cell| cell == 0));
        Ok(())
    };
    run_threads(2, Config::new().host_route(HostRoute::Mpi), run).unwrap();
}
