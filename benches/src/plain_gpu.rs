//! A halo exchange of a device field by hand: copy the faces down to pinned memory, MPI, copy them up.

use std::io::{Error, Result};

use allcomm_cuda_sys as sys;
use allcomm_device::{DeviceArray, PinnedArray};
use mpi::ffi;

/// The plane at `index` along an `axis` of a field of that `shape`: its first element, and the length, number and pitch
/// of its rows.
fn plane([planes, rows, row]: [usize; 3], axis: usize, index: usize) -> [usize; 4] {
    match axis {
        0 => [index * rows * row, rows * row, 1, rows * row],
        1 => [index * row, row, planes, rows * row],
        _ => [index, 1, planes * rows, row],
    }
}

struct Face {
    number: usize,
    neighbour: i32,
    /// What is sent, and what is received.
    buffers: [PinnedArray<f64>; 2],
}

pub struct GpuHalo {
    shape: [usize; 3],
    faces: Vec<Face>,
}

impl GpuHalo {
    /// For fields like `field`, of a `shape` with one ghost on each side, and the `neighbours` below and above on each axis.
    pub fn new(
        field: &DeviceArray<f64>,
        shape: [usize; 3],
        neighbours: [Option<usize>; 6],
    ) -> Result<Self> {
        assert_eq!(field.len(), shape.iter().product());
        let face = |(number, neighbour): (usize, usize)| {
            let buffer = || {
                PinnedArray::zeros(field.device().pinned_pool(), field.len() / shape[number / 2])
                    .map_err(Error::other)
            };
            Ok(Face { number, neighbour: neighbour as i32, buffers: [buffer()?, buffer()?] })
        };
        let faces =
            neighbours.into_iter().enumerate().filter_map(|(number, rank)| Some((number, rank?)));
        Ok(Self { shape, faces: faces.map(face).collect::<Result<_>>()? })
    }

    /// Enqueues the copies of the outermost owned planes to the host, or else of the ghosts from there.
    fn copy(&mut self, field: &mut DeviceArray<f64>, is_up: bool) -> Result<()> {
        assert_eq!(field.len(), self.shape.iter().product());
        let cuda = sys::load().map_err(Error::other)?;
        for face in &mut self.faces {
            let axis = face.number / 2;
            let depth = usize::from(!is_up);
            let index = if face.number % 2 == 0 { depth } else { self.shape[axis] - 1 - depth };
            let [first, len, rows, pitch] = plane(self.shape, axis, index);
            let host = face.buffers[usize::from(is_up)].as_mut_ptr();
            let device = field.as_mut_ptr().wrapping_add(first);
            // SAFETY: it is plain numbers. The plane lies in the field and fits the buffer, which the next exchange uses
            // only after the stream has drained.
            let code = unsafe {
                let mut copy = sys::CUDA_MEMCPY2D {
                    WidthInBytes: 8 * len,
                    Height: rows,
                    ..std::mem::zeroed()
                };
                if is_up {
                    copy.srcMemoryType = sys::CU_MEMORYTYPE_HOST;
                    copy.srcHost = host.cast();
                    copy.srcPitch = 8 * len;
                    copy.dstMemoryType = sys::CU_MEMORYTYPE_DEVICE;
                    copy.dstDevice = device as _;
                    copy.dstPitch = 8 * pitch;
                } else {
                    copy.dstMemoryType = sys::CU_MEMORYTYPE_HOST;
                    copy.dstHost = host.cast();
                    copy.dstPitch = 8 * len;
                    copy.srcMemoryType = sys::CU_MEMORYTYPE_DEVICE;
                    copy.srcDevice = device as _;
                    copy.srcPitch = 8 * pitch;
                }
                cuda.cuMemcpy2DAsync_v2(&copy, field.stream().as_raw().cast())
            };
            if code != sys::CUDA_SUCCESS {
                return Err(Error::other(cuda.describe(code)));
            }
        }
        Ok(())
    }

    pub fn exchange(&mut self, field: &mut DeviceArray<f64>) -> Result<()> {
        if self.faces.is_empty() {
            return Ok(());
        }
        self.copy(field, false)?;
        field.stream().synchronize().map_err(Error::other)?;
        // SAFETY: MPI is running, neighbours' faces are alike, and the buffers are kept until all requests are over.
        unsafe {
            let mut requests = vec![ffi::RSMPI_REQUEST_NULL; 2 * self.faces.len()];
            let double = ffi::RSMPI_DOUBLE;
            let world = ffi::RSMPI_COMM_WORLD;
            for (Face { neighbour, buffers: [out, incoming], .. }, pair) in
                self.faces.iter_mut().zip(requests.chunks_mut(2))
            {
                let len = out.len() as i32;
                ffi::MPI_Irecv(
                    incoming.as_mut_ptr().cast(),
                    len,
                    double,
                    *neighbour,
                    0,
                    world,
                    &mut pair[0],
                );
                ffi::MPI_Isend(
                    out.as_ptr().cast(),
                    len,
                    double,
                    *neighbour,
                    0,
                    world,
                    &mut pair[1],
                );
            }
            ffi::MPI_Waitall(
                requests.len() as i32,
                requests.as_mut_ptr(),
                ffi::RSMPI_STATUSES_IGNORE,
            );
        }
        self.copy(field, true)
    }
}
