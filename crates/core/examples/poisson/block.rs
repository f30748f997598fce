//! One rank's share of the grid, and where its points lie in a field.

use std::array::from_fn;
use std::ops::Range;

/// A box of points, cut from a cubic grid.
///
/// A *field* holds a value for each point of the box, in C order, inside a border that is one point
/// thick. The border is zero where it is the cube's boundary, so the stencil needs no branches.
/// Elsewhere it holds *ghosts*: copies of a neighbour's nearest points.
#[derive(Clone, Copy)]
pub struct Block {
    /// The number of interior points along each axis of the whole grid.
    grid_size: usize,
    /// The coordinates of the block's first point in the whole grid.
    first: [usize; 3],
    /// The shape of a field, with its border.
    pub shape: [usize; 3],
}

/// One point of a block.
pub struct Point {
    /// Where the point's value lies in a field.
    pub index: usize,
    /// Where the point lies in the unit cube.
    pub position: [f64; 3],
}

/// The points of a block that touch one of its neighbours. They form rows of equal length.
pub struct Face {
    /// Where the first point lies in a field, and the ghost next to it.
    pub first_point: usize,
    pub first_ghost: usize,
    pub rows: Axis,
    pub points_in_row: Axis,
}

/// One direction in a field.
#[derive(Clone, Copy)]
pub struct Axis {
    /// The number of the block's points along it.
    pub len: usize,
    /// The difference between the indices of two neighbouring points.
    pub stride: usize,
}

impl Block {
    pub fn new(grid_size: usize, owned: [Range<usize>; 3]) -> Self {
        Self {
            grid_size,
            first: from_fn(|axis| owned[axis].start),
            shape: owned.map(|points| points.len() + 2),
        }
    }

    /// The distance between two neighbouring points, which formulas call h.
    pub fn spacing(self) -> f64 {
        1.0 / (self.grid_size + 1) as f64
    }

    pub fn row_len(self) -> usize {
        self.shape[2]
    }

    pub fn plane_len(self) -> usize {
        self.shape[1] * self.shape[2]
    }

    pub fn field_len(self) -> usize {
        self.shape[0] * self.plane_len()
    }

    /// The indices from the block's first point to its last. The range includes the pieces of the
    /// border that lie between them, so that a pass over a field is one long loop.
    pub fn span(self) -> Range<usize> {
        let first = self.plane_len() + self.row_len() + 1;
        first..self.field_len() - first
    }

    /// The faces beyond which there are ghosts, and not the cube's boundary.
    pub fn inner_faces(self) -> Vec<Face> {
        let strides = [self.plane_len(), self.row_len(), 1];
        let axes: [Axis; 3] =
            from_fn(|axis| Axis { len: self.shape[axis] - 2, stride: strides[axis] });
        let mut faces = Vec::new();
        for (normal, [slow, fast]) in [(0, [1, 2]), (1, [0, 2]), (2, [0, 1])] {
            let Axis { len, stride } = axes[normal];
            let face = |first_point, first_ghost| Face {
                first_point,
                first_ghost,
                rows: axes[slow],
                points_in_row: axes[fast],
            };
            let lowest = self.span().start;
            let highest = lowest + (len - 1) * stride;
            if self.first[normal] > 0 {
                faces.push(face(lowest, lowest - stride));
            }
            if self.first[normal] + len < self.grid_size {
                faces.push(face(highest, highest + stride));
            }
        }
        faces
    }

    /// The block's points, in C order.
    pub fn points(self) -> impl Iterator<Item = Point> {
        self.span().filter_map(move |index| self.point_at(index))
    }

    /// The point at an `index` of a field, or `None` in the border.
    fn point_at(self, index: usize) -> Option<Point> {
        let plane = index / self.plane_len();
        let row = index % self.plane_len() / self.row_len();
        let column = index % self.row_len();
        let local = [plane, row, column];
        if (0..3).any(|axis| local[axis] == 0 || local[axis] == self.shape[axis] - 1) {
            return None;
        }
        // A position comes from the point's place in the whole grid, so it has the same bits
        // however the grid is split.
        let position = from_fn(|axis| (self.first[axis] + local[axis]) as f64 * self.spacing());
        Some(Point { index, position })
    }
}
