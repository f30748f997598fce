//! The copy of a box, as a kernel takes it. It has a twin of the same name in `cuda/boxes.cuh`.

use allcomm_types::boxes::{BoxCopy, CopyAxis, MAX_AXES};

/// A box's axes, and one more along the words of a run.
const AXES: usize = MAX_AXES + 1;

/// The widest word that a thread moves.
const WIDEST: usize = 16;

/// A copy is transposed in squares only if it has this many words along both their edges. Most threads would idle otherwise.
const SHORTEST_EDGE: usize = 8;

/// A [`BoxCopy`] between two device arrays, in words.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct StridedCopy {
    /// The first word that is read.
    pub src: *const u8,
    /// The first word that is written.
    pub dst: *mut u8,
    /// The number of words along each axis. The last axis is the fastest in the destination.
    pub lens: [usize; AXES],
    /// The bytes from one word to the next along each axis of the source.
    pub src_strides: [usize; AXES],
    /// The same in the destination.
    pub dst_strides: [usize; AXES],
    /// The bytes of a word, to which every address is aligned.
    pub word: u32,
    /// Whether the last axis but one is the fastest in the source, so that the words go by way of shared memory.
    pub transposes: bool,
}

impl StridedCopy {
    /// The `copy` from the array at `src` to that at `dst`.
    pub fn new(copy: &BoxCopy, src: *const u8, dst: *mut u8) -> Self {
        let src = src.wrapping_add(copy.src_at);
        let dst = dst.wrapping_add(copy.dst_at);
        let mut bits = WIDEST | copy.run | src.addr() | dst.addr();
        for axis in &copy.axes {
            bits |= axis.src_stride | axis.dst_stride;
        }
        let word = 1 << bits.trailing_zeros();

        let mut axes = [CopyAxis::SINGLE; AXES];
        let in_source = copy.fastest_in_source();
        let in_destination = MAX_AXES - 1;
        let shorter_edge = copy.axes[in_source].len.min(copy.axes[in_destination].len);
        let transposes =
            copy.run == word && in_source != in_destination && shorter_edge >= SHORTEST_EDGE;
        if transposes {
            axes[1..].copy_from_slice(&copy.axes);
            axes[1..][in_source..in_destination].rotate_left(1);
        } else {
            axes[..MAX_AXES].copy_from_slice(&copy.axes);
            axes[MAX_AXES] = CopyAxis { len: copy.run / word, src_stride: word, dst_stride: word };
        }
        Self {
            src,
            dst,
            lens: axes.map(|axis| axis.len),
            src_strides: axes.map(|axis| axis.src_stride),
            dst_strides: axes.map(|axis| axis.dst_stride),
            word: word as u32,
            transposes,
        }
    }

    /// The number of its words. The default copy has none.
    pub fn words(&self) -> usize {
        self.lens.iter().product()
    }
}
