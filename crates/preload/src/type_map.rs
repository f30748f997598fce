//! Where the data of some elements are, as MPI's *type map* says.
//!
//! A *run* is a range of bytes with no gap. A map holds its runs in the order that MPI sends them, and
//! folds those of one length at equal distances into rows, which a GPU copies at once.

use allcomm_device::driver::Rows;

/// Rows, and where the first of them starts.
#[derive(Clone, Copy)]
pub struct RowsAt {
    pub at: isize,
    pub rows: Rows,
}

impl RowsAt {
    /// Makes a single run of so many `bytes`.
    pub fn run(at: isize, bytes: usize) -> Self {
        Self { at, rows: Rows { bytes, stride: 0, count: 1 } }
    }

    /// Returns where row number `row` starts, or would start.
    pub fn start_of(self, row: usize) -> isize {
        self.at + row as isize * self.rows.stride
    }

    /// Returns where each of its runs starts.
    pub fn starts(self) -> impl Iterator<Item = isize> {
        (0..self.rows.count).map(move |row| self.start_of(row))
    }

    /// Returns the same rows, `offset` bytes further on.
    pub fn shifted(self, offset: isize) -> Self {
        Self { at: self.at + offset, ..self }
    }

    fn is_empty(self) -> bool {
        self.rows.count == 0 || self.rows.bytes == 0
    }

    /// Takes in the run that follows it, if the two can be described as one. Returns whether they can.
    fn absorb(&mut self, at: isize, bytes: usize) -> bool {
        let is_one_run = self.rows.count == 1;
        let is_as_long = self.rows.bytes == bytes;
        if is_one_run && self.at + self.rows.bytes as isize == at {
            self.rows.bytes += bytes;
        } else if is_one_run && is_as_long {
            self.rows.stride = at - self.at;
            self.rows.count = 2;
        } else if is_as_long && self.start_of(self.rows.count) == at {
            self.rows.count += 1;
        } else {
            return false;
        }
        true
    }
}

/// The runs of some elements, at offsets from their address.
#[derive(Default)]
pub struct TypeMap {
    pieces: Vec<RowsAt>,
}

impl TypeMap {
    /// Returns the offset of its data, if those are one run.
    pub fn as_run(&self) -> Option<isize> {
        match self.pieces[..] {
            [only] if only.rows.count == 1 => Some(only.at),
            _ => None,
        }
    }

    /// Returns the rows that hold the first so many `bytes`.
    pub fn first(&self, mut bytes: usize) -> impl Iterator<Item = RowsAt> {
        let cut = move |&piece: &RowsAt| {
            let rows = piece.rows;
            let count = rows.count.min(bytes / rows.bytes);
            let rest = if count < rows.count { bytes % rows.bytes } else { 0 };
            bytes -= count * rows.bytes + rest;
            let whole_rows = RowsAt { rows: Rows { count, ..rows }, ..piece };
            [whole_rows, RowsAt::run(piece.start_of(count), rest)]
        };
        self.pieces.iter().flat_map(cut).filter(|piece| !piece.is_empty())
    }

    /// Appends the runs of `piece`.
    pub fn push(&mut self, mut piece: RowsAt) {
        let Rows { bytes, stride, count } = piece.rows;
        if stride == bytes as isize {
            piece = RowsAt::run(piece.at, bytes * count);
        }
        if piece.is_empty() {
            return;
        }
        if piece.rows.count == 1
            && let Some(last) = self.pieces.last_mut()
            && last.absorb(piece.at, piece.rows.bytes)
        {
            return;
        }
        self.pieces.push(piece);
    }

    /// Appends `count` copies of `item`, from `at` on and `stride` apart.
    pub fn repeat(&mut self, item: &Self, at: isize, count: isize, stride: isize) {
        if let [only] = item.pieces[..] {
            let mut all = only.shifted(at);
            if only.rows.count == 1 {
                all.rows.stride = stride;
                all.rows.count = count as usize;
                return self.push(all);
            }
            // Each copy goes on where the rows of the one before it end.
            if only.rows.stride * only.rows.count as isize == stride {
                all.rows.count *= count as usize;
                return self.push(all);
            }
        }
        for copy in 0..count {
            for piece in &item.pieces {
                self.push(piece.shifted(at + copy * stride));
            }
        }
    }
}
