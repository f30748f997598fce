//! Values of any serde type, and those that fail to encode or decode.

mod exactness;
mod limits;

use std::collections::BTreeMap;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::Source;
use serde::{Deserialize, Serialize};

use crate::common::{fails, on_host_routes, on_threads_and_processes, still_works};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Task {
    Relax {
        name: String,
        moves: BTreeMap<String, Vec<f64>>,
    },
    Stop,
    #[serde(skip)]
    Private,
}

/// A task for each rank, from empty to longer than any eager message.
fn task(rank: usize) -> Task {
    let moves = BTreeMap::from([("x".into(), vec![0.1; 40_000 * (rank % 2)])]);
    if rank == 2 { Task::Stop } else { Task::Relax { name: format!("é{rank}"), moves } }
}

#[test]
fn mpi_values_of_different_lengths_arrive_whole() {
    on_threads_and_processes(3, |world| {
        let rank = world.rank();
        let all = Vec::from_iter((0..3).map(task));
        assert_eq!(world.all_gather_value(&all[rank]).unwrap(), all);
        assert_eq!(world.gather_value(&all[rank], 2).unwrap(), (rank == 2).then(|| all.clone()));
        assert_eq!(world.broadcast_value(Some(&all[rank]), 1).unwrap(), all[1]);
        match rank {
            1 => world.send_value(&all[1], 0, 7).unwrap(),
            0 => {
                let (value, message) = world.receive_value::<Task>(Source::Any, None).unwrap();
                assert_eq!((&value, message.source(), message.tag()), (&all[1], 1, 7));
            }
            _ => {}
        }
        still_works(&world);
    });
}

#[test]
fn one_ranks_failure_is_an_error_on_all() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let kind_of = |culprit, kind| if rank == culprit { kind } else { PeerFailed };
        let value = if rank == 1 { Task::Private } else { Task::Stop };
        fails(world.all_gather_value(&value), kind_of(1, InvalidArgument), &["can't be encoded"]);
        fails(world.gather_value(&value, 0), kind_of(1, InvalidArgument), &["can't be encoded"]);
        fails(world.broadcast_value::<Task>(None, 2), kind_of(2, InvalidArgument), &["no value"]);
        let outcome = match rank {
            1 => world.broadcast_value::<u8>(None, 0).map(drop),
            _ => world.broadcast_value(Some(&300u32), 0).map(drop),
        };
        fails(outcome, kind_of(1, Mismatch), &["rank 0's value can't be decoded as a u8"]);
        still_works(&world);
    });
}

#[test]
fn a_bad_message_is_an_error_at_its_receive_and_the_next_arrives() {
    on_host_routes(2, |world| {
        if world.rank() == 0 {
            fails(world.send_value(&Task::Private, 1, 0), InvalidArgument, &["can't be encoded"]);
            world.send_value("text", 1, 0).unwrap();
            world.send(&[1u8], 1, 0).unwrap();
            world.send_value(&Task::Stop, 1, 0).unwrap();
        } else {
            let receive = || world.receive_value::<Task>(0, Some(0));
            fails(receive(), PeerFailed, &["rank 0 failed", "can't be encoded"]);
            fails(receive(), Mismatch, &["can't be decoded"]);
            fails(receive(), Mismatch, &["u8"]);
            assert_eq!(receive().unwrap().0, Task::Stop);
        }
        still_works(&world);
    });
}
