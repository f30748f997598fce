//! The pools that each device has.

use std::sync::Mutex;

use allcomm_types::{Result, lock};

use super::scope::{PinnedPool, Pool};
use super::size::PoolSize;
use crate::device::Device;

impl Device {
    /// The pool that arrays and buffers come from unless another is named. It is made at first use.
    ///
    /// By default it starts empty and has no limit. `ALLCOMM_POOL_SIZE` gives it a fixed size, such as
    /// `512MiB` or `1.5 GB`, or an initial and a maximum one: `64MiB..2GiB`, `..2GiB` or `64MiB..`.
    #[inline]
    pub fn pool(&self) -> Result<&Pool> {
        static MAKING: Mutex<()> = Mutex::new(());
        self.origin().check()?;
        if let Some(pool) = self.attachments().pool.get() {
            return Ok(pool);
        }
        // Two threads must not both take the initial size.
        let _making = lock(&MAKING);
        if let Some(pool) = self.attachments().pool.get() {
            return Ok(pool);
        }
        let text = std::env::var_os("ALLCOMM_POOL_SIZE").unwrap_or_default();
        let pool = Pool::new(self, PoolSize::parse(&text.to_string_lossy())?)?;
        Ok(self.attachments().pool.get_or_init(|| pool))
    }

    /// A pool of pinned host memory, which starts empty and has no limit.
    pub fn pinned_pool(&self) -> &PinnedPool {
        let pool = &self.attachments().pinned_pool;
        if self.origin().is_inherited() && pool.get::<PinnedPool>().is_none() {
            // A thread that the child lacks may have been filling the cell.
            return Box::leak(Box::new(PinnedPool::empty(self)));
        }
        pool.get_or_init(|| PinnedPool::empty(self))
    }
}
