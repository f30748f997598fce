//! Halos beside a serial array: over seeded random grids and meshes, on the host and on GPUs.

mod common;

use std::array::from_fn;

use allcomm::{BufferMut, Communicator, Config, DeviceArray, Grid, Halo, Op, Order, Stencil};
use allcomm_launch::Job;
use allcomm_sim::Sim;
use common::{gpu_job, host_routes, host_worlds, on_threads};
use fastrand::Rng;

/// What a cell of a rank's field stands for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Owned(usize),
    Ghost(usize),
    Unused,
}

/// Where fields are kept.
trait Home {
    type Field: BufferMut<u64>;
    fn put(&self, values: &[u64]) -> Self::Field;
    fn get(field: &Self::Field) -> Vec<u64>;
}

struct Host;

impl Home for Host {
    type Field = Vec<u64>;

    fn put(&self, values: &[u64]) -> Vec<u64> {
        values.to_vec()
    }

    fn get(field: &Vec<u64>) -> Vec<u64> {
        field.clone()
    }
}

impl Home for allcomm::Device {
    type Field = DeviceArray<u64>;

    fn put(&self, values: &[u64]) -> Self::Field {
        DeviceArray::from_slice(&self.new_stream().unwrap(), values).unwrap()
    }

    fn get(field: &Self::Field) -> Vec<u64> {
        field.to_vec().unwrap()
    }
}

/// Different for each rank, field and place.
fn initial(rank: usize, field: usize, place: usize) -> u64 {
    Rng::with_seed((rank << 48 | field << 40 | place) as u64).u64(..)
}

/// Runs every call of a `halo` whose cells have these `roles` on each rank, out of `total` in the serial array.
fn matches_serial<H: Home>(
    world: &Communicator,
    home: &H,
    mut halo: Halo<u64>,
    roles: &[Vec<Role>],
    total: usize,
    random: &mut Rng,
) {
    let (me, count) = (world.rank(), random.usize(1..=3));
    assert_eq!(halo.layout().len(), roles[me].len());
    let fresh = |field| Vec::from_iter((0..roles[me].len()).map(|place| initial(me, field, place)));
    let serial = |field, with_ghosts: bool| {
        let mut sums = vec![0u64; total];
        for (rank, roles) in roles.iter().enumerate() {
            for (place, role) in roles.iter().enumerate() {
                if let (Role::Owned(id), _) | (Role::Ghost(id), true) = (*role, with_ghosts) {
                    sums[id] = sums[id].wrapping_add(initial(rank, field, place));
                }
            }
        }
        sums
    };
    for accumulates in [false, true] {
        let mut fields = Vec::from_iter((0..count).map(|field| home.put(&fresh(field))));
        // Ranks mix the blocking form with the other.
        let blocks = random.u64(..) >> (me % 64) & 1 == 0;
        match (accumulates, blocks) {
            (false, true) => halo.exchange_many(&mut fields),
            (true, true) => halo.accumulate_many(&mut fields, Op::Sum),
            (false, false) => halo.start_exchange_many(&fields).unwrap().finish_many(&mut fields),
            (true, false) => {
                halo.start_accumulate_many(&fields, Op::Sum).unwrap().finish_many(&mut fields)
            }
        }
        .unwrap();
        for (index, field) in fields.iter().enumerate() {
            let (whole, mut expected) = (serial(index, accumulates), fresh(index));
            for (value, role) in expected.iter_mut().zip(&roles[me]) {
                if let (Role::Owned(id), true) | (Role::Ghost(id), false) = (*role, accumulates) {
                    *value = whole[id];
                }
            }
            assert!(
                H::get(field) == expected,
                "{halo:?}, field {index}, accumulates: {accumulates}"
            );
        }
    }
    let root = random.usize(..world.size());
    let (mut whole, mut field) =
        (home.put(&vec![0; if me == root { total } else { 0 }]), home.put(&fresh(1)));
    halo.gather(&home.put(&fresh(0)), &mut whole, root).unwrap();
    assert!(me != root || H::get(&whole) == serial(0, false), "{halo:?}");
    halo.scatter(&whole, &mut field, root).unwrap();
    let expected = roles[me]
        .iter()
        .enumerate()
        .map(|(place, role)| initial(me, usize::from(!matches!(role, Role::Owned(_))), place));
    assert!(H::get(&field).into_iter().eq(expected), "{halo:?}");
}

