//! The sequences for the calls that take only host memory.

use std::time::Duration;

use allcomm::{ErrorKind, Source};

use super::composite::{Record, records};
use super::sequences::{Sequence, Sequences};
use super::storage::{BLANK, Host, Outcome, equal, equal_elements, values};

impl<'a> Sequences<'a, Host> {
    pub fn host_only() -> Vec<Sequence<'a, Host>> {
        vec![
            Sequence { name: "closures", run: Self::closures },
            Sequence { name: "extremes with their ranks", run: Self::with_rank },
            Sequence { name: "serde values", run: Self::serde_values },
            Sequence { name: "deadlines of their own", run: Self::timeouts },
        ]
    }

    fn closures(&self) -> Outcome {
        let Self { world, rank, size, .. } = *self;
        // Any other order or grouping gives other bits.
        let combine = |left: Record, right: Record| Record {
            from: left.from.wrapping_mul(31) ^ right.from,
            to: right.to,
            index: left.index.wrapping_add(right.index),
        };
        for len in [0, 1, 7, 300, self.long + 1] {
            let input_of = |rank| records(rank + 1, rank, len);
            let mut dst = records(0, 0, len);
            world.all_reduce_with(&input_of(rank), &mut dst, combine)?;
            let mut expected = input_of(0);
            for other in 1..size {
                for (total, operand) in expected.iter_mut().zip(input_of(other)) {
                    *total = combine(*total, operand);
                }
            }
            equal_elements(&dst, &expected)?;
        }
        Ok(())
    }

    fn with_rank(&self) -> Outcome {
        let Self { world, rank, size, .. } = *self;
        // There are few values, so that ranks often tie. The lowest of those must win.
        let value = |rank: usize, index: usize| ((rank + index) * (index % 5) % 3) as i32;
        for len in [1, 70, self.long + 1] {
            let src = Vec::from_iter((0..len).map(|index| value(rank, index) as f32));
            // The winner has the least value, once that is multiplied by the `sign`.
            let check = |dst: Vec<f32>, ranks: Vec<usize>, sign: i32| {
                let winners = Vec::from_iter((0..len).map(|index| {
                    (0..size)
                        .min_by_key(|&rank| sign * value(rank, index))
                        .expect("there is a rank")
                }));
                let best =
                    Vec::from_iter((0..len).map(|index| value(winners[index], index) as f32));
                equal_elements(&dst, &best)?;
                equal_elements(&ranks, &winners)
            };

            let mut largest = vec![-1.0; len];
            let mut ranks = vec![size; len];
            world.max_with_rank_by_element(&src, &mut largest, &mut ranks)?;
            check(largest, ranks, -1)?;

            let mut least = vec![-1.0; len];
            let mut ranks = vec![size; len];
            world.min_with_rank_by_element(&src, &mut least, &mut ranks)?;
            check(least, ranks, 1)?;
        }
        Ok(())
    }

    fn serde_values(&self) -> Outcome {
        let Self { world, rank, size, next, previous, .. } = *self;
        let value_of = |rank: usize| ("x".repeat(100 * rank), Some(rank));
        let own = value_of(rank);
        let all = Vec::from_iter((0..size).map(value_of));
        let last = size - 1;
        equal("the root's", world.broadcast_value(Some(&own), last)?, value_of(last))?;
        let at_root = if rank == 0 { Some(&all) } else { None };
        equal("the gathered", world.gather_value(&own, 0)?.as_ref(), at_root)?;
        equal("all ranks'", world.all_gather_value(&own)?, all)?;

        let tag = 5;
        world.send_value(&Some(rank), next, tag)?;
        world.send_value("text", next, tag)?;
        let (received, _) = world.receive_value(Source::Any, Some(tag))?;
        equal("the message", received, Some(previous))?;
        let as_a_number = world.receive_value::<u32>(previous, Some(tag));
        equal("the outcome", as_a_number.map_err(|error| error.kind()), Err(ErrorKind::Mismatch))
    }

    /// A wait that times out leaves its receive to match a later message.
    fn timeouts(&self) -> Outcome {
        let Self { world, rank, next, previous, .. } = *self;
        let tag = 6;
        let timeout = Duration::from_millis(1);
        let mut request = world.start_receive(vec![BLANK], previous, tag);
        equal("a receive with no send", request.wait_timeout(timeout)?, false)?;
        equal("a probe with no send", world.probe_timeout(None, Some(tag), timeout)?, None)?;
        world.barrier()?;
        world.send(&values(rank, 1), next, tag)?;
        world.send(&values(rank, 1), next, tag)?;
        equal("the first", request.wait()?, values(previous, 1))?;
        let (second, _) = world.receive_vec(Source::Any, Some(tag))?;
        equal("the second", second, values(previous, 1))
    }
}
