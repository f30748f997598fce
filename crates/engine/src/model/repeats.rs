//! The descriptions of recent calls on flat host arrays. Programs repeat their calls, and checking a short one's arguments again
//! would take a fifth of its time.

use allcomm_types::plan::Plan;
use allcomm_types::{Datatype, ElementType, Op};

use super::buffer::{Place, Raw};
use super::call::{Call, Collective};
use super::describe::Arguments;

const KEPT: usize = 16;

/// All that such a call's description depends on, but for its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key {
    collective: Collective,
    element: ElementType,
    op: Option<Op>,
    root: Option<usize>,
    src: Option<usize>,
    dst: usize,
}

impl Key {
    #[inline]
    fn of(arguments: &Arguments) -> Option<Self> {
        let &Arguments { collective, ref element, op, root, ref src, ref dst } = arguments;
        let is_flat = |raw: &Raw| matches!(raw.place, Place::Host) && raw.shape.len() < 2;
        match *element {
            Datatype::Number(element) if is_flat(dst) && src.as_ref().is_none_or(is_flat) => {
                let src = src.as_ref().map(|src| src.len);
                let dst = dst.len;
                Some(Self { collective, element, op, root, src, dst })
            }
            _ => None,
        }
    }

    #[inline]
    fn place(&self) -> usize {
        let kind = 5 * self.collective as usize + 3 * self.op.map_or(0, |op| op as usize);
        (kind + self.element as usize + self.dst % 13 + self.root.unwrap_or(0) % KEPT) % KEPT
    }
}

#[derive(Debug, Default)]
pub(crate) struct Repeats([Option<(Key, Call, Plan<'static>)>; KEPT]);

// SAFETY: the plans' addresses are replaced before each use.
unsafe impl Send for Repeats {}

impl Repeats {
    /// What [`Arguments::uniform`] would make of these, if it has accepted their like.
    #[inline]
    pub fn find(&self, arguments: &Arguments) -> Option<(&Call, Plan<'static>)> {
        let key = Key::of(arguments)?;
        let (_, call, plan) = self.0[key.place()].as_ref().filter(|known| known.0 == key)?;
        let mut plan = Plan { dst: arguments.dst.address, ..*plan };
        plan.src = match &arguments.src {
            Some(src) => src.address,
            None => plan.dst_at(plan.incoming(plan.rank)),
        };
        Some((call, plan))
    }

    pub fn keep(&mut self, arguments: &Arguments, call: &Call, plan: &Plan) {
        let Plan { pattern, rank, size, block, .. } = *plan;
        if let Some(key) = Key::of(arguments) {
            self.0[key.place()] =
                Some((key, *call, Plan { pattern, block, ..Plan::empty(rank, size) }));
        }
    }
}

#[test]
fn a_repeat_is_described_as_it_would_be_afresh() {
    use Collective::*;
    let mut random = fastrand::Rng::with_seed(1);
    let mut repeats = Repeats::default();
    let mut found = 0;
    let memory = [0u64; 64];
    for _ in 0..100_000 {
        let collective =
            [AllReduce, AllGather, ReduceScatter, Gather, Scatter, Scan][random.usize(..6)];
        let mut raw = || {
            let (len, shape) = [(2, &[][..]), (4, &[4]), (4, &[2, 2])][random.usize(..3)];
            Raw { shape, ..Raw::flat(&memory[random.usize(..60)], len, Place::Host) }
        };
        let src = raw();
        let dst = raw();
        let arguments = Arguments {
            element: [ElementType::U64, ElementType::F32][random.usize(..2)].into(),
            op: Some([Op::Sum, Op::BitOr][random.usize(..2)]),
            root: matches!(collective, Gather | Scatter).then(|| random.usize(..3)),
            ..Arguments::new::<u64>(collective, random.bool().then_some(src), dst)
        };
        let mut call = arguments.call();
        let work = arguments.uniform(&mut call, 1, 2);
        if let Some((known, plan)) = repeats.find(&arguments) {
            assert_eq!((known, format!("{plan:?}")), (&call, format!("{:?}", work.unwrap().plan)));
            found += 1;
        } else if let Ok(work) = work {
            repeats.keep(&arguments, &call, &work.plan);
        }
    }
    assert!(found > 1000, "{found}");
}
