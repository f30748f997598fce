//! `bench ping-pong`: a message goes from each even rank to the next, and another comes back. The
//! figure is half the time of that round trip.

use allcomm::{Communicator, Result};

use super::plain_messages;
use super::steps::{self, Library, Pace, Steps, Timer};
use crate::bench::options::{TimingOptions, parse_size};
use crate::bench::report::{Report, Title};
use crate::bench::resources;
use crate::bench::turns::Session;
use crate::bench::values::Verdict;
use crate::error;

const NAME: &str = "ping-pong";

/// A word of a message has its index in this many low bits. The sender's bit is next, and then the
/// step's number.
const INDEX_BITS: u32 = 32;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Sizes of a message, each rounded up to whole elements
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,1KiB,8KiB,32KiB,256KiB,1MiB,8MiB,64MiB")]
    sizes: Vec<usize>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

/// One rank's end of a pair.
struct Player<'a> {
    world: &'a Communicator,
    sent: Vec<u64>,
    received: Vec<u64>,
}

impl Player<'_> {
    fn send(&self, library: Library<()>, to: usize) -> Result<()> {
        if let Library::Ours = library {
            return self.world.send(&self.sent, to, 0);
        }
        plain_messages::send(&self.sent, to);
        Ok(())
    }

    fn receive(&mut self, library: Library<()>, from: usize) -> Result<()> {
        if let Library::Ours = library {
            self.world.receive(&mut self.received, from, 0)?;
            return Ok(());
        }
        plain_messages::receive(&mut self.received, Some(from));
        Ok(())
    }
}

impl Steps for Player<'_> {
    type MpiWay = ();
    const MPI_WAYS: &'static [()] = &[()];

    fn step(&mut self, library: Library<()>, number: u64, timer: &mut Timer) -> Verdict {
        let rank = self.world.rank();
        let partner = rank ^ 1;
        if partner >= self.world.size() {
            return Ok(());
        }
        let mut wrong_bits = 0;
        // The even rank sends first, and then the odd one.
        for sender in 0..2 {
            let first_word = (number << 1 | sender as u64) << INDEX_BITS;
            if sender == rank % 2 {
                for (word, value) in self.sent.iter_mut().zip(first_word..) {
                    *word = value;
                }
                timer.communicate(|| self.send(library, partner));
            } else {
                timer.communicate(|| self.receive(library, partner));
                for (word, expected) in self.received.iter().zip(first_word..) {
                    wrong_bits |= word ^ expected;
                }
            }
        }
        if wrong_bits != 0 {
            return Err(error::wrong_result(format!("wrong message from rank {partner}")));
        }
        Ok(())
    }
}

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    if job.ranks < 2 {
        return Err(error::invalid("ping-pong needs at least two ranks"));
    }
    for &bytes in &arguments.sizes {
        resources::require_memory(job, NAME, bytes, 2 * bytes)?;
    }
    resources::warn_if_oversubscribed(job);
    let route = session.host_route()?;
    let mut rows = Vec::new();
    for bytes in &arguments.sizes {
        let len = bytes.div_ceil(size_of::<u64>());
        let mut player = Player { world, sent: vec![0; len], received: vec![0; len] };
        let mut figures = steps::measure(session, &mut player, Pace::BackToBack)?;
        for round_trip in &mut figures.timings {
            round_trip.seconds /= 2.0;
        }
        let title = Title { name: NAME, bytes: len * size_of::<u64>(), bus_factor: 1.0 };
        rows.push(figures.into_row(title, route, world));
    }
    Ok(steps::report(session, rows, None))
}
