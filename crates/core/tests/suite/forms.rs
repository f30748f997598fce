//! The blocking, started and enqueued forms of each collective.

use std::sync::Arc;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{
    BufferMut, Communicator, Config, DeviceArray, HostArray, Op, Owned, Parts, Result, Stream,
};

use crate::common::gpus::{Gate, REAL, SIMULATED, Setting};
use crate::common::{fails, host_routes, on_host_routes, on_threads, still_works};

/// What a destination holds where no call has written.
const UNWRITTEN: i64 = -1;

/// A row of the table of typed collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Row {
    AllReduce,
    AllReduceInPlace,
    Reduce,
    ReduceInPlace,
    ReduceScatter,
    Scan,
    ScanInPlace,
    ExclusiveScan,
    ExclusiveScanInPlace,
    Broadcast,
    AllGather,
    AllGatherInPlace,
    Gather,
    Scatter,
    AllToAll,
    ReduceScatterVarying,
    AllGatherVarying,
    GatherVarying,
    ScatterVarying,
    AllToAllVarying,
}
use Row::*;

const EQUAL: &[Row] = &[
    AllReduce,
    AllReduceInPlace,
    Reduce,
    ReduceInPlace,
    ReduceScatter,
    Scan,
    ScanInPlace,
    ExclusiveScan,
    ExclusiveScanInPlace,
    Broadcast,
    AllGather,
    AllGatherInPlace,
    Gather,
    Scatter,
    AllToAll,
];
const VARYING: &[Row] =
    &[ReduceScatterVarying, AllGatherVarying, GatherVarying, ScatterVarying, AllToAllVarying];

fn all_rows() -> impl Iterator<Item = Row> {
    EQUAL.iter().chain(VARYING).copied()
}

/// One rank's call of a row. Its sums are of integers, and its root is the last rank unless a test changes that.
#[derive(Clone, Copy, Debug)]
struct Case {
    row: Row,
    /// The elements in a block. A varying block has none, so many or twice as many.
    len: usize,
    rank: usize,
    size: usize,
    root: usize,
}

impl Case {
    fn new(world: &Communicator, row: Row, len: usize) -> Self {
        Self { row, len, rank: world.rank(), size: world.size(), root: world.size() - 1 }
    }

    /// The block that goes `from` one rank `to` another.
    fn block(self, from: usize, to: usize) -> Vec<i64> {
        let is_personal = matches!(
            self.row,
            ReduceScatter
                | Scatter
                | AllToAll
                | ReduceScatterVarying
                | ScatterVarying
                | AllToAllVarying
        );
        let to = if is_personal { to } else { 0 };
        let multiple = match self.row {
            ReduceScatterVarying | ScatterVarying => to % 3,
            AllGatherVarying | GatherVarying | AllToAllVarying => (from + to) % 3,
            _ => 1,
        };
        (0..multiple * self.len)
            .map(|index| (1_000_000 * (from + 1) + 100_000 * to + index) as i64)
            .collect()
    }

    fn sent(self) -> Vec<Vec<i64>> {
        (0..self.size).map(|to| self.block(self.rank, to)).collect()
    }

    fn received(self) -> Vec<Vec<i64>> {
        (0..self.size).map(|from| self.block(from, self.rank)).collect()
    }

    /// The serial sum of the blocks that the first so many `ranks` send to this one.
    fn sum_of(self, ranks: usize) -> Vec<i64> {
        let blocks = self.received();
        (0..blocks[0].len())
            .map(|index| blocks[..ranks].iter().map(|block| block[index]).sum())
            .collect()
    }

    fn src(self) -> Vec<i64> {
        match self.row {
            ReduceScatter | Scatter | AllToAll | ReduceScatterVarying | ScatterVarying
            | AllToAllVarying => self.sent().concat(),
            _ => self.block(self.rank, 0),
        }
    }

