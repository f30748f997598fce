//! The counts and offsets of the collectives whose parts differ in length.

use allcomm_reduce::AddressList;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::{Error, Result};

use super::describe::Arguments;

/// Where each rank's part lies in a buffer: a count and an offset for each, in elements. Parts may be
/// empty, and in any order. Those of a destination must not overlap, and what lies between them is
/// left alone.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    counts: &'a [usize],
    offsets: Option<&'a [usize]>,
}

impl<'a> Parts<'a> {
    /// Part `r` is `counts[r]` elements from `offsets[r]` on.
    pub fn new(counts: &'a [usize], offsets: &'a [usize]) -> Self {
        Self { counts, offsets: Some(offsets) }
    }

    /// The parts follow each other from the start of the buffer, with no gaps.
    pub fn packed(counts: &'a [usize]) -> Self {
        Self { counts, offsets: None }
    }

    /// Appends the parts, in bytes, to `spans`. Errors speak of the buffer by `name`.
    fn place(
        self,
        (name, len): (&str, usize),
        (ranks, size): (usize, usize),
        spans: &mut Vec<Span>,
    ) -> Result<()> {
        for (what, list) in [("counts", Some(self.counts)), ("offsets", self.offsets)] {
            if let Some(given) = list.map(<[_]>::len).filter(|&given| given != ranks) {
                let message = format!("the {name} has {given} {what}, but there are {ranks} ranks");
                return Err(Error::invalid(message));
            }
        }
        let mut end = 0;
        for (rank, &count) in self.counts.iter().enumerate() {
            let at = self.offsets.filter(|_| count > 0).map_or(end, |offsets| offsets[rank]);
            end = at.checked_add(count).filter(|&end| end <= len).ok_or_else(|| {
                Error::invalid(format!(
                    "part {rank}, of {count} elements from {at} on, passes the end of the {name}, \
                     which holds {len}"
                ))
            })?;
            spans.push(Span { at: at * size, len: count * size });
        }
        Ok(())
    }
}

/// A communicator's room for the description of one call, kept so that none allocates.
#[derive(Debug, Default)]
pub(crate) struct Tables {
    pub outgoing: Vec<Span>,
    pub incoming: Vec<Span>,
    by_offset: Vec<usize>,
    pub summaries: Vec<u64>,
    pub sources: AddressList,
}

impl Tables {
    /// Makes the outgoing spans those of `parts`: a rank and a count each, which follow each other in a source of `len`.
    pub fn fill_sparse(
        &mut self,
        parts: &[(usize, usize)],
        len: usize,
        (ranks, size): (usize, usize),
    ) -> Result<()> {
        const UNNAMED: Span = Span { at: usize::MAX, len: 0 };
        self.outgoing.clear();
        self.outgoing.resize(ranks, UNNAMED);
        let mut end = 0usize;
        for &(rank, count) in parts {
            let at = end;
            let span = self.outgoing.get_mut(rank);
            end = end.saturating_add(count);
            let problem = match span {
                None => format!("is not one of the {ranks} ranks"),
                Some(span) if *span != UNNAMED => "is named twice".into(),
                Some(_) if end > len => {
                    format!(
                        "gets {count} elements from {at} on, past the end of the source, which holds {len}"
                    )
                }
                Some(span) => {
                    *span = Span { at: at * size, len: count * size };
                    continue;
                }
            };
            return Err(Error::invalid(format!("the destination, rank {rank}, {problem}")));
        }
        self.outgoing.iter_mut().filter(|span| **span == UNNAMED).for_each(|span| span.at = 0);
        Ok(())
    }

    /// A side without `Parts` is one part: its whole buffer.
    pub fn fill(
        &mut self,
        arguments: &Arguments,
        plan: &Plan,
        parts: [Option<Parts>; 2],
    ) -> Result<()> {
        let size = arguments.element.size();
        let sides = [
            ("source", arguments.src.filter(|_| plan.sends()), &mut self.outgoing),
            ("destination", Some(arguments.dst).filter(|_| plan.receives()), &mut self.incoming),
        ];
        for ((name, buffer, spans), parts) in sides.into_iter().zip(parts) {
            spans.clear();
            match (buffer, parts) {
                (Some(raw), Some(parts)) => {
                    parts.place((name, raw.len), (plan.size, size), spans)?;
                }
                (Some(raw), None) => spans.push(Span { at: 0, len: raw.len * size }),
                (None, _) => {}
            }
        }
        let Self { incoming, by_offset, .. } = self;
        by_offset.clear();
        by_offset.extend((0..incoming.len()).filter(|&rank| incoming[rank].len > 0));
        by_offset.sort_unstable_by_key(|&rank| incoming[rank].at);
        let end = |rank: usize| incoming[rank].at + incoming[rank].len;
        match by_offset.windows(2).find(|pair| end(pair[0]) > incoming[pair[1]].at) {
            Some([a, b]) => {
                Err(Error::invalid(format!("parts {a} and {b} of the destination overlap")))
            }
            _ => Ok(()),
        }
    }
}
