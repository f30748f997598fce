//! How an array is read as items, and the checks of a call's two arrays.

use allcomm_types::{Datatype, Error, Layout, Order, Result};

use crate::model::buffer::{Place, Raw, extents_overlap};

/// An array as items, which lie along its first axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Items<'a> {
    pub count: usize,
    /// The shape of one item. It is empty if that is one element.
    pub shape: &'a [usize],
}

impl<'a> Items<'a> {
    /// Reads an array that a migration can use. Errors call it by `name`.
    pub fn of(name: &str, raw: &Raw<'a>) -> Result<Self> {
        match raw.place {
            Place::Host | Place::Strided => {}
            Place::Device { .. } => {
                return Err(Error::invalid(format!(
                    "the {name} is on a GPU, and a migration takes host arrays; pass a copy on the host"
                )));
            }
            Place::Unusable(_) => return Err(raw.place.unusable()),
        }
        if raw.order == Order::Fortran && raw.order_matters() {
            return Err(Error::invalid(format!(
                "the {name} is in Fortran order; pass it in C order, with the items along its first axis"
            )));
        }
        Ok(match raw.shape {
            [] => Self { count: raw.len, shape: &[] },
            [count, shape @ ..] => Self { count: *count, shape },
        })
    }

    /// Reads a source, which must have that `count` of items.
    pub fn of_source(src: &Raw<'a>, count: usize) -> Result<Self> {
        let items = Self::of("source", src)?;
        if items.count != count {
            let message = format!("the source has {} items, and the plan {count}", items.count);
            return Err(Error::invalid(message));
        }
        Ok(items)
    }

    /// The layout of an array of them.
    pub fn layout(self) -> Layout {
        if self.shape.is_empty() {
            return self.count.into();
        }
        Layout::new([&[self.count], self.shape].concat(), Order::C)
    }

    /// The bytes of one.
    pub fn size(self, element: Datatype) -> Result<usize> {
        Layout::from(self.shape).bytes(element)
    }

    /// Fails unless the destination `dst` holds just these items.
    pub fn expect_in(self, dst: &Raw) -> Result<()> {
        let found = Items::of("destination", dst)?;
        if found.count != self.count || found.shape != self.shape {
            return Err(Error::invalid(format!(
                "the destination has the shape {:?}, but needs {:?}",
                found.layout().shape(),
                self.layout().shape()
            )));
        }
        Ok(())
    }
}

/// Fails unless two arrays that have been through packing are contiguous, and apart.
pub(super) fn expect_apart(element: Datatype, src: &Raw, dst: &Raw) -> Result<()> {
    if let Some(unusable) = [src.place, dst.place].into_iter().find(|&place| place != Place::Host) {
        return Err(unusable.unusable());
    }
    let read = src.extent(element.size());
    let written = dst.extent(element.size());
    if extents_overlap(&read, &written) {
        return Err(Error::invalid(
            "the source and the destination overlap; a migration can't be done in place",
        ));
    }
    Ok(())
}
