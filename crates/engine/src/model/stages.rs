//! How a call that is too long to piggyback crosses between nodes. A pure function of facts that are equal on all ranks.

use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::{Op, Reduction};

/// The memory that a node's ranks have in common for such calls. They use its halves in turn.
pub(crate) const AREA: usize = 8 << 20;

/// A transfer costs about as much as moving this many bytes more. So a butterfly stops halving here, and a rank talks to every other only
/// if each gets this much.
pub(crate) const WORTH_A_TRANSFER: usize = 16 << 10;

/// Up to this many members, a message to each is quicker than a tree.
pub(crate) const FEW: usize = 8;

/// What happens between the nodes, once a node's ranks have put their data together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stages {
    /// An all-reduce of each node's own fold. Halves are widened first.
    TreeFold(Reduction),
    /// The ranks' data are transposed, so that each node folds some elements of all in rank order.
    OrderedFold(Reduction),
    Broadcast(usize),
    AllGather,
    /// One message for each two nodes that have parts for each other.
    Parts,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub nodes: usize,
    /// The most ranks on one.
    pub fullest: usize,
}

/// Whether a fold may be made of folds of some of the ranks, if those stay in the type in which it accumulates.
#[inline]
fn allows_tree(reduction: Reduction, reproducible: bool) -> bool {
    // In another order such a product can turn an infinity into NaN.
    let is_complex_product = reduction.element().is_complex() && reduction.op() == Op::Prod;
    reduction.is_order_free() || !(reproducible || is_complex_product)
}

/// The same, if they stay in the elements' type.
#[inline]
pub(crate) fn folds_in_pairs(reduction: Reduction, reproducible: bool) -> bool {
    reduction.is_order_free() || (allows_tree(reduction, reproducible) && !reduction.rounds_once())
}

/// `None` if the ranks are better off talking to each other directly.
pub(crate) fn choose(
    plan: &Plan,
    Layout { nodes, fullest }: Layout,
    reproducible: bool,
) -> Option<Stages> {
    let pattern = plan.pattern;
    let shares_nodes = fullest > 1;
    let cuts = if pattern.fold.is_some() && !pattern.personal { plan.size } else { 1 };
    let is_short = plan.block / cuts < WORTH_A_TRANSFER;
    if plan.block == 0 || 64 * plan.size > AREA / 2 || !(shares_nodes || (is_short && nodes > FEW))
    {
        return None;
    }
    let reaches_all = pattern.to == Ranks::All && !pattern.personal;
    match (pattern.fold, pattern.from) {
        (Some(it), _) if pattern.scan.is_some() || !allows_tree(it, reproducible) => {
            is_short.then_some(Stages::OrderedFold(it))
        }
        // The network has a butterfly for the ranks' own arrays.
        (Some(it), _) if !shares_nodes && reaches_all && folds_in_pairs(it, reproducible) => None,
        (Some(it), _) => Some(Stages::TreeFold(it)),
        (None, Ranks::All) if reaches_all => Some(Stages::AllGather),
        _ if !shares_nodes => None,
        (None, Ranks::Only(root)) if reaches_all => {
            plan.varying.is_none().then_some(Stages::Broadcast(root))
        }
        _ => {
            // Among many nodes, MPI's gather and scatter of equal blocks are trees.
            let has_root = pattern.from != pattern.to;
            let has_tree = has_root && plan.varying.is_none() && nodes > FEW;
            let parts = plan.size * if has_root { 1 } else { fullest };
            (is_short && !has_tree && 8 * plan.size * fullest + 2 * parts * plan.block <= AREA / 2)
                .then_some(Stages::Parts)
        }
    }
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
        // pattern, block, nodes, ranks on each, reproducible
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
        assert_eq!(choose(&plan, Layout { nodes, fullest }, reproducible), expected, "{plan:?}");
    }
}
