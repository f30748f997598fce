//! `bench ping-pong`: half the time of a message that goes from each even rank to the next, and one that comes back.

use std::ffi::c_int;

use allcomm::{Communicator, Error, ErrorKind, Result};
use mpi::ffi::{
    self, RSMPI_COMM_WORLD as WORLD, RSMPI_STATUS_IGNORE as IGNORE, RSMPI_UINT64_T as WORD,
};

use super::barrier::Barrier;
use super::options::{TimingOptions, size};
use super::report::{Report, Row};
use super::resources;
use super::steps::{self, Pace, Steps};
use crate::error;
use crate::job::Job;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Sizes of a message, each rounded up to whole elements
    #[arg(long, value_delimiter = ',', value_parser = size)]
    #[arg(default_value = "8,1KiB,8KiB,32KiB,256KiB,1MiB,8MiB,64MiB")]
    sizes: Vec<usize>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

struct Pair<'a> {
    world: &'a Communicator,
    has_mpi: bool,
    sent: Vec<u64>,
    received: Vec<u64>,
}

impl Steps for Pair<'_> {
    fn ways(&self) -> Vec<String> {
        ["allcomm", "mpi"]
            .into_iter()
            .take(1 + usize::from(self.has_mpi))
            .map(String::from)
            .collect()
    }

    fn step(
        &mut self,
        way: usize,
        number: u64,
        mut timed: impl FnMut(&mut dyn FnMut() -> Result<()>),
    ) -> Result<()> {
        let Self { world, sent, received, .. } = self;
        let peer = world.rank() ^ 1;
        let count = sent.len() as c_int;
        let mut wrong = 0;
        for sender in (0..2).filter(|_| peer < world.size()) {
            let first = number << 33 | (sender as u64) << 32;
            let sends = sender == world.rank() % 2;
            if sends {
                sent.iter_mut().zip(first..).for_each(|(word, value)| *word = value);
            }
            timed(&mut || {
                let src = sent.as_ptr().cast();
                let dst = received.as_mut_ptr().cast();
                let rank = peer as c_int;
                match (way, sends) {
                    (0, true) => world.send(sent, peer, 0)?,
                    (0, false) => _ = world.receive(received, peer, 0)?,
                    // SAFETY: MPI is running if it is a way, and the buffer holds that many words.
                    (_, true) => _ = unsafe { ffi::MPI_Send(src, count, WORD, rank, 0, WORLD) },
                    // SAFETY: MPI is running if it is a way, and both ends have as many words.
                    _ => _ = unsafe { ffi::MPI_Recv(dst, count, WORD, rank, 0, WORLD, IGNORE) },
                }
                Ok(())
            });
            if !sends {
                wrong = received
                    .iter()
                    .zip(first..)
                    .fold(0, |wrong, (word, value)| wrong | word ^ value);
            }
        }
        (wrong == 0).then_some(()).ok_or_else(|| {
            Error::new(ErrorKind::Mismatch, format!("wrong message from rank {peer}"))
        })
    }
}

pub fn benchmark(
    job: &Job,
    barrier: &Barrier,
    world: &Communicator,
    arguments: &Arguments,
) -> Result<Report> {
    if job.ranks < 2 {
        return Err(error::invalid("ping-pong needs at least two ranks"));
    }
    arguments
        .sizes
        .iter()
        .try_for_each(|&bytes| resources::require_memory(job, "ping-pong", bytes, 2 * bytes))?;
    resources::warn_if_oversubscribed(job);
    let mut rows = Vec::new();
    let route = steps::route(world)?;
    let seconds = arguments.timing.seconds;
    for len in arguments.sizes.iter().map(|bytes| bytes.div_ceil(8)) {
        let mut pair = Pair {
            world,
            has_mpi: job.meeting().is_none(),
            sent: vec![0; len],
            received: vec![0; len],
        };
        let (mut timings, _) = steps::measure(job, barrier, &mut pair, Pace::BackToBack, seconds)?;
        timings.iter_mut().for_each(|timing| timing.seconds /= 2.0);
        rows.push(Row::new(
            ("ping-pong", 8 * len, 1.0),
            route,
            world.stats().scratch_bytes(),
            &timings,
        ));
    }
    Ok(steps::report(job, world, seconds, rows))
}
