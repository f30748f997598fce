//! Checkpoints: the bytes that `write` stores, and that any number of ranks reads them back.

mod failures;
mod stored;

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use allcomm::{Communicator, Config, DeviceArray, Grid, Halo, Order, Stencil, Storable};
use allcomm_launch::TempFolder;

use crate::common::gpus::{PEER_ON_ONE_GPU, Setting, new_stream};
use crate::common::{host_routes, on_threads};

/// The length of every header that these tests write.
const HEADER: usize = 128;

/// One rank's part of a grid of three axes, whose fields have a ghost on each side of the last two.
struct Part<T: Storable> {
    halo: Halo<T>,
    /// For each cell of a field, its place in the whole grid in C order, unless it is a ghost.
    places: Vec<Option<usize>>,
}

impl<T: Storable + Debug + PartialEq> Part<T> {
    fn new(world: &Communicator, cells: [usize; 3], order: Order) -> Self {
        let widths = [0, 1, 1];
        let grid = Grid::builder(cells).order(order).build(world).unwrap();
        let halo = grid.halo(widths, Stencil::Box).unwrap();
        let owned = grid.owned();
        let shape = halo.layout().shape();
        let fastest_first = if order == Order::C { [2, 1, 0] } else { [0, 1, 2] };
        let place_of = |mut at: usize| {
            let mut cell = [0; 3];
            for axis in fastest_first {
                let index = (at % shape[axis]).checked_sub(widths[axis])?;
                cell[axis] = owned[axis].clone().nth(index)?;
                at /= shape[axis];
            }
            Some((cell[0] * cells[1] + cell[1]) * cells[2] + cell[2])
        };
        let places = (0..halo.layout().len()).map(place_of).collect();
        Self { halo, places }
    }

    /// A field in which each owned cell has the `value` of its place.
    fn field(&self, value: fn(usize) -> T, ghost: T) -> Vec<T> {
        self.places.iter().map(|place| place.map_or(ghost, value)).collect()
    }

    /// Asserts that reading `path` gives each owned cell its `value`, and leaves the ghosts alone.
    #[track_caller]
    fn assert_reads(&self, path: &Path, value: fn(usize) -> T, ghost: T) {
        let mut field = vec![ghost; self.places.len()];
        self.halo.read(path, &mut field).unwrap();
        assert!(field == self.field(value, ghost), "{path:?}");
    }
}

/// The names in a `folder`, in order.
fn names_in(folder: &Path) -> Vec<String> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names = Vec::from_iter(fs::read_dir(folder).unwrap().map(name));
    names.sort();
    names
}

fn number(place: usize) -> f64 {
    place as f64
}

#[test]
fn a_random_grid_is_stored_in_global_order_and_read_on_other_ranks() {
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("field.npy");
    let mut random = fastrand::Rng::with_seed(28);
    for config in host_routes().into_iter().cycle().take(9) {
        let cells = [(); 3].map(|()| random.usize(5..9));
        let [written, read] =
            [(); 2].map(|()| if random.bool() { Order::C } else { Order::Fortran });
        on_threads(random.usize(1..=4), config.clone(), |world| {
            let part = Part::new(&world, cells, written);
            part.halo.write(&path, &part.field(number, -1.0)).unwrap();
        });
        let [planes, rows, columns] = cells;
        let in_file = |at: usize| match written {
            Order::C => at,
            Order::Fortran => {
                (at % planes * rows + at / planes % rows) * columns + at / (planes * rows)
            }
        };
        let expected =
            (0..planes * rows * columns).flat_map(|at| number(in_file(at)).to_ne_bytes());
        assert_eq!(fs::read(&path).unwrap()[HEADER..], Vec::from_iter(expected));
        on_threads(random.usize(1..=4), config, |world| {
            Part::new(&world, cells, read).assert_reads(&path, number, -2.0);
        });
        assert_eq!(names_in(folder.path()), ["field.npy"]);
    }
}

