//! What the ranks are, as `--threads` says it, and how to run on them.

use allcomm::{Communicator, Config, Error, ErrorKind, Result};

use crate::job::Job;
use crate::meeting::Meeting;
use crate::{error, launcher};

/// The most that `allcomm::run_threads` takes.
const MAX_THREADS: usize = 1024;

/// The launcher's processes, or threads of this one.
#[derive(clap::Args, Clone, Copy, Debug, Default)]
pub struct Ranks {
    /// Run N ranks as threads of this process, with no launcher and no MPI
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    pub threads: Option<usize>,
}

fn count(text: &str) -> Result<usize, String> {
    (text.parse().ok())
        .filter(|count| (1..=MAX_THREADS).contains(count))
        .ok_or_else(|| format!("expected a number of ranks from 1 to {MAX_THREADS}"))
}

impl Ranks {
    /// Refuses threads in each of a launcher's processes, which would all print and compete.
    pub fn validate(self) -> Result<()> {
        match self.threads.and(launcher::rank()) {
            Some(_) => Err(error::invalid(
                "--threads runs all ranks in one process; drop either it or the launcher",
            )),
            None => Ok(()),
        }
    }

    /// Whether this process has rank 0.
    pub fn has_first(self) -> bool {
        self.threads.is_some() || Job::of_processes().is_none_or(|job| job.rank == 0)
    }

    /// Returns once every process has called it.
    pub fn wait_for_processes(self) {
        if let (None, Some(job)) = (self.threads, Job::of_processes()) {
            job.barrier();
        }
    }

    /// Runs `body` on each rank of a fresh communicator, and gives the value of this process's lowest.
    ///
    /// If some rank can't have a communicator, none runs `body`. The error is then `Unavailable` on all
    /// processes or on none.
    pub fn run<T: Send>(
        self,
        config: Config,
        body: impl Fn(&Job, Communicator) -> Result<T> + Sync,
    ) -> Result<T> {
        let Some(threads) = self.threads else { return on_process(config, body) };
        let meeting = Meeting::default();
        let values = allcomm::run_threads_with(threads, config, |world| {
            meeting.attend(|| {
                // A rank whose set-up failed never gets here, and only the library knows of it.
                world.barrier()?;
                body(&Job::of_threads(world.rank(), threads, &meeting), world)
            })
        })?;
        Ok(values.into_iter().next().flatten().expect("no rank failed, so none was cut short"))
    }
}

fn on_process<T>(config: Config, body: impl Fn(&Job, Communicator) -> Result<T>) -> Result<T> {
    let world = allcomm::init_with(config);
    let Some(job) = Job::of_processes() else {
        return Err(world.expect_err("a communicator of processes has MPI"));
    };
    let unavailable = world.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
    let all_lack_it = job.first_to_deny(unavailable).is_none();
    match job.first_to_deny(world.is_ok()) {
        Some(rank) if !all_lack_it && (unavailable || world.is_ok()) => {
            let why = world.err().map(|error| error.to_string());
            let why = why.unwrap_or_else(|| format!("rank {rank} has no communicator"));
            Err(Error::new(ErrorKind::PeerFailed, why))
        }
        _ => body(&job, world?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREADS: Ranks = Ranks { threads: Some(3) };

    #[test]
    fn threads_exchange_values_with_no_mpi() {
        let run = THREADS.run(Config::new(), |job, _| {
            let mut most = [job.rank as f64, -(job.rank as f64)];
            let mut text = [job.rank; 2];
            job.maximize(&mut most);
            job.broadcast(&mut text, 2);
            Ok((most, text, job.all_gather(job.rank), job.first_to_deny(job.rank == 0)))
        });
        assert_eq!(run.unwrap(), ([2.0, 0.0], [2, 2], vec![0, 1, 2], Some(1)));
        assert!(Job::of_processes().is_none());
    }

    /// The others wait for rank 1, which does something else.
    fn wait_for_rank_1(instead: impl Fn() -> Result<()> + Sync) -> Result<()> {
        THREADS.run(Config::new(), |job, _| {
            match job.rank {
                0 => job.barrier(),
                1 => instead()?,
                _ => job.receive_signal(),
            }
            Ok(())
        })
    }

    #[test]
    fn a_thread_that_fails_releases_the_others() {
        let outcome = wait_for_rank_1(|| Err(error::invalid("the cause")));
        assert_eq!(outcome.unwrap_err().to_string(), "the cause");
    }

    #[test]
    #[should_panic = "the cause"]
    fn a_thread_that_panics_releases_the_others() {
        let _ = wait_for_rank_1(|| panic!("the cause"));
    }
}
