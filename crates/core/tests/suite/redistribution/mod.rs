//! Redistributions over seeded random blocks, against a serial array.

mod refusals;

use std::array::from_fn;
use std::ops::Range;

use allcomm::{
    Block, BufferMut, Communicator, Config, DeviceArray, Grid, Order, Owned, Plain, Redistribution,
    SharedArray, Stencil,
};
use fastrand::Rng;

use crate::common::gpus::{REAL, SIMULATED, Setting, new_stream};
use crate::common::{host_routes, on_host_routes, on_processes, on_threads};

/// The type of a test's cells.
trait Value: Plain + PartialEq {
    fn of(number: usize) -> Self;
}

impl Value for u8 {
    fn of(number: usize) -> Self {
        (number % 251) as u8
    }
}

impl Value for bool {
    fn of(number: usize) -> Self {
        number.is_multiple_of(3)
    }
}

impl Value for f32 {
    fn of(number: usize) -> Self {
        number as f32
    }
}

impl<const WORDS: usize> Value for [u64; WORDS] {
    fn of(number: usize) -> Self {
        from_fn(|word| (number * WORDS + word) as u64)
    }
}

/// A block, as the serial reference knows it.
#[derive(Clone)]
struct Side<const N: usize> {
    cells: [Range<usize>; N],
    order: [usize; N],
    ghosts: [usize; N],
    padding: [usize; N],
}

impl<const N: usize> Side<N> {
    fn random(random: &mut Rng, cells: [Range<usize>; N]) -> Self {
        let mut order = from_fn(|axis| axis);
        if random.bool() {
            random.shuffle(&mut order);
        }
        let most = random.usize(..3);
        let ghosts = from_fn(|_| random.usize(..=most));
        Self { cells, order, ghosts, padding: from_fn(|_| random.usize(..=most)) }
    }

    fn block(&self) -> Block<N> {
        Block::new(self.cells.clone()).order(self.order).ghosts(self.ghosts).padding(self.padding)
    }

    /// The global cell at each place of the array, or `None` for a ghost or padding.
    fn places(&self) -> Vec<Option<[usize; N]>> {
        let extent =
            |axis: usize| self.cells[axis].len() + 2 * self.ghosts[axis] + self.padding[axis];
        let cell_at = |mut place: usize| {
            let mut cell = [0; N];
            for &axis in self.order.iter().rev() {
                cell[axis] = (self.cells[axis].start + place % extent(axis))
                    .checked_sub(self.ghosts[axis])?;
                place /= extent(axis);
            }
            self.contains(cell).then_some(cell)
        };
        (0..(0..N).map(extent).product()).map(cell_at).collect()
    }

    fn contains(&self, cell: [usize; N]) -> bool {
        (0..N).all(|axis| self.cells[axis].contains(&cell[axis]))
    }

    /// An array that has the values of a `field` in the cells that are `set`, and `blank` elsewhere.
    fn array<T: Value>(
        &self,
        field: usize,
        blank: usize,
        set: impl Fn([usize; N]) -> bool,
    ) -> Vec<T> {
        let number =
            |cell: [usize; N]| cell.iter().fold(field + 1, |number, index| 53 * number + index);
        let value = |place: Option<[usize; N]>| {
            T::of(place.filter(|&cell| set(cell)).map_or(blank, number))
        };
        self.places().into_iter().map(value).collect()
    }
}

/// Cuts `cells` at random into so many `parts`, some of which may be empty.
fn cut<const N: usize>(
    random: &mut Rng,
    cells: [Range<usize>; N],
    parts: usize,
) -> Vec<[Range<usize>; N]> {
    let mut all = vec![cells];
    while all.len() < parts {
        let index = random.usize(..all.len());
        let axis = random.usize(..N);
        let Range { start, end } = all[index][axis];
        let middle = random.usize(start..=end);
        let mut later = all[index].clone();
        later[axis] = middle..end;
        all[index][axis] = start..middle;
        all.push(later);
    }
    random.shuffle(&mut all);
    all
}

fn part_of(random: &mut Rng, range: &Range<usize>) -> Range<usize> {
    let start = random.usize(range.start..=range.start + range.len() / 3);
    start..random.usize(start..=range.end)
}

