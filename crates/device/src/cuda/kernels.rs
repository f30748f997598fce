//! Loading and launching the kernels of `fold.cu`.

use std::ffi::CString;
use std::ptr;

use allcomm_cuda_sys::{self as sys, CUfunction};
use allcomm_types::{ElementType, Result};

use super::status::call;
use crate::driver::{Fold, Listed, MAX_LISTED, RawStream, Sources};

/// Made by `cargo xtask codegen`. The driver compiles it for the GPU at hand, and caches the result.
const PTX: &str = concat!(include_str!("fold.ptx"), "\0");

const THREADS: usize = 256;

/// What a thread moves at a time where every address allows it: the widest load.
const VECTOR: usize = 16;

/// `Operands` in `fold.cu`.
#[repr(C)]
struct Operands {
    sources: [*const u8; MAX_LISTED],
    destinations: [*mut u8; MAX_LISTED],
    stride: usize,
    bytes: usize,
    vector_bytes: usize,
    source_count: u32,
    destination_count: u32,
    op: u32,
}

pub(super) struct Kernels {
    /// In the order of [`ElementType::ALL`].
    folds: Vec<CUfunction>,
    copy_listed: CUfunction,
}

impl Kernels {
    /// Loads them into the current context, for good.
    pub(super) fn load(api: &sys::Cuda) -> Result<Self> {
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in a NUL.
        unsafe { call!(api, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let find = |name: &str| {
            let name = CString::new(name).expect("names hold no NUL");
            let mut function = ptr::null_mut();
            // SAFETY: the module is loaded, and the name ends in a NUL.
            unsafe { call!(api, cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            Ok(function)
        };
        let folds = ElementType::ALL.iter().map(|element| find(&format!("fold_{element}")));
        Ok(Self { folds: folds.collect::<Result<_>>()?, copy_listed: find("copy_listed")? })
    }

    /// # Safety
    /// Their context is current, and the contract of `Driver::fold` holds.
    pub(super) unsafe fn fold(
        &self,
        api: &sys::Cuda,
        fold: &Fold,
        stream: RawStream,
    ) -> Result<()> {
        if fold.bytes == 0 {
            return Ok(());
        }
        let (listed, stride, count) = match &fold.sources {
            Sources::Listed(listed) => (*listed, 0, listed.len()),
            Sources::Strided { first, stride, count } => {
                (std::slice::from_ref(first), *stride, *count)
            }
        };
        let addresses =
            listed.iter().copied().chain(fold.destinations.iter().map(|d| d.cast_const()));
        let aligned = addresses.fold(stride, |bits, address| bits | address.addr()) % VECTOR == 0;
        let mut operands = Operands {
            sources: [ptr::null(); MAX_LISTED],
            destinations: [ptr::null_mut(); MAX_LISTED],
            stride,
            bytes: fold.bytes,
            vector_bytes: if aligned { fold.bytes / VECTOR * VECTOR } else { 0 },
            source_count: count as u32,
            destination_count: fold.destinations.len() as u32,
            op: fold.reduction.op() as u32,
        };
        operands.sources[..listed.len()].copy_from_slice(listed);
        operands.destinations[..fold.destinations.len()].copy_from_slice(fold.destinations);
        let function = self.folds[fold.reduction.element() as usize];
        // SAFETY: the kernel takes one `Operands`, and the caller vouches for the rest.
        unsafe { launch(api, function, fold.bytes.div_ceil(VECTOR), operands, stream) }
    }

    /// # Safety
    /// Their context is current, and the contract of `Driver::copy_listed` holds.
    pub(super) unsafe fn copy_listed(
        &self,
        api: &sys::Cuda,
        listed: Listed,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the kernel takes one `Listed`, and the caller vouches for the rest.
        unsafe { launch(api, self.copy_listed, listed.count, listed, stream) }
    }
}

/// Runs a kernel that takes one `argument`, and loops over its `items` with any number of threads.
unsafe fn launch<T>(
    api: &sys::Cuda,
    function: CUfunction,
    items: usize,
    mut argument: T,
    stream: RawStream,
) -> Result<()> {
    let (blocks, threads) = (items.div_ceil(THREADS).clamp(1, 1 << 20) as u32, THREADS as u32);
    let (mut arguments, stream) = ([(&raw mut argument).cast()], stream.0 as _);
    let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
    // SAFETY: the callers pass the kernel's own argument, which the launch copies.
    unsafe {
        call!(
            api,
            cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra)
        )
    }
}
