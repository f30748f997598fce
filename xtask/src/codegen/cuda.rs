//! Generates the CUDA driver's declarations from the header in NVIDIA's wheel.

use super::tools::{declarations, update, wheel};
use crate::cargo;
use crate::process::Result;

/// This is the oldest version of CUDA 12, so that every later driver has all that it declares.
const VERSION: &str = "12.0.146";

/// Loading fails unless the driver has every one, so list only those in use.
const FUNCTIONS: &[&str] = &[
    "cuInit",
    "cuDriverGetVersion",
    "cuGetErrorString",
    "cuDevice(Get|GetCount|GetName|GetUuid_v2)",
    "cuDevicePrimaryCtx(Retain|GetState)",
    "cuCtx(GetCurrent|SetCurrent|Synchronize|EnablePeerAccess)",
    "cuThreadExchangeStreamCaptureMode",
    "cuMem(Alloc|Free|GetAddressRange)_v2",
    "cuMem(HostAlloc|FreeHost|HostRegister_v2|HostUnregister|HostGetDevicePointer_v2)",
    "cuMemcpy(HtoD|DtoH|DtoD|2D)Async_v2",
    "cuMemsetD8Async",
    "cuPointerGetAttributes",
    "cuIpc(GetMemHandle|OpenMemHandle_v2|CloseMemHandle)",
    "cuStream(Create|Destroy_v2|Query|Synchronize|WaitEvent|GetId|GetFlags|BatchMemOp_v2)",
    "cuStream(IsCapturing|GetCaptureInfo_v2|BeginCapture_v2|EndCapture)",
    "cuGraph(InstantiateWithFlags|Upload|Launch|Destroy|ExecDestroy|RetainUserObject)",
    "cuUserObjectCreate",
    "cuEvent(Create|Destroy_v2|Record|Query|Synchronize)",
    "cuModule(LoadData|GetFunction)",
    "cuLaunchKernel",
];

/// Flags that the functions take as plain integers.
const FLAGS: &str = "CU(stream|event|ipcMem|userObject|userObjectRetain)_flags|CU_MEMHOSTREGISTER_(PORTABLE|DEVICEMAP)";

pub fn generate() -> Result {
    let include = wheel("nvidia-cuda-runtime-cu12", VERSION)?.join("nvidia/cuda_runtime/include");
    let bindings = declarations("Cuda")?
        .header(include.join("cuda.h").to_string_lossy())
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_item(FLAGS)
        .generate()?;
    let text = format!(
        "//! Declarations of CUDA {VERSION}'s driver, made by `cargo xtask codegen`. Do not edit.\n\n{bindings}"
    );
    update(&cargo::root().join("crates/cuda-sys/src/bindings.rs"), &text)
}
