//! `Node::run` on every pattern against a serial result, with threads for ranks, tiny chunks and
//! random delays.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use allcomm_shm::{
    AddressSpace, Claim, Header, Node, Offer, Segment, Share, Tuning, Verdict, Wait, process_token,
};
use allcomm_types::plan::{Pattern, Plan, Ranks, Span, Varying};
use allcomm_types::{ElementType, Op, Reduction, Result};
use fastrand::Rng;

const WORD: usize = size_of::<f64>();

/// Fills whatever a call must not write. No operand or sum is this large.
const GAP: f64 = f64::MAX;

/// The bytes of a rank's shared array, which holds any source.
const SHARED_BYTES: usize = 64 << 10;

/// Waits by yielding, and now and then oversleeps, so that ranks drift apart within a call.
struct Drowsy(Rng);

static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

impl Drop for Drowsy {
    fn drop(&mut self) {
        HAS_PANICKED.fetch_or(thread::panicking(), Ordering::Relaxed);
    }
}

impl Drowsy {
    fn dawdle(&mut self) {
        match self.0.u8(..) {
            0 => thread::sleep(Duration::from_micros(self.0.u64(..100))),
            _ => thread::yield_now(),
        }
    }
}

impl Wait for Drowsy {
    fn spins(&self) -> u32 {
        20
    }

    fn idle(&mut self, _: u64, node: &Node) -> Result<()> {
        assert!(node.lost().is_none() && !HAS_PANICKED.load(Ordering::Relaxed), "a peer is gone");
        self.dawdle();
        Ok(())
    }
}

/// One call, as all ranks make it. Every rank draws the same one.
#[derive(Debug)]
struct Case {
    pattern: Pattern,
    size: usize,
    /// The words in each block, by sender and receiver.
    lengths: Vec<Vec<usize>>,
    varying: bool,
    in_place: bool,
    seed: u64,
}

/// The words of a buffer, and where its blocks lie.
struct Buffer {
    words: Vec<f64>,
    spans: Vec<Span>,
}

impl Case {
    fn draw(random: &mut Rng, size: usize, chunk: usize) -> Self {
        let sum = Reduction::new(ElementType::F64, Op::Sum).unwrap();
        let root = random.usize(..size);
        let patterns = [
            Pattern::broadcast(root),
            Pattern::ALL_GATHER,
            Pattern::gather(root),
            Pattern::scatter(root),
            Pattern::ALL_TO_ALL,
            Pattern::all_reduce(sum),
            Pattern::reduce(sum, root),
            Pattern::reduce_scatter(sum),
        ];
        let pattern = random.choice(patterns).unwrap();
        let varying = pattern.fold.is_none() && random.bool();
        let longest = random.choice([2, 10, chunk / WORD + 1, 6 * chunk / WORD]).unwrap();
        let mut lengths = vec![vec![random.usize(..=longest); size]; size];
        if varying {
            for row in &mut lengths {
                if pattern.personal {
                    row.fill_with(|| random.usize(..=longest));
                } else {
                    row.fill(random.usize(..=longest));
                }
            }
        }
        let in_place = !pattern.personal && random.bool();
        Self { pattern, size, lengths, varying, in_place, seed: random.u64(..) }
    }

    fn members(&self, ranks: Ranks) -> Vec<usize> {
        (0..self.size).filter(|&rank| ranks == Ranks::All || ranks == Ranks::Only(rank)).collect()
    }

    /// The block that one rank sends to another. Its words differ in scale, so that a sum depends on their order.
    fn block(&self, from: usize, to: usize) -> Vec<f64> {
        let to = if self.pattern.personal { to } else { 0 };
        let mut random = Rng::with_seed(self.seed ^ (from * self.size + to) as u64);
        (0..self.lengths[from][to]).map(|_| random.f64() * f64::from(random.i16(..))).collect()
    }

    fn sent_by(&self, rank: usize) -> Vec<Vec<f64>> {
        let blocks = if self.pattern.personal { self.size } else { 1 };
        (0..blocks).map(|to| self.block(rank, to)).collect()
    }

    fn received_by(&self, rank: usize) -> Vec<Vec<f64>> {
        let blocks = self.members(self.pattern.from).into_iter().map(|from| self.block(from, rank));
        let add =
            |sum: Vec<f64>, next| sum.iter().zip(next).map(|(a, b): (_, f64)| a + b).collect();
        match self.pattern.fold {
            Some(_) => blocks.reduce(add).into_iter().collect(),
            None => blocks.collect(),
        }
    }

