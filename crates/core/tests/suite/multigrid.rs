//! A whole program on related grids: multigrid removes the divergence of a velocity that lies on the cells' faces.
//!
//! The first axis is periodic, and the pressure is zero on the walls of the second. The coarsest grid has one cell.

use std::ops::{Index, IndexMut, Range};

use allcomm::{Communicator, Grid, Halo, Op, Result, Stencil};

const SIDE: usize = 16;
const CYCLES: usize = 8;

/// The global indices of a cell, which may be a ghost.
type At = [isize; 2];

/// A rank's cells of one quantity, inside a border of one ghost.
#[derive(Clone)]
struct Field {
    owned: [Range<isize>; 2],
    values: Vec<f64>,
}

impl Field {
    fn new(grid: &Grid<2>, value_at: impl Fn(At) -> f64) -> Self {
        let owned = grid.owned().map(|cells| cells.start as isize..cells.end as isize);
        let mut field =
            Self { values: vec![0.0; (owned[0].len() + 2) * (owned[1].len() + 2)], owned };
        for at in field.cells() {
            field[at] = value_at(at);
        }
        field
    }

    fn cells(&self) -> impl Iterator<Item = At> + use<> {
        let [rows, columns] = self.owned.clone();
        rows.flat_map(move |row| columns.clone().map(move |column| [row, column]))
    }

    fn place(&self, [row, column]: At) -> usize {
        let [rows, columns] = &self.owned;
        (row - rows.start + 1) as usize * (columns.len() + 2)
            + (column - columns.start + 1) as usize
    }
}

impl Index<At> for Field {
    type Output = f64;

    fn index(&self, at: At) -> &f64 {
        &self.values[self.place(at)]
    }
}

impl IndexMut<At> for Field {
    fn index_mut(&mut self, at: At) -> &mut f64 {
        let place = self.place(at);
        &mut self.values[place]
    }
}

struct Level {
    grid: Grid<2>,
    halo: Halo<f64>,
}

impl Level {
    fn new(grid: Grid<2>) -> Result<Self> {
        Ok(Self { halo: grid.halo(1, Stencil::Box)?, grid })
    }

    /// Sets the walls of a `pressure`, and fills its other ghosts.
    fn fill_ghosts(&mut self, pressure: &mut Field) -> Result<()> {
        let last = self.grid.cells()[1] as isize - 1;
        for [row, column] in pressure.cells() {
            for (edge, wall) in [(0, -1), (last, last + 1)] {
                if column == edge {
                    pressure[[row, wall]] = -pressure[[row, column]];
                }
            }
        }
        self.halo.exchange(&mut pressure.values)
    }

    /// What the Laplacian of a `pressure` lacks of the `source`, for cells of unit size.
    fn residual(&mut self, pressure: &mut Field, source: &Field) -> Result<Field> {
        self.fill_ghosts(pressure)?;
        Ok(Field::new(&self.grid, |[x, y]| {
            let around = [[x - 1, y], [x + 1, y], [x, y - 1], [x, y + 1]].map(|at| pressure[at]);
            source[[x, y]] - (around.iter().sum::<f64>() - 4.0 * pressure[[x, y]])
        }))
    }

    fn smooth(&mut self, pressure: &mut Field, source: &Field) -> Result<()> {
        for _sweep in 0..2 {
            let residual = self.residual(pressure, source)?;
            *pressure = Field::new(&self.grid, |at| pressure[at] - 0.2 * residual[at]);
        }
        Ok(())
    }
}

fn v_cycle(levels: &mut [Level], pressure: &mut Field, source: &Field) -> Result<()> {
    let [level, coarser @ ..] = levels else { return Ok(()) };
    level.smooth(pressure, source)?;
    if let Some(coarse) = coarser.first() {
        let mut residual = level.residual(pressure, source)?;
        level.halo.exchange(&mut residual.values)?;
        let coarse_source = Field::new(&coarse.grid, |[x, y]| {
            (0..4).map(|child| residual[[2 * x + child / 2, 2 * y + child % 2]]).sum()
        });
        let mut correction = Field::new(&coarse.grid, |_| 0.0);
        v_cycle(coarser, &mut correction, &coarse_source)?;
        // A rank that has no coarse cell finds its fine cells' parents among its ghosts.
        coarser[0].fill_ghosts(&mut correction)?;
        *pressure = Field::new(&level.grid, |[x, y]| pressure[[x, y]] + correction[[x / 2, y / 2]]);
    }
    level.smooth(pressure, source)
}

fn divergence(
    centres: &Grid<2>,
    faces: &mut [Level; 2],
    velocity: &mut [Field; 2],
) -> Result<Field> {
    for (faces, component) in faces.iter_mut().zip(&mut *velocity) {
        faces.halo.exchange(&mut component.values)?;
    }
    let [u, v] = &*velocity;
    Ok(Field::new(centres, |[x, y]| u[[x + 1, y]] - u[[x, y]] + v[[x, y + 1]] - v[[x, y]]))
}

/// Returns the share of the largest divergence that is left, and on rank 0 the whole pressure.
fn project(world: &Communicator, ranks: [usize; 2]) -> Result<(f64, Vec<f64>)> {
    let centres = Grid::builder([SIDE; 2]).periodic([true, false]).ranks(ranks).build(world)?;
    let mut faces = [
        Level::new(centres.staggered([true, false])?)?,
        Level::new(centres.staggered([false, true])?)?,
    ];
    let mut levels = vec![Level::new(centres)?];
    for finer in 0..SIDE.ilog2() as usize {
        levels.push(Level::new(levels[finer].grid.coarsened(2)?)?);
    }

    let mut velocity = faces
        .each_ref()
        .map(|faces| Field::new(&faces.grid, |[x, y]| ((x * x + 3 * y) % 7 + y) as f64));
    let before = divergence(&levels[0].grid, &mut faces, &mut velocity)?;
    let mut pressure = Field::new(&levels[0].grid, |_| 0.0);
    for _cycle in 0..CYCLES {
        v_cycle(&mut levels, &mut pressure, &before)?;
    }
    levels[0].fill_ghosts(&mut pressure)?;
    for (component, [dx, dy]) in velocity.iter_mut().zip([[1, 0], [0, 1]]) {
        for [x, y] in component.cells() {
            component[[x, y]] -= pressure[[x, y]] - pressure[[x - dx, y - dy]];
        }
    }
    let after = divergence(&levels[0].grid, &mut faces, &mut velocity)?;

    let largest = |field: &Field| {
        let own = field.cells().map(|at| field[at].abs()).fold(0.0, f64::max);
        world.all_reduce_scalar(own, Op::Max)
    };
    let mut whole = vec![0.0; SIDE * SIDE];
    levels[0].halo.gather(&pressure.values, &mut whole, 0)?;
    Ok((largest(&after)? / largest(&before)?, whole))
}

#[test]
fn a_v_cycle_down_to_one_cell_gives_the_same_bits_on_any_ranks() {
    let run = |ranks: [usize; 2]| {
        let results = allcomm::run_threads(ranks[0] * ranks[1], |world| project(&world, ranks));
        results.unwrap().swap_remove(0)
    };
    let alone = run([1, 1]);
    assert!(alone.0 < 1e-4, "{} of the divergence is left", alone.0);
    for ranks in [[3, 2], [1, 5]] {
        assert!(run(ranks) == alone, "{ranks:?}");
    }
}
