//! The collectives that allocate their result, and work out its shape.
//!
//! The ranks' parts lie along the *slowest* axis: the first in C order, and the last in Fortran order.

use allcomm_engine::raw::{Arguments, Collective, Cuts, Raw};
use allcomm_types::{Datatype, Error, Layout, Op, Order, Plain, Reducible, Result};

use crate::buffer::{Buffer, Writable};
use crate::communicator::Communicator;
use crate::room::Room;

/// The most axes that an all-gather adds, which is more than any array library allows.
const MAX_NEW_AXES: usize = 64;

/// What [`reduce_scatter_shaped`](Communicator::reduce_scatter_shaped) does with the axis that it cuts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CutAxis {
    /// It stays.
    Keep,
    /// It goes, if that leaves it at length 1.
    DropIfOne,
}

/// The layout that `change` makes of the axes of `raw`. It is given them slowest first, in that `order`.
fn reshaped(
    raw: Raw,
    order: Order,
    change: impl Fn(&mut Vec<usize>) -> Result<()>,
) -> Result<Layout> {
    let mut axes = if raw.shape.is_empty() { vec![raw.len] } else { raw.shape.to_vec() };
    let flip = |axes: &mut [usize]| {
        if order == Order::Fortran {
            axes.reverse();
        }
    };
    flip(&mut axes);
    change(&mut axes)?;
    flip(&mut axes);
    Ok(Layout::new(axes, order))
}

/// The layout of a call's result. If the order of `raw` is a guess, both orders must give the same.
fn result_layout(raw: Raw, change: impl Fn(&mut Vec<usize>) -> Result<()>) -> Result<Layout> {
    if !raw.is_order_guessed {
        return reshaped(raw, raw.order, change);
    }
    raw.expect_known_order()?;
    let in_c = reshaped(raw, Order::C, &change);
    let in_fortran = reshaped(raw, Order::Fortran, &change);
    match (in_c, in_fortran) {
        (Ok(in_c), Ok(in_fortran)) if in_c.shape() == in_fortran.shape() => Ok(in_c),
        (Err(error), Err(_)) => Err(error),
        _ => Err(raw.unknown_order()),
    }
}

/// Collectives that return a new array, in the input's order and where the input lives; see
/// [`Buffer::Array`]. An array of one axis counts as C order. Below, `P` is the number of ranks.
impl Communicator {
    /// Makes a call into a new array, whose axes are those of `src` after `change`.
    fn shaped<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        collective: Collective,
        op: Option<Op>,
        src: &B,
        change: impl Fn(&mut Vec<usize>) -> Result<()>,
    ) -> Result<B::Array> {
        let raw = src.raw();
        let refuse = |error| self.raw.refuse(collective, error);
        let layout = result_layout(raw, change).map_err(refuse)?;
        let call_into = |dst: Raw| {
            let arguments = Arguments { op, ..Arguments::new::<T>(collective, Some(raw), dst) };
            // SAFETY: the source has described itself here, and so has each new array. Both are borrowed until the call returns.
            unsafe { self.call_blocking(arguments, Cuts::default()) }
        };
        // A call reads a destination in which not all bits are values, and a library may refuse the axes of an empty one.
        let may_be_unwritten = !Datatype::of::<T>().is_restricted() && !layout.is_empty();
        let Some(wrap) = src.wrapper_like().filter(|_| may_be_unwritten) else {
            let mut dst = src.allocate_like(layout).map_err(refuse)?;
            call_into(dst.raw_mut())?;
            return Ok(dst);
        };
        let mut room = Room::new(layout).map_err(refuse)?;
        call_into(room.raw_mut())?;
        // SAFETY: each of these calls writes all of its destination.
        Ok(unsafe { room.filled(wrap) })
    }

    /// [`all_reduce`](Self::all_reduce) into a new array of the same shape.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.all_reduce_shaped(&[1usize, 1], allcomm::Op::Sum)?[1], world.size());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_shaped<T: Reducible, B: Buffer<T> + ?Sized>(
        &self,
        src: &B,
        op: Op,
    ) -> Result<B::Array> {
        self.shaped(Collective::AllReduce, Some(op), src, |_| Ok(()))
    }

    /// [`all_gather`](Self::all_gather) into a new array with `new_axes` more axes.
    ///
    /// | `new_axes` | C (2, 5) gives | Fortran (5, 2) gives |
    /// |---|---|---|
    /// | 0 | (2P, 5) | (5, 2P) |
    /// | 1 | (P, 2, 5) | (5, 2, P) |
    /// | 3 | (P, 1, 1, 2, 5) | (5, 2, 1, 1, P) |
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let whole = world.all_gather_shaped(&allcomm::HostArray::<f32>::zeros([2, 5])?, 1)?;
    /// assert_eq!(whole.layout().shape(), [world.size(), 2, 5]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_shaped<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        part: &B,
        new_axes: usize,
    ) -> Result<B::Array> {
        self.shaped(Collective::AllGather, None, part, |axes| {
            if new_axes > MAX_NEW_AXES {
                let message = format!("{new_axes} new axes are more than {MAX_NEW_AXES}");
                return Err(Error::invalid(message));
            }
            axes.splice(..0, std::iter::repeat_n(1, new_axes));
            axes[0] = axes[0].saturating_mul(self.size());
            Ok(())
        })
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into a new array. C (3P, 5) gives (3, 5), and Fortran
    /// (5, 3P) gives (5, 3). It is an error if `P` doesn't divide that axis.
    ///
    /// ```
    /// # use allcomm::{CutAxis, HostArray, Op};
    /// # let world = allcomm::init()?;
    /// let rows = HostArray::<f32>::zeros([world.size(), 5])?;
    /// let row = world.reduce_scatter_shaped(&rows, Op::Sum, CutAxis::DropIfOne)?;
    /// assert_eq!(row.layout().shape(), [5]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn reduce_scatter_shaped<T: Reducible, B: Buffer<T> + ?Sized>(
        &self,
        whole: &B,
        op: Op,
        cut_axis: CutAxis,
    ) -> Result<B::Array> {
        let ranks = self.size();
        let order = whole.raw().order;
        self.shaped(Collective::ReduceScatter, Some(op), whole, |axes| {
            let len = axes[0];
            let axis = if order == Order::C { 0 } else { axes.len() - 1 };
            if len % ranks != 0 {
                return Err(Error::invalid(format!(
                    "axis {axis}, the slowest in {order} order, has length {len}, which can't be \
                     cut into equal parts for {ranks} ranks"
                )));
            }
            axes[0] /= ranks;
            if axes[0] == 1 && cut_axis == CutAxis::DropIfOne {
                axes.remove(0);
            }
            Ok(())
        })
    }
}
