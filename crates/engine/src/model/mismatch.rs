//! Putting into words how the ranks' calls differ.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use allcomm_types::{Error, ErrorKind};

use super::call::{Call, MemoryKind, Mode};

/// The most groups of like-minded ranks, and the most runs of ranks in one, that a message lists.
const MAX_GROUPS: usize = 4;
const MAX_RUNS: usize = 16;

/// What the first [`MAX_NOTES`] different digests stand for, one `name=value` a line.
pub(crate) type Notes = BTreeMap<u32, String>;
pub(crate) const MAX_NOTES: usize = 64;

/// Displays sorted ranks as `rank 2` or `ranks 0-1, 5`.
pub(crate) struct RankList<'a>(pub &'a [usize]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        for (index, run) in self.0.chunk_by(|a, b| a + 1 == *b).enumerate() {
            if index == MAX_RUNS {
                return write!(f, ", ... ({} in all)", self.0.len());
            }
            write!(f, "{}{}", if index == 0 { " " } else { ", " }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// The error for ranks whose `calls` differ.
pub(crate) fn mismatch(calls: &[Call], notes: &Notes) -> Error {
    let differ = |field: fn(&Call, &Call) -> bool| calls.iter().any(|call| field(call, &calls[0]));
    let collective = differ(|a, b| a.collective != b.collective);
    let op = differ(|a, b| a.op != b.op);
    let root = differ(|a, b| a.root != b.root);
    let order = differ(|a, b| a.order != b.order);
    let memory = differ(|a, b| a.memory != b.memory);
    let fields = [
        (differ(|a, b| a.count != b.count), "count"),
        (differ(|a, b| a.element != b.element), "element type"),
        (op, "operator"),
        (root, "root"),
        (order, "memory order"),
        (memory, "kind of memory"),
    ];
    let names: Vec<_> = fields.iter().filter(|field| field.0).map(|field| field.1).collect();
    if collective {
        let said = calls.iter().map(|call| format!("called {call}"));
        return compare(
            said.enumerate(),
            "all ranks must call the same collectives in the same order",
        );
    }
    if differ(|a, b| (a.mode == Mode::Captured) != (b.mode == Mode::Captured)) {
        let verb = |call: &Call| if call.mode == Mode::Captured { "captured" } else { "called" };
        let said = calls.iter().map(|call| format!("{} {call}", verb(call)));
        return compare(said.enumerate(), "all ranks must capture the same calls");
    }
    if names.is_empty() {
        fn line(note: &str, index: usize) -> &str {
            note.lines().nth(index).unwrap_or("")
        }
        let first = &notes[&calls[0].digest];
        let differs =
            |&index: &usize| notes.values().any(|note| line(note, index) != line(first, index));
        let index = (0..first.lines().count()).find(differs).unwrap_or(0);
        let name = line(first, index).split('=').next().unwrap_or_default();
        let said = calls.iter().map(|call| match notes.get(&call.digest) {
            Some(note) => format!("passed {}", line(note, index)),
            None => format!("passed something else (#{:08x})", call.digest),
        });
        return compare(said.enumerate(), &format!("all ranks must pass the same {name}"));
    }
    let mut elements = Vec::from_iter(calls.iter().filter_map(|call| call.element));
    elements.dedup();
    elements.truncate(MAX_NOTES);
    let are_counted = calls.iter().any(|call| call.count > 0);
    let said = calls.iter().map(|call| {
        let mut text = match call.element {
            Some(element) => {
                let name = element.name_among(elements.iter().copied());
                if are_counted {
                    format!("passed {} x {name}", call.count)
                } else {
                    format!("passed {name}")
                }
            }
            None => "passed arrays".into(),
        };
        let mut add = |differs: bool, words: Option<String>| {
            let _ = words.filter(|_| differs).map(|words| write!(text, " {words}"));
        };
        add(op, call.op.map(|op| format!("with {op}")));
        add(root, call.root.map(|root| format!("with root {root}")));
        add(order, Some(format!("in {} order", call.order)));
        add(
            memory,
            Some(
                if call.memory == MemoryKind::Host { "on the host" } else { "on the device" }
                    .into(),
            ),
        );
        text
    });
    compare(said.enumerate(), &format!("all ranks must pass the same {}", names.join(" and ")))
}

/// The error for two ranks whose calls differed where neither waited for the other.
pub(crate) fn unlike_calls(a: usize, b: usize) -> Error {
    let ranks = [a.min(b), a.max(b)];
    let message = format!(
        "{} made different calls, in which neither waited for the other, as when both are the root of a broadcast; all ranks must \
         call the same collectives in the same order",
        RankList(&ranks)
    );
    Error::new(ErrorKind::Mismatch, message).blaming(ranks)
}

/// Groups the ranks by what each `said`, the odd ones out first, and blames all but the largest group.
pub(crate) fn compare(said: impl Iterator<Item = (usize, String)>, advice: &str) -> Error {
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    said.for_each(|(rank, words)| groups.entry(words).or_default().push(rank));
    groups.values_mut().for_each(|ranks| ranks.sort_unstable());
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, ranks)| (ranks.len(), std::cmp::Reverse(ranks[0])));
    let mut blamed: Vec<_> =
        groups.iter().rev().skip(1).flat_map(|group| group.1.clone()).collect();
    blamed.sort_unstable();
    let mut parts: Vec<_> =
        groups.iter().map(|(words, ranks)| format!("{} {words}", RankList(ranks))).collect();
    if parts.len() > MAX_GROUPS {
        let omitted = MAX_GROUPS - 1..parts.len() - 1;
        parts.splice(omitted.clone(), [format!("{} more ways", omitted.len())]);
    }
    Error::new(ErrorKind::Mismatch, format!("{}; {advice}", parts.join(", "))).blaming(blamed)
}

