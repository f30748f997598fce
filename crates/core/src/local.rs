//! What code that is generic over buffers needs besides communication.

use std::ops::Range;

use allcomm_device::driver::Direction;
use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Element, ElementType, Error, Layout, Result};

use crate::buffer::{Buffer, BufferMut, Packings, Place, Raw};
use crate::{Communicator, device};

/// The shape and memory order of any buffer. It moves no data.
///
/// ```
/// assert_eq!(allcomm::layout_of(&vec![0.0; 6]).shape(), [6]);
/// ```
pub fn layout_of<T: Element>(buffer: &(impl Buffer<T> + ?Sized)) -> Layout {
    let raw = buffer.raw();
    if raw.shape.is_empty() { raw.len.into() } else { Layout::new(raw.shape, raw.order) }
}

impl Communicator {
    /// Copies a `range` of `src`'s elements into `dst` from index `at` on, both counted in memory order.
    /// Each may be on the host or this rank's GPU. Not a collective call.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut dst = [0; 4];
    /// world.copy(&[1, 2, 3], 1..3, &mut dst, 2)?;
    /// assert_eq!(dst, [0, 0, 2, 3]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn copy<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        range: Range<usize>,
        dst: &mut (impl BufferMut<T> + ?Sized),
        at: usize,
    ) -> Result<()> {
        self.copy_untyped(T::TYPE, [src.raw(), dst.raw_mut()], range, at)
            .map_err(|error| error.during("copy"))
    }

    fn copy_untyped(
        &self,
        element: ElementType,
        [mut src, mut dst]: [Raw; 2],
        range: Range<usize>,
        at: usize,
    ) -> Result<()> {
        let (_span, len, size) = (Span::call("copy", Phase::Copies), range.len(), element.size());
        if range.start > range.end || range.end > src.len || at > dst.len || len > dst.len - at {
            let (from, to) = (src.len, dst.len);
            return Err(Error::invalid(format!(
                "{range:?} of {from} elements don't fit at {at} in {to}"
            )));
        }
        let mut packings = Packings::new(element, Some(&mut src), Some(&mut dst));
        let (from, to) =
            (src.address.wrapping_add(range.start * size), dst.address.wrapping_add(at * size));
        let mut gpu = None;
        for place in [src.place, dst.place].into_iter().filter(|&place| place != Place::Host) {
            let Place::Device { ordinal, stream } = place else { return Err(place.unusable()) };
            let device = self.shared.facts.placement.device()?;
            device::expect_own(device, ordinal)?;
            // SAFETY: the buffer keeps its stream alive.
            unsafe { device.driver().synchronize_stream(stream) }?;
            gpu = Some((device.driver(), stream));
        }
        let direction = match (src.place, dst.place) {
            (Place::Host, _) => Direction::Up,
            (_, Place::Host) => Direction::Down,
            _ if from.addr().abs_diff(to.addr()) < len * size => {
                return Err(Error::invalid("the source and the destination overlap"));
            }
            _ => Direction::Within,
        };
        // SAFETY: both ranges lie in borrowed buffers, and the stream has drained, or died, by the end.
        unsafe {
            match gpu {
                _ if len == 0 => {}
                Some((driver, stream)) => driver
                    .copy(direction, from, to, len * size, stream)
                    .and(driver.synchronize_stream(stream))?,
                None => from.copy_to_nonoverlapping(to, len * size),
            }
            packings.write_back();
        }
        Ok(())
    }
}