    /// The destination before the call.
    fn dst(self) -> Vec<i64> {
        let mut dst = vec![UNWRITTEN; self.expected().len()];
        match self.row {
            AllReduceInPlace | ReduceInPlace | ScanInPlace | ExclusiveScanInPlace | Broadcast => {
                dst = self.src();
            }
            AllGatherInPlace => {
                dst[self.rank * self.len..][..self.len].copy_from_slice(&self.src());
            }
            _ => {}
        }
        dst
    }

    /// The destination after the call.
    fn expected(self) -> Vec<i64> {
        let is_root = self.rank == self.root;
        match self.row {
            Reduce | Gather | GatherVarying if !is_root => Vec::new(),
            ReduceInPlace if !is_root => self.src(),
            AllReduce | AllReduceInPlace | Reduce | ReduceInPlace | ReduceScatter
            | ReduceScatterVarying => self.sum_of(self.size),
            Scan | ScanInPlace => self.sum_of(self.rank + 1),
            ExclusiveScan | ExclusiveScanInPlace => self.sum_of(self.rank),
            Broadcast | Scatter | ScatterVarying => self.block(self.root, self.rank),
            _ => self.received().concat(),
        }
    }

    fn counts(blocks: &[Vec<i64>]) -> Vec<usize> {
        blocks.iter().map(Vec::len).collect()
    }

    fn blocking<B: BufferMut<i64>>(self, world: &Communicator, src: &B, dst: &mut B) -> Result<()> {
        let sent = Self::counts(&self.sent());
        let sent = Parts::packed(&sent);
        let received = Self::counts(&self.received());
        let received = Parts::packed(&received);
        match self.row {
            AllReduce => world.all_reduce(src, dst, Op::Sum),
            AllReduceInPlace => world.all_reduce_in_place(dst, Op::Sum),
            Reduce => world.reduce(src, dst, Op::Sum, self.root),
            ReduceInPlace => world.reduce_in_place(dst, Op::Sum, self.root),
            ReduceScatter => world.reduce_scatter(src, dst, Op::Sum),
            Scan => world.scan(src, dst, Op::Sum),
            ScanInPlace => world.scan_in_place(dst, Op::Sum),
            ExclusiveScan => world.exclusive_scan(src, dst, Op::Sum),
            ExclusiveScanInPlace => world.exclusive_scan_in_place(dst, Op::Sum),
            Broadcast => world.broadcast(dst, self.root),
            AllGather => world.all_gather(src, dst),
            AllGatherInPlace => world.all_gather_in_place(dst),
            Gather => world.gather(src, dst, self.root),
            Scatter => world.scatter(src, dst, self.root),
            AllToAll => world.all_to_all(src, dst),
            ReduceScatterVarying => world.reduce_scatter_varying(src, sent, dst, Op::Sum),
            AllGatherVarying => world.all_gather_varying(src, dst, received),
            GatherVarying => world.gather_varying(src, dst, received, self.root),
            ScatterVarying => world.scatter_varying(src, sent, dst, self.root),
            AllToAllVarying => world.all_to_all_varying(src, sent, dst, received),
        }
    }

