//! `Node::run` on every pattern against a serial result, with threads for ranks, tiny chunks and
//! random delays.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use allcomm_shm::{AddressSpace, Claim, Header, Node, Offer, Segment, Tuning, Verdict, Wait};
use allcomm_types::plan::{Pattern, Plan, Ranks, Span, Varying};
use allcomm_types::{ElementType, Op, Reduction, Result};
use fastrand::Rng;

const WORD: usize = size_of::<f64>();

/// Fills whatever a call must not write. No operand or sum is this large.
const GAP: f64 = f64::MAX;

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

/// A call as a whole. Every rank draws the same one.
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
        for row in lengths.iter_mut().filter(|_| varying) {
            match pattern.personal {
                true => row.fill_with(|| random.usize(..=longest)),
                false => row.fill(random.usize(..=longest)),
            }
        }
        let in_place = !pattern.personal && random.bool();
        Self { pattern, size, lengths, varying, in_place, seed: random.u64(..) }
    }

    fn members(&self, ranks: Ranks) -> Vec<usize> {
        (0..self.size).filter(|&rank| ranks == Ranks::All || ranks == Ranks::Only(rank)).collect()
    }

    /// Its words differ in scale, so that a sum depends on their order.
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

    /// A buffer that holds `blocks` and ends in a gap. Varying blocks lie in reverse, with gaps.
    fn lay_out(&self, blocks: &[Vec<f64>]) -> (Vec<f64>, Vec<Span>) {
        let mut buffer = Vec::new();
        let mut spans = vec![Span::default(); blocks.len()];
        for turn in 0..blocks.len() {
            let index = if self.varying { blocks.len() - 1 - turn } else { turn };
            buffer.extend(self.varying.then_some(GAP));
            spans[index] = Span { at: buffer.len() * WORD, len: blocks[index].len() * WORD };
            buffer.extend(&blocks[index]);
        }
        buffer.extend([GAP; 8]);
        (buffer, spans)
    }

    /// Runs this rank's side, and asserts the result if ranks agreed, or else that nothing changed.
    fn run(&self, node: &mut Node, header: &Header, wait: &mut Drowsy) -> Verdict {
        let rank = node.rank();
        let (src, mut outgoing) = self.lay_out(&self.sent_by(rank));
        let (result, incoming) = self.lay_out(&self.received_by(rank));
        let [sends, receives] =
            [self.pattern.from, self.pattern.to].map(|ranks| self.members(ranks).contains(&rank));

        let mut dst = vec![GAP; result.len()];
        let own = (self.in_place && sends).then(|| incoming[rank.min(incoming.len() - 1)]);
        if let Some(own) = own {
            dst[own.at / WORD..][..own.len / WORD].copy_from_slice(&self.block(rank, rank));
            outgoing[0].at = 0;
        }
        let before = dst.clone();
        let address = dst.as_mut_ptr().cast::<u8>();
        let plan = Plan {
            pattern: self.pattern,
            rank,
            size: self.size,
            block: self.lengths.iter().flatten().max().unwrap() * WORD,
            varying: self.varying.then_some(Varying { outgoing: &outgoing, incoming: &incoming }),
            src: own.map_or(src.as_ptr().cast(), |own| address.wrapping_add(own.at)),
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

/// Runs `turn` many times on every rank of several nodes. Its generator is the same on all ranks.
fn on_many_nodes(turns: usize, turn: impl Fn(&mut Node, usize, &mut Rng, &mut Drowsy) + Sync) {
    let nodes = [(1, 64), (2, 64), (2, 1024), (3, 384), (4, 1000), (7, 512)];
    for ((size, chunk), lends) in nodes.into_iter().flat_map(|node| [(node, false), (node, true)]) {
        let threads = lends.then(|| Arc::new(AddressSpace::new(size)));
        let tuning = Tuning::scaled(chunk);
        let joined = Barrier::new(size);
        let be_rank = |rank, segment| {
            let mut node = Node::new(segment, (rank, size), tuning, threads.clone()).unwrap();
            let mut random = Rng::with_seed((size * chunk) as u64);
            let mut wait = Drowsy(Rng::with_seed(rank as u64));
            joined.wait();
            (0..turns).for_each(|_| turn(&mut node, chunk, &mut random, &mut wait));
        };
        thread::scope(|scope| {
            for (rank, segment) in mappings(size, tuning).into_iter().enumerate() {
                scope.spawn(move || be_rank(rank, segment));
            }
        });
    }
}

#[test]
fn every_pattern_gives_the_serial_result() {
    on_many_nodes(1500, |node, chunk, random, wait| {
        let case = Case::draw(random, node.size(), chunk);
        assert_eq!(case.run(node, &[case.seed; 3], wait), Verdict::Agreed);
    });
}

#[test]
fn differing_headers_leave_buffers_untouched_and_ranks_in_step() {
    on_many_nodes(500, |node, chunk, random, wait| {
        let [usual, other] = [(); 2].map(|()| Case::draw(random, node.size(), chunk));
        let odd_rank = random.usize(..node.size());
        let mut odd_header = [0; 3];
        odd_header[random.usize(..3)] = 1 << random.u8(..64);
        let verdict = match node.rank() == odd_rank {
            true => other.run(node, &odd_header, wait),
            false => usual.run(node, &[0; 3], wait),
        };
        assert_eq!(verdict == Verdict::Differed, node.size() > 1);
        assert_eq!(usual.run(node, &[0; 3], wait), Verdict::Agreed);
    });
}
