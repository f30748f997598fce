//! The values in the blocks of cases, and their reductions.
//!
//! Working out a reduction serially takes far longer than the call that it checks. So a pass does
//! that once for each kind of reduction, on one *period* of values. A block repeats its period from
//! a place that the case's seed decides, so that blocks differ between cases and between receivers.

use std::collections::HashMap;

use allcomm::{ElementType, Op};
use fastrand::Rng;

use super::case::{Block, Case};
use super::digest::digest;
use super::form::Keeps;
use super::inputs;
use super::number::append;
use super::reference::{self, Evaluation, Slack};

/// The number of elements in a period. It is a prime, so no chunk or share is a multiple of it, and a
/// misplaced one still shows.
pub const PERIOD: usize = 1021;

/// The periods that one rank has made in a pass.
#[derive(Debug)]
pub struct Periods {
    rank: usize,
    /// The seed is the same on all ranks.
    seed: u64,
    made: HashMap<Kind, Period>,
}

/// Cases of one kind share a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Kind {
    element: ElementType,
    /// This is `None` if nothing is reduced.
    op: Option<Op>,
    keeps: Keeps,
    evaluation: Evaluation,
}

#[derive(Debug, Default)]
pub struct Period {
    /// The bytes of the elements that this rank sends.
    sent: Vec<u8>,
    /// The bytes of the elements that this rank must receive in their place.
    received: Vec<u8>,
    /// The slack of each received element. It is empty if every bit must match.
    slack: Vec<Slack>,
}

impl Periods {
    pub fn new(rank: usize, seed: u64) -> Self {
        Self { rank, seed, made: HashMap::new() }
    }

    pub fn of(&mut self, case: &Case, evaluation: Evaluation) -> &Period {
        // A refused call reduces nothing, and its operator may not even be defined.
        let op = if case.fault.is_some() { None } else { case.op };
        let kind = Kind { element: case.element, op, keeps: case.form.flow().keeps, evaluation };
        self.made.entry(kind).or_insert_with(|| {
            let mut random = Rng::with_seed(digest((self.seed, kind)));
            match op {
                Some(op) => Period::reduced(case, op, evaluation, self.rank, &mut random),
                None => Period::moved(case.element, &mut random),
            }
        })
    }
}

impl Period {
    /// Data that is only moved keeps every bit, a NaN's too, so any bytes will do.
    fn moved(element: ElementType, random: &mut Rng) -> Self {
        let mut bytes = vec![0; PERIOD * element.size()];
        random.fill(&mut bytes);
        Self { sent: bytes.clone(), received: bytes, slack: Vec::new() }
    }

    fn reduced(case: &Case, op: Op, evaluation: Evaluation, rank: usize, random: &mut Rng) -> Self {
        let element = case.element;
        let operands = case.operands(rank);
        let mut period = Self::default();
        // The column has each rank's operand for one element.
        let mut column = vec![0; case.ranks];
        for _ in 0..PERIOD {
            inputs::fill(&mut column, element, op, evaluation, random);
            let result = if operands == 0 {
                reference::identity(element, op)
            } else {
                reference::fold(element, op, &column[..operands])
            };
            append(element, column[rank], &mut period.sent);
            append(element, result, &mut period.received);
            if evaluation == Evaluation::AnyOrder {
                period.slack.extend(Slack::of(element, op, &column));
            }
        }
        period
    }

    /// Fills `bytes` with what this rank sends in `block`.
    pub fn write_sent(&self, case: &Case, block: Block, bytes: &mut [u8]) {
        repeat(&self.sent, start_of(case, block) * case.element.size(), bytes);
    }

    /// Fills `bytes` with what this rank must receive for `block`, and for the blocks that are
    /// reduced with it.
    pub fn write_received(&self, case: &Case, block: Block, bytes: &mut [u8]) {
        repeat(&self.received, start_of(case, block) * case.element.size(), bytes);
    }

    /// Returns the slack of the first [`PERIOD`] elements that are received for `block`, or nothing
    /// if every bit must match.
    pub fn slack(&self, case: &Case, block: Block) -> Vec<Slack> {
        let mut slack = self.slack.clone();
        if !slack.is_empty() {
            slack.rotate_left(start_of(case, block));
        }
        slack
    }
}

/// Returns the index in its period of a block's first element.
fn start_of(case: &Case, block: Block) -> usize {
    let start_for_receiver = digest((case.seed, block.to)) as usize % PERIOD;
    if case.form.flow().reduces() {
        // The ranks' operands differ already, and must stay in their columns.
        return start_for_receiver;
    }
    // Senders start this far apart, so that no two have the same values.
    let gap = 1 + digest(case.seed) as usize % (PERIOD - 1);
    (start_for_receiver + block.from * gap) % PERIOD
}

/// Fills `bytes` with `period`, over and over, beginning at its byte `start`.
fn repeat(period: &[u8], start: usize, bytes: &mut [u8]) {
    let first_len = bytes.len().min(period.len() - start);
    let (first, rest) = bytes.split_at_mut(first_len);
    first.copy_from_slice(&period[start..][..first_len]);
    for piece in rest.chunks_mut(period.len()) {
        piece.copy_from_slice(&period[..piece.len()]);
    }
}