/// One rank's side of a random redistribution.
struct Case<const N: usize> {
    have: Side<N>,
    want: Side<N>,
    /// The blocks that all ranks want, if no two have a cell in common.
    wants: Option<Vec<Side<N>>>,
}

impl<const N: usize> Case<N> {
    /// All ranks pass a generator in the same state. The global array has up to about so many `cells`.
    fn random(random: &mut Rng, world: &Communicator, cells: usize) -> Self {
        let edge = (cells as f64).powf(1.0 / N as f64) as usize;
        let global: [Range<usize>; N] = from_fn(|_| 5..5 + random.usize(edge / 2..=edge));
        let sides = |random: &mut Rng, all: Vec<[Range<usize>; N]>| {
            Vec::from_iter(all.into_iter().map(|cells| Side::random(random, cells)))
        };
        let haves = cut(random, global.clone(), world.size());
        let haves = sides(random, haves);
        let kind = random.usize(..4);
        let may_overlap = kind == 0;
        let any_part = |random: &mut Rng| from_fn(|axis| part_of(random, &global[axis]));
        let wants = if may_overlap {
            (0..world.size()).map(|_| any_part(random)).collect()
        } else {
            let wanted = if kind == 1 { any_part(random) } else { global.clone() };
            cut(random, wanted, world.size())
        };
        let wants = sides(random, wants);
        let rank = world.rank();
        Self {
            have: haves[rank].clone(),
            want: wants[rank].clone(),
            wants: (!may_overlap).then_some(wants),
        }
    }

    /// Has `redistribute` move some fields forward, and if it can backward, and checks every place of its results. It gets the plan,
    /// the direction, the sources and the destinations.
    fn check<T: Value>(
        &self,
        world: &Communicator,
        fields: usize,
        mut redistribute: impl Mover<T>,
    ) {
        let mut plan =
            Redistribution::<T>::new(world, self.have.block(), self.want.block()).unwrap();
        let arrays = |side: &Side<N>, blank: usize, set: &dyn Fn([usize; N]) -> bool| {
            Vec::from_iter((0..fields).map(|field| side.array::<T>(field, blank, set)))
        };
        let wanted = redistribute(
            &mut plan,
            Way::Forward,
            arrays(&self.have, 1, &|_| true),
            arrays(&self.want, 2, &|_| false),
        );
        assert!(wanted == arrays(&self.want, 2, &|_| true), "{plan:?}");
        let Some(wants) = &self.wants else { return };
        let had = redistribute(&mut plan, Way::Backward, wanted, arrays(&self.have, 3, &|_| false));
        let is_wanted = |cell| wants.iter().any(|want| want.contains(cell));
        assert!(had == arrays(&self.have, 3, &is_wanted), "{plan:?} backward");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Forward,
    Backward,
}

/// It runs a plan one way on some sources and destinations, and returns those.
trait Mover<T: Plain>:
    FnMut(&mut Redistribution<T>, Way, Vec<Vec<T>>, Vec<Vec<T>>) -> Vec<Vec<T>>
{
}

impl<T: Plain, F: FnMut(&mut Redistribution<T>, Way, Vec<Vec<T>>, Vec<Vec<T>>) -> Vec<Vec<T>>>
    Mover<T> for F
{
}

/// Blocks in the call if `rank_and_turn` is even, and else starts it.
fn block_or_start<T: Plain, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
    plan: &mut Redistribution<T>,
    way: Way,
    rank_and_turn: usize,
    sources: Vec<S>,
    mut destinations: Vec<D>,
) -> Vec<D> {
    match (way, rank_and_turn % 2) {
        (Way::Forward, 0) => plan.forward_many(&sources, &mut destinations).unwrap(),
        (Way::Backward, 0) => plan.backward_many(&sources, &mut destinations).unwrap(),
        (Way::Forward, _) => {
            (_, destinations) = plan.start_forward_many(sources, destinations).wait().unwrap();
        }
        (Way::Backward, _) => {
            (_, destinations) = plan.start_backward_many(sources, destinations).wait().unwrap();
        }
    }
    destinations
}

