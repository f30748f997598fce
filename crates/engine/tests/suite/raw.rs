//! The untyped entry, on ranks that are threads. It needs no MPI.

use std::sync::{Arc, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use allcomm_engine::raw::{
    Arguments, Collective, Communicator, Config, HostRoute, Listener, MessageEnd, Reach, Role,
    Route, Sent, run_threads,
};
use allcomm_types::{ElementType, Error, ErrorKind};

use crate::common::{raw, sum};

#[test]
fn collectives_messages_and_halos_run_on_every_route() {
    for config in
        [Config::new(), Config::new().host_route(HostRoute::Mpi), Config::new().ranks_per_node(2)]
    {
        let run = |world: Arc<Communicator>| {
            let rank = world.rank();
            let before = (world.rank() + 4) % 5;
            for len in [1, 100_000] {
                let mut mine = vec![rank; len];
                let mut theirs = vec![9; len];
                let send = MessageEnd::new::<usize>(Role::Send, raw(&mut mine), (rank + 1) % 5, 0);
                let receive = MessageEnd::new::<usize>(Role::Receive, raw(&mut theirs), before, 0);
                // SAFETY: the call needs both vectors until it returns, and they outlive it.
                unsafe { world.exchange(send, receive) }?;
                sum(&*world.duplicate()?, &mut mine)?;
                assert!(theirs == vec![before; len] && mine == vec![10; len]);
            }
            let mut halo = world.indexed_halo(ElementType::U64.into(), 1, &[before])?;
            let mut field = [rank, 9];
            // SAFETY: the field outlives the call, and has the halo's two elements.
            unsafe { halo.exchange([raw(&mut field)].into_iter(), None) }?;
            assert_eq!(field, [rank, before]);
            Ok(sum(&world, &mut vec![0usize; 1 + rank / 4]).unwrap_err())
        };
        for error in run_threads(5, config, run).unwrap() {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[4][..]));
        }
    }
}

/// Short parts have come by the time that a rank allocates, and long ones have not.
#[test]
fn one_ranks_failure_to_allocate_is_an_error_on_all() {
    let run = |world: Arc<Communicator>| {
        world.barrier()?;
        let has_memory = world.rank() != 1;
        let kind = if has_memory { ErrorKind::PeerFailed } else { ErrorKind::InvalidArgument };
        for len in [1, 100_000] {
            let mut part = vec![0u8; len];
            let part = raw(&mut part);
            let collective = Collective::AllGatherCounted;
            let arguments = Arguments::new::<u8>(collective, Some(part), part);
            let mut room = vec![0u8; world.size() * len];
            let mut allocate =
                |_| if has_memory { Ok(room.as_mut_ptr()) } else { Err(Error::invalid("no room")) };
            // SAFETY: both vectors outlive the call, and the room holds all parts.
            let outcome = unsafe { world.counted(arguments, Sent::Whole, &mut allocate) };
            assert_eq!(outcome.unwrap_err().kind(), kind);
            // SAFETY: both vectors outlive the call, and the room holds all parts.
            let outcome =
                unsafe { world.counted_before_all_ok(arguments, Sent::Whole, &mut allocate) };
            let checked = outcome.and_then(|local| world.all_ok(collective, local));
            assert_eq!(checked.unwrap_err().kind(), kind);
        }
        world.barrier()
    };
    run_threads(3, Config::new(), run).unwrap();
}

#[test]
fn making_an_indexed_halo_counts_as_no_collective() {
    let run = |world: Arc<Communicator>| {
        world.indexed_halo(ElementType::U64.into(), 1, &[1 - world.rank()])?;
        let stats = world.stats();
        assert_eq!(stats.last_route(), None);
        assert_eq!(stats.usage(Route::Shm).calls(), 0);
        Ok(())
    };
    run_threads(2, Config::new(), run).unwrap();
}

/// A buffer whose drop runs the program's code, as a DLPack deleter does, and that code takes our locks.
struct Deleter {
    bytes: Vec<u8>,
    world: Arc<Communicator>,
    freed_on: mpsc::Sender<ThreadId>,
}

impl Drop for Deleter {
    fn drop(&mut self) {
        assert_eq!(self.world.stats().sent().bytes(), self.bytes.len() as u64);
        self.freed_on.send(thread::current().id()).unwrap();
    }
}

#[test]
fn an_abandoned_buffer_is_freed_by_the_program_with_no_lock_held() {
    let run = |world: Arc<Communicator>| {
        let mut bytes = vec![0u8; 1 << 20];
        if world.rank() == 1 {
            world.barrier()?;
            let side = MessageEnd::new::<u8>(Role::Receive, raw(&mut bytes), 0, 0);
            // SAFETY: the call needs the vector until it returns, and the vector outlives it.
            unsafe { world.transfer(side) }?;
            return Ok(());
        }
        let side = MessageEnd::new::<u8>(Role::Send, raw(&mut bytes), 1, 0);
        // SAFETY: the operation needs the vector until it ends, and is given it when it is abandoned.
        let mut send = unsafe { world.start_transfer(side) };
        let (sender, freed_on) = mpsc::channel();
        send.abandon(Deleter { bytes, world: world.share(), freed_on: sender });
        world.barrier()?;
        // Only the watchdog can end the send now.
        while world.stats().sent().calls() == 0 {
            thread::yield_now();
        }
        assert!(freed_on.try_recv().is_err());
        // Any call of the program frees the buffer, even one that fails.
        let _ = world.device();
        assert_eq!(freed_on.try_recv(), Ok(thread::current().id()));
        Ok(())
    };
    run_threads(2, Config::new(), run).unwrap();
}

/// Eight ranks with room for two claims in a socket's queue are like 500 ranks on a system with the old default.
#[test]
#[ignore = "needs root"]
fn hosts_with_short_socket_queues_still_share_memory() {
    const RANKS: usize = 8;
    let be_rank = |listener: &Listener, addresses: &[Vec<u8>]| {
        let config = Config::new().timeout(Some(Duration::from_secs(60)));
        let world = listener.join_group(addresses, &Vec::from_iter(0..RANKS), config).unwrap();
        let mut values = [world.rank()];
        sum(&world, &mut values).unwrap();
        assert_eq!(values, [28]);
        assert_eq!(world.info().unwrap().host_route(), Route::Shm);
    };
    let in_own_namespace = || {
        // SAFETY: it only moves this thread, and those that it starts, to a new network namespace.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        // The setting belongs to the namespace.
        std::fs::write("/proc/sys/net/core/somaxconn", "1").unwrap();
        let listeners = Vec::from_iter((0..RANKS).map(|_| Listener::new(Reach::ThisNode).unwrap()));
        let addresses = Vec::from_iter(listeners.iter().map(Listener::address));
        thread::scope(|scope| {
            for listener in listeners.iter().rev() {
                scope.spawn(|| be_rank(listener, &addresses));
                // The later ranks find the earlier ones' queues full.
                thread::sleep(Duration::from_millis(20));
            }
        });
    };
    thread::scope(|scope| scope.spawn(in_own_namespace).join().unwrap());
}