    /// Starts the call, spoils the lists of counts, and waits for the destination.
    fn started<B: Owned<i64> + BufferMut<i64>>(
        self,
        world: &Communicator,
        src: B,
        dst: B,
    ) -> Result<B> {
        let mut sent_counts = Self::counts(&self.sent());
        let sent = Parts::packed(&sent_counts);
        let mut received_counts = Self::counts(&self.received());
        let received = Parts::packed(&received_counts);
        let request = match self.row {
            AllReduceInPlace => return world.start_all_reduce_in_place(dst, Op::Sum).wait(),
            ReduceInPlace => return world.start_reduce_in_place(dst, Op::Sum, self.root).wait(),
            ScanInPlace => return world.start_scan_in_place(dst, Op::Sum).wait(),
            ExclusiveScanInPlace => {
                return world.start_exclusive_scan_in_place(dst, Op::Sum).wait();
            }
            Broadcast => return world.start_broadcast(dst, self.root).wait(),
            AllGatherInPlace => return world.start_all_gather_in_place(dst).wait(),
            AllReduce => world.start_all_reduce(src, dst, Op::Sum),
            Reduce => world.start_reduce(src, dst, Op::Sum, self.root),
            ReduceScatter => world.start_reduce_scatter(src, dst, Op::Sum),
            Scan => world.start_scan(src, dst, Op::Sum),
            ExclusiveScan => world.start_exclusive_scan(src, dst, Op::Sum),
            AllGather => world.start_all_gather(src, dst),
            Gather => world.start_gather(src, dst, self.root),
            Scatter => world.start_scatter(src, dst, self.root),
            AllToAll => world.start_all_to_all(src, dst),
            ReduceScatterVarying => world.start_reduce_scatter_varying(src, sent, dst, Op::Sum),
            AllGatherVarying => world.start_all_gather_varying(src, dst, received),
            GatherVarying => world.start_gather_varying(src, dst, received, self.root),
            ScatterVarying => world.start_scatter_varying(src, sent, dst, self.root),
            AllToAllVarying => world.start_all_to_all_varying(src, sent, dst, received),
        };
        sent_counts.fill(usize::MAX);
        received_counts.fill(usize::MAX);
        let (_src, dst) = request.wait()?;
        Ok(dst)
    }

    fn enqueued(
        self,
        world: &Communicator,
        src: &DeviceArray<i64>,
        dst: &mut DeviceArray<i64>,
    ) -> Result<()> {
        match self.row {
            AllReduce => world.enqueue_all_reduce(src, dst, Op::Sum),
            AllReduceInPlace => world.enqueue_all_reduce_in_place(dst, Op::Sum),
            Reduce => world.enqueue_reduce(src, dst, Op::Sum, self.root),
            ReduceInPlace => world.enqueue_reduce_in_place(dst, Op::Sum, self.root),
            ReduceScatter => world.enqueue_reduce_scatter(src, dst, Op::Sum),
            Scan => world.enqueue_scan(src, dst, Op::Sum),
            ScanInPlace => world.enqueue_scan_in_place(dst, Op::Sum),
            ExclusiveScan => world.enqueue_exclusive_scan(src, dst, Op::Sum),
            ExclusiveScanInPlace => world.enqueue_exclusive_scan_in_place(dst, Op::Sum),
            Broadcast => world.enqueue_broadcast(dst, self.root),
            AllGather => world.enqueue_all_gather(src, dst),
            AllGatherInPlace => world.enqueue_all_gather_in_place(dst),
            Gather => world.enqueue_gather(src, dst, self.root),
            Scatter => world.enqueue_scatter(src, dst, self.root),
            AllToAll => world.enqueue_all_to_all(src, dst),
            varying => unreachable!("{varying:?} has no enqueued form"),
        }
    }

    /// Makes the call in this `form`, on host arrays, and returns the destination.
    fn on_host(self, world: &Communicator, form: Form, mut dst: Vec<i64>) -> Result<Vec<i64>> {
        if form == Form::Started {
            return self.started(world, self.src(), dst);
        }
        self.blocking(world, &self.src(), &mut dst)?;
        Ok(dst)
    }