/// Where a test keeps its arrays.
#[derive(Clone, Copy)]
enum Memory {
    Host,
    /// Some ranks' sources are shared arrays.
    Shared,
    Device(Setting),
}

fn check_case<T: Value, const N: usize>(
    world: &Communicator,
    random: &mut Rng,
    cells: usize,
    memory: Memory,
) {
    let case = Case::<N>::random(random, world, cells);
    let fields = [1, 1, 2, 5][random.usize(..4)];
    let turn = world.rank() + random.usize(..12);
    let is_graph = random.bool();
    case.check::<T>(
        world,
        fields,
        |plan: &mut Redistribution<T>, way, sources: Vec<Vec<T>>, destinations| match memory {
            Memory::Host => block_or_start(plan, way, turn, sources, destinations),
            Memory::Shared => {
                let share = |values: &Vec<T>| {
                    let mut shared: SharedArray<T> = world.shared_array(values.len()).unwrap();
                    shared.copy_from_slice(values);
                    shared
                };
                let shared = Vec::from_iter(sources.iter().map(share));
                if turn.is_multiple_of(5) {
                    block_or_start(plan, way, turn, sources, destinations)
                } else {
                    block_or_start(plan, way, turn, shared, destinations)
                }
            }
            Memory::Device(setting) => {
                let stream = new_stream(world);
                let upload = |arrays: Vec<Vec<T>>| {
                    Vec::from_iter(
                        arrays
                            .iter()
                            .map(|values| DeviceArray::from_slice(&stream, values).unwrap()),
                    )
                };
                let sources = upload(sources);
                let mut destinations = upload(destinations);
                let mut enqueue = || match way {
                    Way::Forward => plan.enqueue_forward_many(&sources, &mut destinations),
                    Way::Backward => plan.enqueue_backward_many(&sources, &mut destinations),
                };
                if is_graph && setting.captures() {
                    let graph = world.capture(&stream, enqueue).unwrap();
                    graph.launch().unwrap();
                    graph.launch().unwrap();
                } else if turn.is_multiple_of(3) && is_graph {
                    enqueue().unwrap();
                } else {
                    destinations = block_or_start(plan, way, turn, sources, destinations);
                }
                world.synchronize().unwrap();
                destinations.iter().map(|array| array.to_vec().unwrap()).collect()
            }
        },
    );
}

/// Checks so many `rounds` of cases, each with every number of axes and sizes of cells from 1 byte to 200.
fn check_cases(world: &Communicator, rounds: u64, cells: usize, memory: Memory) {
    for round in 0..rounds {
        let random = &mut Rng::with_seed(round);
        check_case::<u8, 2>(world, random, cells, memory);
        check_case::<f32, 4>(world, random, cells, memory);
        check_case::<[u64; 2], 3>(world, random, cells, memory);
        check_case::<[u64; 1], 2>(world, random, cells, memory);
        check_case::<[u64; 25], 1>(world, random, cells / 10, memory);
        check_case::<bool, 3>(world, random, cells, memory);
    }
}

#[test]
fn random_blocks_arrive_on_every_host_route() {
    for ranks in [1, 3, 5] {
        for config in host_routes() {
            on_threads(ranks, config.clone(), |world| check_cases(&world, 3, 20_000, Memory::Host));
            on_threads(ranks, config.chunk_size(512), |world| {
                check_cases(&world, 3, 500, Memory::Host);
            });
        }
    }
}

#[test]
fn mpi_random_blocks_arrive_between_processes_in_tiles_and_from_shared_arrays() {
    on_processes(3, |world| {
        check_cases(&world, 3, 100_000, Memory::Host);
        check_cases(&world, 3, 30_000, Memory::Shared);
    });
}

#[test]
fn mpi_tiny_tiles_split_runs_and_cells() {
    allcomm_launch::Job::new(2).test(|| {
        let world = allcomm::init_with(Config::new().chunk_size(256)).unwrap();
        check_cases(&world, 6, 600, Memory::Host);
    });
}

