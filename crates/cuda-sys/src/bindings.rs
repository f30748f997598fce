//! Declarations of CUDA 12.0.146's driver, made by `cargo xtask codegen`. Do not edit.

pub const CU_MEMHOSTREGISTER_PORTABLE: u32 = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: u32 = 2;
pub type cuuint32_t = u32;
pub type cuuint64_t = u64;
pub type CUdeviceptr_v2 = ::std::ffi::c_ulonglong;
pub type CUdeviceptr = CUdeviceptr_v2;
pub type CUdevice_v1 = ::std::ffi::c_int;
pub type CUdevice = CUdevice_v1;
#[repr(C)]
#[derive(Debug)]
pub struct CUctx_st {
    _unused: [u8; 0],
}
pub type CUcontext = *mut CUctx_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUmod_st {
    _unused: [u8; 0],
}
pub type CUmodule = *mut CUmod_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUfunc_st {
    _unused: [u8; 0],
}
pub type CUfunction = *mut CUfunc_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUarray_st {
    _unused: [u8; 0],
}
pub type CUarray = *mut CUarray_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUevent_st {
    _unused: [u8; 0],
}
pub type CUevent = *mut CUevent_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUstream_st {
    _unused: [u8; 0],
}
pub type CUstream = *mut CUstream_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUgraph_st {
    _unused: [u8; 0],
}
pub type CUgraph = *mut CUgraph_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUgraphNode_st {
    _unused: [u8; 0],
}
pub type CUgraphNode = *mut CUgraphNode_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUgraphExec_st {
    _unused: [u8; 0],
}
pub type CUgraphExec = *mut CUgraphExec_st;
#[repr(C)]
#[derive(Debug)]
pub struct CUuserObject_st {
    _unused: [u8; 0],
}
pub type CUuserObject = *mut CUuserObject_st;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct CUuuid_st {
    pub bytes: [::std::ffi::c_char; 16usize],
}
pub type CUuuid = CUuuid_st;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct CUipcMemHandle_st {
    pub reserved: [::std::ffi::c_char; 64usize],
}
pub type CUipcMemHandle_v1 = CUipcMemHandle_st;
pub type CUipcMemHandle = CUipcMemHandle_v1;
pub const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: CUipcMem_flags_enum = 1;
pub type CUipcMem_flags_enum = ::std::ffi::c_uint;
pub use self::CUipcMem_flags_enum as CUipcMem_flags;
pub const CU_STREAM_DEFAULT: CUstream_flags_enum = 0;
pub const CU_STREAM_NON_BLOCKING: CUstream_flags_enum = 1;
pub type CUstream_flags_enum = ::std::ffi::c_uint;
pub use self::CUstream_flags_enum as CUstream_flags;
pub const CU_EVENT_DEFAULT: CUevent_flags_enum = 0;
pub const CU_EVENT_BLOCKING_SYNC: CUevent_flags_enum = 1;
pub const CU_EVENT_DISABLE_TIMING: CUevent_flags_enum = 2;
pub const CU_EVENT_INTERPROCESS: CUevent_flags_enum = 4;
pub type CUevent_flags_enum = ::std::ffi::c_uint;
pub use self::CUevent_flags_enum as CUevent_flags;
pub const CU_STREAM_MEM_OP_WAIT_VALUE_32: CUstreamBatchMemOpType_enum = 1;
pub const CU_STREAM_MEM_OP_WRITE_VALUE_32: CUstreamBatchMemOpType_enum = 2;
pub const CU_STREAM_MEM_OP_WAIT_VALUE_64: CUstreamBatchMemOpType_enum = 4;
pub const CU_STREAM_MEM_OP_WRITE_VALUE_64: CUstreamBatchMemOpType_enum = 5;
pub const CU_STREAM_MEM_OP_BARRIER: CUstreamBatchMemOpType_enum = 6;
pub const CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES: CUstreamBatchMemOpType_enum = 3;
pub type CUstreamBatchMemOpType_enum = ::std::ffi::c_uint;
pub use self::CUstreamBatchMemOpType_enum as CUstreamBatchMemOpType;
#[repr(C)]
#[derive(Copy, Clone)]
pub union CUstreamBatchMemOpParams_union {
    pub operation: CUstreamBatchMemOpType,
    pub waitValue: CUstreamBatchMemOpParams_union_CUstreamMemOpWaitValueParams_st,
    pub writeValue: CUstreamBatchMemOpParams_union_CUstreamMemOpWriteValueParams_st,
    pub flushRemoteWrites: CUstreamBatchMemOpParams_union_CUstreamMemOpFlushRemoteWritesParams_st,
    pub memoryBarrier: CUstreamBatchMemOpParams_union_CUstreamMemOpMemoryBarrierParams_st,
    pub pad: [cuuint64_t; 6usize],
}
#[repr(C)]
#[derive(Copy, Clone)]
pub struct CUstreamBatchMemOpParams_union_CUstreamMemOpWaitValueParams_st {
    pub operation: CUstreamBatchMemOpType,
    pub address: CUdeviceptr,
    pub __bindgen_anon_1:
        CUstreamBatchMemOpParams_union_CUstreamMemOpWaitValueParams_st__bindgen_ty_1,
    pub flags: ::std::ffi::c_uint,
    pub alias: CUdeviceptr,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union CUstreamBatchMemOpParams_union_CUstreamMemOpWaitValueParams_st__bindgen_ty_1 {
    pub value: cuuint32_t,
    pub value64: cuuint64_t,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub struct CUstreamBatchMemOpParams_union_CUstreamMemOpWriteValueParams_st {
    pub operation: CUstreamBatchMemOpType,
    pub address: CUdeviceptr,
    pub __bindgen_anon_1:
        CUstreamBatchMemOpParams_union_CUstreamMemOpWriteValueParams_st__bindgen_ty_1,
    pub flags: ::std::ffi::c_uint,
    pub alias: CUdeviceptr,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union CUstreamBatchMemOpParams_union_CUstreamMemOpWriteValueParams_st__bindgen_ty_1 {
    pub value: cuuint32_t,
    pub value64: cuuint64_t,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct CUstreamBatchMemOpParams_union_CUstreamMemOpFlushRemoteWritesParams_st {
    pub operation: CUstreamBatchMemOpType,
    pub flags: ::std::ffi::c_uint,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct CUstreamBatchMemOpParams_union_CUstreamMemOpMemoryBarrierParams_st {
    pub operation: CUstreamBatchMemOpType,
    pub flags: ::std::ffi::c_uint,
}
pub type CUstreamBatchMemOpParams_v1 = CUstreamBatchMemOpParams_union;
pub type CUstreamBatchMemOpParams = CUstreamBatchMemOpParams_v1;
pub const CU_POINTER_ATTRIBUTE_CONTEXT: CUpointer_attribute_enum = 1;
pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: CUpointer_attribute_enum = 2;
pub const CU_POINTER_ATTRIBUTE_DEVICE_POINTER: CUpointer_attribute_enum = 3;
pub const CU_POINTER_ATTRIBUTE_HOST_POINTER: CUpointer_attribute_enum = 4;
pub const CU_POINTER_ATTRIBUTE_P2P_TOKENS: CUpointer_attribute_enum = 5;
pub const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: CUpointer_attribute_enum = 6;
pub const CU_POINTER_ATTRIBUTE_BUFFER_ID: CUpointer_attribute_enum = 7;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: CUpointer_attribute_enum = 8;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: CUpointer_attribute_enum = 9;
pub const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: CUpointer_attribute_enum = 10;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: CUpointer_attribute_enum = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: CUpointer_attribute_enum = 12;
pub const CU_POINTER_ATTRIBUTE_MAPPED: CUpointer_attribute_enum = 13;
pub const CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: CUpointer_attribute_enum = 14;
pub const CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: CUpointer_attribute_enum = 15;
pub const CU_POINTER_ATTRIBUTE_ACCESS_FLAGS: CUpointer_attribute_enum = 16;
pub const CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: CUpointer_attribute_enum = 17;
pub const CU_POINTER_ATTRIBUTE_MAPPING_SIZE: CUpointer_attribute_enum = 18;
pub const CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: CUpointer_attribute_enum = 19;
pub const CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: CUpointer_attribute_enum = 20;
pub type CUpointer_attribute_enum = ::std::ffi::c_uint;
pub use self::CUpointer_attribute_enum as CUpointer_attribute;
pub const CU_MEMORYTYPE_HOST: CUmemorytype_enum = 1;
pub const CU_MEMORYTYPE_DEVICE: CUmemorytype_enum = 2;
pub const CU_MEMORYTYPE_ARRAY: CUmemorytype_enum = 3;
pub const CU_MEMORYTYPE_UNIFIED: CUmemorytype_enum = 4;
pub type CUmemorytype_enum = ::std::ffi::c_uint;
pub use self::CUmemorytype_enum as CUmemorytype;
pub type CUhostFn = ::std::option::Option<unsafe extern "C" fn(userData: *mut ::std::ffi::c_void)>;
pub const CU_STREAM_CAPTURE_STATUS_NONE: CUstreamCaptureStatus_enum = 0;
pub const CU_STREAM_CAPTURE_STATUS_ACTIVE: CUstreamCaptureStatus_enum = 1;
pub const CU_STREAM_CAPTURE_STATUS_INVALIDATED: CUstreamCaptureStatus_enum = 2;
pub type CUstreamCaptureStatus_enum = ::std::ffi::c_uint;
pub use self::CUstreamCaptureStatus_enum as CUstreamCaptureStatus;
pub const CU_STREAM_CAPTURE_MODE_GLOBAL: CUstreamCaptureMode_enum = 0;
pub const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: CUstreamCaptureMode_enum = 1;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: CUstreamCaptureMode_enum = 2;
pub type CUstreamCaptureMode_enum = ::std::ffi::c_uint;
pub use self::CUstreamCaptureMode_enum as CUstreamCaptureMode;
pub const CUDA_SUCCESS: cudaError_enum = 0;
pub const CUDA_ERROR_INVALID_VALUE: cudaError_enum = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: cudaError_enum = 2;
pub const CUDA_ERROR_NOT_INITIALIZED: cudaError_enum = 3;
pub const CUDA_ERROR_DEINITIALIZED: cudaError_enum = 4;
pub const CUDA_ERROR_PROFILER_DISABLED: cudaError_enum = 5;
pub const CUDA_ERROR_PROFILER_NOT_INITIALIZED: cudaError_enum = 6;
pub const CUDA_ERROR_PROFILER_ALREADY_STARTED: cudaError_enum = 7;
pub const CUDA_ERROR_PROFILER_ALREADY_STOPPED: cudaError_enum = 8;
pub const CUDA_ERROR_STUB_LIBRARY: cudaError_enum = 34;
pub const CUDA_ERROR_DEVICE_UNAVAILABLE: cudaError_enum = 46;
pub const CUDA_ERROR_NO_DEVICE: cudaError_enum = 100;
pub const CUDA_ERROR_INVALID_DEVICE: cudaError_enum = 101;
pub const CUDA_ERROR_DEVICE_NOT_LICENSED: cudaError_enum = 102;
pub const CUDA_ERROR_INVALID_IMAGE: cudaError_enum = 200;
pub const CUDA_ERROR_INVALID_CONTEXT: cudaError_enum = 201;
pub const CUDA_ERROR_CONTEXT_ALREADY_CURRENT: cudaError_enum = 202;
pub const CUDA_ERROR_MAP_FAILED: cudaError_enum = 205;
pub const CUDA_ERROR_UNMAP_FAILED: cudaError_enum = 206;
pub const CUDA_ERROR_ARRAY_IS_MAPPED: cudaError_enum = 207;
pub const CUDA_ERROR_ALREADY_MAPPED: cudaError_enum = 208;
pub const CUDA_ERROR_NO_BINARY_FOR_GPU: cudaError_enum = 209;
pub const CUDA_ERROR_ALREADY_ACQUIRED: cudaError_enum = 210;
pub const CUDA_ERROR_NOT_MAPPED: cudaError_enum = 211;
pub const CUDA_ERROR_NOT_MAPPED_AS_ARRAY: cudaError_enum = 212;
pub const CUDA_ERROR_NOT_MAPPED_AS_POINTER: cudaError_enum = 213;
pub const CUDA_ERROR_ECC_UNCORRECTABLE: cudaError_enum = 214;
pub const CUDA_ERROR_UNSUPPORTED_LIMIT: cudaError_enum = 215;
pub const CUDA_ERROR_CONTEXT_ALREADY_IN_USE: cudaError_enum = 216;
pub const CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: cudaError_enum = 217;
pub const CUDA_ERROR_INVALID_PTX: cudaError_enum = 218;
pub const CUDA_ERROR_INVALID_GRAPHICS_CONTEXT: cudaError_enum = 219;
pub const CUDA_ERROR_NVLINK_UNCORRECTABLE: cudaError_enum = 220;
pub const CUDA_ERROR_JIT_COMPILER_NOT_FOUND: cudaError_enum = 221;
pub const CUDA_ERROR_UNSUPPORTED_PTX_VERSION: cudaError_enum = 222;
pub const CUDA_ERROR_JIT_COMPILATION_DISABLED: cudaError_enum = 223;
pub const CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY: cudaError_enum = 224;
pub const CUDA_ERROR_INVALID_SOURCE: cudaError_enum = 300;
pub const CUDA_ERROR_FILE_NOT_FOUND: cudaError_enum = 301;
pub const CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND: cudaError_enum = 302;
pub const CUDA_ERROR_SHARED_OBJECT_INIT_FAILED: cudaError_enum = 303;
pub const CUDA_ERROR_OPERATING_SYSTEM: cudaError_enum = 304;
pub const CUDA_ERROR_INVALID_HANDLE: cudaError_enum = 400;
pub const CUDA_ERROR_ILLEGAL_STATE: cudaError_enum = 401;
pub const CUDA_ERROR_NOT_FOUND: cudaError_enum = 500;
pub const CUDA_ERROR_NOT_READY: cudaError_enum = 600;
pub const CUDA_ERROR_ILLEGAL_ADDRESS: cudaError_enum = 700;
pub const CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: cudaError_enum = 701;
pub const CUDA_ERROR_LAUNCH_TIMEOUT: cudaError_enum = 702;
pub const CUDA_ERROR_LAUNCH_INCOMPATIBLE_TEXTURING: cudaError_enum = 703;
pub const CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: cudaError_enum = 704;
pub const CUDA_ERROR_PEER_ACCESS_NOT_ENABLED: cudaError_enum = 705;
pub const CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE: cudaError_enum = 708;
pub const CUDA_ERROR_CONTEXT_IS_DESTROYED: cudaError_enum = 709;
pub const CUDA_ERROR_ASSERT: cudaError_enum = 710;
pub const CUDA_ERROR_TOO_MANY_PEERS: cudaError_enum = 711;
pub const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: cudaError_enum = 712;
pub const CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: cudaError_enum = 713;
pub const CUDA_ERROR_HARDWARE_STACK_ERROR: cudaError_enum = 714;
pub const CUDA_ERROR_ILLEGAL_INSTRUCTION: cudaError_enum = 715;
pub const CUDA_ERROR_MISALIGNED_ADDRESS: cudaError_enum = 716;
pub const CUDA_ERROR_INVALID_ADDRESS_SPACE: cudaError_enum = 717;
pub const CUDA_ERROR_INVALID_PC: cudaError_enum = 718;
pub const CUDA_ERROR_LAUNCH_FAILED: cudaError_enum = 719;
pub const CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE: cudaError_enum = 720;
pub const CUDA_ERROR_NOT_PERMITTED: cudaError_enum = 800;
pub const CUDA_ERROR_NOT_SUPPORTED: cudaError_enum = 801;
pub const CUDA_ERROR_SYSTEM_NOT_READY: cudaError_enum = 802;
pub const CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: cudaError_enum = 803;
pub const CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE: cudaError_enum = 804;
pub const CUDA_ERROR_MPS_CONNECTION_FAILED: cudaError_enum = 805;
pub const CUDA_ERROR_MPS_RPC_FAILURE: cudaError_enum = 806;
pub const CUDA_ERROR_MPS_SERVER_NOT_READY: cudaError_enum = 807;
pub const CUDA_ERROR_MPS_MAX_CLIENTS_REACHED: cudaError_enum = 808;
pub const CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED: cudaError_enum = 809;
pub const CUDA_ERROR_MPS_CLIENT_TERMINATED: cudaError_enum = 810;
pub const CUDA_ERROR_CDP_NOT_SUPPORTED: cudaError_enum = 811;
pub const CUDA_ERROR_CDP_VERSION_MISMATCH: cudaError_enum = 812;
pub const CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: cudaError_enum = 900;
pub const CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: cudaError_enum = 901;
pub const CUDA_ERROR_STREAM_CAPTURE_MERGE: cudaError_enum = 902;
pub const CUDA_ERROR_STREAM_CAPTURE_UNMATCHED: cudaError_enum = 903;
pub const CUDA_ERROR_STREAM_CAPTURE_UNJOINED: cudaError_enum = 904;
pub const CUDA_ERROR_STREAM_CAPTURE_ISOLATION: cudaError_enum = 905;
pub const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: cudaError_enum = 906;
pub const CUDA_ERROR_CAPTURED_EVENT: cudaError_enum = 907;
pub const CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD: cudaError_enum = 908;
pub const CUDA_ERROR_TIMEOUT: cudaError_enum = 909;
pub const CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE: cudaError_enum = 910;
pub const CUDA_ERROR_EXTERNAL_DEVICE: cudaError_enum = 911;
pub const CUDA_ERROR_INVALID_CLUSTER_SIZE: cudaError_enum = 912;
pub const CUDA_ERROR_UNKNOWN: cudaError_enum = 999;
pub type cudaError_enum = ::std::ffi::c_uint;
pub use self::cudaError_enum as CUresult;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct CUDA_MEMCPY2D_st {
    pub srcXInBytes: usize,
    pub srcY: usize,
    pub srcMemoryType: CUmemorytype,
    pub srcHost: *const ::std::ffi::c_void,
    pub srcDevice: CUdeviceptr,
    pub srcArray: CUarray,
    pub srcPitch: usize,
    pub dstXInBytes: usize,
    pub dstY: usize,
    pub dstMemoryType: CUmemorytype,
    pub dstHost: *mut ::std::ffi::c_void,
    pub dstDevice: CUdeviceptr,
    pub dstArray: CUarray,
    pub dstPitch: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
}
pub type CUDA_MEMCPY2D_v2 = CUDA_MEMCPY2D_st;
pub type CUDA_MEMCPY2D = CUDA_MEMCPY2D_v2;
pub const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: CUuserObject_flags_enum = 1;
pub type CUuserObject_flags_enum = ::std::ffi::c_uint;
pub use self::CUuserObject_flags_enum as CUuserObject_flags;
pub const CU_GRAPH_USER_OBJECT_MOVE: CUuserObjectRetain_flags_enum = 1;
pub type CUuserObjectRetain_flags_enum = ::std::ffi::c_uint;
pub use self::CUuserObjectRetain_flags_enum as CUuserObjectRetain_flags;
pub struct Cuda {
    __library: ::libloading::Library,
    pub cuGetErrorString:
        unsafe extern "C" fn(error: CUresult, pStr: *mut *const ::std::ffi::c_char) -> CUresult,
    pub cuInit: unsafe extern "C" fn(Flags: ::std::ffi::c_uint) -> CUresult,
    pub cuDriverGetVersion: unsafe extern "C" fn(driverVersion: *mut ::std::ffi::c_int) -> CUresult,
    pub cuDeviceGet:
        unsafe extern "C" fn(device: *mut CUdevice, ordinal: ::std::ffi::c_int) -> CUresult,
    pub cuDeviceGetCount: unsafe extern "C" fn(count: *mut ::std::ffi::c_int) -> CUresult,
    pub cuDeviceGetName: unsafe extern "C" fn(
        name: *mut ::std::ffi::c_char,
        len: ::std::ffi::c_int,
        dev: CUdevice,
    ) -> CUresult,
    pub cuDeviceGetUuid_v2: unsafe extern "C" fn(uuid: *mut CUuuid, dev: CUdevice) -> CUresult,
    pub cuDevicePrimaryCtxRetain:
        unsafe extern "C" fn(pctx: *mut CUcontext, dev: CUdevice) -> CUresult,
    pub cuDevicePrimaryCtxGetState: unsafe extern "C" fn(
        dev: CUdevice,
        flags: *mut ::std::ffi::c_uint,
        active: *mut ::std::ffi::c_int,
    ) -> CUresult,
    pub cuCtxSetCurrent: unsafe extern "C" fn(ctx: CUcontext) -> CUresult,
    pub cuCtxGetCurrent: unsafe extern "C" fn(pctx: *mut CUcontext) -> CUresult,
    pub cuCtxSynchronize: unsafe extern "C" fn() -> CUresult,
    pub cuModuleLoadData:
        unsafe extern "C" fn(module: *mut CUmodule, image: *const ::std::ffi::c_void) -> CUresult,
    pub cuModuleGetFunction: unsafe extern "C" fn(
        hfunc: *mut CUfunction,
        hmod: CUmodule,
        name: *const ::std::ffi::c_char,
    ) -> CUresult,
    pub cuMemAlloc_v2: unsafe extern "C" fn(dptr: *mut CUdeviceptr, bytesize: usize) -> CUresult,
    pub cuMemFree_v2: unsafe extern "C" fn(dptr: CUdeviceptr) -> CUresult,
    pub cuMemGetAddressRange_v2: unsafe extern "C" fn(
        pbase: *mut CUdeviceptr,
        psize: *mut usize,
        dptr: CUdeviceptr,
    ) -> CUresult,
    pub cuMemFreeHost: unsafe extern "C" fn(p: *mut ::std::ffi::c_void) -> CUresult,
    pub cuMemHostAlloc: unsafe extern "C" fn(
        pp: *mut *mut ::std::ffi::c_void,
        bytesize: usize,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuMemHostGetDevicePointer_v2: unsafe extern "C" fn(
        pdptr: *mut CUdeviceptr,
        p: *mut ::std::ffi::c_void,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuIpcGetMemHandle:
        unsafe extern "C" fn(pHandle: *mut CUipcMemHandle, dptr: CUdeviceptr) -> CUresult,
    pub cuIpcOpenMemHandle_v2: unsafe extern "C" fn(
        pdptr: *mut CUdeviceptr,
        handle: CUipcMemHandle,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuIpcCloseMemHandle: unsafe extern "C" fn(dptr: CUdeviceptr) -> CUresult,
    pub cuMemHostRegister_v2: unsafe extern "C" fn(
        p: *mut ::std::ffi::c_void,
        bytesize: usize,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuMemHostUnregister: unsafe extern "C" fn(p: *mut ::std::ffi::c_void) -> CUresult,
    pub cuMemcpyHtoDAsync_v2: unsafe extern "C" fn(
        dstDevice: CUdeviceptr,
        srcHost: *const ::std::ffi::c_void,
        ByteCount: usize,
        hStream: CUstream,
    ) -> CUresult,
    pub cuMemcpyDtoHAsync_v2: unsafe extern "C" fn(
        dstHost: *mut ::std::ffi::c_void,
        srcDevice: CUdeviceptr,
        ByteCount: usize,
        hStream: CUstream,
    ) -> CUresult,
    pub cuMemcpyDtoDAsync_v2: unsafe extern "C" fn(
        dstDevice: CUdeviceptr,
        srcDevice: CUdeviceptr,
        ByteCount: usize,
        hStream: CUstream,
    ) -> CUresult,
    pub cuMemcpy2DAsync_v2:
        unsafe extern "C" fn(pCopy: *const CUDA_MEMCPY2D, hStream: CUstream) -> CUresult,
    pub cuMemsetD8Async: unsafe extern "C" fn(
        dstDevice: CUdeviceptr,
        uc: ::std::ffi::c_uchar,
        N: usize,
        hStream: CUstream,
    ) -> CUresult,
    pub cuPointerGetAttributes: unsafe extern "C" fn(
        numAttributes: ::std::ffi::c_uint,
        attributes: *mut CUpointer_attribute,
        data: *mut *mut ::std::ffi::c_void,
        ptr: CUdeviceptr,
    ) -> CUresult,
    pub cuStreamCreate:
        unsafe extern "C" fn(phStream: *mut CUstream, Flags: ::std::ffi::c_uint) -> CUresult,
    pub cuStreamGetFlags:
        unsafe extern "C" fn(hStream: CUstream, flags: *mut ::std::ffi::c_uint) -> CUresult,
    pub cuStreamGetId:
        unsafe extern "C" fn(hStream: CUstream, streamId: *mut ::std::ffi::c_ulonglong) -> CUresult,
    pub cuStreamWaitEvent: unsafe extern "C" fn(
        hStream: CUstream,
        hEvent: CUevent,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuStreamBeginCapture_v2:
        unsafe extern "C" fn(hStream: CUstream, mode: CUstreamCaptureMode) -> CUresult,
    pub cuThreadExchangeStreamCaptureMode:
        unsafe extern "C" fn(mode: *mut CUstreamCaptureMode) -> CUresult,
    pub cuStreamEndCapture:
        unsafe extern "C" fn(hStream: CUstream, phGraph: *mut CUgraph) -> CUresult,
    pub cuStreamIsCapturing: unsafe extern "C" fn(
        hStream: CUstream,
        captureStatus: *mut CUstreamCaptureStatus,
    ) -> CUresult,
    pub cuStreamGetCaptureInfo_v2: unsafe extern "C" fn(
        hStream: CUstream,
        captureStatus_out: *mut CUstreamCaptureStatus,
        id_out: *mut cuuint64_t,
        graph_out: *mut CUgraph,
        dependencies_out: *mut *const CUgraphNode,
        numDependencies_out: *mut usize,
    ) -> CUresult,
    pub cuStreamQuery: unsafe extern "C" fn(hStream: CUstream) -> CUresult,
    pub cuStreamSynchronize: unsafe extern "C" fn(hStream: CUstream) -> CUresult,
    pub cuStreamDestroy_v2: unsafe extern "C" fn(hStream: CUstream) -> CUresult,
    pub cuEventCreate:
        unsafe extern "C" fn(phEvent: *mut CUevent, Flags: ::std::ffi::c_uint) -> CUresult,
    pub cuEventRecord: unsafe extern "C" fn(hEvent: CUevent, hStream: CUstream) -> CUresult,
    pub cuEventQuery: unsafe extern "C" fn(hEvent: CUevent) -> CUresult,
    pub cuEventSynchronize: unsafe extern "C" fn(hEvent: CUevent) -> CUresult,
    pub cuEventDestroy_v2: unsafe extern "C" fn(hEvent: CUevent) -> CUresult,
    pub cuStreamBatchMemOp_v2: unsafe extern "C" fn(
        stream: CUstream,
        count: ::std::ffi::c_uint,
        paramArray: *mut CUstreamBatchMemOpParams,
        flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuLaunchKernel: unsafe extern "C" fn(
        f: CUfunction,
        gridDimX: ::std::ffi::c_uint,
        gridDimY: ::std::ffi::c_uint,
        gridDimZ: ::std::ffi::c_uint,
        blockDimX: ::std::ffi::c_uint,
        blockDimY: ::std::ffi::c_uint,
        blockDimZ: ::std::ffi::c_uint,
        sharedMemBytes: ::std::ffi::c_uint,
        hStream: CUstream,
        kernelParams: *mut *mut ::std::ffi::c_void,
        extra: *mut *mut ::std::ffi::c_void,
    ) -> CUresult,
    pub cuGraphInstantiateWithFlags: unsafe extern "C" fn(
        phGraphExec: *mut CUgraphExec,
        hGraph: CUgraph,
        flags: ::std::ffi::c_ulonglong,
    ) -> CUresult,
    pub cuGraphUpload: unsafe extern "C" fn(hGraphExec: CUgraphExec, hStream: CUstream) -> CUresult,
    pub cuGraphLaunch: unsafe extern "C" fn(hGraphExec: CUgraphExec, hStream: CUstream) -> CUresult,
    pub cuGraphExecDestroy: unsafe extern "C" fn(hGraphExec: CUgraphExec) -> CUresult,
    pub cuGraphDestroy: unsafe extern "C" fn(hGraph: CUgraph) -> CUresult,
    pub cuUserObjectCreate: unsafe extern "C" fn(
        object_out: *mut CUuserObject,
        ptr: *mut ::std::ffi::c_void,
        destroy: CUhostFn,
        initialRefcount: ::std::ffi::c_uint,
        flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuGraphRetainUserObject: unsafe extern "C" fn(
        graph: CUgraph,
        object: CUuserObject,
        count: ::std::ffi::c_uint,
        flags: ::std::ffi::c_uint,
    ) -> CUresult,
    pub cuCtxEnablePeerAccess:
        unsafe extern "C" fn(peerContext: CUcontext, Flags: ::std::ffi::c_uint) -> CUresult,
}
impl Cuda {
    pub unsafe fn new<P>(path: P) -> Result<Self, ::libloading::Error>
    where
        P: AsRef<::std::ffi::OsStr>,
    {
        let path = path.as_ref();
        let library = unsafe { ::libloading::Library::new(path) }?;
        unsafe { Self::from_library(library) }
    }
    pub unsafe fn from_library<L>(library: L) -> Result<Self, ::libloading::Error>
    where
        L: Into<::libloading::Library>,
    {
        let __library = library.into();
        let cuGetErrorString = unsafe { __library.get(b"cuGetErrorString\0") }.map(|sym| *sym)?;
        let cuInit = unsafe { __library.get(b"cuInit\0") }.map(|sym| *sym)?;
        let cuDriverGetVersion =
            unsafe { __library.get(b"cuDriverGetVersion\0") }.map(|sym| *sym)?;
        let cuDeviceGet = unsafe { __library.get(b"cuDeviceGet\0") }.map(|sym| *sym)?;
        let cuDeviceGetCount = unsafe { __library.get(b"cuDeviceGetCount\0") }.map(|sym| *sym)?;
        let cuDeviceGetName = unsafe { __library.get(b"cuDeviceGetName\0") }.map(|sym| *sym)?;
        let cuDeviceGetUuid_v2 =
            unsafe { __library.get(b"cuDeviceGetUuid_v2\0") }.map(|sym| *sym)?;
        let cuDevicePrimaryCtxRetain =
            unsafe { __library.get(b"cuDevicePrimaryCtxRetain\0") }.map(|sym| *sym)?;
        let cuDevicePrimaryCtxGetState =
            unsafe { __library.get(b"cuDevicePrimaryCtxGetState\0") }.map(|sym| *sym)?;
        let cuCtxSetCurrent = unsafe { __library.get(b"cuCtxSetCurrent\0") }.map(|sym| *sym)?;
        let cuCtxGetCurrent = unsafe { __library.get(b"cuCtxGetCurrent\0") }.map(|sym| *sym)?;
        let cuCtxSynchronize = unsafe { __library.get(b"cuCtxSynchronize\0") }.map(|sym| *sym)?;
        let cuModuleLoadData = unsafe { __library.get(b"cuModuleLoadData\0") }.map(|sym| *sym)?;
        let cuModuleGetFunction =
            unsafe { __library.get(b"cuModuleGetFunction\0") }.map(|sym| *sym)?;
        let cuMemAlloc_v2 = unsafe { __library.get(b"cuMemAlloc_v2\0") }.map(|sym| *sym)?;
        let cuMemFree_v2 = unsafe { __library.get(b"cuMemFree_v2\0") }.map(|sym| *sym)?;
        let cuMemGetAddressRange_v2 =
            unsafe { __library.get(b"cuMemGetAddressRange_v2\0") }.map(|sym| *sym)?;
        let cuMemFreeHost = unsafe { __library.get(b"cuMemFreeHost\0") }.map(|sym| *sym)?;
        let cuMemHostAlloc = unsafe { __library.get(b"cuMemHostAlloc\0") }.map(|sym| *sym)?;
        let cuMemHostGetDevicePointer_v2 =
            unsafe { __library.get(b"cuMemHostGetDevicePointer_v2\0") }.map(|sym| *sym)?;
        let cuIpcGetMemHandle = unsafe { __library.get(b"cuIpcGetMemHandle\0") }.map(|sym| *sym)?;
        let cuIpcOpenMemHandle_v2 =
            unsafe { __library.get(b"cuIpcOpenMemHandle_v2\0") }.map(|sym| *sym)?;
        let cuIpcCloseMemHandle =
            unsafe { __library.get(b"cuIpcCloseMemHandle\0") }.map(|sym| *sym)?;
        let cuMemHostRegister_v2 =
            unsafe { __library.get(b"cuMemHostRegister_v2\0") }.map(|sym| *sym)?;
        let cuMemHostUnregister =
            unsafe { __library.get(b"cuMemHostUnregister\0") }.map(|sym| *sym)?;
        let cuMemcpyHtoDAsync_v2 =
            unsafe { __library.get(b"cuMemcpyHtoDAsync_v2\0") }.map(|sym| *sym)?;
        let cuMemcpyDtoHAsync_v2 =
            unsafe { __library.get(b"cuMemcpyDtoHAsync_v2\0") }.map(|sym| *sym)?;
        let cuMemcpyDtoDAsync_v2 =
            unsafe { __library.get(b"cuMemcpyDtoDAsync_v2\0") }.map(|sym| *sym)?;
        let cuMemcpy2DAsync_v2 =
            unsafe { __library.get(b"cuMemcpy2DAsync_v2\0") }.map(|sym| *sym)?;
        let cuMemsetD8Async = unsafe { __library.get(b"cuMemsetD8Async\0") }.map(|sym| *sym)?;
        let cuPointerGetAttributes =
            unsafe { __library.get(b"cuPointerGetAttributes\0") }.map(|sym| *sym)?;
        let cuStreamCreate = unsafe { __library.get(b"cuStreamCreate\0") }.map(|sym| *sym)?;
        let cuStreamGetFlags = unsafe { __library.get(b"cuStreamGetFlags\0") }.map(|sym| *sym)?;
        let cuStreamGetId = unsafe { __library.get(b"cuStreamGetId\0") }.map(|sym| *sym)?;
        let cuStreamWaitEvent = unsafe { __library.get(b"cuStreamWaitEvent\0") }.map(|sym| *sym)?;
        let cuStreamBeginCapture_v2 =
            unsafe { __library.get(b"cuStreamBeginCapture_v2\0") }.map(|sym| *sym)?;
        let cuThreadExchangeStreamCaptureMode =
            unsafe { __library.get(b"cuThreadExchangeStreamCaptureMode\0") }.map(|sym| *sym)?;
        let cuStreamEndCapture =
            unsafe { __library.get(b"cuStreamEndCapture\0") }.map(|sym| *sym)?;
        let cuStreamIsCapturing =
            unsafe { __library.get(b"cuStreamIsCapturing\0") }.map(|sym| *sym)?;
        let cuStreamGetCaptureInfo_v2 =
            unsafe { __library.get(b"cuStreamGetCaptureInfo_v2\0") }.map(|sym| *sym)?;
        let cuStreamQuery = unsafe { __library.get(b"cuStreamQuery\0") }.map(|sym| *sym)?;
        let cuStreamSynchronize =
            unsafe { __library.get(b"cuStreamSynchronize\0") }.map(|sym| *sym)?;
        let cuStreamDestroy_v2 =
            unsafe { __library.get(b"cuStreamDestroy_v2\0") }.map(|sym| *sym)?;
        let cuEventCreate = unsafe { __library.get(b"cuEventCreate\0") }.map(|sym| *sym)?;
        let cuEventRecord = unsafe { __library.get(b"cuEventRecord\0") }.map(|sym| *sym)?;
        let cuEventQuery = unsafe { __library.get(b"cuEventQuery\0") }.map(|sym| *sym)?;
        let cuEventSynchronize =
            unsafe { __library.get(b"cuEventSynchronize\0") }.map(|sym| *sym)?;
        let cuEventDestroy_v2 = unsafe { __library.get(b"cuEventDestroy_v2\0") }.map(|sym| *sym)?;
        let cuStreamBatchMemOp_v2 =
            unsafe { __library.get(b"cuStreamBatchMemOp_v2\0") }.map(|sym| *sym)?;
        let cuLaunchKernel = unsafe { __library.get(b"cuLaunchKernel\0") }.map(|sym| *sym)?;
        let cuGraphInstantiateWithFlags =
            unsafe { __library.get(b"cuGraphInstantiateWithFlags\0") }.map(|sym| *sym)?;
        let cuGraphUpload = unsafe { __library.get(b"cuGraphUpload\0") }.map(|sym| *sym)?;
        let cuGraphLaunch = unsafe { __library.get(b"cuGraphLaunch\0") }.map(|sym| *sym)?;
        let cuGraphExecDestroy =
            unsafe { __library.get(b"cuGraphExecDestroy\0") }.map(|sym| *sym)?;
        let cuGraphDestroy = unsafe { __library.get(b"cuGraphDestroy\0") }.map(|sym| *sym)?;
        let cuUserObjectCreate =
            unsafe { __library.get(b"cuUserObjectCreate\0") }.map(|sym| *sym)?;
        let cuGraphRetainUserObject =
            unsafe { __library.get(b"cuGraphRetainUserObject\0") }.map(|sym| *sym)?;
        let cuCtxEnablePeerAccess =
            unsafe { __library.get(b"cuCtxEnablePeerAccess\0") }.map(|sym| *sym)?;
        Ok(Cuda {
            __library,
            cuGetErrorString,
            cuInit,
            cuDriverGetVersion,
            cuDeviceGet,
            cuDeviceGetCount,
            cuDeviceGetName,
            cuDeviceGetUuid_v2,
            cuDevicePrimaryCtxRetain,
            cuDevicePrimaryCtxGetState,
            cuCtxSetCurrent,
            cuCtxGetCurrent,
            cuCtxSynchronize,
            cuModuleLoadData,
            cuModuleGetFunction,
            cuMemAlloc_v2,
            cuMemFree_v2,
            cuMemGetAddressRange_v2,
            cuMemFreeHost,
            cuMemHostAlloc,
            cuMemHostGetDevicePointer_v2,
            cuIpcGetMemHandle,
            cuIpcOpenMemHandle_v2,
            cuIpcCloseMemHandle,
            cuMemHostRegister_v2,
            cuMemHostUnregister,
            cuMemcpyHtoDAsync_v2,
            cuMemcpyDtoHAsync_v2,
            cuMemcpyDtoDAsync_v2,
            cuMemcpy2DAsync_v2,
            cuMemsetD8Async,
            cuPointerGetAttributes,
            cuStreamCreate,
            cuStreamGetFlags,
            cuStreamGetId,
            cuStreamWaitEvent,
            cuStreamBeginCapture_v2,
            cuThreadExchangeStreamCaptureMode,
            cuStreamEndCapture,
            cuStreamIsCapturing,
            cuStreamGetCaptureInfo_v2,
            cuStreamQuery,
            cuStreamSynchronize,
            cuStreamDestroy_v2,
            cuEventCreate,
            cuEventRecord,
            cuEventQuery,
            cuEventSynchronize,
            cuEventDestroy_v2,
            cuStreamBatchMemOp_v2,
            cuLaunchKernel,
            cuGraphInstantiateWithFlags,
            cuGraphUpload,
            cuGraphLaunch,
            cuGraphExecDestroy,
            cuGraphDestroy,
            cuUserObjectCreate,
            cuGraphRetainUserObject,
            cuCtxEnablePeerAccess,
        })
    }
    pub unsafe fn cuGetErrorString(
        &self,
        error: CUresult,
        pStr: *mut *const ::std::ffi::c_char,
    ) -> CUresult {
        unsafe { (self.cuGetErrorString)(error, pStr) }
    }
    pub unsafe fn cuInit(&self, Flags: ::std::ffi::c_uint) -> CUresult {
        unsafe { (self.cuInit)(Flags) }
    }
    pub unsafe fn cuDriverGetVersion(&self, driverVersion: *mut ::std::ffi::c_int) -> CUresult {
        unsafe { (self.cuDriverGetVersion)(driverVersion) }
    }
    pub unsafe fn cuDeviceGet(
        &self,
        device: *mut CUdevice,
        ordinal: ::std::ffi::c_int,
    ) -> CUresult {
        unsafe { (self.cuDeviceGet)(device, ordinal) }
    }
    pub unsafe fn cuDeviceGetCount(&self, count: *mut ::std::ffi::c_int) -> CUresult {
        unsafe { (self.cuDeviceGetCount)(count) }
    }
    pub unsafe fn cuDeviceGetName(
        &self,
        name: *mut ::std::ffi::c_char,
        len: ::std::ffi::c_int,
        dev: CUdevice,
    ) -> CUresult {
        unsafe { (self.cuDeviceGetName)(name, len, dev) }
    }
    pub unsafe fn cuDeviceGetUuid_v2(&self, uuid: *mut CUuuid, dev: CUdevice) -> CUresult {
        unsafe { (self.cuDeviceGetUuid_v2)(uuid, dev) }
    }
    pub unsafe fn cuDevicePrimaryCtxRetain(&self, pctx: *mut CUcontext, dev: CUdevice) -> CUresult {
        unsafe { (self.cuDevicePrimaryCtxRetain)(pctx, dev) }
    }
    pub unsafe fn cuDevicePrimaryCtxGetState(
        &self,
        dev: CUdevice,
        flags: *mut ::std::ffi::c_uint,
        active: *mut ::std::ffi::c_int,
    ) -> CUresult {
        unsafe { (self.cuDevicePrimaryCtxGetState)(dev, flags, active) }
    }
    pub unsafe fn cuCtxSetCurrent(&self, ctx: CUcontext) -> CUresult {
        unsafe { (self.cuCtxSetCurrent)(ctx) }
    }
    pub unsafe fn cuCtxGetCurrent(&self, pctx: *mut CUcontext) -> CUresult {
        unsafe { (self.cuCtxGetCurrent)(pctx) }
    }
    pub unsafe fn cuCtxSynchronize(&self) -> CUresult {
        unsafe { (self.cuCtxSynchronize)() }
    }
    pub unsafe fn cuModuleLoadData(
        &self,
        module: *mut CUmodule,
        image: *const ::std::ffi::c_void,
    ) -> CUresult {
        unsafe { (self.cuModuleLoadData)(module, image) }
    }
    pub unsafe fn cuModuleGetFunction(
        &self,
        hfunc: *mut CUfunction,
        hmod: CUmodule,
        name: *const ::std::ffi::c_char,
    ) -> CUresult {
        unsafe { (self.cuModuleGetFunction)(hfunc, hmod, name) }
    }
    pub unsafe fn cuMemAlloc_v2(&self, dptr: *mut CUdeviceptr, bytesize: usize) -> CUresult {
        unsafe { (self.cuMemAlloc_v2)(dptr, bytesize) }
    }
    pub unsafe fn cuMemFree_v2(&self, dptr: CUdeviceptr) -> CUresult {
        unsafe { (self.cuMemFree_v2)(dptr) }
    }
    pub unsafe fn cuMemGetAddressRange_v2(
        &self,
        pbase: *mut CUdeviceptr,
        psize: *mut usize,
        dptr: CUdeviceptr,
    ) -> CUresult {
        unsafe { (self.cuMemGetAddressRange_v2)(pbase, psize, dptr) }
    }
    pub unsafe fn cuMemFreeHost(&self, p: *mut ::std::ffi::c_void) -> CUresult {
        unsafe { (self.cuMemFreeHost)(p) }
    }
    pub unsafe fn cuMemHostAlloc(
        &self,
        pp: *mut *mut ::std::ffi::c_void,
        bytesize: usize,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuMemHostAlloc)(pp, bytesize, Flags) }
    }
    pub unsafe fn cuMemHostGetDevicePointer_v2(
        &self,
        pdptr: *mut CUdeviceptr,
        p: *mut ::std::ffi::c_void,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuMemHostGetDevicePointer_v2)(pdptr, p, Flags) }
    }
    pub unsafe fn cuIpcGetMemHandle(
        &self,
        pHandle: *mut CUipcMemHandle,
        dptr: CUdeviceptr,
    ) -> CUresult {
        unsafe { (self.cuIpcGetMemHandle)(pHandle, dptr) }
    }
    pub unsafe fn cuIpcOpenMemHandle_v2(
        &self,
        pdptr: *mut CUdeviceptr,
        handle: CUipcMemHandle,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuIpcOpenMemHandle_v2)(pdptr, handle, Flags) }
    }
    pub unsafe fn cuIpcCloseMemHandle(&self, dptr: CUdeviceptr) -> CUresult {
        unsafe { (self.cuIpcCloseMemHandle)(dptr) }
    }
    pub unsafe fn cuMemHostRegister_v2(
        &self,
        p: *mut ::std::ffi::c_void,
        bytesize: usize,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuMemHostRegister_v2)(p, bytesize, Flags) }
    }
    pub unsafe fn cuMemHostUnregister(&self, p: *mut ::std::ffi::c_void) -> CUresult {
        unsafe { (self.cuMemHostUnregister)(p) }
    }
    pub unsafe fn cuMemcpyHtoDAsync_v2(
        &self,
        dstDevice: CUdeviceptr,
        srcHost: *const ::std::ffi::c_void,
        ByteCount: usize,
        hStream: CUstream,
    ) -> CUresult {
        unsafe { (self.cuMemcpyHtoDAsync_v2)(dstDevice, srcHost, ByteCount, hStream) }
    }
    pub unsafe fn cuMemcpyDtoHAsync_v2(
        &self,
        dstHost: *mut ::std::ffi::c_void,
        srcDevice: CUdeviceptr,
        ByteCount: usize,
        hStream: CUstream,
    ) -> CUresult {
        unsafe { (self.cuMemcpyDtoHAsync_v2)(dstHost, srcDevice, ByteCount, hStream) }
    }
    pub unsafe fn cuMemcpyDtoDAsync_v2(
        &self,
        dstDevice: CUdeviceptr,
        srcDevice: CUdeviceptr,
        ByteCount: usize,
        hStream: CUstream,
    ) -> CUresult {
        unsafe { (self.cuMemcpyDtoDAsync_v2)(dstDevice, srcDevice, ByteCount, hStream) }
    }
    pub unsafe fn cuMemcpy2DAsync_v2(
        &self,
        pCopy: *const CUDA_MEMCPY2D,
        hStream: CUstream,
    ) -> CUresult {
        unsafe { (self.cuMemcpy2DAsync_v2)(pCopy, hStream) }
    }
    pub unsafe fn cuMemsetD8Async(
        &self,
        dstDevice: CUdeviceptr,
        uc: ::std::ffi::c_uchar,
        N: usize,
        hStream: CUstream,
    ) -> CUresult {
        unsafe { (self.cuMemsetD8Async)(dstDevice, uc, N, hStream) }
    }
    pub unsafe fn cuPointerGetAttributes(
        &self,
        numAttributes: ::std::ffi::c_uint,
        attributes: *mut CUpointer_attribute,
        data: *mut *mut ::std::ffi::c_void,
        ptr: CUdeviceptr,
    ) -> CUresult {
        unsafe { (self.cuPointerGetAttributes)(numAttributes, attributes, data, ptr) }
    }
    pub unsafe fn cuStreamCreate(
        &self,
        phStream: *mut CUstream,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuStreamCreate)(phStream, Flags) }
    }
    pub unsafe fn cuStreamGetFlags(
        &self,
        hStream: CUstream,
        flags: *mut ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuStreamGetFlags)(hStream, flags) }
    }
    pub unsafe fn cuStreamGetId(
        &self,
        hStream: CUstream,
        streamId: *mut ::std::ffi::c_ulonglong,
    ) -> CUresult {
        unsafe { (self.cuStreamGetId)(hStream, streamId) }
    }
    pub unsafe fn cuStreamWaitEvent(
        &self,
        hStream: CUstream,
        hEvent: CUevent,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuStreamWaitEvent)(hStream, hEvent, Flags) }
    }
    pub unsafe fn cuStreamBeginCapture_v2(
        &self,
        hStream: CUstream,
        mode: CUstreamCaptureMode,
    ) -> CUresult {
        unsafe { (self.cuStreamBeginCapture_v2)(hStream, mode) }
    }
    pub unsafe fn cuThreadExchangeStreamCaptureMode(
        &self,
        mode: *mut CUstreamCaptureMode,
    ) -> CUresult {
        unsafe { (self.cuThreadExchangeStreamCaptureMode)(mode) }
    }
    pub unsafe fn cuStreamEndCapture(&self, hStream: CUstream, phGraph: *mut CUgraph) -> CUresult {
        unsafe { (self.cuStreamEndCapture)(hStream, phGraph) }
    }
    pub unsafe fn cuStreamIsCapturing(
        &self,
        hStream: CUstream,
        captureStatus: *mut CUstreamCaptureStatus,
    ) -> CUresult {
        unsafe { (self.cuStreamIsCapturing)(hStream, captureStatus) }
    }
    pub unsafe fn cuStreamGetCaptureInfo_v2(
        &self,
        hStream: CUstream,
        captureStatus_out: *mut CUstreamCaptureStatus,
        id_out: *mut cuuint64_t,
        graph_out: *mut CUgraph,
        dependencies_out: *mut *const CUgraphNode,
        numDependencies_out: *mut usize,
    ) -> CUresult {
        unsafe {
            (self.cuStreamGetCaptureInfo_v2)(
                hStream,
                captureStatus_out,
                id_out,
                graph_out,
                dependencies_out,
                numDependencies_out,
            )
        }
    }
    pub unsafe fn cuStreamQuery(&self, hStream: CUstream) -> CUresult {
        unsafe { (self.cuStreamQuery)(hStream) }
    }
    pub unsafe fn cuStreamSynchronize(&self, hStream: CUstream) -> CUresult {
        unsafe { (self.cuStreamSynchronize)(hStream) }
    }
    pub unsafe fn cuStreamDestroy_v2(&self, hStream: CUstream) -> CUresult {
        unsafe { (self.cuStreamDestroy_v2)(hStream) }
    }
    pub unsafe fn cuEventCreate(
        &self,
        phEvent: *mut CUevent,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuEventCreate)(phEvent, Flags) }
    }
    pub unsafe fn cuEventRecord(&self, hEvent: CUevent, hStream: CUstream) -> CUresult {
        unsafe { (self.cuEventRecord)(hEvent, hStream) }
    }
    pub unsafe fn cuEventQuery(&self, hEvent: CUevent) -> CUresult {
        unsafe { (self.cuEventQuery)(hEvent) }
    }
    pub unsafe fn cuEventSynchronize(&self, hEvent: CUevent) -> CUresult {
        unsafe { (self.cuEventSynchronize)(hEvent) }
    }
    pub unsafe fn cuEventDestroy_v2(&self, hEvent: CUevent) -> CUresult {
        unsafe { (self.cuEventDestroy_v2)(hEvent) }
    }
    pub unsafe fn cuStreamBatchMemOp_v2(
        &self,
        stream: CUstream,
        count: ::std::ffi::c_uint,
        paramArray: *mut CUstreamBatchMemOpParams,
        flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuStreamBatchMemOp_v2)(stream, count, paramArray, flags) }
    }
    pub unsafe fn cuLaunchKernel(
        &self,
        f: CUfunction,
        gridDimX: ::std::ffi::c_uint,
        gridDimY: ::std::ffi::c_uint,
        gridDimZ: ::std::ffi::c_uint,
        blockDimX: ::std::ffi::c_uint,
        blockDimY: ::std::ffi::c_uint,
        blockDimZ: ::std::ffi::c_uint,
        sharedMemBytes: ::std::ffi::c_uint,
        hStream: CUstream,
        kernelParams: *mut *mut ::std::ffi::c_void,
        extra: *mut *mut ::std::ffi::c_void,
    ) -> CUresult {
        unsafe {
            (self.cuLaunchKernel)(
                f,
                gridDimX,
                gridDimY,
                gridDimZ,
                blockDimX,
                blockDimY,
                blockDimZ,
                sharedMemBytes,
                hStream,
                kernelParams,
                extra,
            )
        }
    }
    pub unsafe fn cuGraphInstantiateWithFlags(
        &self,
        phGraphExec: *mut CUgraphExec,
        hGraph: CUgraph,
        flags: ::std::ffi::c_ulonglong,
    ) -> CUresult {
        unsafe { (self.cuGraphInstantiateWithFlags)(phGraphExec, hGraph, flags) }
    }
    pub unsafe fn cuGraphUpload(&self, hGraphExec: CUgraphExec, hStream: CUstream) -> CUresult {
        unsafe { (self.cuGraphUpload)(hGraphExec, hStream) }
    }
    pub unsafe fn cuGraphLaunch(&self, hGraphExec: CUgraphExec, hStream: CUstream) -> CUresult {
        unsafe { (self.cuGraphLaunch)(hGraphExec, hStream) }
    }
    pub unsafe fn cuGraphExecDestroy(&self, hGraphExec: CUgraphExec) -> CUresult {
        unsafe { (self.cuGraphExecDestroy)(hGraphExec) }
    }
    pub unsafe fn cuGraphDestroy(&self, hGraph: CUgraph) -> CUresult {
        unsafe { (self.cuGraphDestroy)(hGraph) }
    }
    pub unsafe fn cuUserObjectCreate(
        &self,
        object_out: *mut CUuserObject,
        ptr: *mut ::std::ffi::c_void,
        destroy: CUhostFn,
        initialRefcount: ::std::ffi::c_uint,
        flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuUserObjectCreate)(object_out, ptr, destroy, initialRefcount, flags) }
    }
    pub unsafe fn cuGraphRetainUserObject(
        &self,
        graph: CUgraph,
        object: CUuserObject,
        count: ::std::ffi::c_uint,
        flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuGraphRetainUserObject)(graph, object, count, flags) }
    }
    pub unsafe fn cuCtxEnablePeerAccess(
        &self,
        peerContext: CUcontext,
        Flags: ::std::ffi::c_uint,
    ) -> CUresult {
        unsafe { (self.cuCtxEnablePeerAccess)(peerContext, Flags) }
    }
}
