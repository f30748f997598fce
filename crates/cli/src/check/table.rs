//! The table of cases, and how a pass's share of it is dealt.
//!
//! A *row* is a form of a collective, with an element type and an operator. Rows are dealt round
//! after round, each at a new length every round. So enough cases are the whole table, and fewer
//! still spread over all of it. The deal is seeded, and the same on every rank.

use std::collections::HashMap;

use allcomm::{ElementType, Op};
use fastrand::Rng;

use super::case::{Case, Fault};
use super::form::{Form, Sends};
use crate::memory::Memory;

/// Long arrays are checked with only these types, one of each size.
const FEW_ELEMENTS: &[ElementType] = {
    use ElementType::*;
    &[U8, F16, F32, F64, Complex64]
};

/// The sizes of the narrowest and the widest vectors, in bytes.
const NARROW_VECTOR: usize = 16;
const WIDE_VECTOR: usize = 64;

/// Sources of up to this many bytes share a cache line with the call's header.
const INLINE: usize = 32;

/// Sources travel with the headers over MPI while all ranks' together have at most this many bytes.
const PIGGYBACKED: usize = 16 << 10;

/// With the default chunk size, sources of these sizes lie around the changes of algorithm.
const LONG_EDGES: [usize; 5] = [64 << 10, 128 << 10, 512 << 10, 2 << 20, 4 << 20];

/// This many chunks go round the staging ring.
const CHUNKS_ROUND_THE_RING: usize = 5;

/// No buffer has more bytes than this.
const LONGEST: usize = 8 << 20;

/// A refused call's blocks have this many elements.
const REFUSED_COUNT: usize = 100;

/// For this many cases of the budget, one scalar call is added, and one undefined operator.
const CASES_PER_SCALAR: usize = 8;
const CASES_PER_UNDEFINED_OPERATOR: usize = 20;

/// The part of the table that a pass runs.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub ranks: usize,
    /// With a tiny chunk of this many bytes, every type is run around its edges. Without one, a few
    /// types are run at long lengths.
    pub tiny_chunk: Option<usize>,
    pub memory: Memory,
    /// Whether to leave out the calls that do no arithmetic.
    pub only_reductions: bool,
    /// The number of valid calls that are dealt. Scalar, started and refused calls come on top.
    pub budget: usize,
    pub seed: u64,
}

/// A length near a size at which some algorithm changes.
#[derive(Clone, Copy)]
struct Length {
    /// That size, as the bytes of a source.
    edge: usize,
    /// The number of elements to add to each block.
    extra: isize,
}

impl Table {
    /// Returns the budget that runs every row at every length.
    pub fn whole_budget(&self) -> usize {
        self.rows(&Form::all()).len() * self.lengths().len()
    }

    pub fn cases(&self) -> Vec<Case> {
        let mut random = Rng::with_seed(self.seed);
        let forms = Form::all();
        let rows = spread(self.rows(&forms), &mut random);
        let mut lengths = self.lengths();
        random.shuffle(&mut lengths);
        let mut cases = Vec::new();
        for index in 0..self.budget {
            let round = index / rows.len();
            let row = index % rows.len();
            let count = count(&rows[row], lengths[(round + row) % lengths.len()]);
            cases.push(Case { count, root: index % self.ranks, ..rows[row] });
        }
        if self.tiny_chunk.is_some() {
            if self.memory == Memory::Host {
                let scalars = spread(self.rows(&Form::SCALARS), &mut random);
                cases.extend(scalars.into_iter().take(self.budget / CASES_PER_SCALAR));
            }
            if !self.only_reductions {
                cases.extend(self.started(&forms, &lengths, &mut random));
                cases.extend(self.wrong_arguments(&forms, &mut random));
                cases.extend(self.undefined_operators(&forms, &mut random));
            }
        }
        // Each call must cope with what any other left behind, a refused one included.
        random.shuffle(&mut cases);
        for case in &mut cases {
            case.seed = random.u64(..);
        }
        cases
    }

    fn row(&self, form: Form, element: ElementType, op: Option<Op>) -> Case {
        let ranks = self.ranks;
        Case {
            form,
            element,
            op,
            count: 1,
            root: 0,
            ranks,
            fault: None,
            is_started: false,
            seed: 0,
        }
    }

