//! The guarantees of `docs/errors.md` on a real GPU, through `staged`, `ipc` and `nccl`.

use std::ffi::c_void;
use std::thread;
use std::time::{Duration, Instant};

use allcomm::ErrorKind::{PeerLeft, Timeout};
use allcomm::{Config, DeviceArray, Op};

use super::fatal::{FAULT, Fault, compute, say};
use super::mismatch;
use super::stage::{self, GPUS, Rank};

/// This timeout is long enough for NCCL to make a communicator, once it has made one before.
const TIMEOUT: (&str, &str) = ("ALLCOMM_TIMEOUT", "3s");

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_calls_differ() {
    for stage in GPUS {
        stage
            .job()
            .mostly_idle()
            .test(|| mismatch::every_kind(&stage.join(Config::new()).unwrap()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_rank_leaves() {
    let words = &["rank # dropped its communicator"];
    Fault { kinds: &[PeerLeft], words, succeeds: true, ..FAULT }.check(GPUS);
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_rank_is_stuck() {
    let words = &["ending the job: Timeout"];
    Fault { act: compute, env: &[TIMEOUT], kinds: &[Timeout], words, ..FAULT }.check(GPUS);
}

/// Both ranks agree and enqueue, but rank 1's kernel can't start, so rank 0's waits on the GPU.
#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_timeout_aborts_a_running_nccl_kernel() {
    let fault = Fault {
        act: |rank| all_reduce_after(&rank, hold_stream),
        others: |rank| all_reduce_after(&rank, |_| ()),
        env: &[TIMEOUT],
        words: &["rank 0 has its stream back, early=true: Err(Timeout", "ending the job: Timeout"],
        ..FAULT
    };
    fault.check(&GPUS[2..]);
}

/// How long a stream is held, which is well past the timeout.
const HOLD: Duration = Duration::from_secs(12);

fn all_reduce_after(rank: &Rank, prepare: fn(&Rank)) {
    let mut array = DeviceArray::from_slice(&rank.stream, &[1u32; stage::LENGTHS[1]]).unwrap();
    prepare(rank);
    let start = Instant::now();
    let result = rank.world.all_reduce_in_place(&mut array, Op::Sum);
    rank.stream.synchronize().unwrap();
    let me = rank.world.rank();
    let early = start.elapsed() < HOLD / 2;
    say(&format!("rank {me} has its stream back, early={early}: {result:?}"));
}

/// A host function holds the stream as a long kernel would, and leaves the shared GPU to the peer.
fn hold_stream(rank: &Rank) {
    extern "C" fn sleep(_: *mut c_void) {
        thread::sleep(HOLD);
    }
    let _current = rank.stream.device().make_current().unwrap();
    let stream = rank.stream.as_raw().cast();
    let nothing = std::ptr::null_mut();
    // SAFETY: the stream is live, and the function ignores its argument.
    unsafe { cudarc::driver::result::stream::launch_host_function(stream, sleep, nothing) }
        .unwrap();
}