    /// Makes the call in this `form`, on arrays on `stream`, and returns the destination.
    fn on_device(self, world: &Communicator, form: Form, stream: &Stream) -> Result<Vec<i64>> {
        let src = DeviceArray::from_slice(stream, &self.src())?;
        let mut dst = DeviceArray::from_slice(stream, &self.dst())?;
        match form {
            Form::Blocking => self.blocking(world, &src, &mut dst)?,
            Form::Started => dst = self.started(world, src, dst)?,
            Form::Enqueued => self.enqueued(world, &src, &mut dst)?,
        }
        dst.to_vec()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Blocking,
    Started,
    Enqueued,
}

const HOST_FORMS: [Form; 2] = [Form::Blocking, Form::Started];

#[test]
fn each_form_on_the_host_gives_the_serial_result() {
    for ranks in [1, 4] {
        on_host_routes(ranks, |world| {
            // The longest length is past what travels with the headers.
            for len in [0, 3, 5000] {
                for row in all_rows() {
                    let case = Case::new(&world, row, len);
                    let mixed = HOST_FORMS[world.rank() % 2];
                    for form in [Form::Blocking, Form::Started, mixed] {
                        let result = case.on_host(&world, form, case.dst()).unwrap();
                        assert!(result == case.expected(), "{form:?} {case:?}");
                    }
                }
            }
        });
    }
}

#[test]
fn a_mistake_in_any_form_is_an_error_on_all_ranks() {
    on_threads(3, Config::new(), |world| {
        for form in HOST_FORMS {
            for row in
                [Reduce, ReduceInPlace, Broadcast, Gather, Scatter, GatherVarying, ScatterVarying]
            {
                let case = Case::new(&world, row, 2);
                let result = Case { root: 3, ..case }.on_host(&world, form, case.dst());
                fails(result, InvalidArgument, &["root 3 is not one of the 3 ranks"]);
            }
            for row in all_rows() {
                let case = Case::new(&world, row, if world.rank() == 1 { 3 } else { 2 });
                let error =
                    fails(case.on_host(&world, form, case.dst()), Mismatch, &["the same count"]);
                assert!(error.ranks().contains(&1), "{case:?}: {error}");
            }
            // Only the root, which receives in every row, has a destination that is too short.
            let with_lengths = [
                AllReduce,
                Reduce,
                ReduceScatter,
                Scan,
                ExclusiveScan,
                AllGather,
                AllGatherInPlace,
            ];
            let more =
                [Gather, Scatter, AllToAll, AllGatherVarying, GatherVarying, AllToAllVarying];
            for row in with_lengths.into_iter().chain(more) {
                let case = Case::new(&world, row, 2);
                let mut dst = case.dst();
                let mut kind = PeerFailed;
                if case.rank == case.root {
                    dst.pop();
                    kind = InvalidArgument;
                }
                fails(case.on_host(&world, form, dst), kind, &[]);
            }
        }
        fails(
            world.scan_in_place(&mut [1.0], Op::Avg),
            InvalidArgument,
            &["a scan has no average"],
        );
        let counts = [1, 1];
        let result =
            world.reduce_scatter_varying(&[1, 2], Parts::packed(&counts), &mut [0], Op::Sum);
        fails(result, InvalidArgument, &["the source has 2 counts, but there are 3 ranks"]);
        still_works(&world);
    });
}

#[test]
fn a_scan_in_place_meets_one_that_is_not() {
    on_host_routes(3, |world| {
        let case = Case::new(
            &world,
            if world.rank() == 1 { ExclusiveScanInPlace } else { ExclusiveScan },
            40_000,
        );
        assert!(case.on_host(&world, Form::Blocking, case.dst()).unwrap() == case.expected());
    });
}

#[test]
fn a_varying_reduce_scatter_folds_in_rank_order_at_any_offsets_and_in_windows() {
    let counts = [700, 0, 33, 1];
    let term = |rank: usize, part: usize, index: usize| {
        [1e16, 1.0, -1e16, 0.1][rank] * (1 + part + index) as f64
    };
    for config in host_routes() {
        on_threads(4, config.chunk_size(4096), |world| {
            let rank = world.rank();
            // The parts lie in reverse order, after gaps that differ between the ranks.
            let offsets = [3, 2, 1, 0].map(|place| 800 * place + rank);
            let mut whole = vec![f64::NAN; 3200];
            for part in 0..4 {
                for index in 0..counts[part] {
                    whole[offsets[part] + index] = term(rank, part, index);
                }
            }
            let sum = |index| {
                (1..4).fold(term(0, rank, index), |sum, from| sum + term(from, rank, index))
            };
            let parts = Parts::new(&counts, &offsets);
            let mut part = vec![0.0; counts[rank]];
            world.reduce_scatter_varying(&whole, parts, &mut part, Op::Sum).unwrap();
            assert_eq!(part, Vec::from_iter((0..counts[rank]).map(sum)));
            world.reduce_scatter_varying(&whole, parts, &mut part, Op::Avg).unwrap();
            assert_eq!(part, Vec::from_iter((0..counts[rank]).map(|index| sum(index) / 4.0)));
        });
    }
}

#[test]
fn a_started_varying_call_compares_rows() {
    on_threads(2, Config::new(), |world| {
        let part =
            HostArray::<f32>::zeros(if world.rank() == 0 { [2, 3] } else { [3, 2] }).unwrap();
        let request = world.start_all_gather_varying(part, vec![0.0; 12], Parts::packed(&[6, 6]));
        fails(request.wait(), Mismatch, &["their rows don't line up"]);
    });
}

#[test]
fn started_composite_calls_are_under_way_together_and_meet_blocking_ones() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let digits = |left: usize, right: usize| 10 * left + right;
        let terms = Arc::new(vec![1e100, rank as f64, -1e100]);
        if rank == 1 {
            world.all_reduce_with(&[2], &mut [0], digits).unwrap();
            world.all_reduce_in_place_with(&mut vec![2; 5000], digits).unwrap();
            world.max_with_rank_by_element(&[1, 7], &mut [0; 2], &mut [0; 2]).unwrap();
            world.min_with_rank_by_element(&[-1, 7], &mut [0; 2], &mut [0; 2]).unwrap();
            world.exact_sum(&terms).unwrap();
            world.exact_dot(&terms, &[1.0; 3]).unwrap();
            return;
        }
        let value = rank as i32;
        let requests = (
            world.start_all_reduce_with(vec![rank + 1], vec![0], digits),
            world.start_all_reduce_in_place_with(vec![rank + 1; 5000], digits),
            world.start_max_with_rank_by_element(vec![value, 7], vec![0; 2], vec![9; 2]),
            world.start_min_with_rank_by_element(vec![-value, 7], vec![0; 2], vec![9; 2]),
            world.start_exact_sum(terms.clone()),
            world.start_exact_dot(terms, vec![1.0; 3]),
        );
        let (
            (_, short),
            long,
            (_, highest, of_highest),
            (_, lowest, of_lowest),
            (_, sum),
            (_, _, dot),
        ) = allcomm::wait_all(requests).unwrap();
        assert_eq!(short, [123]);
        assert_eq!(long, [123; 5000]);
        assert_eq!(highest, [2, 7]);
        assert_eq!(of_highest, [2, 0]);
        assert_eq!(lowest, [-2, 7]);
        assert_eq!(of_lowest, [2, 0]);
        assert_eq!(sum, 3.0);
        assert_eq!(dot, 3.0);
    });
}

