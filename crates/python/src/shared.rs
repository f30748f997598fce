//! Memory that the node's other ranks have mapped, and a worker's cache of it.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use allcomm_device::Pinned;
use allcomm_engine::raw::{Arguments, Collective, Communicator, Place, Raw, Share};
use allcomm_types::{Error, ErrorKind, Op, Result, cache, lock};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::handle::Handle;

struct Shared {
    /// Comes first, so that it is unpinned before it is freed.
    _pinned: Option<Pinned>,
    share: Share,
}

impl Shared {
    fn new(world: &Communicator, bytes: usize, is_pinned: bool) -> Result<Self> {
        let share = world.shared_memory(Ok(bytes))?;
        // SAFETY: the memory outlives the pin, and no other array has a page of it.
        let pin = || unsafe { Pinned::existing(&world.device()?, share.as_ptr(), bytes, ()) };
        let _pinned = world
            .confirm(Collective::SharedArray, (is_pinned && bytes > 0).then(pin).transpose())?;
        Ok(Self { _pinned, share })
    }
}

/// The buffers whose leases have ended, each with its slot. Any thread may add to it while another waits in a request.
type Returned = Arc<Mutex<Vec<(usize, Shared)>>>;

/// Bytes for NumPy to make an array of.
#[pyclass(frozen, module = "allcomm._native")]
pub struct Memory {
    shared: Option<Shared>,
    bytes: usize,
    lease: Option<(usize, Returned)>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(handle: &Bound<Handle>, bytes: usize, is_pinned: bool) -> PyResult<Self> {
        let shared =
            handle.get().collective(handle.py(), |world| Shared::new(world, bytes, is_pinned))?;
        Ok(Self { shared: Some(shared), bytes, lease: None })
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { shared, bytes, .. } = this.get();
        let address = shared.as_ref().expect("only the drop takes it").share.as_ptr().cast();
        // SAFETY: Python passes a view to fill, which keeps this object, and so the memory.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, *bytes as isize, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(((slot, returned), shared)) = self.lease.take().zip(self.shared.take()) {
            lock(&returned).push((slot, shared));
        }
    }
}

type Buffers = cache::Cache<Shared>;

#[pyclass(frozen, module = "allcomm._native")]
pub struct Cache {
    node: Py<Handle>,
    buffers: Mutex<Buffers>,
    returned: Returned,
    is_pinned: bool,
}

#[pymethods]
impl Cache {
    #[new]
    fn new(node: Py<Handle>, limit: usize, is_pinned: bool) -> Self {
        Self {
            node,
            buffers: Mutex::new(Buffers::new(limit)),
            returned: Returned::default(),
            is_pinned,
        }
    }

    fn take(&self, py: Python, bytes: usize) -> PyResult<Memory> {
        let (slot, shared) = self.node.get().collective(py, |node| {
            let mut buffers = lock(&self.buffers);
            lock(&self.returned).drain(..).for_each(|(slot, shared)| buffers.put_back(slot, shared));
            let mut any = buffers.summary(bytes);
            let words = Raw::flat(any.as_mut_ptr(), any.len(), Place::Host);
            // SAFETY: the words are this function's own.
            unsafe { node.collective(Arguments::new::<u64>(Collective::AllReduce, None, words).op(Op::BitOr)) }?;
            let differ = || {
                let message = format!("this rank asks for {bytes} bytes, and another of its node doesn't; all must ask for the same");
                Error::new(ErrorKind::Mismatch, message)
            };
            buffers.take(bytes, Buffers::leased(any).ok_or_else(differ)?, || Shared::new(node, bytes, self.is_pinned))
        })?;
        Ok(Memory { shared: Some(shared), bytes, lease: Some((slot, self.returned.clone())) })
    }

    /// The sizes of its buffers, its hits and its misses.
    fn stats(&self, py: Python) -> PyResult<(Vec<usize>, u64, u64)> {
        self.node
            .get()
            .call(py, |_| Ok(lock(&self.buffers)).map(|it| (it.sizes(), it.hits, it.misses)))
    }
}
