//! What it costs to work through a long list of requests, counted in looks at them.

use allcomm_engine::raw::{
    Communicator, Config, MessageEnd, Operation, Role, run_threads, wait_any,
};

use crate::common::raw;

const RECEIVES: u32 = 4000;

/// A wait may look at so many requests in the mean. A search of the list would take thousands.
const MOST_LOOKS: usize = 60;

/// A receive of an empty message, with its tag.
struct Receive {
    tag: u32,
    operation: Operation,
}

/// A rank's receives from itself, and the looks that its waits have taken at them.
struct Receives {
    list: Vec<Receive>,
    looks: usize,
}

impl Receives {
    fn start(world: &Communicator) -> Self {
        let start = |tag| {
            let end = MessageEnd::new::<u8>(Role::Receive, raw::<u8>(&mut []), 0, tag);
            // SAFETY: the buffer is empty, so no memory is lent.
            Receive { tag, operation: unsafe { world.start_transfer(end) } }
        };
        Self { list: (0..RECEIVES).map(start).collect(), looks: 0 }
    }

    /// Waits for any, takes its outcome, and returns its index.
    fn finish_any(&mut self) -> Option<usize> {
        let index = wait_any(
            self.list.len(),
            |index, visitor| {
                self.looks += 1;
                visitor(&mut self.list[index].operation);
            },
            None,
        )?;
        assert_eq!(self.list[index].operation.test().unwrap().unwrap(), 0);
        Some(index)
    }
}

fn send(world: &Communicator, tag: u32) {
    let end = MessageEnd::new::<u8>(Role::Send, raw::<u8>(&mut []), 0, tag);
    // SAFETY: the buffer is empty, so no memory is lent.
    unsafe { world.transfer(end) }.unwrap();
}

#[test]
fn waiting_for_each_of_many_requests_takes_a_few_looks_however_their_messages_come() {
    let mut tags = Vec::from_iter(0..RECEIVES);
    fastrand::Rng::with_seed(2).shuffle(&mut tags);
    let check = |world: &Communicator, at_once: usize, removes: bool| {
        let mut receives = Receives::start(world);
        for burst in tags.chunks(at_once) {
            for &tag in burst {
                send(world, tag);
            }
            let mut finished = Vec::new();
            for _ in burst {
                let index = receives.finish_any().unwrap();
                finished.push(receives.list[index].tag);
                if removes {
                    receives.list.swap_remove(index);
                }
            }
            let mut sent = burst.to_vec();
            sent.sort_unstable();
            finished.sort_unstable();
            assert_eq!(finished, sent);
        }
        assert_eq!(receives.finish_any(), None);
        let mean = receives.looks / RECEIVES as usize;
        assert!(mean <= MOST_LOOKS, "{mean} looks, {at_once} at once, removing: {removes}");
    };
    run_threads(1, Config::new(), |world| {
        for at_once in [1, 10, RECEIVES as usize] {
            check(&world, at_once, false);
            check(&world, at_once, true);
        }
        Ok(())
    })
    .unwrap();
}