    /// Returns the row of `form` on `f64`, which is a sum if it reduces.
    fn usual_row(&self, form: Form) -> Case {
        let op = if form.flow().reduces() { Some(Op::Sum) } else { None };
        self.row(form, ElementType::F64, op)
    }

    fn rows(&self, forms: &[Form]) -> Vec<Case> {
        let elements = if self.tiny_chunk.is_some() { ElementType::ALL } else { FEW_ELEMENTS };
        let mut rows = Vec::new();
        for &form in forms {
            let flow = form.flow();
            for &element in elements {
                if flow.reduces() {
                    for &op in Op::ALL {
                        let is_scan_of_average = op == Op::Avg && flow.is_scan();
                        if is_defined(element, op) && !is_scan_of_average {
                            rows.push(self.row(form, element, Some(op)));
                        }
                    }
                } else if !self.only_reductions {
                    rows.push(self.row(form, element, None));
                }
            }
        }
        rows
    }

    /// Returns the sizes of a source at which some algorithm changes.
    fn edges(&self) -> Vec<usize> {
        // An all-reduce piggybacks with a payload for each rank, or else for each of two or more nodes.
        let by_rank = PIGGYBACKED / self.ranks;
        let by_node = PIGGYBACKED / 2;
        let Some(chunk) = self.tiny_chunk else {
            return [by_rank, by_node].into_iter().chain(LONG_EDGES).collect();
        };
        if self.memory == Memory::Device {
            return vec![
                NARROW_VECTOR,
                WIDE_VECTOR,
                chunk,
                2 * chunk,
                CHUNKS_ROUND_THE_RING * chunk,
            ];
        }
        // MPI's own collectives see only the calls that are too long to piggyback.
        let past = |edge: usize| (edge + chunk).next_multiple_of(chunk);
        let short = [NARROW_VECTOR, INLINE, WIDE_VECTOR, 4 * WIDE_VECTOR];
        let in_chunks = [chunk, 2 * chunk, 4 * chunk];
        let over_mpi = [by_rank, past(by_rank), past(by_node) + chunk];
        short.into_iter().chain(in_chunks).chain(over_mpi).collect()
    }

    /// Returns the lengths at and next to each edge, and those of no elements and of one.
    fn lengths(&self) -> Vec<Length> {
        let mut lengths = Vec::new();
        for edge in self.edges() {
            for extra in [-1, 0, 1] {
                lengths.push(Length { edge, extra });
            }
        }
        lengths.push(Length { edge: 0, extra: 0 });
        lengths.push(Length { edge: 0, extra: 1 });
        lengths
    }

    /// Returns each form's `start_` call: with one element, at one of the `lengths`, and refused.
    /// They are all on `f64`, since a request's code doesn't depend on the type.
    fn started(&self, forms: &[Form], lengths: &[Length], random: &mut Rng) -> Vec<Case> {
        let mut cases = Vec::new();
        for (&form, &length) in forms.iter().zip(lengths.iter().cycle()) {
            let root = random.usize(..self.ranks);
            let case = Case { root, is_started: true, ..self.usual_row(form) };
            cases.push(case);
            cases.push(Case { count: count(&case, length), ..case });
            if self.ranks > 1 {
                let fault = Some(Fault::CountOn(random.usize(..self.ranks)));
                cases.push(Case { count: REFUSED_COUNT, fault, ..case });
            }
        }
        cases
    }

    /// Returns each form's calls with a wrong root, length or count.
    fn wrong_arguments(&self, forms: &[Form], random: &mut Rng) -> Vec<Case> {
        let mut cases = Vec::new();
        for &form in forms {
            let row = Case { count: REFUSED_COUNT, ..self.usual_row(form) };
            let with = |fault| Case { fault: Some(fault), ..row };
            let has_root = form.flow().has_root();
            if has_root {
                cases.push(Case { root: self.ranks, ..with(Fault::Root) });
            }
            let needs_exact_length = !form.is_in_place() && !form.varies();
            if needs_exact_length && has_root {
                cases.push(with(Fault::LongDestinationOn(row.root)));
            } else if needs_exact_length {
                cases.push(with(Fault::LongDestinations));
                cases.push(with(Fault::LongDestinationOn(random.usize(..self.ranks))));
            }
            if self.ranks > 1 {
                cases.push(with(Fault::CountOn(random.usize(..self.ranks))));
            }
        }
        cases
    }