fn random_grid<const N: usize>(
    world: &Communicator,
    home: &impl Home,
    random: &mut Rng,
    most: usize,
) {
    let (mut ranks, mut left) = ([1; N], world.size());
    for factor in 2..=world.size() {
        while left % factor == 0 {
            ranks[random.usize(..N)] *= factor;
            left /= factor;
        }
    }
    let (widths, periodic): ([usize; N], [bool; N]) =
        (from_fn(|_| random.usize(..=3)), from_fn(|_| random.bool()));
    let cells: [usize; N] =
        from_fn(|axis| ranks[axis] * widths[axis].max(1) + random.usize(..most));
    let (order, stencil) = (
        [Order::C, Order::Fortran][random.usize(..2)],
        [Stencil::Star, Stencil::Box][random.usize(..2)],
    );
    let grid =
        Grid::builder(cells).periodic(periodic).ranks(ranks).order(order).build(world).unwrap();
    let fastest_first: [usize; N] = from_fn(|at| if order == Order::C { N - 1 - at } else { at });
    let roles_of = |rank| {
        let owned = grid.owned_by(rank);
        let shape: [usize; N] = from_fn(|axis| owned[axis].len() + 2 * widths[axis]);
        let role = |mut place: usize| {
            let (mut id, mut stride, mut outside) = (0, 1, 0);
            for axis in fastest_first {
                let at = (owned[axis].start + place % shape[axis]) as isize - widths[axis] as isize;
                let wrapped = at.rem_euclid(cells[axis] as isize);
                if wrapped != at && !periodic[axis] {
                    return Role::Unused;
                }
                outside += usize::from(!owned[axis].contains(&(at as usize)));
                (id, stride, place) =
                    (id + wrapped as usize * stride, stride * cells[axis], place / shape[axis]);
            }
            match outside {
                0 => Role::Owned(id),
                2.. if stencil == Stencil::Star => Role::Unused,
                _ => Role::Ghost(id),
            }
        };
        Vec::from_iter((0..shape.iter().product()).map(role))
    };
    let roles = Vec::from_iter((0..world.size()).map(roles_of));
    matches_serial(
        world,
        home,
        grid.halo(widths, stencil).unwrap(),
        &roles,
        cells.iter().product(),
        random,
    );
}

/// Some ranks own nothing, and some need nothing.
fn random_mesh(world: &Communicator, home: &impl Home, random: &mut Rng, most: usize) {
    let counts =
        Vec::from_iter((0..world.size()).map(|_| random.usize(..most) * random.usize(..3).min(1)));
    let (total, mut first) = (counts.iter().sum(), 0);
    let mut ghosts = |_| {
        let len = if total == 0 { 0 } else { random.usize(..most) * random.usize(..3).min(1) };
        let mut ids = Vec::from_iter((0..len).map(|_| random.usize(..total)));
        if random.bool() {
            ids.sort_unstable();
            ids.dedup();
        }
        ids
    };
    let ghosts = Vec::from_iter((0..world.size()).map(&mut ghosts));
    let roles = Vec::from_iter(counts.iter().zip(&ghosts).map(|(count, ids)| {
        first += count;
        Vec::from_iter(
            (first - count..first).map(Role::Owned).chain(ids.iter().copied().map(Role::Ghost)),
        )
    }));
    let halo = Halo::indexed(world, counts[world.rank()], &ghosts[world.rank()]).unwrap();
    matches_serial(world, home, halo, &roles, total, random);
}

fn random_halos(world: &Communicator, home: &impl Home, rounds: usize) {
    let random = &mut Rng::with_seed(world.size() as u64);
    for _ in 0..rounds {
        random_grid::<1>(world, home, random, 9);
        random_grid::<2>(world, home, random, 30);
        random_grid::<3>(world, home, random, 9);
        random_grid::<4>(world, home, random, 3);
        random_mesh(world, home, random, 40);
    }
}

#[test]
fn on_threads_of_every_route() {
    for ranks in [1, 2, 3, 4, 6, 7, 12] {
        for config in host_routes() {
            on_threads(ranks, config, |world| random_halos(&world, &Host, 6));
        }
    }
}

/// More than a ring holds, and than one transfer.
fn long_halos(world: &Communicator) {
    let random = &mut Rng::with_seed(4);
    for _ in 0..3 {
        random_grid::<3>(world, &Host, random, 130);
        random_mesh(world, &Host, random, 300_000);
    }
}

#[test]
fn long_ones() {
    host_routes().into_iter().for_each(|config| on_threads(3, config, |world| long_halos(&world)));
}

#[test]
fn on_processes() {
    Job::new(2).test(|| {
        for world in host_worlds() {
            random_halos(&world, &Host, 6);
            long_halos(&world);
        }
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_across_two() {
    Job::new(4).hosts(&[0, 0, 1, 1]).test(|| random_halos(&allcomm::init().unwrap(), &Host, 3));
}

#[test]
fn on_a_simulated_gpu() {
    for ranks in [1, 2, 4] {
        let config = Config::new().open_device(Sim::sharing(ranks as u64).device());
        on_threads(ranks, config, |world| random_halos(&world, &world.device().unwrap(), 3));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_on_threads_and_processes() {
    let run = |world: Communicator| random_halos(&world, &world.device().unwrap(), 2);
    if !allcomm_launch::in_rank() {
        on_threads(4, Config::new(), run);
    }
    gpu_job(2, "auto").test(|| run(allcomm::init().unwrap()));
}
