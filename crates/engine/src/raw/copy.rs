//! Copying between any two buffers of one rank.

use std::ops::Range;

use allcomm_device::driver::Direction;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Datatype, Error, Result, zeroed_vec};

use crate::engine::communicator::Communicator;
use crate::model::buffer::{Place, Raw};
use crate::model::packing::{Packings, Strided};

impl Communicator {
    /// Copies a `range` of `src`'s elements into `dst` from index `at` on.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub unsafe fn copy(
        &self,
        element: Datatype,
        [mut src, mut dst]: [Raw; 2],
        range: Range<usize>,
        at: usize,
    ) -> Result<()> {
        let _timer = Timer::call("copy", Phase::Copies);
        let len = range.len();
        let size = element.size();
        if range.start > range.end || range.end > src.len || at > dst.len || len > dst.len - at {
            let from = src.len;
            let to = dst.len;
            return Err(Error::invalid(format!(
                "{range:?} of {from} elements don't fit at {at} in {to}"
            )));
        }
        let is_elementwise = len == src.len && src.shape == dst.shape && src.order == dst.order;
        if len > 0 && !is_elementwise {
            src.expect_known_order()?;
            dst.expect_known_order()?;
        }
        let mut from = src.address.wrapping_add(range.start * size);
        let mut to = dst.address.wrapping_add(at * size);
        let is_packed = [(src, false), (dst, true)]
            .map(|(raw, is_written)| Packings::are_needed(&element, &raw, is_written));
        let mut packed = zeroed_vec::<u8>(if is_packed.contains(&true) { len * size } else { 0 })?;
        let room = packed.as_mut_ptr();
        if is_packed[0] {
            // SAFETY: the range lies in the source, and there is room for it.
            unsafe { Strided::of(&src, size).pack(range, room) };
            from = room;
            src.place = Place::Host;
        }
        if is_packed[1] {
            to = room;
            dst.place = Place::Host;
        }
        let mut gpu = None;
        for place in [src.place, dst.place].into_iter().filter(|&place| place != Place::Host) {
            let Place::Device { ordinal, stream } = place else { return Err(place.unusable()) };
            self.enter()?;
            let device = self.member().placement.device_at(ordinal)?;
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
            if is_packed[1] {
                element.repair(room, len);
                Strided::of(&dst, size).unpack(at..at + len, room);
            }
        }
        Ok(())
    }
}
