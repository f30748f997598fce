//! Halos beside a serial array: over seeded random grids and meshes, on the host and on GPUs.

use std::array::from_fn;
use std::ops::Range;

use allcomm::{
    Accumulable, BufferMut, Communicator, Config, DeviceArray, DeviceRoute, Element, Grid, Halo,
    Op, Order, Plain, Result, Stencil,
};
use allcomm_launch::Job;
use bytemuck::Pod;
use fastrand::Rng;

use crate::common::gpus::{PEER_ON_ONE_GPU, REAL, SIMULATED, Setting, new_stream};
use crate::common::{host_worlds, on_host_routes};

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
    type Field<T: Pod + Plain>: BufferMut<T>;
    fn put<T: Pod + Plain>(&self, values: &[T]) -> Self::Field<T>;
    fn get<T: Pod + Plain>(field: &Self::Field<T>) -> Vec<T>;
    /// Makes an exchange, or with an `op` an accumulation, that doesn't wait where there is such a form.
    fn enqueue<T: Pod + Accumulable>(
        halo: &mut Halo<T>,
        fields: &mut [Self::Field<T>],
        op: Option<Op>,
    ) -> Result<()>;
    /// The same for an exchange of several types.
    fn enqueue_mixed(halo: &mut Halo<[u64; 3]>, fields: Mixed<Self>) -> Result<()>;
}

type Mixed<'a, H> = (
    &'a mut <H as Home>::Field<u8>,
    &'a mut <H as Home>::Field<u64>,
    &'a mut <H as Home>::Field<u64>,
    &'a mut <H as Home>::Field<[u64; 3]>,
);

struct Host;

impl Home for Host {
    type Field<T: Pod + Plain> = Vec<T>;

    fn put<T: Pod + Plain>(&self, values: &[T]) -> Vec<T> {
        values.to_vec()
    }

    fn get<T: Pod + Plain>(field: &Vec<T>) -> Vec<T> {
        field.clone()
    }

    fn enqueue<T: Pod + Accumulable>(
        halo: &mut Halo<T>,
        fields: &mut [Vec<T>],
        op: Option<Op>,
    ) -> Result<()> {
        match op {
            Some(op) => halo.accumulate_many(fields, op),
            None => halo.exchange_many(fields),
        }
    }

    fn enqueue_mixed(halo: &mut Halo<[u64; 3]>, fields: Mixed<Self>) -> Result<()> {
        halo.exchange_mixed(fields)
    }
}

impl Home for allcomm::Device {
    type Field<T: Pod + Plain> = DeviceArray<T>;

    fn put<T: Pod + Plain>(&self, values: &[T]) -> DeviceArray<T> {
        DeviceArray::from_slice(&self.new_stream().unwrap(), values).unwrap()
    }

    fn get<T: Pod + Plain>(field: &DeviceArray<T>) -> Vec<T> {
        field.to_vec().unwrap()
    }

    fn enqueue<T: Pod + Accumulable>(
        halo: &mut Halo<T>,
        fields: &mut [DeviceArray<T>],
        op: Option<Op>,
    ) -> Result<()> {
        match op {
            Some(op) => halo.enqueue_accumulate_many(fields, op),
            None => halo.enqueue_exchange_many(fields),
        }
    }

    fn enqueue_mixed(halo: &mut Halo<[u64; 3]>, fields: Mixed<Self>) -> Result<()> {
        halo.enqueue_exchange_mixed(fields)
    }
}

/// A value that differs for each rank, field and place.
fn initial(rank: usize, field: usize, place: usize) -> u64 {
    Rng::with_seed((rank << 48 | field << 40 | place) as u64).u64(..)
}

/// Which way a halo's cells move.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    /// Owners fill their neighbours' ghosts.
    Exchange,
    /// Ghosts are added to their owners' cells.
    Accumulate,
}

/// The serial array that a halo's fields are pieces of.
struct Serial {
    /// The role of each cell of each rank's field.
    roles: Vec<Vec<Role>>,
    /// The number of owned cells.
    total: usize,
}

impl Serial {
    /// What a rank's `field` holds at first.
    fn fresh(&self, rank: usize, field: usize) -> Vec<u64> {
        (0..self.roles[rank].len()).map(|place| initial(rank, field, place)).collect()
    }

