//! How a call that is too long to piggyback on the agreement crosses between nodes. The choice is a pure function of facts
//! that are equal on all ranks, and `backend::host::two_level` carries it out.

use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{Op, Reduction};

/// The bytes of the *area*: the memory that a node's ranks have in common for such calls.
pub(crate) const AREA: usize = 8 << 20;

/// The most bytes of one round, since rounds use the area's halves in turn.
pub(crate) const HALF_AREA: usize = AREA / 2;

/// A transfer costs about as much as moving this many bytes more. So a butterfly stops halving here, and a rank talks to
/// every other only if each gets this much.
pub(crate) const WORTH_A_TRANSFER: usize = 16 << 10;

/// Up to this many members, a message to each is quicker than a tree.
pub(crate) const FEW: usize = 8;

/// What happens between the nodes, once a node's ranks have put their data together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stages {
    /// The nodes run an all-reduce of what each has folded. 16-bit floats are widened first.
    TreeFold(Reduction),
    /// The ranks' data are transposed, so that each node folds some elements of all in rank order.
    OrderedFold(Reduction),
    /// The nodes run a broadcast from the node of this rank.
    Broadcast(usize),
    /// The nodes run an all-gather.
    AllGather,
    /// Each node sends each other one message, with all the parts that their ranks have for each other.
    Parts,
}

/// How the ranks are spread over nodes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NodeCounts {
    pub nodes: usize,
    /// The most ranks on one node.
    pub fullest: usize,
}

/// The length of a part, as [`Stages::Parts`] lists it in the area.
pub(crate) type PartLength = u32;

/// The bytes of the table in which a node's `local_ranks` list what they send to and receive from each of all `ranks`.
pub(crate) fn length_table_size(ranks: usize, local_ranks: usize) -> usize {
    2 * local_ranks * ranks * size_of::<PartLength>()
}

/// Whether a fold may be made of folds of some of the ranks, if their results stay in the type in which it accumulates.
#[inline]
fn allows_tree(reduction: Reduction, reproducible: bool) -> bool {
    // In another order such a product can turn an infinity into NaN.
    let is_complex_product = reduction.element().is_complex() && reduction.op() == Op::Prod;
    reduction.is_order_free() || !(reproducible || is_complex_product)
}

/// Whether a fold may be made of folds of some of the ranks, if their results are stored in the elements' own type.
#[inline]
pub(crate) fn folds_in_pairs(reduction: Reduction, reproducible: bool) -> bool {
    reduction.is_order_free() || (allows_tree(reduction, reproducible) && !reduction.rounds_once())
}

/// Picks the stages for `plan`, or returns `None` if the ranks are better off talking to each other directly.
pub(crate) fn choose(plan: &Plan, counts: NodeCounts, reproducible: bool) -> Option<Stages> {
    let pattern = plan.pattern;
    // Talking directly, a fold of one block has each rank send each other its share of that.
    let shares = if pattern.fold.is_some() && !pattern.personal { plan.size } else { 1 };
    let messages_are_short = plan.block / shares < WORTH_A_TRANSFER;
    let shares_nodes = counts.fullest > 1;
    let can_gain = shares_nodes || (messages_are_short && counts.nodes > FEW);
    let has_a_line_for_each_rank = CACHE_LINE * plan.size <= HALF_AREA;
    if plan.block == 0 || !can_gain || !has_a_line_for_each_rank {
        return None;
    }
    let reaches_all = pattern.to == Ranks::All && !pattern.personal;
    if let Some(reduction) = pattern.fold {
        if pattern.scan.is_some() || !allows_tree(reduction, reproducible) {
            return messages_are_short.then_some(Stages::OrderedFold(reduction));
        }
        // The network has a butterfly that works on the ranks' own arrays.
        if !shares_nodes && reaches_all && folds_in_pairs(reduction, reproducible) {
            return None;
        }
        return Some(Stages::TreeFold(reduction));
    }
    match pattern.from {
        Ranks::All if reaches_all => Some(Stages::AllGather),
        _ if !shares_nodes => None,
        Ranks::Only(root) if reaches_all => {
            plan.varying.is_none().then_some(Stages::Broadcast(root))
        }
        _ => (messages_are_short && suits_parts(plan, counts)).then_some(Stages::Parts),
    }
}

/// Whether a gather, a scatter or an all-to-all of short parts should take [`Stages::Parts`], and fits in one round.
fn suits_parts(plan: &Plan, counts: NodeCounts) -> bool {
    let has_root = plan.pattern.from != plan.pattern.to;
    // Among many nodes, MPI's gather and scatter of equal blocks are trees.
    if has_root && plan.varying.is_none() && counts.nodes > FEW {
        return false;
    }
    let parts_each_way = if has_root { plan.size } else { plan.size * counts.fullest };
    length_table_size(plan.size, counts.fullest) + 2 * parts_each_way * plan.block <= HALF_AREA
}

#[test]
fn stages_by_call_length_and_layout() {
    use Stages::*;
    use allcomm_types::ElementType::{F16, F64, U8};
    use allcomm_types::plan::{Pattern, Scan};

    let [sum, halves, bytes] =
        [F64, F16, U8].map(|element| Reduction::new(element, Op::Sum).unwrap());
    let short = 1 << 10;
    let long = 8 << 20;
    let table = [
        // The columns are: pattern, block, nodes, ranks on each, reproducible, and the stages.
        (Pattern::all_reduce(sum), long, 2, 4, false, Some(TreeFold(sum))),
        (Pattern::all_reduce(sum), short, 2, 4, true, Some(OrderedFold(sum))),
        (Pattern::all_reduce(sum), long, 2, 4, true, None),
        (Pattern::all_reduce(sum), short, 64, 1, false, None),
        (Pattern::all_reduce(halves), short, 64, 1, false, Some(TreeFold(halves))),
        (Pattern::all_reduce(halves), short, 8, 1, false, None),
        (Pattern::reduce_scatter(bytes), long, 2, 4, true, Some(TreeFold(bytes))),
        (Pattern::scan(bytes, Scan::Inclusive), short, 64, 1, false, Some(OrderedFold(bytes))),
        (Pattern::broadcast(1), long, 2, 4, false, Some(Broadcast(1))),
        (Pattern::ALL_GATHER, long, 2, 4, false, Some(AllGather)),
        (Pattern::ALL_TO_ALL, short, 16, 4, false, Some(Parts)),
        (Pattern::ALL_TO_ALL, long, 2, 4, false, None),
        (Pattern::scatter(0), short, 2, 4, false, Some(Parts)),
        (Pattern::scatter(0), short, 16, 4, false, None),
    ];
    for (pattern, block, nodes, fullest, reproducible, expected) in table {
        let plan = Plan { pattern, block, ..Plan::empty(0, nodes * fullest) };
        assert_eq!(
            choose(&plan, NodeCounts { nodes, fullest }, reproducible),
            expected,
            "{plan:?}"
        );
    }
}