    /// Puts `blocks` in a buffer that ends in a gap. Varying blocks lie in reverse, with gaps between them.
    fn lay_out(&self, blocks: &[Vec<f64>]) -> Buffer {
        let mut buffer = Vec::new();
        let mut spans = vec![Span::default(); blocks.len()];
        for turn in 0..blocks.len() {
            let index = if self.varying { blocks.len() - 1 - turn } else { turn };
            if self.varying {
                buffer.push(GAP);
            }
            spans[index] = Span { at: buffer.len() * WORD, len: blocks[index].len() * WORD };
            buffer.extend(&blocks[index]);
        }
        buffer.extend([GAP; 8]);
        Buffer { words: buffer, spans }
    }

    /// Runs this rank's side, and asserts the result if ranks agreed, or else that nothing changed.
    ///
    /// A source that is not in place is put in the `shared` array, if there is one.
    fn run(
        &self,
        node: &mut Node,
        header: &Header,
        shared: Option<&Share>,
        wait: &mut Drowsy,
    ) -> Verdict {
        let rank = node.rank();
        let Buffer { words: src, spans: mut outgoing } = self.lay_out(&self.sent_by(rank));
        let Buffer { words: result, spans: incoming } = self.lay_out(&self.received_by(rank));
        let sends = self.members(self.pattern.from).contains(&rank);
        let receives = self.members(self.pattern.to).contains(&rank);

        let mut dst = vec![GAP; result.len()];
        let own = (self.in_place && sends).then(|| incoming[rank.min(incoming.len() - 1)]);
        if let Some(own) = own {
            dst[own.at / WORD..][..own.len / WORD].copy_from_slice(&self.block(rank, rank));
            outgoing[0].at = 0;
        }
        let mut src_address = src.as_ptr();
        if let Some(shared) = shared {
            assert!(src.len() * WORD <= SHARED_BYTES);
            // SAFETY: the source fits, and the other ranks have finished reading the last call's.
            unsafe { shared.as_ptr().cast::<f64>().copy_from(src_address, src.len()) };
            src_address = shared.as_ptr().cast();
        }
        let before = dst.clone();
        let address = dst.as_mut_ptr().cast::<u8>();
        let plan = Plan {
            pattern: self.pattern,
            rank,
            size: self.size,
            block: self.lengths.iter().flatten().max().unwrap() * WORD,
            varying: self.varying.then_some(Varying { outgoing: &outgoing, incoming: &incoming }),
            src: own.map_or(src_address.cast(), |own| address.wrapping_add(own.at)),
            dst: address,
        };
        wait.dawdle();
        // SAFETY: the buffers hold their spans, and ranks with equal headers have the same case.
        let verdict = unsafe { node.run(header, &plan, wait) }.unwrap();
        let expected = if verdict == Verdict::Agreed && receives { result } else { before };
        assert!(dst == expected, "rank {rank} holds the wrong words after {verdict:?} in {self:?}");
        verdict
    }
}

/// Each rank maps the segment for itself, as a process would.
fn mappings(size: usize, tuning: Tuning) -> Vec<Segment> {
    let segment = Segment::create(Node::extent(size, tuning)).unwrap();
    let offer = Offer::new().unwrap();
    let claims: Vec<_> = (0..size).map(|_| Claim::new(offer.name()).unwrap().unwrap()).collect();
    offer.serve(&segment).unwrap();
    claims.into_iter().map(|claim| claim.take().unwrap()).collect()
}

/// An array that all ranks have mapped, since they are really in this process.
fn shared_array() -> Share {
    let segment = Segment::create(Share::extent(&[SHARED_BYTES]).unwrap()).unwrap();
    let share = Share::new(segment, &[SHARED_BYTES], 0, vec![process_token()]).unwrap();
    share.publish();
    share
}

/// What a rank has for a turn of a test.
struct Rank {
    node: Node,
    chunk: usize,
    /// It gives the same numbers on all ranks.
    random: Rng,
    wait: Drowsy,
    shared: Share,
}

impl Rank {
    fn draw_case(&mut self) -> Case {
        Case::draw(&mut self.random, self.node.size(), self.chunk)
    }

