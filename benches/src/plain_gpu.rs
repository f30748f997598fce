//! A halo exchange of a device field by hand: copy the faces down to pinned memory, exchange them
//! over MPI, and copy them up.

use std::io::{Error, Result};

use allcomm_cuda_sys as sys;
use allcomm_device::{DeviceArray, PinnedArray, Stream};
use mpi::ffi;

/// One plane of a field, as the rows of a two-dimensional copy. All numbers count elements.
#[derive(Clone, Copy)]
struct Plane {
    first: usize,
    row_len: usize,
    rows: usize,
    /// The distance from the start of one row to the start of the next.
    pitch: usize,
}

impl Plane {
    /// The plane at `index` along an `axis` of a field that has this `shape`, in C order.
    fn new(shape: [usize; 3], axis: usize, index: usize) -> Self {
        let [planes, rows, row_len] = shape;
        let plane_len = rows * row_len;
        match axis {
            0 => Self { first: index * plane_len, row_len: plane_len, rows: 1, pitch: plane_len },
            1 => Self { first: index * row_len, row_len, rows: planes, pitch: plane_len },
            _ => Self { first: index, row_len: 1, rows: planes * rows, pitch: row_len },
        }
    }

    /// Describes a copy of this plane's size, with no source and no destination yet.
    fn blank_copy(self) -> sys::CUDA_MEMCPY2D {
        // SAFETY: the structure holds only integers and raw pointers, for which zero is valid.
        let zeros = unsafe { std::mem::zeroed() };
        sys::CUDA_MEMCPY2D { WidthInBytes: bytes(self.row_len), Height: self.rows, ..zeros }
    }
}

fn bytes(elements: usize) -> usize {
    elements * size_of::<f64>()
}

/// A face of the block that has a neighbour.
struct Face {
    neighbour: i32,
    /// The outermost owned cells, which are sent.
    owned: Plane,
    /// The ghosts beyond them, which are received.
    ghosts: Plane,
    outgoing: PinnedArray<f64>,
    incoming: PinnedArray<f64>,
}

impl Face {
    /// Describes the copy of the owned plane of a `field` to `outgoing`.
    fn download(&mut self, field: *mut f64) -> sys::CUDA_MEMCPY2D {
        sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CU_MEMORYTYPE_DEVICE,
            srcDevice: field.wrapping_add(self.owned.first) as sys::CUdeviceptr,
            srcPitch: bytes(self.owned.pitch),
            dstMemoryType: sys::CU_MEMORYTYPE_HOST,
            dstHost: self.outgoing.as_mut_ptr().cast(),
            dstPitch: bytes(self.owned.row_len),
            ..self.owned.blank_copy()
        }
    }

    /// Describes the copy of `incoming` to the ghosts of a `field`.
    fn upload(&self, field: *mut f64) -> sys::CUDA_MEMCPY2D {
        sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CU_MEMORYTYPE_HOST,
            srcHost: self.incoming.as_ptr().cast(),
            srcPitch: bytes(self.ghosts.row_len),
            dstMemoryType: sys::CU_MEMORYTYPE_DEVICE,
            dstDevice: field.wrapping_add(self.ghosts.first) as sys::CUdeviceptr,
            dstPitch: bytes(self.ghosts.pitch),
            ..self.ghosts.blank_copy()
        }
    }
}

/// The faces of a block, with pinned buffers for each.
pub struct GpuHalo {
    field_len: usize,
    faces: Vec<Face>,
}

impl GpuHalo {
    /// Makes the halo of fields like `field`, whose `shape` includes one ghost on each side.
    /// `neighbours` has the ranks below and above on each axis in turn.
    pub fn new(
        field: &DeviceArray<f64>,
        shape: [usize; 3],
        neighbours: [Option<usize>; 6],
    ) -> Result<Self> {
        assert_eq!(field.len(), shape.iter().product::<usize>());
        let pool = field.device().pinned_pool();
        let mut faces = Vec::new();
        for (number, neighbour) in neighbours.into_iter().enumerate() {
            let Some(neighbour) = neighbour else { continue };
            let axis = number / 2;
            let is_below = number % 2 == 0;
            let last = shape[axis] - 1;
            let face_len = field.len() / shape[axis];
            faces.push(Face {
                neighbour: neighbour as i32,
                owned: Plane::new(shape, axis, if is_below { 1 } else { last - 1 }),
                ghosts: Plane::new(shape, axis, if is_below { 0 } else { last }),
                outgoing: PinnedArray::zeros(pool, face_len).map_err(Error::other)?,
                incoming: PinnedArray::zeros(pool, face_len).map_err(Error::other)?,
            });
        }
        Ok(Self { field_len: field.len(), faces })
    }

    /// Fills the ghosts of a `field`. The last copies are still in its stream on return.
    pub fn exchange(&mut self, field: &mut DeviceArray<f64>) -> Result<()> {
        if self.faces.is_empty() {
            return Ok(());
        }
        assert_eq!(field.len(), self.field_len);
        let address = field.as_mut_ptr();
        for face in &mut self.faces {
            // SAFETY: the plane lies in the field, by the assertion, and fits the buffer. MPI reads
            // the buffer only after the wait below.
            unsafe { enqueue_copy(&face.download(address), field.stream()) }?;
        }
        field.stream().synchronize().map_err(Error::other)?;
        self.send_and_receive();
        for face in &self.faces {
            // SAFETY: the plane lies in the field, by the assertion, and fits the buffer. The next
            // exchange waits for the stream before MPI writes the buffer again.
            unsafe { enqueue_copy(&face.upload(address), field.stream()) }?;
        }
        Ok(())
    }

    /// Sends each face's `outgoing` to its neighbour, and fills its `incoming`.
    fn send_and_receive(&mut self) {
        const TAG: i32 = 0;
        // SAFETY: MPI runs while the solver does, and its constants never change. A neighbour's face
        // is as long as ours, and the buffers are not touched until all requests have completed.
        unsafe {
            let double = ffi::RSMPI_DOUBLE;
            let world = ffi::RSMPI_COMM_WORLD;
            let mut requests = vec![ffi::RSMPI_REQUEST_NULL; 2 * self.faces.len()];
            for (index, face) in self.faces.iter_mut().enumerate() {
                let len = face.outgoing.len() as i32;
                let incoming = face.incoming.as_mut_ptr().cast();
                let outgoing = face.outgoing.as_ptr().cast();
                let peer = face.neighbour;
                ffi::MPI_Irecv(incoming, len, double, peer, TAG, world, &mut requests[2 * index]);
                ffi::MPI_Isend(
                    outgoing,
                    len,
                    double,
                    peer,
                    TAG,
                    world,
                    &mut requests[2 * index + 1],
                );
            }
            let count = requests.len() as i32;
            ffi::MPI_Waitall(count, requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE);
        }
    }
}

/// Enqueues a `copy` on a `stream`.
///
/// # Safety
/// Both ends of the copy must be valid memory, which the host leaves alone until the copy has run.
unsafe fn enqueue_copy(copy: &sys::CUDA_MEMCPY2D, stream: &Stream) -> Result<()> {
    let cuda = sys::load().map_err(Error::other)?;
    // SAFETY: the driver needs both ends to be valid until the copy runs, as the caller promises.
    let code = unsafe { cuda.cuMemcpy2DAsync_v2(copy, stream.as_raw().cast()) };
    if code == sys::CUDA_SUCCESS { Ok(()) } else { Err(Error::other(cuda.describe(code))) }
}