#[test]
fn started_counted_calls_give_what_the_blocking_ones_do() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let part = vec![rank; rank];
        let (src, (all, counts)) = world.start_all_gather_counted(part.clone()).wait().unwrap();
        assert_eq!(src, part);
        assert_eq!(all[..], [1, 2, 2]);
        assert_eq!(counts, [0, 1, 2]);

        let (_, gathered) = world.start_gather_counted(part, 1).wait().unwrap();
        assert_eq!(gathered.map(|(all, _)| all.to_vec()), (rank == 1).then(|| vec![1, 2, 2]));

        let request = world.start_all_to_all_counted(vec![rank; 3], Parts::packed(&[0, 1, 2]));
        let (_, (arrived, counts)) = request.wait().unwrap();
        assert_eq!(arrived[..], [vec![0; rank], vec![1; rank], vec![2; rank]].concat());
        assert_eq!(counts, [rank; 3]);

        let request = world.start_all_to_all_sparse(vec![rank; 2], &[((rank + 1) % 3, 2)]);
        let (_, (arrived, from)) = request.wait().unwrap();
        let previous = (rank + 2) % 3;
        assert_eq!(arrived[..], [previous; 2]);
        assert_eq!(from, [(previous, 2)]);
    });
}

#[test]
fn a_started_composite_call_that_fails_gives_back_its_buffers() {
    on_threads(2, Config::new(), |world| {
        let mut request = world.start_gather_counted(vec![7u8], 2);
        fails(request.finish(), InvalidArgument, &["root 2"]);
        assert_eq!(request.recover(), [7]);

        let mut request = world.start_exact_dot(vec![1.0], vec![2.0; 2]);
        fails(request.finish(), InvalidArgument, &["they must be equally long"]);
        assert_eq!(request.recover(), (vec![1.0], vec![2.0; 2]));

        let request = world.start_max_with_rank_by_element(vec![1], vec![0], Vec::new());
        fails(request.wait(), InvalidArgument, &["the list of ranks 0"]);

        let request = world.start_all_reduce_in_place_with(vec![1], |_, _| -> i32 { panic!("no") });
        fails(request.wait(), InvalidArgument, &["the operator panicked: no"]);

        // A request that is dropped still takes part.
        drop(world.start_all_gather_counted(vec![world.rank()]));
        still_works(&world);
    });
}