    /// Returns some calls with an operator that their type lacks. The reductions take turns.
    fn undefined_operators(&self, forms: &[Form], random: &mut Rng) -> Vec<Case> {
        let reductions = Vec::from_iter(forms.iter().filter(|form| form.flow().reduces()));
        let mut cases = Vec::new();
        for &element in ElementType::ALL {
            for &op in Op::ALL.iter().filter(|&&op| !is_defined(element, op)) {
                let row = self.row(*reductions[cases.len() % reductions.len()], element, Some(op));
                cases.push(Case { count: 5, fault: Some(Fault::Operator), ..row });
            }
        }
        random.shuffle(&mut cases);
        cases.truncate(self.budget.div_ceil(CASES_PER_UNDEFINED_OPERATOR));
        cases
    }
}

/// Shuffles `rows`, except that every pair of type and operator comes before any comes again.
fn spread(mut rows: Vec<Case>, random: &mut Rng) -> Vec<Case> {
    random.shuffle(&mut rows);
    let mut times_seen = HashMap::<_, usize>::new();
    let mut rounds: Vec<Vec<Case>> = Vec::new();
    for row in rows {
        let round = times_seen.entry((row.element, row.op)).or_default();
        if *round == rounds.len() {
            rounds.push(Vec::new());
        }
        rounds[*round].push(row);
        *round += 1;
    }
    rounds.concat()
}

/// Tells whether the docs define `op` on `element`. `Op::supports` is under test, so it is not asked.
fn is_defined(element: ElementType, op: Op) -> bool {
    match op {
        Op::Min | Op::Max => !element.is_complex(),
        Op::Avg => !element.is_integer(),
        Op::BitAnd | Op::BitOr | Op::BitXor => element.is_integer(),
        _ => true,
    }
}

/// Returns the number of elements in a block of `row` at that `length`.
fn count(row: &Case, length: Length) -> usize {
    let source_blocks = if row.form.flow().sends == Sends::OneBlockToEach { row.ranks } else { 1 };
    let most_blocks = source_blocks.max(row.incoming(row.root).len());
    let block_bytes = (length.edge / source_blocks).min(LONGEST / most_blocks);
    (block_bytes / row.element.size()).saturating_add_signed(length.extra)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use allcomm::table::Collective;

    use super::*;

    /// 82 pairs of type and operator are defined, 76 of them for scans, and 14 types are moved.
    const PAIRS: usize = 82;
    const SCAN_PAIRS: usize = 76;
    const TYPES: usize = 14;
    const ROWS: usize = 6 * PAIRS + 4 * SCAN_PAIRS + 10 * TYPES;

    fn valid_cases(budget: usize) -> impl Iterator<Item = Case> {
        let table = Table {
            ranks: 4,
            tiny_chunk: Some(512),
            memory: Memory::Device,
            only_reductions: false,
            budget,
            seed: 1,
        };
        table.cases().into_iter().filter(|case| case.fault.is_none())
    }

    fn dealt(budget: usize) -> Vec<Case> {
        valid_cases(budget).filter(|case| !case.is_started).collect()
    }

    #[test]
    fn a_small_share_still_covers_the_table() {
        let cases = dealt(PAIRS + TYPES);
        let pairs: HashSet<_> = cases.iter().map(|case| (case.element, case.op)).collect();
        assert_eq!(pairs.len(), PAIRS + TYPES);

        let cases = dealt(ROWS);
        let rows: HashSet<_> =
            cases.iter().map(|case| (case.form, case.element, case.op)).collect();
        assert_eq!(rows.len(), ROWS);
        assert!([0, 1].iter().all(|&count| cases.iter().any(|case| case.count == count)));
        let broadcasts = cases.iter().filter(|case| case.form.collective == Collective::Broadcast);
        assert!(broadcasts.map(|case| case.root).collect::<HashSet<_>>().len() > 2);
    }

    #[test]
    fn the_smallest_share_starts_every_form() {
        let started = valid_cases(1).filter(|case| case.is_started).map(|case| case.form);
        assert_eq!(HashSet::<_>::from_iter(started), HashSet::from_iter(Form::all()));
    }
}