#[cfg(test)]
mod tests {
    use allcomm_types::{ElementType, Op};

    use super::*;
    use crate::model::call::Collective;

    #[test]
    fn the_message_names_the_ranks_and_only_what_differs() {
        let element = Some(ElementType::F64.into());
        let op = Some(Op::Sum);
        let usual = Call { element, op, count: 1000, ..Call::bare(Collective::AllReduce) };
        let table = [
            (
                Call { count: 998, ..usual },
                "rank 2 passed 998 x f64, ranks 0-1 passed 1000 x f64; all ranks must pass the same count",
            ),
            (
                Call { op: Some(Op::Max), memory: MemoryKind::Device, ..usual },
                "rank 2 passed 1000 x f64 with max on the device, ranks 0-1 passed 1000 x f64 with sum \
                 on the host; all ranks must pass the same operator and kind of memory",
            ),
            (
                Call::bare(Collective::Barrier),
                "rank 2 called barrier, ranks 0-1 called all_reduce of 1000 x f64; all ranks must call \
                 the same collectives in the same order",
            ),
            (
                Call { digest: 1, ..usual },
                "rank 2 passed B=2, ranks 0-1 passed B=1; all ranks must pass the same B",
            ),
        ];
        let notes = Notes::from([(0, "A=0\nB=1".into()), (1, "A=0\nB=2".into())]);
        for (odd, message) in table {
            let error = mismatch(&[usual, usual, odd], &notes);
            assert_eq!((error.to_string().as_str(), error.ranks()), (message, &[2][..]));
        }
    }

    #[test]
    fn the_message_stays_short_for_many_ranks() {
        let call = |count| Call {
            count,
            element: Some(ElementType::U8.into()),
            ..Call::bare(Collective::AllGather)
        };
        let calls: Vec<_> = (0..10_000).map(|rank| call(rank % 100)).collect();
        assert!(mismatch(&calls, &Notes::new()).to_string().len() < 1000);
        assert_eq!(RankList(&[0, 1, 2, 5, 7, 8]).to_string(), "ranks 0-2, 5, 7-8");
    }
}
