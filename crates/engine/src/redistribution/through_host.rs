//! Short blocking calls between processes that share a GPU, with no kernel.
//!
//! Such processes take turns on the compute engine, at about 140 us a turn, and packing and unpacking take a turn each on every
//! rank. So copy engines bring short arrays to the host whole, and take the results back.

use allcomm_device::driver::Direction;
use allcomm_shm::Fields;
use allcomm_types::{Result, zeroed_vec};

use super::host;
use super::schedule::Schedule;
use super::ways::Way;
use crate::engine::calls::Engine;
use crate::engine::scratch::{DeviceSite, Site};
use crate::model::call::{Call, Mode};
use crate::model::describe::Work;
use crate::model::outcome::Outcome;
use crate::model::route::Route;

/// The most bytes of a rank's sources, or of its destinations. Their copies then take less than two turns.
const MAX_BYTES: usize = 512 << 10;

/// Whether a call on so many `fields` is tried this way. All ranks decide alike, once the device route has been set up.
pub(super) fn suits(engine: &mut Engine, way: &Way, fields: usize) -> bool {
    let is_ipc = engine.devices().is_some_and(|(_, devices)| devices.choice.route == Route::Ipc);
    let are_processes = engine.comm().shared_process().is_none();
    is_ipc && are_processes && way.largest_array.saturating_mul(fields) <= MAX_BYTES
}

/// A call's arrays on the host. The memory is kept between calls.
#[derive(Default)]
pub(super) struct HostCopies {
    memory: Vec<u8>,
    sources: Vec<*const u8>,
    destinations: Vec<*mut u8>,
}

impl HostCopies {
    /// Agrees on `call`, and moves the `fields` if all ranks wait for it. Returns whether they do.
    ///
    /// # Safety
    /// The needs of [`host::run`] are met, but the `fields` are where `work` says. They have the `way`'s layouts, and all of them is
    /// lent. The call [`suits`] this way.
    pub unsafe fn run(
        &mut self,
        engine: &mut Engine,
        call: &Call,
        work: Work,
        way: &Way,
        schedule: &Schedule,
        fields: Fields<'_>,
    ) -> Outcome<bool> {
        let mode = work.device.map_or(Mode::Blocking, |arrays| arrays.mode);
        let mut site = Ok(Site::Host);
        if mode == Mode::Blocking {
            site = Site::of(&engine.member, work.device).and_then(|site| {
                // SAFETY: the caller lends the fields, which are at that site.
                unsafe { self.download(&site, way, schedule, fields) }?;
                Ok(site)
            });
        }
        let do_all_wait = engine.agree_on_waiting(&Call { mode, ..*call }, &site, &work.terms)?;
        if !do_all_wait {
            return Ok(false);
        }
        let Site::Device(site) = site? else { unreachable!("the fields are on a GPU") };

        let on_host = Fields { sources: &self.sources, destinations: &self.destinations };
        // SAFETY: the copies are ours, have the fields' layouts and are apart. The caller vouches for the rest.
        unsafe { host::run(engine, call, Work { device: None, ..work }, schedule, on_host) }?;
        let uploads = self.destinations.iter().zip(fields.destinations);
        let uploads = uploads.map(|(&copy, &dst)| (copy.cast_const(), dst));
        // SAFETY: each copy is as long as its destination, which the caller lets us write.
        let enqueued = unsafe { copy_each(&site, Direction::Up, uploads, way.destination_bytes()) };
        site.end_step(enqueued)?;
        Ok(true)
    }

    /// Copies the sources, and the destinations too if the call leaves some of their cells alone.
    ///
    /// # Safety
    /// The `fields` are at the `site` of a blocking call, have the `way`'s layouts, and can be read.
    unsafe fn download(
        &mut self,
        site: &Site,
        way: &Way,
        schedule: &Schedule,
        fields: Fields,
    ) -> Result<()> {
        let Site::Device(site) = site else { unreachable!("the fields are on a GPU") };
        let both = way.source_bytes() + way.destination_bytes();
        if self.memory.len() < fields.count() * both {
            self.memory = zeroed_vec(fields.count() * both)?;
        }
        self.sources.clear();
        self.destinations.clear();
        for field in 0..fields.count() {
            let source = self.memory.as_mut_ptr().wrapping_add(field * both);
            self.sources.push(source);
            self.destinations.push(source.wrapping_add(way.source_bytes()));
        }
        let sources = fields.sources.iter().zip(&self.sources);
        let sources = sources.map(|(&src, &copy)| (src, copy.cast_mut()));
        let destinations = fields.destinations.iter().zip(&self.destinations);
        let destinations = destinations.map(|(&dst, &copy)| (dst.cast_const(), copy));
        let kept =
            if schedule.written < way.destination_bytes() { way.destination_bytes() } else { 0 };
        // SAFETY: the caller lets us read the fields, each copy is as long as its array, and the step's end waits for them.
        let enqueued = unsafe {
            copy_each(site, Direction::Down, sources, way.source_bytes())
                .and_then(|()| copy_each(site, Direction::Down, destinations, kept))
        };
        site.end_step(enqueued)
    }
}

/// Enqueues a copy of so many `bytes` for each of the `pairs` of a source and a destination.
///
/// # Safety
/// Both have that many bytes, on the sides that the `direction` says, until the site's stream has drained.
unsafe fn copy_each(
    site: &DeviceSite,
    direction: Direction,
    pairs: impl Iterator<Item = (*const u8, *mut u8)>,
    bytes: usize,
) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    for (src, dst) in pairs {
        // SAFETY: the caller keeps both ranges, and the call's arrays keep the stream alive.
        unsafe { site.device.driver().copy(direction, src, dst, bytes, site.stream) }?;
    }
    Ok(())
}
