//! One call of a soak: its arguments, its fault if it has one, and the check of its outcome.
//!
//! All of it follows from the call's number, so every rank knows what the others pass.

use std::fmt;
use std::ops::Range;

use allcomm::{Communicator, ErrorKind, Op, Result};
use fastrand::Rng;

/// The bytes of a source at which algorithms change: in a flag's cache line, in one round, and (for
/// all ranks' together) with the headers over MPI.
const INLINE: usize = 32;
const ONE_ROUND: usize = 64;
const PIGGYBACKED: usize = 16 << 10;

/// The longest source in bytes, which is more than any default chunk in shared memory.
const LONGEST: usize = 640 << 10;

/// This many first calls are the longest, so that the warm-up touches all scratch memory.
const OPENING: u64 = 200;

/// An operand starts at one of this many places in its pool.
const STARTS: usize = 4096;

/// Each kind of fault comes once in about this many calls.
const CALLS_PER_FAULT: usize = 400;

/// What one rank does wrong. It has no effect on a call that lacks the argument.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    OtherCollective,
    OtherElement,
    OtherCount,
    OtherOp,
    OtherRoot,
    UndefinedOp,
    NoSuchRoot,
    LongResult,
}

use Fault::*;

use super::calls;
use super::memory::Memory;
use super::number::Number;

const MISMATCHES: [Fault; 5] = [OtherCollective, OtherElement, OtherCount, OtherOp, OtherRoot];
const BAD_ARGUMENTS: [Fault; 3] = [UndefinedOp, NoSuchRoot, LongResult];

/// Plays a turn on one element type.
type Player<'a> = Box<dyn Fn(Deal) -> Result<()> + 'a>;

/// What all turns of a soak share.
pub struct Dealer<'a> {
    world: &'a Communicator,
    players: [Player<'a>; 6],
}

/// What is drawn before the element type is known.
struct Deal {
    number: u64,
    random: Rng,
    fault: Option<Fault>,
    culprit: usize,
}

impl<'a> Dealer<'a> {
    pub fn new<M: Memory>(world: &'a Communicator, memory: &'a M, chunk: Option<usize>) -> Self {
        let players = [
            player::<u8, M>,
            player::<i16, M>,
            player::<i32, M>,
            player::<u64, M>,
            player::<f32, M>,
            player::<f64, M>,
        ];
        Self { world, players: players.map(|player| player(world, memory, chunk)) }
    }

    /// Makes call `number`, and panics unless it ends as it must. An error is a due refusal.
    pub fn play(&self, number: u64) -> Result<()> {
        let mut random = Rng::with_seed(number);
        let faults = MISMATCHES.iter().chain(&BAD_ARGUMENTS);
        let fault = faults.copied().nth(random.usize(..CALLS_PER_FAULT));
        let culprit = random.usize(..self.world.size());
        let strays = fault == Some(OtherElement) && self.world.rank() == culprit;
        let player =
            (random.usize(..self.players.len()) + usize::from(strays)) % self.players.len();
        self.players[player](Deal { number, random, fault, culprit })
    }
}

fn player<'a, T: Number, M: Memory>(
    world: &'a Communicator,
    memory: &'a M,
    chunk: Option<usize>,
) -> Player<'a> {
    let rank = world.rank();
    let size = world.size();
    let table = calls::table::<T, M>();
    let mut random = Rng::with_seed(0);
    let pool: Vec<_> =
        (0..2 * STARTS + LONGEST / size_of::<T>()).map(|_| T::draw(&mut random)).collect();
    Box::new(move |mut deal| {
        let (name, row) = table[deal.random.usize(..table.len())];
        let pool = &pool[..];
        let start = deal.random.usize(..STARTS);
        let mut turn =
            Turn { world, rank, size, memory, chunk, pool, start, name, deal, struck: None };
        let outcome = row(&mut turn);
        assert_eq!(
            outcome.as_ref().err().map(|error| error.kind()),
            turn.due(),
            "{turn}: {outcome:?}"
        );
        outcome
    })
}

/// One call, from which a row of the table draws its arguments.
pub struct Turn<'a, T, M> {
    pub world: &'a Communicator,
    pub rank: usize,
    pub size: usize,
    memory: &'a M,
    chunk: Option<usize>,
    /// Operands are slices of it, which is much cheaper than drawing them.
    pool: &'a [T],
    start: usize,
    name: &'static str,
    deal: Deal,
    /// The fault, once the call has turned out to have its argument.
    struck: Option<Fault>,
}

impl<'a, T: Number, M: Memory> Turn<'a, T, M> {
    /// Whether this rank is to commit `fault`. All ranks note that it happens.
    fn commits(&mut self, fault: Fault) -> bool {
        let strikes = self.deal.fault == Some(fault);
        if strikes {
            self.struck = Some(fault);
        }
        strikes && self.rank == self.deal.culprit
    }