#[test]
fn mpi_long_pieces_for_few_ranks_arrive_in_compartments() {
    const RANKS: usize = 13;
    const CELLS: usize = 3000;
    allcomm_launch::Job::new(RANKS).test(|| {
        let world = allcomm::init_with(Config::new().chunk_size(16 << 10)).unwrap();
        // Each block has two halves, which go to different ranks.
        let own = CELLS * world.rank()..CELLS * (world.rank() + 1);
        let first = CELLS * ((world.rank() + 3) % RANKS) + CELLS / 2;
        let wanted = first..(first + CELLS).min(CELLS * RANKS);
        let have = Block::new([own.clone()]);
        let mut plan = Redistribution::new(&world, have, Block::new([wanted.clone()])).unwrap();
        let fields = |cells: &Range<usize>| {
            [1, 7].map(|factor| Vec::from_iter(cells.clone().map(|cell| cell * factor)))
        };
        let sources = fields(&own);
        let mut moved = [vec![0; wanted.len()], vec![0; wanted.len()]];
        plan.forward_many(&sources, &mut moved).unwrap();
        assert!(moved == fields(&wanted));

        // Some ranks lend their source, while the others pack.
        let mut shared = world.shared_array::<usize>(CELLS).unwrap();
        shared.copy_from_slice(&sources[1]);
        let source: &[usize] = if world.rank().is_multiple_of(2) { &shared } else { &sources[1] };
        plan.forward(source, &mut moved[0]).unwrap();
        assert!(moved[0] == moved[1]);
    });
}

/// Each rank has more peers than get short messages of their own.
#[test]
fn short_pieces_for_many_ranks_arrive() {
    const RANKS: usize = 12;
    on_host_routes(RANKS, |world| {
        let own = world.rank()..world.rank() + 1;
        let row = Block::new([own.clone(), 0..RANKS]);
        let mut plan = Redistribution::new(&world, row, Block::new([0..RANKS, own])).unwrap();
        let value = |row: usize, column: usize| RANKS * row + column;
        let mut column = [0; RANKS];
        plan.forward(&from_fn::<_, RANKS, _>(|at| value(world.rank(), at)), &mut column).unwrap();
        assert_eq!(column, from_fn(|at| value(at, world.rank())));
    });
}

fn on_gpus(settings: &[Setting], rounds: u64, cells: usize) {
    for &setting in settings {
        setting.run(Config::new(), |world| {
            check_cases(&world, rounds, cells, Memory::Device(setting));
        });
    }
}

#[test]
fn mpi_random_blocks_arrive_on_every_device_route() {
    on_gpus(SIMULATED, 2, 1500);
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_random_blocks_arrive_on_every_device_route() {
    on_gpus(REAL, 3, 200_000);
}

#[test]
fn the_scratch_memory_goes_with_the_last_plan() {
    const CELLS: usize = 2 << 20;
    on_host_routes(2, |world| {
        let half = |rank: usize| Block::new([rank..rank + 1, 0..CELLS]);
        let have = half(world.rank());
        let mut plan = Redistribution::new(&world, have, half(1 - world.rank())).unwrap();
        plan.forward(&vec![1.0; CELLS], &mut vec![0.0; CELLS]).unwrap();
        drop(plan);
        assert!(world.stats().scratch_bytes() < CELLS * size_of::<f64>());
    });
}

#[test]
fn a_grids_block_moves_a_halos_field_to_another_grid() {
    on_host_routes(4, |world| {
        let rows = Grid::builder([9, 10]).ranks([4, 1]).build(&world).unwrap();
        let columns =
            Grid::builder([9, 10]).ranks([1, 4]).order(Order::Fortran).build(&world).unwrap();
        let halo = rows.halo::<usize>(2, Stencil::Box).unwrap();
        let mut plan =
            Redistribution::new(&world, rows.block().ghosts(2), columns.block()).unwrap();
        assert_eq!(plan.have_layout(), halo.layout());
        let mut field = vec![0; halo.layout().len()];
        halo.scatter(&Vec::from_iter(0..90), &mut field, 0).unwrap();
        let mut moved = vec![0; plan.want_layout().len()];
        plan.forward(&field, &mut moved).unwrap();
        let [_, own_columns] = columns.owned();
        assert!(
            moved
                .into_iter()
                .eq(own_columns.flat_map(|column| (0..9).map(move |row| 10 * row + column)))
        );
    });
}
