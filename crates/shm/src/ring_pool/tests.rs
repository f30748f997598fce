//! The rings between two ranks of one thread.

use std::collections::VecDeque;
use std::sync::Arc;

use allcomm_reduce::Stores;
use allcomm_types::units::CACHE_LINE;

use super::directory::{MIN_RINGS, RingPool};
use super::ends::{Borrowed, RingWriter};
use super::ring_memory::{LINES, STAMP};
use crate::arena::{Share, process_token};
use crate::peer_memory::Access;
use crate::ring::stamp;
use crate::segment::Segment;

fn two_ranks() -> [Arc<RingPool>; 2] {
    let segment = Segment::private(RingPool::extent(2)).unwrap();
    [0, 1].map(|rank| RingPool::new(segment.alias(), rank, 2).unwrap())
}

/// The context of the communicator with this number. It leaves the bits of a rank's number alone, as a hash would.
fn context(number: usize) -> u64 {
    (number as u64) << 20
}

#[test]
fn records_of_any_length_arrive_whole_even_if_their_data_looks_like_stamps() {
    const WORDS_IN_LINE: u64 = (CACHE_LINE / STAMP) as u64;
    let [sender, receiver] = two_ranks();
    let mut random = fastrand::Rng::with_seed(5);
    let mut writer = sender.open(context(7), 1).unwrap();
    // SAFETY: the ring is found only once.
    let mut reader = unsafe { receiver.find(context(7), 0) }.unwrap();
    let mut sent = VecDeque::new();
    let mut position = 0;
    for _ in 0..5000 {
        let most_words = random.choice([4, 40, RingWriter::MAX_RECORD / STAMP]).unwrap();
        let words = random.u64(..=most_words as u64);
        let stamp_of_next_lap =
            |word| stamp(position + (word + 1) / WORDS_IN_LINE + LINES as u64, 1);
        let record: Vec<u8> =
            (0..words).map(stamp_of_next_lap).flat_map(u64::to_ne_bytes).collect();
        if writer.write([&record]) {
            position += (STAMP + record.len()).div_ceil(CACHE_LINE) as u64;
            sent.push_back(record);
        }
        for _ in 0..random.usize(..4) {
            let expected = sent.pop_front();
            let matches = reader.read(|found| found.starts_with(expected.as_ref().unwrap()));
            assert_eq!(matches, expected.map(|_| true));
        }
    }
    assert!(position > 20 * LINES as u64);
}

#[test]
fn a_ring_is_free_once_both_ends_have_let_go() {
    let [sender, receiver] = two_ranks();
    for number in 1..=MIN_RINGS {
        drop(sender.open(context(number), 1).unwrap());
    }
    let one_more = context(MIN_RINGS + 1);
    let error = sender.open(one_more, 1).unwrap_err();
    assert!(error.to_string().contains("all 256 of a rank's rings"), "{error}");
    assert_eq!(receiver.doorbell(), MIN_RINGS as u64);
    // SAFETY: the ring is found only once.
    drop(unsafe { receiver.find(context(9), 0) }.unwrap());
    assert!(sender.open(one_more, 1).is_ok());
}

#[test]
fn a_rank_of_a_large_node_has_rings_to_all_others_on_several_communicators() {
    const RANKS: usize = 256;
    const CONTEXTS: usize = 2;
    let segment = Segment::private(RingPool::extent(RANKS)).unwrap();
    let join = |rank| RingPool::new(segment.alias(), rank, RANKS).unwrap();
    let pools = Vec::from_iter((0..RANKS).map(join));
    let sender = RANKS - 1;
    let mut writers = Vec::new();
    for number in 0..CONTEXTS {
        for (rank, pool) in pools.iter().enumerate() {
            let record = [number as u8, rank as u8];
            let mut writer = pools[sender].open(context(number), rank).unwrap();
            assert!(writer.write([&record]));
            writers.push(writer);
            // SAFETY: each ring is found only once.
            let mut reader = unsafe { pool.find(context(number), sender) }.unwrap();
            assert_eq!(reader.read(|found| found.starts_with(&record)), Some(true));
        }
    }
}

#[test]
fn a_revoked_buffer_is_not_read() {
    let [sender, receiver] = two_ranks();
    let writer = sender.open(context(1), 1).unwrap();
    let src = [7u8; 4];
    let buffer = writer.lend(src.as_ptr());
    // SAFETY: both buffers are four bytes long, and the ring is held.
    let read =
        |dst: &mut [u8; 4]| unsafe { receiver.read(buffer, dst.as_mut_ptr(), 4, Stores::Cached) };

    let mut dst = [0; 4];
    assert_eq!(read(&mut dst), Borrowed::Whole);
    assert_eq!(dst, src);

    writer.revoke_loans();
    let mut dst = [0; 4];
    assert_eq!(read(&mut dst), Borrowed::Revoked);
    assert_eq!(dst, [0; 4]);
}

#[test]
fn another_process_reads_a_shared_array_until_it_is_revoked() {
    let segment = Segment::create(RingPool::extent(2)).unwrap();
    let [sender, receiver] = [0, 1].map(|rank| RingPool::new(segment.alias(), rank, 2).unwrap());
    let writer = sender.open(context(1), 1).unwrap();
    let arena = Segment::create(Share::extent(&[4]).unwrap()).unwrap();
    let array = Share::new(arena, &[4], 0, vec![process_token()]).unwrap();
    array.publish();
    // SAFETY: the array has four bytes, which nothing else uses.
    unsafe { array.as_ptr().write_bytes(7, 4) };
    let buffer = writer.lend(array.as_ptr().wrapping_add(1));
    let access = receiver.peers.access(0, buffer.loan).unwrap();
    assert!(matches!(access, Access::Mapped { .. }), "{access:?}");
    // SAFETY: both buffers have three bytes from there, and the ring is held.
    let read =
        |dst: &mut [u8; 3]| unsafe { receiver.read(buffer, dst.as_mut_ptr(), 3, Stores::Cached) };

    let mut dst = [0; 3];
    assert_eq!(read(&mut dst), Borrowed::Whole);
    assert_eq!(dst, [7; 3]);
    writer.revoke_loans();
    assert_eq!(read(&mut dst), Borrowed::Revoked);
}