#[test]
#[cfg(feature = "serde-1")]
fn started_value_calls_give_what_the_blocking_ones_do() {
    on_threads(3, Config::new(), |world| {
        let rank = world.rank();
        let name = format!("rank {rank}");
        let names = ["rank 0", "rank 1", "rank 2"];
        if rank == 0 {
            assert_eq!(world.broadcast_value::<String>(None, 2).unwrap(), "rank 2");
        } else {
            assert_eq!(world.start_broadcast_value(Some(&name), 2).wait().unwrap(), "rank 2");
        }
        assert_eq!(world.start_all_gather_value(&name).wait().unwrap(), names);
        let gathered = world.start_gather_value(&name, 1).wait().unwrap();
        assert_eq!(gathered.is_some_and(|gathered| gathered == names), rank == 1);

        let kind = if rank == 0 { InvalidArgument } else { PeerFailed };
        fails(
            world.start_broadcast_value::<u8>(None, 0).wait(),
            kind,
            &["the root passed no value"],
        );
        // Only rank 1 can't decode the value.
        let outcome = match rank {
            1 => world.start_broadcast_value::<u8>(None, 0).wait().map(drop),
            _ => world.start_broadcast_value(Some(&name), 0).wait().map(drop),
        };
        fails(outcome, if rank == 1 { Mismatch } else { PeerFailed }, &[]);
        still_works(&world);
    });
}

#[test]
fn the_question_mark_passes_on_an_io_error() {
    let outcome = allcomm::run_threads(1, |_world| Ok(std::fs::read("/no/such/mesh")?));
    fails(outcome, allcomm::ErrorKind::Io, &["No such file"]);
}

fn each_form_gives_the_serial_result(world: &Communicator, stream: &Stream) {
    // The longer length is past what a meeting of streams carries.
    for len in [3, 3000] {
        for row in all_rows() {
            let case = Case::new(world, row, len);
            let mut forms = HOST_FORMS.to_vec();
            if EQUAL.contains(&row) {
                forms.push(Form::Enqueued);
            }
            for form in forms {
                assert!(
                    case.on_device(world, form, stream).unwrap() == case.expected(),
                    "{form:?} {case:?}"
                );
            }
        }
    }
}

fn mistakes_are_refused(world: &Communicator, stream: &Stream) {
    let case = Case::new(world, ScanInPlace, 2 + world.rank());
    fails(case.on_device(world, Form::Enqueued, stream), Mismatch, &["the same count"]);
    let case = Case::new(world, ReduceScatterVarying, 2 + world.rank());
    fails(case.on_device(world, Form::Started, stream), Mismatch, &["the same counts"]);

    let terms = DeviceArray::from_slice(stream, &[1e100, 1.0, -1e100]).unwrap();
    let (terms, sum) = world.start_exact_sum(terms).wait().unwrap();
    assert_eq!(sum, world.size() as f64);
    fails(world.start_all_gather_counted(terms).wait(), InvalidArgument, &["takes host arrays"]);
    still_works(world);
}