    fn run(&mut self, case: &Case, header: Header) -> Verdict {
        // Each rank tosses its own coin, so shared and private sources mix.
        let Drowsy(own_random) = &mut self.wait;
        let shared = if own_random.u8(..4) > 0 { Some(&self.shared) } else { None };
        case.run(&mut self.node, &header, shared, &mut self.wait)
    }
}

/// Runs `turn` so many times on every rank of several nodes, whose ranks first act as processes and then as threads.
fn on_many_nodes(turns: usize, turn: impl Fn(&mut Rank) + Sync) {
    for (size, chunk) in [(1, 64), (2, 64), (2, 1024), (3, 384), (4, 1000), (7, 512)] {
        for threads in [None, Some(Arc::new(AddressSpace::new(size)))] {
            let tuning = Tuning::scaled(chunk);
            let joined = Barrier::new(size);
            let be_rank = |rank, segment| {
                let mut rank = Rank {
                    node: Node::new(segment, rank, size, tuning, threads.clone()).unwrap(),
                    chunk,
                    random: Rng::with_seed((size * chunk) as u64),
                    wait: Drowsy(Rng::with_seed(rank as u64)),
                    shared: shared_array(),
                };
                joined.wait();
                for _ in 0..turns {
                    turn(&mut rank);
                }
            };
            thread::scope(|scope| {
                for (rank, segment) in mappings(size, tuning).into_iter().enumerate() {
                    scope.spawn(move || be_rank(rank, segment));
                }
            });
        }
    }
}

#[test]
fn every_pattern_gives_the_serial_result() {
    on_many_nodes(1500, |rank| {
        let case = rank.draw_case();
        assert_eq!(rank.run(&case, [case.seed; 3]), Verdict::Agreed);
    });
}

#[test]
fn differing_headers_leave_buffers_untouched_and_ranks_in_step() {
    on_many_nodes(500, |rank| {
        let usual = rank.draw_case();
        let other = rank.draw_case();
        let usual_header = Header::default();
        let odd_rank = rank.random.usize(..rank.node.size());
        let mut odd_header = usual_header;
        odd_header[rank.random.usize(..3)] = 1 << rank.random.u8(..64);
        let verdict = if rank.node.rank() == odd_rank {
            rank.run(&other, odd_header)
        } else {
            rank.run(&usual, usual_header)
        };
        assert_eq!(verdict == Verdict::Differed, rank.node.size() > 1);
        assert_eq!(rank.run(&usual, usual_header), Verdict::Agreed);
    });
}

#[test]
fn varying_blocks_of_shared_arrays_take_two_steps_however_long_they_are() {
    on_many_nodes(1, |rank| {
        let size = rank.node.size();
        // A relay would need a step for each of several windows. An all-to-all of these is too short for direct reads.
        let longest = 2 * rank.chunk / WORD;
        let lengths = Vec::from_iter((0..size).map(|from| vec![longest - from; size]));
        for pattern in [Pattern::ALL_GATHER, Pattern::gather(0), Pattern::ALL_TO_ALL] {
            let lengths = lengths.clone();
            let case = Case { pattern, size, lengths, varying: true, in_place: false, seed: 1 };
            let steps_before = rank.node.sign_on();
            let shared = Some(&rank.shared);
            let verdict = case.run(&mut rank.node, &Header::default(), shared, &mut rank.wait);
            assert_eq!(verdict, Verdict::Agreed);
            assert_eq!(rank.node.sign_on().wrapping_sub(steps_before), 2, "{case:?}");
        }
    });
}

#[test]
fn a_scatter_and_the_rooted_calls_of_two_ranks_are_read_directly() {
    on_many_nodes(1, |rank| {
        let size = rank.node.size();
        let patterns = match size {
            1 => &[][..],
            2 => &[Pattern::scatter(1), Pattern::broadcast(1), Pattern::gather(0)],
            _ => &[Pattern::scatter(1)],
        };
        // A relay would take at least three steps for these.
        let chunks = if size == 2 { 3 } else { 2 };
        for &pattern in patterns {
            let lengths = vec![vec![chunks * rank.chunk / WORD; size]; size];
            let case = Case { pattern, size, lengths, varying: false, in_place: false, seed: 1 };
            let steps_before = rank.node.sign_on();
            let verdict = case.run(&mut rank.node, &Header::default(), None, &mut rank.wait);
            assert_eq!(verdict, Verdict::Agreed);
            assert_eq!(rank.node.sign_on().wrapping_sub(steps_before), 2, "{case:?}");
        }
    });
}
