//! The table of cases, and how a pass's share of it is dealt.
//!
//! A *row* is a collective, in place or not, with an element type and an operator. Rows are dealt
//! round after round, each at a new length every round, so enough cases are the whole table and
//! fewer still spread over all of it. The deal is seeded, and the same on every rank.

use std::collections::HashMap;

use allcomm::{ElementType, Op};
use fastrand::Rng;

use super::case::{Case, Collective, Fault};

/// Each collective, and whether it is in place.
const FORMS: &[(Collective, bool)] = &[
    (Collective::AllReduce, false),
    (Collective::AllReduce, true),
    (Collective::ReduceScatter, false),
    (Collective::AllGather, false),
    (Collective::AllGather, true),
    (Collective::Broadcast, true),
    (Collective::Reduce, false),
    (Collective::Reduce, true),
    (Collective::Gather, false),
    (Collective::Scatter, false),
    (Collective::AllToAll, false),
    (Collective::AllGatherVarying, false),
    (Collective::GatherVarying, false),
    (Collective::ScatterVarying, false),
    (Collective::AllToAllVarying, false),
    (Collective::Scan, false),
    (Collective::ExclusiveScan, false),
];

/// A type of each size, for long arrays.
const FEW_ELEMENTS: &[ElementType] = {
    use ElementType::*;
    &[U8, F16, F32, F64, Complex64]
};

/// Sources of this many bytes share a cache line with the header.
const INLINE: usize = 32;

/// Sources travel with the headers over MPI while all ranks' together are this many bytes.
const PIGGYBACKED: usize = 16 << 10;

/// No buffer has more bytes than this.
const LONGEST: usize = 8 << 20;

/// The part of the table that a pass runs.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub ranks: usize,
    /// A tiny chunk, with every type around its edges. Without one, a few types at long lengths.
    pub chunk: Option<usize>,
    pub on_host: bool,
    /// Leaves out the calls that do no arithmetic.
    pub only_folds: bool,
    /// The number of valid calls on arrays. Scalar and refused calls come on top.
    pub budget: usize,
    pub seed: u64,
}

impl Table {
    pub fn cases(&self) -> Vec<Case> {
        let mut random = Rng::with_seed(self.seed);
        let rows = self.rows(FORMS, &mut random);
        let mut lengths = self.lengths();
        random.shuffle(&mut lengths);
        let deal = |index: usize| {
            let round = index / rows.len();
            let row = index % rows.len();
            let case = rows[row];
            let length = lengths[(round + row) % lengths.len()];
            Case { count: count(&case, length), root: index % self.ranks, ..case }
        };
        let mut cases: Vec<_> = (0..self.budget).map(deal).collect();
        if self.chunk.is_some() && self.on_host {
            let scalars = self.rows(
                &[(Collective::AllReduceScalar, false), (Collective::ReduceScalar, false)],
                &mut random,
            );
            cases.extend(scalars.into_iter().take(self.budget / 8));
        }
        if self.chunk.is_some() && !self.only_folds {
            cases.extend(self.refusals(&mut random));
        }
        // Each call must cope with what any other left behind, a refused one included.
        random.shuffle(&mut cases);
        cases.iter_mut().for_each(|case| case.seed = random.u64(..));
        cases
    }

    fn row(&self, form: (Collective, bool), element: ElementType, op: Option<Op>) -> Case {
        let (collective, in_place) = form;
        let ranks = self.ranks;
        Case { collective, in_place, element, op, count: 1, root: 0, ranks, fault: None, seed: 0 }
    }

    /// In random order, except that every pair of type and operator comes before any comes again.
    fn rows(&self, forms: &[(Collective, bool)], random: &mut Rng) -> Vec<Case> {
        let elements = if self.chunk.is_some() { ElementType::ALL } else { FEW_ELEMENTS };
        let mut rows = Vec::new();
        for &form in forms {
            for &element in elements {
                if form.0.flow().folds {
                    let ops = Op::ALL.iter().filter(|&&op| {
                        defined(element, op) && !(op == Op::Avg && form.0.is_scan())
                    });
                    rows.extend(ops.map(|&op| self.row(form, element, Some(op))));
                } else if !self.only_folds {
                    rows.push(self.row(form, element, None));
                }
            }
        }
        random.shuffle(&mut rows);
        let mut seen = HashMap::new();
        let turn = |row: Case| {
            (*seen.entry((row.element, row.op)).and_modify(|turn| *turn += 1).or_insert(0), row)
        };
        let mut turns: Vec<(usize, _)> = rows.into_iter().map(turn).collect();
        turns.sort_by_key(|&(turn, _)| turn);
        turns.into_iter().map(|(_, row)| row).collect()
    }

