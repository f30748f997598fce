//! What code that is generic over buffers needs besides communication.

use std::ops::Range;

use allcomm_device::driver::Direction;
use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Element, ElementType, Error, Layout, Order, Result, zeroed_vec};

use crate::buffer::{Buffer, BufferMut, Place, Raw};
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

/// The addresses of a `range` of a strided array's elements, which are `size` bytes long.
fn elements(raw: Raw, range: Range<usize>, size: usize) -> impl Iterator<Item = *mut u8> {
    range.map(move |index| {
        let step = |(rest, offset): (usize, isize), (&len, &stride): (&usize, &isize)| {
            (rest / len, offset + (rest % len) as isize * stride)
        };
        let axes = raw.shape.iter().zip(raw.strides);
        let (_, offset) = if raw.order == Order::C {
            axes.rev().fold((index, 0), step)
        } else {
            axes.fold((index, 0), step)
        };
        raw.address.wrapping_offset(offset * size as isize)
    })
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
        let mut from = src.address.wrapping_add(range.start * size);
        let mut to = dst.address.wrapping_add(at * size);
        let is_strided = [src, dst].map(|raw| raw.place == Place::Strided);
        let mut packed = zeroed_vec::<u8>(if is_strided.contains(&true) { len * size } else { 0 })?;
        let room = packed.as_mut_ptr();
        if is_strided[0] {
            for (index, element) in elements(src, range, size).enumerate() {
                // SAFETY: the element lies in the source, and there is room for it.
                unsafe { element.copy_to(room.add(index * size), size) };
            }
            (from, src.place) = (room, Place::Host);
        }
        if is_strided[1] {
            (to, dst.place) = (room, Place::Host);
        }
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
                None => from.copy_to(to, len * size),
            }
            for (index, element) in
                elements(dst, at..at + len, size).take_while(|_| is_strided[1]).enumerate()
            {
                element.copy_from(room.add(index * size), size);
            }
        }
        Ok(())
    }
}
