//! What the ranks are, as `--threads` says it, and how to run on them.

use allcomm::{Communicator, Config, Error, ErrorKind, Result};

use crate::job::{Job, Meeting, Messages};
use crate::{error, launcher};

/// The most ranks that `allcomm::run_threads` takes.
const MAX_THREADS: usize = 1024;

/// The ranks are either the launcher's processes, or threads of this process.
#[derive(clap::Args, Clone, Copy, Debug, Default)]
pub struct Ranks {
    /// Run N ranks as threads of this process, with no launcher and no MPI
    #[arg(long, value_name = "N", value_parser = parse_threads, allow_negative_numbers = true)]
    pub threads: Option<usize>,
}

fn parse_threads(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(threads @ 1..=MAX_THREADS) => Ok(threads),
        _ => Err(format!("expected a number of ranks from 1 to {MAX_THREADS}")),
    }
}

impl Ranks {
    /// Refuses threads in each of a launcher's processes, which would all print and compete.
    pub fn validate(self) -> Result<()> {
        if self.are_threads() && launcher::rank().is_some() {
            return Err(error::invalid(
                "--threads runs all ranks in one process; drop either it or the launcher",
            ));
        }
        Ok(())
    }

    /// Tells whether the ranks are threads of this process.
    pub fn are_threads(self) -> bool {
        self.threads.is_some()
    }

    /// Returns once every process has called it.
    pub fn wait_for_processes(self) -> Result<()> {
        if self.are_threads() {
            return Ok(());
        }
        match Job::of_mpi() {
            Some(job) => job.barrier(),
            None => Job::over(&Messages::connect()?).barrier(),
        }
        Ok(())
    }

    /// Runs `body` on each rank of a fresh communicator. Returns its value on the lowest rank of
    /// this process.
    ///
    /// If some rank can't have a communicator, none runs `body`. The error is then `Unavailable` on all
    /// processes or on none.
    pub fn run<T: Send>(
        self,
        config: Config,
        body: impl Fn(&Job, Communicator) -> Result<T> + Sync,
    ) -> Result<T> {
        match self.threads {
            Some(threads) => run_on_threads(threads, config, body),
            None => run_on_process(config, body),
        }
    }
}

fn run_on_threads<T: Send>(
    threads: usize,
    config: Config,
    body: impl Fn(&Job, Communicator) -> Result<T> + Sync,
) -> Result<T> {
    let meeting = Meeting::new(threads);
    let mut values = allcomm::run_threads_with(threads, config, |world| {
        meeting.attend(|| {
            // A rank whose set-up failed never gets here, and only the library knows of it.
            world.barrier()?;
            body(&Job::over(&meeting.seat(world.rank())), world)
        })
    })?;
    Ok(values.swap_remove(0).expect("no rank failed, so none was cut short"))
}

fn run_on_process<T>(config: Config, body: impl Fn(&Job, Communicator) -> Result<T>) -> Result<T> {
    let world = allcomm::init_with(config);
    if let Some(job) = Job::of_mpi() {
        return run_if_all_can(&job, world, body);
    }
    let world = match world {
        // After such a failure the ranks can't be expected to meet again.
        Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
        other => other,
    };
    match Messages::connect() {
        Ok(messages) => run_if_all_can(&Job::over(&messages), world, body),
        Err(error) => Err(world.err().unwrap_or(error)),
    }
}

/// Runs `body`, if every rank of the `job` has its `world`.
fn run_if_all_can<T>(
    job: &Job,
    world: Result<Communicator>,
    body: impl Fn(&Job, Communicator) -> Result<T>,
) -> Result<T> {
    let is_unavailable = world.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
    let is_unavailable_on_all = job.first_to_deny(is_unavailable).is_none();
    let Some(first_failed) = job.first_to_deny(world.is_ok()) else {
        return body(job, world?);
    };
    let why = match world {
        Ok(_) => format!("rank {first_failed} has no communicator"),
        // Callers skip a route that is unavailable, so all ranks must say that or none.
        Err(error) if is_unavailable && !is_unavailable_on_all => error.to_string(),
        Err(error) => return Err(error),
    };
    Err(Error::new(ErrorKind::PeerFailed, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREADS: Ranks = Ranks { threads: Some(3) };

    #[test]
    fn threads_exchange_values_with_no_mpi() {
        let outcome = THREADS.run(Config::new(), |job, _| {
            let mut largest = [job.rank as f64, -(job.rank as f64)];
            job.maximize(&mut largest);
            assert_eq!(largest, [2.0, 0.0]);

            let mut values = [job.rank; 2];
            job.broadcast(&mut values, 2);
            assert_eq!(values, [2, 2]);

            assert_eq!(job.all_gather(job.rank), [0, 1, 2]);
            assert_eq!(job.first_to_deny(job.rank == 0), Some(1));
            Ok(())
        });
        outcome.unwrap();
        assert!(Job::of_mpi().is_none());
    }

    /// Has the other ranks wait for rank 1, which does something else `instead`.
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