    /// Each is the bytes of a source at which some algorithm changes, and elements to add to a block.
    fn lengths(&self) -> Vec<(usize, isize)> {
        // An all-reduce piggybacks with a payload for each rank, or else for each of two or more nodes.
        let piggybacked = PIGGYBACKED / self.ranks;
        let by_node = PIGGYBACKED / 2;
        let edges = match self.chunk {
            None => vec![piggybacked, by_node, 64 << 10, 128 << 10, 512 << 10, 2 << 20, 4 << 20],
            // 16 and 64 bytes are vectors, and five chunks go round the staging ring.
            Some(chunk) if !self.on_host => vec![16, 64, chunk, 2 * chunk, 5 * chunk],
            Some(chunk) => {
                // MPI's own collectives see only the calls that are too long to piggyback.
                let past = |edge: usize| (edge + chunk).next_multiple_of(chunk);
                vec![
                    16,
                    INLINE,
                    64,
                    256,
                    chunk,
                    2 * chunk,
                    4 * chunk,
                    piggybacked,
                    past(piggybacked),
                    past(by_node) + chunk,
                ]
            }
        };
        let around = edges.into_iter().flat_map(|edge| [(edge, -1), (edge, 0), (edge, 1)]);
        around.chain([(0, 0), (0, 1)]).collect()
    }

    fn refusals(&self, random: &mut Rng) -> Vec<Case> {
        let mut cases = Vec::new();
        let mut refuse = |form: (Collective, bool), fault, root| {
            let op = form.0.flow().folds.then_some(Op::Sum);
            let row = self.row(form, ElementType::F64, op);
            cases.push(Case { count: 100, root, fault: Some(fault), ..row });
        };
        for &form in FORMS {
            if form.0.has_root() {
                refuse(form, Fault::Root, self.ranks);
            }
            let needs_exact_length = !form.1 && !form.0.varies();
            if needs_exact_length && form.0.has_root() {
                refuse(form, Fault::Length(Some(0)), 0);
            } else if needs_exact_length {
                refuse(form, Fault::Length(None), 0);
                refuse(form, Fault::Length(Some(random.usize(..self.ranks))), 0);
            }
            if self.ranks > 1 {
                refuse(form, Fault::Count(random.usize(..self.ranks)), 0);
            }
        }
        let folds: Vec<_> = FORMS.iter().filter(|form| form.0.flow().folds).collect();
        let mut pairs = Vec::new();
        for &element in ElementType::ALL {
            for &op in Op::ALL.iter().filter(|&&op| !defined(element, op)) {
                let row = self.row(*folds[pairs.len() % folds.len()], element, Some(op));
                pairs.push(Case { count: 5, fault: Some(Fault::Operator), ..row });
            }
        }
        random.shuffle(&mut pairs);
        cases.extend(pairs.into_iter().take(self.budget.div_ceil(20)));
        cases
    }
}

/// The documented pairs. `Op::supports` is under test, so it is not asked.
fn defined(element: ElementType, op: Op) -> bool {
    match op {
        Op::Min | Op::Max => !element.is_complex(),
        Op::Avg => !element.is_integer(),
        Op::BitAnd | Op::BitOr | Op::BitXor => element.is_integer(),
        _ => true,
    }
}

fn count(case: &Case, (source_bytes, extra): (usize, isize)) -> usize {
    let flow = case.collective.flow();
    let size = case.element.size();
    let outgoing = if flow.personal { case.ranks } else { 1 };
    let most = outgoing.max(case.incoming(0).len());
    ((source_bytes / outgoing).min(LONGEST / most) / size).saturating_add_signed(extra)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn valid(budget: usize) -> Vec<Case> {
        let table = Table {
            ranks: 4,
            chunk: Some(512),
            on_host: false,
            only_folds: false,
            budget,
            seed: 1,
        };
        table.cases().into_iter().filter(|case| case.fault.is_none()).collect()
    }

    #[test]
    fn a_small_share_still_covers_the_table() {
        // 82 pairs fold, and 14 types are moved.
        let pairs: HashSet<_> = valid(96).iter().map(|case| (case.element, case.op)).collect();
        assert_eq!(pairs.len(), 82 + 14);

        let cases = valid(710);
        let row = |case: &Case| (case.collective, case.in_place, case.element, case.op);
        assert_eq!(cases.iter().map(row).collect::<HashSet<_>>().len(), 5 * 82 + 2 * 76 + 10 * 14);
        assert!([0, 1].iter().all(|&count| cases.iter().any(|case| case.count == count)));
        let broadcasts = cases.iter().filter(|case| case.collective == Collective::Broadcast);
        assert!(broadcasts.map(|case| case.root).collect::<HashSet<_>>().len() > 2);
    }
}
