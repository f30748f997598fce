//! Declarations of NCCL 2.28.3, made by `cargo xtask codegen`. Do not edit.

pub type cudaStream_t = *mut ::std::ffi::c_void;
#[repr(C)]
#[derive(Debug)]
pub struct ncclComm {
    _unused: [u8; 0],
}
pub type ncclComm_t = *mut ncclComm;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ncclUniqueId {
    pub internal: [::std::ffi::c_char; 128usize],
}
pub const ncclSuccess: ncclResult_t = 0;
pub const ncclUnhandledCudaError: ncclResult_t = 1;
pub const ncclSystemError: ncclResult_t = 2;
pub const ncclInternalError: ncclResult_t = 3;
pub const ncclInvalidArgument: ncclResult_t = 4;
pub const ncclInvalidUsage: ncclResult_t = 5;
pub const ncclRemoteError: ncclResult_t = 6;
pub const ncclInProgress: ncclResult_t = 7;
pub const ncclNumResults: ncclResult_t = 8;
pub type ncclResult_t = ::std::ffi::c_uint;
pub const ncclSum: ncclRedOp_t = 0;
pub const ncclProd: ncclRedOp_t = 1;
pub const ncclMax: ncclRedOp_t = 2;
pub const ncclMin: ncclRedOp_t = 3;
pub const ncclAvg: ncclRedOp_t = 4;
pub const ncclNumOps: ncclRedOp_t = 5;
pub const ncclMaxRedOp: ncclRedOp_t = 2147483647;
pub type ncclRedOp_t = ::std::ffi::c_uint;
pub const ncclInt8: ncclDataType_t = 0;
pub const ncclChar: ncclDataType_t = 0;
pub const ncclUint8: ncclDataType_t = 1;
pub const ncclInt32: ncclDataType_t = 2;
pub const ncclInt: ncclDataType_t = 2;
pub const ncclUint32: ncclDataType_t = 3;
pub const ncclInt64: ncclDataType_t = 4;
pub const ncclUint64: ncclDataType_t = 5;
pub const ncclFloat16: ncclDataType_t = 6;
pub const ncclHalf: ncclDataType_t = 6;
pub const ncclFloat32: ncclDataType_t = 7;
pub const ncclFloat: ncclDataType_t = 7;
pub const ncclFloat64: ncclDataType_t = 8;
pub const ncclDouble: ncclDataType_t = 8;
pub const ncclBfloat16: ncclDataType_t = 9;
pub const ncclFloat8e4m3: ncclDataType_t = 10;
pub const ncclFloat8e5m2: ncclDataType_t = 11;
pub const ncclNumTypes: ncclDataType_t = 12;
pub type ncclDataType_t = ::std::ffi::c_uint;
pub struct Nccl {
    pub __library: ::libloading::Library,
    pub ncclGetVersion: unsafe extern "C" fn(version: *mut ::std::ffi::c_int) -> ncclResult_t,
    pub ncclGetUniqueId: unsafe extern "C" fn(uniqueId: *mut ncclUniqueId) -> ncclResult_t,
    pub ncclCommInitRank: unsafe extern "C" fn(
        comm: *mut ncclComm_t,
        nranks: ::std::ffi::c_int,
        commId: ncclUniqueId,
        rank: ::std::ffi::c_int,
    ) -> ncclResult_t,
    pub ncclCommFinalize: unsafe extern "C" fn(comm: ncclComm_t) -> ncclResult_t,
    pub ncclCommDestroy: unsafe extern "C" fn(comm: ncclComm_t) -> ncclResult_t,
    pub ncclCommAbort: unsafe extern "C" fn(comm: ncclComm_t) -> ncclResult_t,
    pub ncclGetErrorString: unsafe extern "C" fn(result: ncclResult_t) -> *const ::std::ffi::c_char,
    pub ncclGetLastError: unsafe extern "C" fn(comm: ncclComm_t) -> *const ::std::ffi::c_char,
    pub ncclCommGetAsyncError:
        unsafe extern "C" fn(comm: ncclComm_t, asyncError: *mut ncclResult_t) -> ncclResult_t,
    pub ncclReduce: unsafe extern "C" fn(
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        root: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclBroadcast: unsafe extern "C" fn(
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        root: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclAllReduce: unsafe extern "C" fn(
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclReduceScatter: unsafe extern "C" fn(
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        recvcount: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclAllGather: unsafe extern "C" fn(
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        sendcount: usize,
        datatype: ncclDataType_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclSend: unsafe extern "C" fn(
        sendbuff: *const ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        peer: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclRecv: unsafe extern "C" fn(
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        peer: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t,
    pub ncclGroupStart: unsafe extern "C" fn() -> ncclResult_t,
    pub ncclGroupEnd: unsafe extern "C" fn() -> ncclResult_t,
}
impl Nccl {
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
        let ncclGetVersion = unsafe { __library.get(b"ncclGetVersion\0") }.map(|sym| *sym)?;
        let ncclGetUniqueId = unsafe { __library.get(b"ncclGetUniqueId\0") }.map(|sym| *sym)?;
        let ncclCommInitRank = unsafe { __library.get(b"ncclCommInitRank\0") }.map(|sym| *sym)?;
        let ncclCommFinalize = unsafe { __library.get(b"ncclCommFinalize\0") }.map(|sym| *sym)?;
        let ncclCommDestroy = unsafe { __library.get(b"ncclCommDestroy\0") }.map(|sym| *sym)?;
        let ncclCommAbort = unsafe { __library.get(b"ncclCommAbort\0") }.map(|sym| *sym)?;
        let ncclGetErrorString =
            unsafe { __library.get(b"ncclGetErrorString\0") }.map(|sym| *sym)?;
        let ncclGetLastError = unsafe { __library.get(b"ncclGetLastError\0") }.map(|sym| *sym)?;
        let ncclCommGetAsyncError =
            unsafe { __library.get(b"ncclCommGetAsyncError\0") }.map(|sym| *sym)?;
        let ncclReduce = unsafe { __library.get(b"ncclReduce\0") }.map(|sym| *sym)?;
        let ncclBroadcast = unsafe { __library.get(b"ncclBroadcast\0") }.map(|sym| *sym)?;
        let ncclAllReduce = unsafe { __library.get(b"ncclAllReduce\0") }.map(|sym| *sym)?;
        let ncclReduceScatter = unsafe { __library.get(b"ncclReduceScatter\0") }.map(|sym| *sym)?;
        let ncclAllGather = unsafe { __library.get(b"ncclAllGather\0") }.map(|sym| *sym)?;
        let ncclSend = unsafe { __library.get(b"ncclSend\0") }.map(|sym| *sym)?;
        let ncclRecv = unsafe { __library.get(b"ncclRecv\0") }.map(|sym| *sym)?;
        let ncclGroupStart = unsafe { __library.get(b"ncclGroupStart\0") }.map(|sym| *sym)?;
        let ncclGroupEnd = unsafe { __library.get(b"ncclGroupEnd\0") }.map(|sym| *sym)?;
        Ok(Nccl {
            __library,
            ncclGetVersion,
            ncclGetUniqueId,
            ncclCommInitRank,
            ncclCommFinalize,
            ncclCommDestroy,
            ncclCommAbort,
            ncclGetErrorString,
            ncclGetLastError,
            ncclCommGetAsyncError,
            ncclReduce,
            ncclBroadcast,
            ncclAllReduce,
            ncclReduceScatter,
            ncclAllGather,
            ncclSend,
            ncclRecv,
            ncclGroupStart,
            ncclGroupEnd,
        })
    }
    pub unsafe fn ncclGetVersion(&self, version: *mut ::std::ffi::c_int) -> ncclResult_t {
        unsafe { (self.ncclGetVersion)(version) }
    }
    pub unsafe fn ncclGetUniqueId(&self, uniqueId: *mut ncclUniqueId) -> ncclResult_t {
        unsafe { (self.ncclGetUniqueId)(uniqueId) }
    }
    pub unsafe fn ncclCommInitRank(
        &self,
        comm: *mut ncclComm_t,
        nranks: ::std::ffi::c_int,
        commId: ncclUniqueId,
        rank: ::std::ffi::c_int,
    ) -> ncclResult_t {
        unsafe { (self.ncclCommInitRank)(comm, nranks, commId, rank) }
    }
    pub unsafe fn ncclCommFinalize(&self, comm: ncclComm_t) -> ncclResult_t {
        unsafe { (self.ncclCommFinalize)(comm) }
    }
    pub unsafe fn ncclCommDestroy(&self, comm: ncclComm_t) -> ncclResult_t {
        unsafe { (self.ncclCommDestroy)(comm) }
    }
    pub unsafe fn ncclCommAbort(&self, comm: ncclComm_t) -> ncclResult_t {
        unsafe { (self.ncclCommAbort)(comm) }
    }
    pub unsafe fn ncclGetErrorString(&self, result: ncclResult_t) -> *const ::std::ffi::c_char {
        unsafe { (self.ncclGetErrorString)(result) }
    }
    pub unsafe fn ncclGetLastError(&self, comm: ncclComm_t) -> *const ::std::ffi::c_char {
        unsafe { (self.ncclGetLastError)(comm) }
    }
    pub unsafe fn ncclCommGetAsyncError(
        &self,
        comm: ncclComm_t,
        asyncError: *mut ncclResult_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclCommGetAsyncError)(comm, asyncError) }
    }
    pub unsafe fn ncclReduce(
        &self,
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        root: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclReduce)(sendbuff, recvbuff, count, datatype, op, root, comm, stream) }
    }
    pub unsafe fn ncclBroadcast(
        &self,
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        root: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclBroadcast)(sendbuff, recvbuff, count, datatype, root, comm, stream) }
    }
    pub unsafe fn ncclAllReduce(
        &self,
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclAllReduce)(sendbuff, recvbuff, count, datatype, op, comm, stream) }
    }
    pub unsafe fn ncclReduceScatter(
        &self,
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        recvcount: usize,
        datatype: ncclDataType_t,
        op: ncclRedOp_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe {
            (self.ncclReduceScatter)(sendbuff, recvbuff, recvcount, datatype, op, comm, stream)
        }
    }
    pub unsafe fn ncclAllGather(
        &self,
        sendbuff: *const ::std::ffi::c_void,
        recvbuff: *mut ::std::ffi::c_void,
        sendcount: usize,
        datatype: ncclDataType_t,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclAllGather)(sendbuff, recvbuff, sendcount, datatype, comm, stream) }
    }
    pub unsafe fn ncclSend(
        &self,
        sendbuff: *const ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        peer: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclSend)(sendbuff, count, datatype, peer, comm, stream) }
    }
    pub unsafe fn ncclRecv(
        &self,
        recvbuff: *mut ::std::ffi::c_void,
        count: usize,
        datatype: ncclDataType_t,
        peer: ::std::ffi::c_int,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        unsafe { (self.ncclRecv)(recvbuff, count, datatype, peer, comm, stream) }
    }
    pub unsafe fn ncclGroupStart(&self) -> ncclResult_t {
        unsafe { (self.ncclGroupStart)() }
    }
    pub unsafe fn ncclGroupEnd(&self) -> ncclResult_t {
        unsafe { (self.ncclGroupEnd)() }
    }
}
