//! The shape of a message or of its buffer, and whether the one fits the other.

use std::fmt;

use allcomm_types::{Order, digest};

use crate::model::buffer::Raw;
use crate::model::rows::shapes_line_up;

/// The most axes that a packet has room for.
pub(super) const MAX_AXES: usize = 8;

/// The axes of an array that has two or more, and none for a flat one.
#[derive(Clone, Copy, Default)]
pub(crate) struct MessageShape {
    axes: [u32; MAX_AXES],
    count: u8,
    /// Whether the array's order matters, and its strides leave that open.
    pub is_order_guessed: bool,
}

impl MessageShape {
    #[inline]
    pub fn of(raw: &Raw) -> Self {
        Self {
            is_order_guessed: raw.is_order_guessed && raw.order_matters(),
            ..Self::new(raw.shape)
        }
    }

    #[inline]
    fn new(axes: &[usize]) -> Self {
        let mut shape = Self::default();
        if axes.len() < 2 {
            return shape;
        }
        shape.count = axes.len().min(MAX_AXES) as u8;
        for (kept, &axis) in shape.axes.iter_mut().zip(axes) {
            *kept = axis as u32;
        }
        if let [_, inner @ .., last] = axes
            && axes.len() > MAX_AXES
        {
            // Either end may be the slowest axis, which alone may differ, so a digest stands for those between.
            shape.axes[MAX_AXES - 2] = digest(inner) as u32;
            shape.axes[MAX_AXES - 1] = *last as u32;
        }
        shape
    }

    /// The shape whose [`axes`](Self::axes) are those `bytes`.
    #[inline]
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let mut shape = Self { count: (bytes.len() / size_of::<u32>()) as u8, ..Self::default() };
        // Most messages are flat, and are spared a call of `memcpy`.
        if !bytes.is_empty() {
            bytemuck::cast_slice_mut(&mut shape.axes)[..bytes.len()].copy_from_slice(bytes);
        }
        shape
    }

    #[inline]
    pub(super) fn axes(&self) -> &[u32] {
        &self.axes[..self.count.into()]
    }

    /// Whether each row of an array of this shape lands in one row of the `other`, where both are in that `order`. So the
    /// slowest axes may differ, and so may axes of length 1. A flat array fits any.
    #[inline]
    pub(super) fn lines_up_with(&self, other: &Self, order: Order) -> bool {
        let ours = self.axes();
        let theirs = other.axes();
        let is_long = |axis: &&u32| **axis != 1;
        shapes_line_up(ours, theirs, order)
            || ours.iter().filter(is_long).eq(theirs.iter().filter(is_long))
    }
}

impl fmt::Display for MessageShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.axes())
    }
}

#[test]
fn only_the_slowest_axis_and_those_of_length_one_may_differ() {
    let table: [(&[usize], &[usize], bool); 12] = [
        (&[2, 3], &[4, 3], true),
        (&[2, 3], &[6], true),
        (&[2, 3, 4], &[6, 4], true),
        (&[2, 3, 1], &[2, 3], true),
        (&[6, 1], &[1, 6], true),
        (&[2, 3], &[3, 2], false),
        (&[1, 3], &[3, 2], false),
        (&[6, 1], &[3, 2], false),
        (&[2, 3], &[1, 6], false),
        (&[2, 3, 4], &[3, 2, 4], false),
        (&[2, 2, 2, 2, 2, 2, 2, 2, 3, 2], &[5, 2, 2, 2, 2, 2, 2, 2, 3, 2], true),
        (&[2, 2, 2, 2, 2, 2, 2, 2, 3, 2], &[2, 2, 2, 2, 2, 2, 2, 3, 2, 2], false),
    ];
    let reversed = |axes: &[usize]| MessageShape::new(&Vec::from_iter(axes.iter().rev().copied()));
    for (sent, room, fits) in table {
        assert_eq!(
            MessageShape::new(sent).lines_up_with(&MessageShape::new(room), Order::C),
            fits,
            "{sent:?}"
        );
        assert_eq!(reversed(sent).lines_up_with(&reversed(room), Order::Fortran), fits, "{sent:?}");
    }
}