    /// The error that this rank must get.
    fn due(&self) -> Option<ErrorKind> {
        self.struck.map(|fault| match fault {
            _ if MISMATCHES.contains(&fault) => ErrorKind::Mismatch,
            _ if self.rank == self.deal.culprit => ErrorKind::InvalidArgument,
            _ => ErrorKind::PeerFailed,
        })
    }

    /// The elements of a source that is one block.
    pub fn count(&mut self) -> usize {
        self.count_among(1)
    }

    /// The elements of a block, in a source that has one for each rank.
    pub fn count_of_each(&mut self) -> usize {
        self.count_among(self.size)
    }

    /// Draws a count that is mostly short, for the sake of many calls, and mostly within an element of an edge.
    fn count_among(&mut self, blocks: usize) -> usize {
        let random = &mut self.deal.random;
        let bytes = match (random.u16(..1000), self.chunk) {
            (_, None) if self.deal.number < OPENING => LONGEST,
            (0, None) => LONGEST >> random.u8(..6),
            (1, None) => (512 << 10) >> random.u8(..4),
            (0..20, _) => PIGGYBACKED / self.size,
            (20..30, _) => random.usize(..PIGGYBACKED),
            (30..300, Some(chunk)) => chunk * random.usize(1..6),
            (300..450, _) => INLINE,
            (450..600, _) => ONE_ROUND,
            _ => random.usize(..200),
        };
        let count = (bytes / blocks / size_of::<T>()).saturating_add_signed(random.isize(-1..=1));
        count + usize::from(self.commits(OtherCount))
    }

    pub fn op(&mut self) -> Op {
        let index = self.deal.random.usize(..T::OPS.len()) + usize::from(self.commits(OtherOp));
        if self.commits(UndefinedOp) { T::UNDEFINED } else { T::OPS[index % T::OPS.len()] }
    }

    pub fn root(&mut self) -> usize {
        let root = self.deal.random.usize(..self.size) + usize::from(self.commits(OtherRoot));
        if self.commits(NoSuchRoot) { self.size } else { root % self.size }
    }

    /// The first `len` elements that `rank` passes.
    pub fn operand(&self, rank: usize, len: usize) -> &'a [T] {
        &self.pool[self.start * (rank + 1) % (STARTS - 3) + rank..][..len]
    }

    pub fn mine(&self, len: usize) -> &'a [T] {
        self.operand(self.rank, len)
    }

    pub fn store(&self, values: &[T]) -> M::Array<T> {
        self.memory.store(values)
    }

    /// What a buffer holds before it gets a result.
    pub fn noise(&self, len: usize) -> Vec<T> {
        vec![self.pool[self.start]; len]
    }

    pub fn gathered(&self, len: usize) -> Vec<T> {
        (0..self.size).map(|rank| self.operand(rank, len)).collect::<Vec<_>>().concat()
    }

    pub fn folded(&self, range: Range<usize>, op: Op) -> Vec<T> {
        let operands: Vec<_> = (0..self.size).map(|rank| self.operand(rank, range.end)).collect();
        range.map(|at| T::fold(operands.iter().map(|operand| operand[at]), op)).collect()
    }

    /// Makes a call that has an element type.
    pub fn call<R>(&mut self, call: impl FnOnce(&Communicator) -> Result<R>) -> Result<R> {
        // `Dealer::play` has already given the culprit its other type.
        self.commits(OtherElement);
        if self.commits(OtherCollective) {
            return Err(self.world.barrier().expect_err("a barrier matched another call"));
        }
        call(self.world)
    }

    /// Makes a call on one buffer, which must then hold `result`, or be untouched after an error.
    pub fn in_place(
        &mut self,
        before: &[T],
        result: &[T],
        call: impl FnOnce(&Communicator, &mut M::Array<T>) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = self.memory.store(before);
        let outcome = self.call(|world| call(world, &mut buffer));
        let after = M::load(buffer);
        let expected = if outcome.is_ok() { result } else { before };
        assert!(after == expected, "{self}: the buffer is wrong after {outcome:?}");
        outcome
    }

    /// Does what [`in_place`](Self::in_place) does for a call with a source, which must not change.
    pub fn apart(
        &mut self,
        source: &[T],
        result: &[T],
        call: impl FnOnce(&Communicator, &M::Array<T>, &mut M::Array<T>) -> Result<()>,
    ) -> Result<()> {
        let src = self.memory.store(source);
        let len = result.len();
        let len = len + usize::from(self.commits(LongResult));
        let outcome = self.in_place(&self.noise(len), result, |world, dst| call(world, &src, dst));
        assert!(M::load(src) == source, "{self}: the source changed");
        outcome
    }
}

impl<T: Number, M> fmt::Display for Turn<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, rank, struck, deal: Deal { number, culprit, .. }, .. } = self;
        write!(f, "call {number}, {name} of {} on rank {rank}", T::TYPE)?;
        if let Some(fault) = struck {
            write!(f, ", with {fault:?} on rank {culprit}")?;
        }
        Ok(())
    }
}