    /// The whole of a `field`, walls included, after a call in this `direction`.
    fn whole(&self, field: usize, direction: Direction) -> Vec<u64> {
        let mut sums = vec![0u64; self.total];
        for (rank, roles) in self.roles.iter().enumerate() {
            for (place, &role) in roles.iter().enumerate() {
                let id = match role {
                    Role::Owned(id) | Role::Wall(id) => id,
                    Role::Ghost(id) if direction == Direction::Accumulate => id,
                    _ => continue,
                };
                sums.resize(sums.len().max(id + 1), 0);
                sums[id] = sums[id].wrapping_add(initial(rank, field, place));
            }
        }
        sums
    }

    /// What a rank's `field` holds after a call in this `direction`.
    fn expected(&self, rank: usize, field: usize, direction: Direction) -> Vec<u64> {
        let whole = self.whole(field, direction);
        let mut expected = self.fresh(rank, field);
        for (value, &role) in expected.iter_mut().zip(&self.roles[rank]) {
            match (direction, role) {
                (Direction::Exchange, Role::Ghost(id))
                | (Direction::Accumulate, Role::Owned(id) | Role::Wall(id)) => *value = whole[id],
                _ => {}
            }
        }
        expected
    }
}

/// Runs every call of a `halo`, and compares the results with the `serial` array.
fn matches_serial<H: Home>(
    world: &Communicator,
    home: &H,
    mut halo: Halo<u64>,
    serial: &Serial,
    random: &mut Rng,
) {
    use Direction::{Accumulate, Exchange};
    let me = world.rank();
    let total = serial.total;
    // Only a small halo gets very many fields.
    let counts: &[usize] =
        if total < 2000 { &[1, 1, 2, 2, 3, 3, 3, 34] } else { &[1, 1, 2, 2, 3, 3, 3] };
    let count = counts[random.usize(..counts.len())];
    assert_eq!(halo.layout().len(), serial.roles[me].len());
    let fresh = |field| home.put(&serial.fresh(me, field));
    for direction in [Exchange, Accumulate] {
        let mut fields = Vec::from_iter((0..count).map(fresh));
        // All ranks draw the same number and take different bits of it, so they mix the forms.
        let form = (random.u64(..) >> (me % 32)) % 3;
        let outcome = match (direction, form) {
            (Exchange, 0) => halo.exchange_many(&mut fields),
            (Exchange, 1) => halo.start_exchange_many(&fields).unwrap().finish_many(&mut fields),
            (Exchange, _) => H::enqueue(&mut halo, &mut fields, None),
            (Accumulate, 0) => halo.accumulate_many(&mut fields, Op::Sum),
            (Accumulate, 1) => {
                halo.start_accumulate_many(&fields, Op::Sum).unwrap().finish_many(&mut fields)
            }
            (Accumulate, _) => H::enqueue(&mut halo, &mut fields, Some(Op::Sum)),
        };
        outcome.unwrap();
        for (index, field) in fields.iter().enumerate() {
            let expected = serial.expected(me, index, direction);
            assert!(H::get(field) == expected, "{halo:?}, field {index}, {direction:?}");
        }
    }

    // The owned cells of field 0 are gathered, and then scattered into field 1.
    let root = random.usize(..world.size());
    let mut whole = home.put(&vec![0; if me == root { total } else { 0 }]);
    let mut field = fresh(1);
    halo.gather(&fresh(0), &mut whole, root).unwrap();
    assert!(me != root || H::get(&whole) == serial.whole(0, Exchange)[..total], "{halo:?}");
    halo.scatter(&whole, &mut field, root).unwrap();
    let expected = serial.roles[me].iter().enumerate().map(|(place, role)| {
        let source = if matches!(role, Role::Owned(_)) { 0 } else { 1 };
        initial(me, source, place)
    });
    assert!(H::get(&field).into_iter().eq(expected), "{halo:?}");
}

/// A cell of three numbers, which are multiples of one `value`. So a sum of such cells is the cell of the sum.
fn triple(value: u64) -> [u64; 3] {
    [1, 3, 5].map(|factor| value.wrapping_mul(factor))
}

