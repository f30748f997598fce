//! An old name, until the code for GPUs has moved.

pub(crate) use super::fields::HostFields as Fields;

use super::edge::{ByKind, CellKind};
use super::header::ExchangeHeader;

impl ExchangeHeader {
    pub fn kinds(self) -> [usize; 2] {
        [self.sent(), self.received()].map(|kind| usize::from(kind == CellKind::Ghosts))
    }
}

impl<T> std::ops::Index<usize> for ByKind<T> {
    type Output = T;

    fn index(&self, kind: usize) -> &T {
        if kind == 0 { &self.owned } else { &self.ghosts }
    }
}

impl<'a, T> IntoIterator for &'a ByKind<T> {
    type Item = &'a T;
    type IntoIter = std::array::IntoIter<&'a T, 2>;

    fn into_iter(self) -> Self::IntoIter {
        [&self.owned, &self.ghosts].into_iter()
    }
}
