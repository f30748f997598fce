//! Short gathers, scatters and all-to-alls in two levels, with one message from each node to each other.
//!
//! A *part* is what one rank sends to one other. A node's message to another has all the parts between their ranks, by
//! sender and then by receiver. Parts may vary in length, and a rank knows only its own, so the node's ranks first list the
//! lengths in a table. The call is one round, in which the area holds:
//!
//! ```text
//! | the table of lengths | a message to each node | a message from each node |
//! ```

use allcomm_reduce::{Stores, copy};
use allcomm_types::Result;
use allcomm_types::plan::{Pattern, Plan, Span, Varying};

use super::area::{Context, NodeArea};
use crate::backend::pairwise::{block_from, block_to};
use crate::model::stages::{AREA, PartLength, length_table_size};

/// Which way a part goes, as this node sees it.
#[derive(Clone, Copy)]
enum Direction {
    Sent = 0,
    Received = 1,
}

/// The table at the start of the area, with the length of each part that a rank of this node sends or receives.
#[derive(Clone, Copy)]
struct LengthTable {
    start: *mut PartLength,
    local_ranks: usize,
    ranks: usize,
}

impl LengthTable {
    /// The entry for the part between this node's `local_rank` and the rank at `position`.
    fn entry(self, direction: Direction, local_rank: usize, position: usize) -> *mut PartLength {
        let row = direction as usize * self.local_ranks + local_rank;
        self.start.wrapping_add(row * self.ranks + position)
    }
}

/// Where the messages of one direction lie in the area.
#[derive(Debug, Default)]
struct MessageLayout {
    /// The message for each node. It is empty if another rank of this node carries it.
    carried: Vec<Span>,
    /// For each position, the offset of the part between this rank and the one there.
    own_parts: Vec<usize>,
}

impl MessageLayout {
    /// Lays the messages out from the offset `start`, and returns the offset of their end.
    ///
    /// # Safety
    /// All of the node's ranks have filled in the `table`, and a step has followed.
    unsafe fn lay_out(
        &mut self,
        direction: Direction,
        table: LengthTable,
        area: &NodeArea,
        start: usize,
    ) -> usize {
        let topology = &area.topology;
        let me = topology.local_rank();
        self.carried.clear();
        self.own_parts.resize(table.ranks, 0);
        let mut end = start;
        for node in 0..topology.nodes() {
            let message_start = end;
            let mut add_part = |local_rank: usize, position: usize| {
                if local_rank == me {
                    self.own_parts[position] = end;
                }
                // SAFETY: the caller promises that the entry has been written, and is no longer changing.
                end += unsafe { table.entry(direction, local_rank, position).read() } as usize;
            };
            match direction {
                Direction::Sent => {
                    for sender in 0..table.local_ranks {
                        for receiver in topology.positions(node..node + 1) {
                            add_part(sender, receiver);
                        }
                    }
                }
                Direction::Received => {
                    for sender in topology.positions(node..node + 1) {
                        for receiver in 0..table.local_ranks {
                            add_part(receiver, sender);
                        }
                    }
                }
            }
            // Both nodes of a pair pick the same stripe for their messages.
            let carrier = (node + topology.node()) % area.max_stripes;
            let len = if carrier == me { end - message_start } else { 0 };
            self.carried.push(Span { at: message_start, len });
        }
        end
    }
}

/// The lists that an exchange of parts keeps between calls.
#[derive(Debug, Default)]
pub(super) struct PartExchange {
    sent: MessageLayout,
    received: MessageLayout,
}

impl PartExchange {
    /// Runs a plan that doesn't fold.
    ///
    /// # Safety
    /// `plan` is valid, all ranks pass matching ones, and the table and all of a node's parts fit in half of the area.
    pub unsafe fn run(&mut self, context: &mut Context, plan: &Plan) -> Result<()> {
        let topology = context.area.topology.clone();
        let area = context.area.start_round();
        let me = topology.local_rank();
        let local_ranks = topology.node_ranks().len();
        let table = LengthTable { start: area.cast(), local_ranks, ranks: plan.size };
        let length = |part: Option<Span>| part.map_or(0, |part| part.len as PartLength);
        for rank in 0..plan.size {
            let position = topology.position(rank);
            // SAFETY: the caller promises that the table fits, and only this rank writes these entries.
            unsafe {
                table.entry(Direction::Sent, me, position).write(length(block_to(plan, rank)));
                table
                    .entry(Direction::Received, me, position)
                    .write(length(block_from(plan, rank)));
            }
        }
        context.step()?;

        let table_end = length_table_size(plan.size, local_ranks);
        // SAFETY: all ranks filled in the table before that step.
        unsafe {
            let sent_end = self.sent.lay_out(Direction::Sent, table, context.area, table_end);
            self.received.lay_out(Direction::Received, table, context.area, sent_end);
        }
        for to in 0..plan.size {
            if let Some(part) = block_to(plan, to) {
                let place = area.wrapping_add(self.sent.own_parts[topology.position(to)]);
                // SAFETY: the part lies in the valid plan's `src`, and the caller promises that all parts fit in the area.
                unsafe { copy(plan.src_at(part), place, part.len, Stores::Cached) };
            }
        }
        context.step()?;

        if me < context.area.max_stripes {
            let longest = Span { at: 0, len: AREA };
            let varying =
                Varying { outgoing: &self.sent.carried, incoming: &self.received.carried };
            let among_nodes = Plan {
                varying: Some(varying),
                ..context.area.plan_among_nodes(Pattern::ALL_TO_ALL, area, longest)
            };
            // SAFETY: the messages lie in the area, and matching plans give both ends of each the same length.
            unsafe { context.run_among_nodes(&among_nodes) }?;
        }
        context.step()?;

        for from in 0..plan.size {
            if let Some(part) = block_from(plan, from) {
                let place = area.wrapping_add(self.received.own_parts[topology.position(from)]);
                // SAFETY: the part has come, and lies in the valid plan's `dst`.
                unsafe { copy(place, plan.dst_at(part), part.len, Stores::Cached) };
            }
        }
        Ok(())
    }
}
