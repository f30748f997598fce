//! The worker on one node and across hosts, with host arrays, a simulated GPU and a real one.

use allcomm::ErrorKind::{InvalidArgument, Mismatch, OutOfMemory, PeerFailed};
use allcomm::{BufferMut, Config, DeviceArray, ErrorKind, HostArray, Op, Result};
use allcomm_launch::Job;
use allcomm_sim::Sim;
use allcomm_worker::Worker;

const LIMIT: usize = 4096;

fn worker(config: Config) -> Worker {
    Worker::with_limit(allcomm::init_with(config).unwrap(), LIMIT).unwrap()
}

fn simulated() -> Worker {
    worker(Config::new().open_device(Sim::sharing(0).device()))
}

#[track_caller]
fn fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it succeeded");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn sums_and_products<B: BufferMut<f64>>(worker: &Worker, store: impl Fn(&[f64]) -> B) {
    let ranks = worker.size() as i32;
    let load = |array: &B, len| {
        let mut values = vec![0.0; len];
        worker.world().copy(array, 0..len, &mut values, 0).map(|()| values).unwrap()
    };
    for (len, cached) in [(32, 256), (0, 0), (1300, LIMIT)] {
        let input = Vec::from_iter((0..len as u32).map(|at| f64::from(at % 32)));
        let src = store(&input);
        let mut dst = store(&vec![-1.0; len]);
        assert!(len != 32 || !worker.cache().sizes().contains(&cached));
        worker.all_reduce(&src, "+".parse().unwrap(), &mut dst).unwrap();
        assert_eq!(worker.cache().sizes().contains(&cached), worker.spans_nodes());
        assert!(load(&dst, len).into_iter().eq(input.iter().map(|x| x * f64::from(ranks))));
        worker.all_reduce_in_place(&mut dst, "*".parse().unwrap()).unwrap();
        assert!(
            load(&dst, len)
                .into_iter()
                .eq(input.iter().map(|x| (x * f64::from(ranks)).powi(ranks)))
        );
        worker.all_reduce(&src, Op::Avg, &mut dst).unwrap();
        assert_eq!(load(&dst, len), input);
    }
    assert!(worker.spans_nodes() || worker.cache().sizes().is_empty());

    let is_odd = worker.rank() == 1;
    let src = store(&[1.0; 1300]);
    let mut dst = store(&vec![7.0; 1300 + usize::from(is_odd)]);
    fails(worker.all_reduce_in_place(&mut dst, Op::Sum), Mismatch, "1301");
    fails(
        worker.all_reduce(&src, Op::Sum, &mut dst),
        if is_odd { InvalidArgument } else { PeerFailed },
        "1301",
    );
    assert_eq!(load(&dst, 1300), [7.0; 1300]);
}

fn everything(worker: impl Fn() -> Worker) {
    sums_and_products(&worker(), <[f64]>::to_vec);
    let worker = worker();
    let stream = worker.device().unwrap().new_stream().unwrap();
    sums_and_products(&worker, |values| DeviceArray::from_slice(&stream, values).unwrap());
    let lease = worker.shared(&DeviceArray::<f32>::zeros(&stream, [3, 5]).unwrap()).unwrap();
    assert!(lease.array().is_pinned() && lease.layout().shape() == [3, 5]);
}

#[test]
fn on_one_node() {
    Job::new(3).test(|| everything(simulated));
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_uneven_and_interleaved() {
    Job::new(4).hosts(&[0, 1, 0, 0]).test(|| {
        let worker = simulated();
        let place = [(0, 3), (0, 1), (1, 3), (2, 3)][worker.rank()];
        assert_eq!(
            ((worker.local_rank(), worker.local_size()), worker.spans_nodes()),
            (place, true)
        );
        everything(simulated);

        let _lease = worker.shared(&[0u8; 4000]).unwrap();
        let mut ones = [1usize; 100];
        worker.all_reduce_in_place(&mut ones, Op::Sum).unwrap();
        assert_eq!(ones, [4; 100]);
        if worker.rank() != 1 {
            fails(worker.shared(&vec![0u8; worker.rank() / 3]), Mismatch, "rank 3's size");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_on_one_node() {
    Job::new(3).test(|| everything(|| worker(Config::new())));
}

#[test]
#[ignore = "needs a GPU and network namespaces"]
fn gpu_hosts_uneven() {
    Job::new(3).hosts(&[0, 1, 0]).test(|| everything(|| worker(Config::new())));
}

#[test]
fn leases_are_exclusive_and_all_ranks_evict_alike() {
    Job::new(2).env("CUDA_VISIBLE_DEVICES", "").test(|| {
        let worker = worker(Config::new());
        let state =
            || (worker.cache().sizes().to_vec(), worker.cache().hits(), worker.cache().misses());
        let address = worker.shared(&[0f64; 32]).unwrap().as_ptr().addr();
        let first = worker.shared(&HostArray::<f32>::zeros([8, 8]).unwrap()).unwrap();
        assert_eq!((first.as_ptr().addr(), first.layout().shape()), (address, &[8, 8][..]));
        assert_eq!(state(), (vec![256], 1, 1));

        // One rank's lease is enough to make the entry taken on both.
        let kept = (worker.rank() == 0).then_some(first);
        let second = worker.shared(&[0u8; 256]).unwrap();
        assert!(second.as_ptr().addr().abs_diff(address) >= 256);
        fails(worker.shared(&[0u8; 3600]), OutOfMemory, "leases hold");
        drop(second);
        drop(worker.shared(&[0u8; 3600]).unwrap());
        assert_eq!(state(), (vec![256, 3600], 1, 3));
        drop(kept);
        drop(worker.shared(&[0u8; 256]).unwrap());
        drop(worker.shared(&[0u8; 1000]).unwrap());

        fails(worker.shared(&[0u8; LIMIT + 1]), OutOfMemory, "limit is 4096 bytes");
        fails(worker.shared(&vec![0u8; 8 + worker.rank()]), Mismatch, "is 9, but rank 0's is 8");
        assert_eq!(state(), (vec![256, 1000], 2, 4));
        fails(Worker::with_limit(allcomm::init().unwrap(), worker.rank()), Mismatch, "limit");
    });
}

#[test]
fn ten_thousand_sizes_stay_under_the_limit_and_leak_nothing() {
    Job::new(2).env("CUDA_VISIBLE_DEVICES", "").test(|| {
        let worker = Worker::with_limit(allcomm::init().unwrap(), 1 << 20).unwrap();
        let array = vec![0u8; 10_000];
        let mut descriptors = None;
        for len in 0..10_000 {
            worker.shared(&array[..len]).unwrap().fill(1);
            assert!(worker.cache().bytes() <= 1 << 20);
            if len % 1000 == 999 {
                let open = std::fs::read_dir("/proc/self/fd").unwrap().count();
                let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
                assert!(
                    open <= *descriptors.get_or_insert(open)
                        && maps.matches("memfd:allcomm").count() < 140
                );
            }
        }
        assert_eq!(worker.cache().misses(), 10_000);
    });
}
