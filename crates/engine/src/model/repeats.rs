//! The descriptions of recent calls on flat host arrays. Programs repeat their calls, and checking a short one's arguments again
//! would take a fifth of its time.

use allcomm_types::plan::Plan;
use allcomm_types::{Datatype, ElementType, Op};

use super::buffer::{Place, Raw};
use super::call::Call;
use super::collective::Collective;
use super::describe::Arguments;

/// The number of descriptions that are kept. Each has a slot that follows from its [`Key`], and replaces what was there.
const SLOTS: usize = 16;

/// All that such a call's description depends on, but for its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key {
    collective: Collective,
    element: ElementType,
    op: Option<Op>,
    root: Option<usize>,
    src_len: Option<usize>,
    dst_len: usize,
}

impl Key {
    /// The key of a call on flat host arrays of numbers, and `None` for any other.
    #[inline]
    fn of(arguments: &Arguments) -> Option<Self> {
        let &Arguments { collective, ref element, op, root, ref src, ref dst } = arguments;
        let &Datatype::Number(element) = element else { return None };
        let is_flat = |raw: &Raw| matches!(raw.place, Place::Host) && raw.shape.len() < 2;
        if !(is_flat(dst) && src.as_ref().is_none_or(is_flat)) {
            return None;
        }
        let src_len = src.as_ref().map(|src| src.len);
        Some(Self { collective, element, op, root, src_len, dst_len: dst.len })
    }

    /// A cheap hash. Any odd weights would do, and the modulus is a prime so that lengths which are powers of two differ.
    #[inline]
    fn slot(&self) -> usize {
        const COLLECTIVE_WEIGHT: usize = 5;
        const OP_WEIGHT: usize = 3;
        const LEN_MODULUS: usize = 13;
        let collective = COLLECTIVE_WEIGHT * self.collective as usize;
        let op = OP_WEIGHT * self.op.map_or(0, |op| op as usize);
        let root = self.root.unwrap_or(0) % SLOTS;
        (collective + op + self.element as usize + self.dst_len % LEN_MODULUS + root) % SLOTS
    }
}

/// A call that has been checked. Its plan has no addresses.
#[derive(Debug)]
struct Known {
    key: Key,
    call: Call,
    plan: Plan<'static>,
}

/// The kept descriptions. The default keeps none and takes no memory, which suits a communicator that is never used.
#[derive(Debug, Default)]
pub(crate) struct Repeats {
    slots: Option<Box<[Option<Known>; SLOTS]>>,
}

// SAFETY: only the plans' pointers are not `Send`. They point nowhere, and are replaced before each use.
unsafe impl Send for Repeats {}

impl Repeats {
    /// An empty table that keeps descriptions.
    pub fn with_room() -> Self {
        Self { slots: Some(Box::default()) }
    }

    /// The call and the plan that [`Arguments::describe`] would make of these, if it has accepted their like.
    #[inline]
    pub fn find(&self, arguments: &Arguments) -> Option<(&Call, Plan<'static>)> {
        let key = Key::of(arguments)?;
        let known = self.slots.as_ref()?[key.slot()].as_ref().filter(|known| known.key == key)?;
        let mut plan = Plan { dst: arguments.dst.address, ..known.plan };
        plan.src = match &arguments.src {
            Some(src) => src.address,
            None => plan.dst_at(plan.incoming(plan.rank)),
        };
        Some((&known.call, plan))
    }

    /// Whether a description of these `arguments` is of the kind that is kept.
    pub fn would_keep(&self, arguments: &Arguments) -> bool {
        self.slots.is_some() && Key::of(arguments).is_some()
    }

    /// Keeps the `call` and `plan` that were made of these `arguments`, if they are of the kind that is kept.
    pub fn keep(&mut self, arguments: &Arguments, call: &Call, plan: &Plan) {
        let Some(slots) = &mut self.slots else { return };
        let Some(key) = Key::of(arguments) else { return };
        let Plan { pattern, rank, size, block, .. } = *plan;
        let plan = Plan { pattern, block, ..Plan::empty(rank, size) };
        slots[key.slot()] = Some(Known { key, call: *call, plan });
    }
}

#[test]
fn a_repeat_is_described_as_it_would_be_afresh() {
    use Collective::*;
    let mut random = fastrand::Rng::with_seed(1);
    let mut repeats = Repeats::with_room();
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
        let super::describe::Described { call, work } = arguments.describe(1, 2);
        if let Some((known, plan)) = repeats.find(&arguments) {
            assert_eq!(known, &call);
            assert_eq!(format!("{plan:?}"), format!("{:?}", work.unwrap().plan));
            found += 1;
        } else if let Ok(work) = work {
            repeats.keep(&arguments, &call, &work.plan);
        }
    }
    assert!(found > 1000, "{found}");
}
