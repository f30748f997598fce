//! The transport over UCX, on loopback. The ranks are threads that join as processes do, and pretend to be on several nodes.

use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use allcomm_engine::raw::{Communicator, Config, HostRoute, MessageEnd, Role};
use allcomm_types::{ErrorKind, Result};

use crate::common::{raw, sum};

/// Runs `body` on so many `ranks`, and returns what each has returned.
fn run<T: Send>(
    ranks: usize,
    config: Config,
    body: impl Fn(Arc<Communicator>) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    // Without this, the process could unload UCX while a job is still closing its worker.
    allcomm_engine::raw::end_at_exit().unwrap();
    let addresses = Mutex::new(vec![Vec::new(); ranks]);
    let barrier = Barrier::new(ranks);
    let be_rank = |rank: usize| {
        let all_gather = |own| {
            addresses.lock().unwrap()[rank] = own;
            barrier.wait();
            Ok(addresses.lock().unwrap().clone())
        };
        body(Communicator::join(rank, ranks, config.clone(), all_gather)?)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || be_rank(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_nodes_of(ranks: usize) -> Config {
    Config::new().ranks_per_node(ranks).timeout(Duration::from_secs(60))
}

#[test]
fn collectives_and_messages_of_every_length_cross_it() {
    const RANKS: usize = 3;
    for config in [on_nodes_of(1), on_nodes_of(2), on_nodes_of(2).host_route(HostRoute::Mpi)] {
        let outcomes = run(RANKS, config, |world| {
            let rank = world.rank();
            let info = world.info()?.to_string();
            assert!(info.contains("UCX 1.") && info.contains("tcp/"), "{info}");
            for len in [0, 1, 600, 32_000, 33_000, 300_000] {
                for shift in [0, 1] {
                    let from = (rank + RANKS - shift) % RANKS;
                    let mut mine = vec![rank; len];
                    let mut theirs = vec![9; len];
                    let send = MessageEnd::new::<usize>(
                        Role::Send,
                        raw(&mut mine),
                        (rank + shift) % RANKS,
                        0,
                    );
                    let receive =
                        MessageEnd::new::<usize>(Role::Receive, raw(&mut theirs), from, 0);
                    // SAFETY: the call needs both vectors until it returns, and they outlive it.
                    unsafe { world.exchange(send, receive) }?;
                    sum(&*world.duplicate()?, &mut mine)?;
                    assert!(theirs == vec![from; len] && mine == vec![3; len]);
                }
            }
            Ok(())
        });
        for outcome in outcomes {
            outcome.unwrap();
        }
    }
}

#[test]
fn a_rank_that_has_left_is_named() {
    let outcomes =
        run(
            2,
            on_nodes_of(1),
            |world| if world.rank() == 0 { sum(&world, &mut [1usize]) } else { Ok(()) },
        );
    let error = outcomes[0].as_ref().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLeft, &[1][..]));
    assert!(!error.to_string().contains("died"), "{error}");
}