/// Exchanges fields of several types and accumulates arrays, and compares the results with the `serial` array.
fn other_types_match_serial<H: Home>(
    world: &Communicator,
    home: &H,
    mut halo: Halo<[u64; 3]>,
    serial: &Serial,
    random: &mut Rng,
) {
    let me = world.rank();
    let fresh = [0, 1].map(|field| serial.fresh(me, field));
    let as_bytes = |values: &[u64]| Vec::from_iter(values.iter().map(|&value| value as u8));
    let as_triples = |values: &[u64]| Vec::from_iter(values.iter().copied().map(triple));
    let mut form = || (random.u64(..) >> (me % 32)) % 3;

    // The bytes leave the other fields unaligned in a payload.
    let mut bytes = home.put(&as_bytes(&fresh[0]));
    let [mut first, mut second] = [0, 1].map(|field| home.put(&fresh[field]));
    let mut triples = home.put(&as_triples(&fresh[1]));
    let outcome = match form() {
        0 => {
            let started = halo.start_exchange_mixed((&bytes, &first, &second, &triples)).unwrap();
            started.finish((&mut bytes, &mut first, &mut second, &mut triples))
        }
        1 => H::enqueue_mixed(&mut halo, (&mut bytes, &mut first, &mut second, &mut triples)),
        _ => halo.exchange_mixed((&mut bytes, &mut first, &mut second, &mut triples)),
    };
    outcome.unwrap();
    let expected = [0, 1].map(|field| serial.expected(me, field, Direction::Exchange));
    assert!(H::get(&bytes) == as_bytes(&expected[0]), "{halo:?}");
    assert!([H::get(&first), H::get(&second)] == expected, "{halo:?}");
    assert!(H::get(&triples) == as_triples(&expected[1]), "{halo:?}");

    // The components of eleven fields are more than one kernel takes.
    let count = if serial.total < 100 { 11 } else { 2 };
    let mut fields =
        Vec::from_iter((0..count).map(|field| home.put(&as_triples(&fresh[field % 2]))));
    let outcome = match form() {
        0 => halo.accumulate_many(&mut fields, Op::Sum),
        1 => halo.start_accumulate_many(&fields, Op::Sum).unwrap().finish_many(&mut fields),
        _ => H::enqueue(&mut halo, &mut fields, Some(Op::Sum)),
    };
    outcome.unwrap();
    let expected =
        [0, 1].map(|field| as_triples(&serial.expected(me, field, Direction::Accumulate)));
    for (index, field) in fields.iter().enumerate() {
        assert!(H::get(field) == expected[index % 2], "{halo:?}, field {index}");
    }
}

/// A grid, and the halo that is made on it.
struct Geometry<const N: usize> {
    cells: [usize; N],
    widths: [usize; N],
    periodic: [bool; N],
    order: Order,
    stencil: Stencil,
}

impl<const N: usize> Geometry<N> {
    fn serial(&self, grid: &Grid<N>) -> Serial {
        let ranks = 0..grid.ranks().iter().product();
        let roles = ranks.map(|rank| self.roles(&grid.owned_by(rank))).collect();
        Serial { roles, total: self.cells.iter().product() }
    }

    /// The role of each cell in the field of the rank that has these `owned` cells.
    fn roles(&self, owned: &[Range<usize>; N]) -> Vec<Role> {
        let shape: [usize; N] = from_fn(|axis| owned[axis].len() + 2 * self.widths[axis]);
        (0..shape.iter().product()).map(|place| self.role(place, &shape, owned)).collect()
    }