/// The calls that use the communicator's scratch memory return while their streams are held, and keep out of each other's
/// way there.
fn calls_on_two_streams_share_scratch_memory(world: &Communicator, stream: &Stream) {
    let other_stream = stream.device().new_stream().unwrap();
    let first = Case::new(world, ScanInPlace, 50);
    let second = Case::new(world, ExclusiveScanInPlace, 70);
    let mut first_array = DeviceArray::from_slice(stream, &first.dst()).unwrap();
    let mut second_array = DeviceArray::from_slice(&other_stream, &second.dst()).unwrap();
    let mut small = [2, 5].map(|len| DeviceArray::from_slice(stream, &vec![1i64; len]).unwrap());
    let gate = Gate::new(stream);
    // A first call loads its kernel, which waits for the GPU.
    world.all_reduce_many(&mut small, Op::Max).unwrap();
    world.barrier().unwrap();
    gate.hold(stream);
    world.enqueue_scan_in_place(&mut first_array, Op::Sum).unwrap();
    world.enqueue_exclusive_scan_in_place(&mut second_array, Op::Sum).unwrap();
    world.enqueue_all_reduce_many(&mut small, Op::Sum).unwrap();
    gate.open();
    world.synchronize().unwrap();
    assert_eq!(first_array.to_vec().unwrap(), first.expected());
    assert_eq!(second_array.to_vec().unwrap(), second.expected());
    assert_eq!(small[1].to_vec().unwrap(), [world.size() as i64; 5]);
}

fn a_graph_replays_each_enqueued_form(world: &Communicator, stream: &Stream) {
    let upload = |values: Vec<i64>| DeviceArray::from_slice(stream, &values).unwrap();
    let cases = Vec::from_iter(EQUAL.iter().map(|&row| Case::new(world, row, 5)));
    let sources = Vec::from_iter(cases.iter().map(|case| upload(case.src())));
    let mut destinations = Vec::from_iter(cases.iter().map(|case| upload(case.dst())));
    let mut small = [upload(vec![1; 2]), upload(vec![1; 5])];
    let record = || {
        for (index, case) in cases.iter().enumerate() {
            case.enqueued(world, &sources[index], &mut destinations[index])?;
        }
        world.enqueue_all_reduce_many(&mut small, Op::Sum)
    };
    let graph = world.capture(stream, record).unwrap();
    drop(sources);
    for launch in 1..=2 {
        for (case, dst) in cases.iter().zip(&mut destinations) {
            dst.copy_from_slice(&case.dst()).unwrap();
        }
        graph.launch().unwrap();
        world.synchronize().unwrap();
        for (case, dst) in cases.iter().zip(&destinations) {
            assert_eq!(dst.to_vec().unwrap(), case.expected(), "{case:?}");
        }
        assert_eq!(small[1].to_vec().unwrap(), [(world.size() as i64).pow(launch); 5]);
    }
}

fn all_forms_work_on(settings: &[Setting]) {
    for &setting in settings {
        setting.run(Config::new(), |world| {
            let stream = world.device().unwrap().new_stream().unwrap();
            each_form_gives_the_serial_result(&world, &stream);
            mistakes_are_refused(&world, &stream);
            calls_on_two_streams_share_scratch_memory(&world, &stream);
            if setting.captures() {
                a_graph_replays_each_enqueued_form(&world, &stream);
            }
        });
    }
}

#[test]
fn mpi_all_forms_work_on_each_device_route() {
    all_forms_work_on(SIMULATED);
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_all_forms_work_on_each_device_route() {
    all_forms_work_on(REAL);
}
