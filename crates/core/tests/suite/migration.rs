//! Migrations of seeded random items and rows, against a serial reference, and what a plan or a call refuses.

use std::fmt::Debug;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Communicator, Config, DeviceArray, HostArray, Layout, Migration, Order, Plain};
use allcomm_launch::Job;
use allcomm_sim::Sim;
use fastrand::Rng;

use crate::common::{fails, host_worlds, on_host_routes, on_threads, still_works};

/// An item's rank, and its index there.
type Origin = (usize, usize);

/// The ranks that one rank names for up to `most` items.
fn random_ranks(random: &mut Rng, own_rank: usize, size: usize, most: usize) -> Vec<usize> {
    let count = if random.usize(..6) == 0 { 0 } else { random.usize(most / 2..=most) };
    let mut ranks = Vec::from_iter((0..count).map(|_| random.usize(..size)));
    match random.usize(..5) {
        0 => ranks.sort_unstable(),
        1 => ranks.fill(size - 1),
        2 => {
            for rank in ranks.iter_mut().filter(|_| random.usize(..10) > 0) {
                *rank = own_rank;
            }
        }
        _ => {}
    }
    ranks
}

/// A plan, with the origins that a serial program finds for its items.
struct Case {
    plan: Migration,
    listed: Vec<Origin>,
    arriving: Vec<Origin>,
}

impl Case {
    fn new(world: &Communicator, seed: u64, most: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut own_ranks = Vec::new();
        let mut arriving = Vec::new();
        for sender in 0..world.size() {
            let ranks = random_ranks(&mut random, sender, world.size(), most);
            let coming = (0..ranks.len()).filter(|&index| ranks[index] == world.rank());
            arriving.extend(coming.map(|index| (sender, index)));
            if sender == world.rank() {
                own_ranks = ranks;
            }
        }
        let listed = Vec::from_iter((0..own_ranks.len()).map(|index| (world.rank(), index)));
        Self { plan: Migration::new(world, &own_ranks).unwrap(), listed, arriving }
    }

    fn check_origins(&self) {
        assert_eq!(self.plan.origins().unwrap(), self.arriving);
        assert_eq!(self.plan.arrived_count(), self.arriving.len());
        for (sender, &count) in self.plan.counts_by_rank().iter().enumerate() {
            assert_eq!(count, self.arriving.iter().filter(|origin| origin.0 == sender).count());
        }
    }

    /// Moves the `value` of each item both ways, into new arrays and into given ones.
    fn check_items<T: Plain + PartialEq + Debug>(&self, value: fn(usize) -> T) {
        let values_of = |origins: &[Origin]| {
            Vec::from_iter(origins.iter().map(|&origin| value(number_of(origin))))
        };
        let listed = values_of(&self.listed);
        let arriving = values_of(&self.arriving);
        assert_eq!(*self.plan.migrate(&listed).unwrap(), arriving);
        assert_eq!(*self.plan.reply(&arriving).unwrap(), listed);

        let mut dst = vec![value(1); arriving.len()];
        self.plan.migrate_into(&listed, &mut dst).unwrap();
        assert_eq!(dst, arriving);
        let mut dst = vec![value(1); listed.len()];
        self.plan.reply_into(&arriving, &mut dst).unwrap();
        assert_eq!(dst, listed);
    }

    fn check_rows(&self) {
        let (offsets, entries) = rows_of(&self.listed, 7);
        let (offsets, entries) = self.plan.migrate_rows(&offsets, &entries).unwrap();
        assert_eq!((offsets, entries.into_vec()), rows_of(&self.arriving, 7));

        let (offsets, entries) = rows_of(&self.arriving, 3);
        let (offsets, entries) = self.plan.reply_rows(&offsets, &entries).unwrap();
        assert_eq!((offsets, entries.into_vec()), rows_of(&self.listed, 3));
    }
}

fn number_of(origin: Origin) -> usize {
    let (rank, index) = origin;
    11 * index + rank
}

/// The offsets and the entries of a row for each of the `origins`. The rows are shorter than the `bound`, and some are empty.
fn rows_of(origins: &[Origin], bound: usize) -> (Vec<usize>, Vec<u32>) {
    let mut offsets = vec![0];
    let mut entries = Vec::new();
    for number in origins.iter().copied().map(number_of) {
        entries.extend((0..number % bound).map(|entry| (bound * number + entry) as u32));
        offsets.push(entries.len());
    }
    (offsets, entries)
}

fn check_cases(world: &Communicator) {
    // The long cases have kept parts that are dealt straight into the destination.
    for (seed, most) in [1, 2, 5, 40, 40, 300, 300, 3000, 12_000].into_iter().enumerate() {
        let case = Case::new(world, (100 * world.size() + seed) as u64, most);
        case.check_origins();
        case.check_items(|number| number % 3 == 0);
        case.check_items(|number| number);
        case.check_items(|number| [number as u64; 5]);
        case.check_rows();
    }
}