    fn role(&self, mut place: usize, shape: &[usize; N], owned: &[Range<usize>; N]) -> Role {
        let Self { cells, widths, periodic, order, stencil } = *self;
        let fastest_first: [usize; N] =
            from_fn(|at| if order == Order::C { N - 1 - at } else { at });
        // These give the cell's index in the grid, and in the grid with its walls around it.
        let mut id = 0;
        let mut stride = 1;
        let mut walled_id = 0;
        let mut walled_stride = 1;
        let mut is_wall = false;
        // This counts the axes along which the cell is a neighbour's.
        let mut outside = 0;
        for axis in fastest_first {
            let at = (owned[axis].start + place % shape[axis]) as isize - widths[axis] as isize;
            let wrapped = at.rem_euclid(cells[axis] as isize);
            let is_past_edge = wrapped != at && !periodic[axis];
            is_wall |= is_past_edge;
            // A wall goes with the cell that it touches.
            let nearest = if is_past_edge { at.clamp(0, cells[axis] as isize - 1) } else { at };
            outside += usize::from(!owned[axis].contains(&(nearest as usize)));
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
    }
}

/// The ranks along each axis.
fn random_ranks<const N: usize>(world: &Communicator, random: &mut Rng) -> [usize; N] {
    let mut ranks = [1; N];
    let mut left = world.size();
    for factor in 2..=world.size() {
        while left.is_multiple_of(factor) {
            ranks[random.usize(..N)] *= factor;
            left /= factor;
        }
    }
    ranks
}

/// Tests a grid whose axes have fewer than `most` cells beyond those that its ranks need.
fn random_grid<const N: usize>(
    world: &Communicator,
    home: &impl Home,
    random: &mut Rng,
    most: usize,
) {
    let ranks = random_ranks(world, random);
    let widths: [usize; N] = from_fn(|_| random.usize(..=3));
    let periodic = from_fn(|_| random.bool());
    let cells = from_fn(|axis| ranks[axis] * widths[axis].max(1) + random.usize(..most));
    let order = [Order::C, Order::Fortran][random.usize(..2)];
    let stencil = [Stencil::Star, Stencil::Box][random.usize(..2)];
    let grid =
        Grid::builder(cells).periodic(periodic).ranks(ranks).order(order).build(world).unwrap();
    let serial = Geometry { cells, widths, periodic, order, stencil }.serial(&grid);
    matches_serial(world, home, grid.halo(widths, stencil).unwrap(), &serial, random);
}

/// Tests a grid with given cuts, or one that is made from that. Some ranks have no cells, and the halo may be wider than a block
/// or an axis. A block has fewer than `most` cells beyond those that it needs.
fn random_related_grid<const N: usize>(
    world: &Communicator,
    home: &impl Home,
    random: &mut Rng,
    most: usize,
) {
    let ranks: [usize; N] = random_ranks(world, random);
    let widths: [usize; N] = from_fn(|_| random.usize(..=if N < 3 { 4 } else { 2 }));
    let periodic = from_fn(|_| random.bool());
    let order = [Order::C, Order::Fortran][random.usize(..2)];
    let stencil = [Stencil::Star, Stencil::Box][random.usize(..2)];
    let cuts: [Vec<usize>; N] = from_fn(|axis| {
        let mut count = |_| (widths[axis] + random.usize(..most)) * random.usize(..3).min(1);
        let mut counts = Vec::from_iter((0..ranks[axis]).map(&mut count));
        if counts.iter().all(|&count| count == 0) {
            counts[random.usize(..ranks[axis])] = 1;
        }
        counts
    });
    let mut builder = Grid::builder(from_fn(|axis| cuts[axis].iter().sum()));
    for (axis, counts) in cuts.iter().enumerate() {
        builder = builder.cuts(axis, counts);
    }
    let mut grid = builder.periodic(periodic).order(order).build(world).unwrap();
    for _ in 0..random.usize(..=2) {
        let related = match random.usize(..3) {
            0 => grid.staggered(from_fn(|_| random.bool())),
            1 if ranks.contains(&1) => grid.pencils(random.usize(..N)),
            _ => grid.coarsened(from_fn::<usize, N, _>(|_| random.usize(1..=4))),
        };
        grid = related.unwrap();
    }
    let serial = Geometry { cells: grid.cells(), widths, periodic, order, stencil }.serial(&grid);
    matches_serial(world, home, grid.halo(widths, stencil).unwrap(), &serial, random);
    other_types_match_serial(world, home, grid.halo(widths, stencil).unwrap(), &serial, random);
}

fn random_related_grids(world: &Communicator, home: &impl Home, rounds: usize) {
    let random = &mut Rng::with_seed(world.size() as u64);
    for _ in 0..rounds {
        random_related_grid::<1>(world, home, random, 4);
        random_related_grid::<2>(world, home, random, 20);
        random_related_grid::<2>(world, home, random, 2);
        random_related_grid::<3>(world, home, random, 3);
    }
    random_related_grid::<4>(world, home, random, 1);
}

#[test]
fn related_grids_on_threads_of_every_route() {
    for ranks in [1, 2, 4, 6] {
        on_host_routes(ranks, |world| random_related_grids(&world, &Host, 4));
    }
}

/// Payloads of several records and pieces, which begin in the middle of cells.
#[test]
fn long_ones_of_other_types() {
    on_host_routes(2, |world| {
        let random = &mut Rng::with_seed(1);
        let cells = [2, 2400];
        let grid = Grid::builder(cells).periodic([true; 2]).ranks([2, 1]).order(Order::Fortran);
        let grid = grid.build(&world).unwrap();
        let geometry = Geometry {
            cells,
            widths: [1; 2],
            periodic: [true; 2],
            order: Order::Fortran,
            stencil: Stencil::Box,
        };
        let halo = grid.halo(1, Stencil::Box).unwrap();
        other_types_match_serial(&world, &Host, halo, &geometry.serial(&grid), random);

        let ids = Vec::from_iter((0..14_000).map(|_| random.usize(..100)));
        let roles = |first: usize| {
            (first..first + 100)
                .map(Role::Owned)
                .chain(ids.iter().copied().map(Role::Ghost))
                .collect()
        };
        let serial = Serial { roles: vec![roles(0), roles(100)], total: 200 };
        other_types_match_serial(
            &world,
            &Host,
            Halo::indexed(&world, 100, &ids).unwrap(),
            &serial,
            random,
        );
    });
}

/// Tests a mesh in which some ranks own nothing, and some need nothing.
fn random_mesh(world: &Communicator, home: &impl Home, random: &mut Rng, most: usize) {
    let counts =
        Vec::from_iter((0..world.size()).map(|_| random.usize(..most) * random.usize(..3).min(1)));
    let total = counts.iter().sum();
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
    let mut roles = Vec::new();
    let mut first = 0;
    for (count, ids) in counts.iter().zip(&ghosts) {
        let owned = (first..first + count).map(Role::Owned);
        roles.push(owned.chain(ids.iter().copied().map(Role::Ghost)).collect());
        first += count;
    }
    let halo = Halo::indexed(world, counts[world.rank()], &ghosts[world.rank()]).unwrap();
    matches_serial(world, home, halo, &Serial { roles, total }, random);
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
        on_host_routes(ranks, |world| random_halos(&world, &Host, 6));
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
        halo.gather(&field, &mut whole, 0)?;
        Ok(whole)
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

/// Tests halos with more cells than a ring buffer holds, and than one transfer takes.
fn long_halos(world: &Communicator) {
    let random = &mut Rng::with_seed(4);
    for _ in 0..3 {
        random_grid::<3>(world, &Host, random, 130);
        random_mesh(world, &Host, random, 300_000);
    }
}

#[test]
fn long_ones() {
    on_host_routes(3, |world| long_halos(&world));
}

#[test]
fn mpi_on_processes() {
    Job::new(2).test(|| {
        for world in host_worlds() {
            random_halos(&world, &Host, 6);
            random_related_grids(&world, &Host, 2);
            long_halos(&world);
        }
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_across_two() {
    Job::new(4).hosts(&[0, 0, 1, 1]).test(|| random_halos(&allcomm::init().unwrap(), &Host, 3));
}

/// The tests that can also run on [lent ranks](crate::common::lend_ranks).
pub const PORTABLE: &[fn()] =
    &[long_ones, || on_host_routes(4, |world| random_halos(&world, &Host, 2))];

/// With tiny chunks, faces take several rounds.
fn on_gpus(settings: &[Setting], rounds: usize) {
    for setting in settings {
        for config in [Config::new(), Config::new().chunk_size(4096)] {
            setting.run(config, |world| {
                random_halos(&world, &world.device().unwrap(), rounds);
                random_related_grids(&world, &world.device().unwrap(), 1);
                rounds_as_the_host::<f32>(&world, Op::Sum, |value| 1.0 / value);
                rounds_as_the_host::<u8>(&world, Op::Max, |value| (value * 77.0 % 256.0) as u8);
            });
        }
    }
}

fn rounds_as_the_host<T: Element + PartialEq>(world: &Communicator, op: Op, convert: fn(f32) -> T) {
    let mut halo = Halo::indexed(world, 3, &[0, 2, 0, 1, 0, 2, 4 % world.size()]).unwrap();
    let mut field = Vec::from_iter((0..10).map(|at| convert((3 + at + 10 * world.rank()) as f32)));
    let mut on_gpu = DeviceArray::from_slice(&new_stream(world), &field).unwrap();
    halo.enqueue_accumulate(&mut on_gpu, op).unwrap();
    halo.accumulate(&mut field, op).unwrap();
    assert!(on_gpu.to_vec().unwrap() == field);
}

#[test]
fn mpi_on_a_simulated_gpu() {
    let alone = Setting { ranks: 1, ..PEER_ON_ONE_GPU };
    on_gpus(&[SIMULATED, &[alone]].concat(), 2);
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_on_every_route() {
    let is_not_peer_processes =
        |setting: &Setting| setting.has_threads() || setting.route != DeviceRoute::Peer;
    on_gpus(&Vec::from_iter(REAL.iter().copied().filter(is_not_peer_processes)), 1);
}
