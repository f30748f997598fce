//! Halos beside a serial array: over seeded random grids and meshes, on the host and on GPUs.

use std::array::from_fn;

use allcomm::{
    BufferMut, Communicator, Config, DeviceArray, Element, Grid, Halo, Op, Order, Result, Stencil,
};
use allcomm_launch::Job;
use fastrand::Rng;

use crate::common::gpus::{REAL, SIMULATED, Setting};
use crate::common::{host_routes, host_worlds, on_threads};

/// What a cell of a rank's field stands for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Owned(usize),
    /// A cell past a closed edge that the rank sets, and that a box shares like an owned one. Its id is past the grid's.
    Wall(usize),
    Ghost(usize),
    Unused,
}

/// Where fields are kept.
trait Home {
    type Field: BufferMut<u64>;
    fn put(&self, values: &[u64]) -> Self::Field;
    fn get(field: &Self::Field) -> Vec<u64>;
    /// An exchange, or with an `op` its reverse, that doesn't wait where there is such a form.
    fn enqueue(halo: &mut Halo<u64>, fields: &mut [Self::Field], op: Option<Op>) -> Result<()>;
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

    fn enqueue(halo: &mut Halo<u64>, fields: &mut [Vec<u64>], op: Option<Op>) -> Result<()> {
        match op {
            Some(op) => halo.accumulate_many(fields, op),
            None => halo.exchange_many(fields),
        }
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

    fn enqueue(halo: &mut Halo<u64>, fields: &mut [Self::Field], op: Option<Op>) -> Result<()> {
        match op {
            Some(op) => halo.enqueue_accumulate_many(fields, op),
            None => halo.enqueue_exchange_many(fields),
        }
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
    let me = world.rank();
    let count = [1, 1, 2, 2, 3, 3, 3, 34][random.usize(..if total < 2000 { 8 } else { 7 })];
    assert_eq!(halo.layout().len(), roles[me].len());
    let fresh = |field| Vec::from_iter((0..roles[me].len()).map(|place| initial(me, field, place)));
    let serial = |field, with_ghosts: bool| {
        let mut sums = vec![0u64; total];
        for (rank, roles) in roles.iter().enumerate() {
            for (place, &role) in roles.iter().enumerate() {
                let id = match role {
                    Role::Owned(id) | Role::Wall(id) => id,
                    Role::Ghost(id) if with_ghosts => id,
                    _ => continue,
                };
                sums.resize(sums.len().max(id + 1), 0);
                sums[id] = sums[id].wrapping_add(initial(rank, field, place));
            }
        }
        sums
    };
    for accumulates in [false, true] {
        let mut fields = Vec::from_iter((0..count).map(|field| home.put(&fresh(field))));
        // Ranks mix the forms.
        match (accumulates, (random.u64(..) >> (me % 32)) % 3) {
            (false, 0) => halo.exchange_many(&mut fields),
            (true, 0) => halo.accumulate_many(&mut fields, Op::Sum),
            (false, 1) => halo.start_exchange_many(&fields).unwrap().finish_many(&mut fields),
            (true, 1) => {
                halo.start_accumulate_many(&fields, Op::Sum).unwrap().finish_many(&mut fields)
            }
            _ => H::enqueue(&mut halo, &mut fields, accumulates.then_some(Op::Sum)),
        }
        .unwrap();
        for (index, field) in fields.iter().enumerate() {
            let whole = serial(index, accumulates);
            let mut expected = fresh(index);
            for (value, role) in expected.iter_mut().zip(&roles[me]) {
                if let (Role::Owned(id) | Role::Wall(id), true) | (Role::Ghost(id), false) =
                    (*role, accumulates)
                {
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
    let mut whole = home.put(&vec![0; if me == root { total } else { 0 }]);
    let mut field = home.put(&fresh(1));
    halo.gather(&home.put(&fresh(0)), &mut whole, root).unwrap();
    assert!(me != root || H::get(&whole) == serial(0, false)[..total], "{halo:?}");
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
    let mut ranks = [1; N];
    let mut left = world.size();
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
    let order = [Order::C, Order::Fortran][random.usize(..2)];
    let stencil = [Stencil::Star, Stencil::Box][random.usize(..2)];
    let grid =
        Grid::builder(cells).periodic(periodic).ranks(ranks).order(order).build(world).unwrap();
    let fastest_first: [usize; N] = from_fn(|at| if order == Order::C { N - 1 - at } else { at });
    let roles_of = |rank| {
        let owned = grid.owned_by(rank);
        let shape: [usize; N] = from_fn(|axis| owned[axis].len() + 2 * widths[axis]);
        let role = |mut place: usize| {
            // A cell's index in the grid, and in the grid with its walls around it.
            let mut id = 0;
            let mut stride = 1;
            let mut walled_id = 0;
            let mut walled_stride = 1;
            let mut is_wall = false;
            let mut outside = 0;
            for axis in fastest_first {
                let at = (owned[axis].start + place % shape[axis]) as isize - widths[axis] as isize;
                let wrapped = at.rem_euclid(cells[axis] as isize);
                let is_past_edge = wrapped != at && !periodic[axis];
                is_wall |= is_past_edge;
                outside += usize::from(!is_past_edge && !owned[axis].contains(&(at as usize)));
                id += wrapped as usize * stride;
                stride *= cells[axis];
                let walled = if is_past_edge { at } else { wrapped } + widths[axis] as isize;
                walled_id += walled as usize * walled_stride;
                walled_stride *= cells[axis] + 2 * widths[axis];
                place /= shape[axis];
            }
            let wall_id = stride + walled_id;
            match outside {
                _ if stencil == Stencil::Star && (is_wall || outside > 1) => Role::Unused,
                0 if is_wall => Role::Wall(wall_id),
                0 => Role::Owned(id),
                _ if is_wall => Role::Ghost(wall_id),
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
    let total = counts.iter().sum();
    let mut first = 0;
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

/// Three steps of a 9-point stencil between mirrors, which each rank sets beside its own cells. Returns rank 0's whole grid.
fn smooth_between_mirrors(ranks: [usize; 2], periodic: [bool; 2]) -> Vec<u64> {
    const CELLS: [usize; 2] = [6, 7];
    let run = |world: Communicator| {
        let grid = Grid::builder(CELLS).periodic(periodic).ranks(ranks).build(&world)?;
        let mut halo = grid.halo::<u64>(1, Stencil::Box)?;
        let owned = grid.owned();
        let [rows, columns] = grid.owned().map(|cells| cells.len() + 2);
        // The owned row or column that a place mirrors, or is. A neighbour's has none.
        let image = |axis: usize, place: usize| {
            let nearest = place.clamp(1, owned[axis].len());
            let is_wall = [0, CELLS[axis] + 1].contains(&(owned[axis].start + place));
            (nearest == place || (is_wall && !periodic[axis])).then_some(nearest)
        };
        let mut whole = Vec::from_iter((0..CELLS[0] * CELLS[1]).map(|at| initial(0, 0, at) >> 32));
        let mut field = vec![0; rows * columns];
        halo.scatter(&whole, &mut field, 0)?;
        for _step in 0..3 {
            for at in 0..field.len() {
                if let (Some(row), Some(column)) = (image(0, at / columns), image(1, at % columns))
                {
                    field[at] = field[row * columns + column];
                }
            }
            halo.exchange(&mut field)?;
            let old = field.clone();
            for at in (1..rows - 1).flat_map(|row| row * columns + 1..(row + 1) * columns - 1) {
                let three = |middle: usize| old[middle - 1] + old[middle] + old[middle + 1];
                field[at] = three(at - columns) + three(at) + three(at + columns);
            }
        }
        halo.gather(&field, &mut whole, 0).map(|()| whole)
    };
    allcomm::run_threads(ranks[0] * ranks[1], run).unwrap().swap_remove(0)
}

#[test]
fn a_box_stencil_between_walls_is_the_same_on_any_ranks() {
    let alone = smooth_between_mirrors([1, 1], [false; 2]);
    // Between mirrors, each step counts every cell nine times.
    let before: u64 = (0..alone.len()).map(|at| initial(0, 0, at) >> 32).sum();
    assert_eq!(alone.iter().sum::<u64>(), 9 * 9 * 9 * before);
    for periodic in [[false, false], [true, false]] {
        let alone = smooth_between_mirrors([1, 1], periodic);
        for ranks in [[2, 1], [1, 3], [3, 2]] {
            assert_eq!(smooth_between_mirrors(ranks, periodic), alone, "{ranks:?}, {periodic:?}");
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

/// With tiny chunks, faces take several rounds.
fn on_gpus(settings: &[Setting], rounds: usize) {
    for (setting, config) in
        settings.iter().flat_map(|it| [(it, Config::new()), (it, Config::new().chunk_size(4096))])
    {
        setting.run(config, |world| {
            random_halos(&world, &world.device().unwrap(), rounds);
            rounds_as_the_host::<f32>(&world, Op::Sum, |value| 1.0 / value);
            rounds_as_the_host::<u8>(&world, Op::Max, |value| (value * 77.0 % 256.0) as u8);
        });
    }
}

fn rounds_as_the_host<T: Element + PartialEq>(world: &Communicator, op: Op, convert: fn(f32) -> T) {
    let mut halo = Halo::indexed(world, 3, &[0, 2, 0, 1, 0, 2, 4 % world.size()]).unwrap();
    let mut field = Vec::from_iter((0..10).map(|at| convert((3 + at + 10 * world.rank()) as f32)));
    let mut on_gpu =
        DeviceArray::from_slice(&world.device().unwrap().new_stream().unwrap(), &field).unwrap();
    halo.enqueue_accumulate(&mut on_gpu, op)
        .and_then(|()| halo.accumulate(&mut field, op))
        .unwrap();
    assert!(on_gpu.to_vec().unwrap() == field);
}

#[test]
fn on_a_simulated_gpu() {
    let alone = Setting { ranks: 1, ..SIMULATED[0] };
    on_gpus(&[SIMULATED, &[alone]].concat(), 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_on_every_route() {
    on_gpus(&REAL[..7], 1);
}