#[test]
fn random_items_and_rows_arrive_in_order_and_replies_return() {
    on_threads(1, Config::new(), |world| check_cases(&world));
    for ranks in [2, 5] {
        on_host_routes(ranks, |world| check_cases(&world));
    }
}

#[test]
fn mpi_random_items_and_rows_arrive_between_processes() {
    Job::new(3).test(|| {
        for world in host_worlds() {
            check_cases(&world);
        }
    });
}

#[test]
fn items_lie_along_the_first_axis() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let plan = Migration::new(&world, &[1, 0][..rank]).unwrap();
        let mut items = HostArray::from(Vec::from_iter(10 * rank..13 * rank));
        items.reshape([rank, 3]).unwrap();
        let arrived = plan.migrate(&items).unwrap();
        let expected: [&[usize]; 3] = [&[23, 24, 25], &[10, 11, 12, 20, 21, 22], &[]];
        assert_eq!(*arrived, *expected[rank]);
        assert_eq!(arrived.layout().shape(), [expected[rank].len() / 3, 3]);
        assert_eq!(plan.reply(&arrived).unwrap(), items);

        let other_shape = if rank == 1 { [rank, 3, 2] } else { [rank, 2, 3] };
        let items = HostArray::<usize>::zeros(other_shape).unwrap();
        fails(plan.migrate(&items), Mismatch, &["rank 1 passed item shape=[3, 2]"]);
    });
}

#[test]
fn a_mistake_on_one_rank_is_refused_on_all_and_writes_nothing() {
    on_host_routes(3, |world| {
        let is_wrong = world.rank() == 1;
        let kind = if is_wrong { InvalidArgument } else { PeerFailed };
        let ranks = [0, if is_wrong { 3 } else { 2 }];
        fails(Migration::new(&world, &ranks), kind, &["item 1 is to go to rank 3"]);

        for count in [6, 30_000] {
            let plan = Migration::new(&world, &Vec::from_iter((0..count).map(|item| item % 3)));
            let plan = plan.unwrap();
            let items = vec![1usize; count];
            let mut dst = vec![0; count];
            let len = count - usize::from(is_wrong);
            let words = format!("the source has {} items, and the plan {count}", count - 1);
            fails(plan.migrate_into(&items[..len], &mut dst), kind, &[&words]);
            fails(plan.reply(&items[..len]), kind, &[&words]);
            fails(plan.reply_into(&items, &mut dst[..len]), kind, &["destination has the shape"]);
            assert!(dst.iter().all(|&item| item == 0));
            assert_eq!(*plan.migrate(&items).unwrap(), items);
        }

        let plan = Migration::new(&world, &[2, 0]).unwrap();
        let mistakes: [(&[usize], &str); 4] = [
            (&[0, 1], "2 offsets for 2 rows"),
            (&[0, 4, 3], "fall from 4 to 3 in row 1"),
            (&[1, 2, 3], "run from 1 to 3"),
            (&[0, 1, usize::MAX], "the number of entries, which is 3"),
        ];
        for (wrong_offsets, words) in mistakes {
            let offsets = if is_wrong { wrong_offsets } else { &[0, 1, 3] };
            fails(plan.migrate_rows(offsets, &[7usize; 3]), kind, &[words]);
        }
        let order = if is_wrong { Order::Fortran } else { Order::C };
        let square = HostArray::<usize>::zeros(Layout::new([2, 2], order)).unwrap();
        fails(plan.migrate(&square), kind, &["Fortran order"]);
        still_works(&world);
    });
}

#[test]
fn ranks_compare_the_plan_the_direction_and_the_type() {
    on_host_routes(2, |world| {
        let plans = [(); 2].map(|()| Migration::new(&world, &[1, 0]).unwrap());
        let items = [7usize, 8];
        fails(plans[world.rank()].migrate(&items), Mismatch, &["the same plan"]);
        fails(plans[world.rank()].migrate_rows(&[0, 1, 2], &items), Mismatch, &["the same plan"]);
        let plan = &plans[0];
        let outcomes = if world.rank() == 0 {
            [(); 3].map(|()| plan.migrate(&items).map(drop))
        } else {
            [
                plan.reply(&items).map(drop),
                plan.migrate_rows(&[0, 1, 2], &items).map(drop),
                plan.migrate(&[true, false]).map(drop),
            ]
        };
        for (outcome, words) in outcomes.into_iter().zip(["reply", "rows", "bool"]) {
            fails(outcome, Mismatch, &[words]);
        }
        assert_eq!(*plan.migrate(&items).unwrap(), [8 - world.rank(); 2]);
    });
}

#[test]
fn an_array_on_a_gpu_is_refused() {
    on_threads(1, Config::new(), |world| {
        let stream = Sim::new(0).device().new_stream().unwrap();
        let mut on_gpu = DeviceArray::<usize>::zeros(&stream, 1).unwrap();
        let plan = Migration::new(&world, &[0]).unwrap();
        fails(plan.migrate(&on_gpu), InvalidArgument, &["the source is on a GPU"]);
        fails(plan.migrate_into(&[1], &mut on_gpu), InvalidArgument, &["destination is on a GPU"]);
    });
}