/// Large cells make a file of several rounds out of few. On 2 ranks this one has 3 slabs, so the last round leaves a rank idle.
#[test]
fn a_file_of_several_rounds_is_whole() {
    type Cell = [u8; 4096];
    fn cell(place: usize) -> Cell {
        let mut cell = [0; _];
        cell[..8].copy_from_slice(&place.to_le_bytes());
        cell
    }
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("field.npy");
    let cells = [3, 40, 35];
    on_threads(2, Config::new(), |world| {
        let part = Part::new(&world, cells, Order::C);
        part.halo.write(&path, &part.field(cell, [9; _])).unwrap();
        Part::new(&world, cells, Order::Fortran).assert_reads(&path, cell, [7; _]);
    });
    let bytes = fs::read(&path).unwrap();
    assert_eq!(bytes.len(), HEADER + 3 * 40 * 35 * size_of::<Cell>());
    for (place, stored) in bytes[HEADER..].chunks(size_of::<Cell>()).enumerate() {
        assert!(stored == cell(place), "cell {place}");
    }
}

/// A matrix of three columns in Fortran order is also a list of vectors. This one is two slabs long.
#[test]
fn each_slab_finds_its_vectors_in_a_file_in_fortran_order() {
    const OWNED: usize = 30_000;
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("field.npy");
    on_threads(2, Config::new(), |world| {
        let rows = world.rank() * OWNED..(world.rank() + 1) * OWNED;
        let grid = Grid::builder([2 * OWNED, 3]).ranks([2, 1]).order(Order::Fortran);
        let matrix = grid.build(&world).unwrap().halo(0, Stencil::Star).unwrap();
        let columns = (0..3).flat_map(|column| rows.clone().map(move |row| 3 * row + column));
        matrix.write(&path, &Vec::from_iter(columns)).unwrap();

        let mut vectors = vec![[0usize; 3]; OWNED];
        Halo::<[usize; 3]>::indexed(&world, OWNED, &[]).unwrap().read(&path, &mut vectors).unwrap();
        assert!(vectors.into_flattened().into_iter().eq(3 * rows.start..3 * rows.end));
    });
}

#[test]
fn a_mesh_is_read_back_on_ranks_that_own_other_cells_or_none() {
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("field.npy");
    on_threads(3, Config::new(), |world| {
        let mesh = |counts: [usize; 3], ghost: f64| {
            let first: usize = counts[..world.rank()].iter().sum();
            let halo = Halo::indexed(&world, counts[world.rank()], &[0]).unwrap();
            let owned = (first..first + counts[world.rank()]).map(number);
            (halo, Vec::from_iter(owned.chain([ghost])))
        };
        let (halo, field) = mesh([0, 7, 3], -1.0);
        halo.write(&path, &field).unwrap();
        let (halo, expected) = mesh([6, 0, 4], -2.0);
        let mut field = vec![-2.0; expected.len()];
        halo.read(&path, &mut field).unwrap();
        assert_eq!(field, expected);

        let nothing = Halo::<f64>::indexed(&world, 0, &[]).unwrap();
        nothing.write(&path, &[0.0; 0]).unwrap();
        nothing.read(&path, &mut [0.0; 0]).unwrap();
        assert_eq!(fs::read(&path).unwrap().len(), HEADER);
    });
}

/// Rank 1 keeps its field on the host.
fn on_gpus(setting: Setting) {
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("field.npy");
    setting.run(Config::new(), |world| {
        let part = Part::new(&world, [4, 6, 5], Order::C);
        let field = part.field(number, -1.0);
        if world.rank() == 1 {
            part.halo.write(&path, &field).unwrap();
            part.assert_reads(&path, number, -2.0);
        } else {
            let mut on_gpu = DeviceArray::from_slice(&new_stream(&world), &field).unwrap();
            part.halo.write(&path, &on_gpu).unwrap();
            on_gpu.copy_from_slice(&vec![-2.0; field.len()]).unwrap();
            part.halo.read(&path, &mut on_gpu).unwrap();
            assert_eq!(on_gpu.to_vec().unwrap(), part.field(number, -2.0));
        }
    });
}

#[test]
fn fields_on_a_simulated_gpu_are_written_and_read() {
    on_gpus(PEER_ON_ONE_GPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_fields_are_written_and_read() {
    on_gpus(PEER_ON_ONE_GPU.real());
}
