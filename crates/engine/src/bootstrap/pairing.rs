//! Making sure that ranks pair the right calls of `init`.
//!
//! Calls are paired in the order in which each process makes them. If several threads call it, as a test binary does, that
//! order is left to chance. So a pairing holds only if all its threads have the same name, and nothing else in their
//! processes could be taken for them. Where two threads have the same name, their places in the source must tell them apart.

use std::panic::Location;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::engine::communicator::Communicator;
use crate::model::call::digest;
use crate::model::outcome::{Outcome, Stop};
use crate::progress::member::Member;
use crate::progress::team::Team;

const ADVICE: &str = "ranks pair their calls of init by order of arrival, so make them on one thread and give the others a \
    duplicate each; run a test binary with --test-threads=1, or use run_threads";

/// The most callers that are remembered.
const REMEMBERED: usize = 256;

/// A thread that has called `init` at one place, once or more, or is waiting to.
struct Caller {
    thread: ThreadId,
    /// A digest of the thread's name.
    name: u64,
    /// A digest of the place in the source.
    place: u64,
    /// It has been paired with a call at another place, so only its name has vouched for that pairing.
    goes_by_name: bool,
    /// The communicators that it has been given, once it has had any.
    given: Option<Vec<Weak<Member>>>,
}

impl Caller {
    /// Whether other ranks could take the `other` for this one.
    fn is_confused_with(&self, other: &Self) -> bool {
        let is_alike = self.name == other.name && (self.goes_by_name || self.place == other.place);
        is_alike && self.thread != other.thread
    }
}

/// The callers so far, the oldest first.
static CALLERS: Mutex<Vec<Caller>> = Mutex::new(Vec::new());

/// One call of `init`.
pub(crate) struct InitCall {
    name: String,
    place: u64,
}

impl InitCall {
    /// Has `start` make the communicator of a call at that `place`, on one thread at a time.
    pub fn make(
        place: &Location,
        start: impl FnOnce(&Self) -> Result<Arc<Communicator>>,
    ) -> Result<Arc<Communicator>> {
        // Two threads must not duplicate `MPI_COMM_WORLD` at once, or meet under one name in a store.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let call = Self { name: thread_name(), place: digest(place) };
        call.index_in(&mut lock(&CALLERS));
        let _turn = lock(&ONE_AT_A_TIME);
        let world = start(&call)?;
        call.remember(&world.member);
        Ok(world)
    }

    /// Finds this caller in the list, or else adds it.
    fn index_in(&self, callers: &mut Vec<Caller>) -> usize {
        let thread = thread::current().id();
        let is_own = |caller: &Caller| caller.thread == thread && caller.place == self.place;
        callers.iter().position(is_own).unwrap_or_else(|| {
            if callers.len() == REMEMBERED {
                callers.remove(0);
            }
            let name = digest(&self.name);
            callers.push(Caller {
                thread,
                name,
                place: self.place,
                goes_by_name: false,
                given: None,
            });
            callers.len() - 1
        })
    }

    /// Refuses a pairing that may be wrong.
    pub fn check(&self, team: Team) -> Outcome<()> {
        if team.comm().size() == 1 {
            return Ok(());
        }
        let all = team.all_gather([digest(&self.name), self.place])?;
        if let Some(other) = all.iter().position(|[name, _]| *name != all[0][0]) {
            let first = self.name_on(team, 0)?;
            let second = self.name_on(team, other)?;
            let message = format!(
                "rank 0 called it on thread {first:?}, and met rank {other}'s call from a different thread, \
                 {second:?}; {ADVICE}"
            );
            return Err(Stop::Refused(
                Error::new(ErrorKind::Mismatch, message).blaming([0, other]),
            ));
        }
        let goes_by_name = all.iter().any(|[_, place]| *place != self.place);
        let has_twin = self.find_twins(team.member, goes_by_name);
        match team.first_where(has_twin)? {
            None => Ok(()),
            Some(rank) => Err(Stop::Refused(self.twins_error(rank))),
        }
    }

    /// The name of the thread that is making the call on `rank`. It is collective.
    fn name_on(&self, team: Team, rank: usize) -> Result<String> {
        let own = (team.comm().rank == rank).then_some(self.name.as_str());
        Ok(team.first_text(own)?.map(|(_, name)| name).unwrap_or_default())
    }

    /// Returns whether this call and another thread's could be taken for each other. If that one has been given a
    /// communicator, its results may be wrong, so that ends, and the job will fail.
    fn find_twins(&self, member: &Member, goes_by_name: bool) -> bool {
        let mut callers = lock(&CALLERS);
        let index = self.index_in(&mut callers);
        callers[index].goes_by_name |= goes_by_name;
        let own = &callers[index];
        let doubted = callers.iter().filter(|other| other.is_confused_with(own));
        for given in doubted.filter_map(|other| other.given.as_ref()) {
            let error = self.twins_error(member.comm().rank).during("init");
            for earlier in given.iter().filter_map(Weak::upgrade) {
                earlier.give_up(&mut earlier.link(), &error);
            }
            member
                .job
                .losses
                .add(error.during("an earlier communicator may have mixed up threads"));
        }
        callers.iter().any(|other| own.is_confused_with(other) || other.is_confused_with(own))
    }

    fn twins_error(&self, rank: usize) -> Error {
        let message = format!(
            "rank {rank} has called it on two threads named {:?}, which the other ranks can't tell apart; {ADVICE}",
            self.name
        );
        Error::new(ErrorKind::Mismatch, message).blaming([rank])
    }

    /// Notes the communicator that the call has made.
    fn remember(&self, member: &Arc<Member>) {
        let mut callers = lock(&CALLERS);
        let index = self.index_in(&mut callers);
        let given = callers[index].given.get_or_insert_default();
        given.retain(|earlier| earlier.strong_count() > 0);
        given.push(Arc::downgrade(member));
    }
}

/// The calling thread's name. Rust names the main thread only in a program of its own, and not under Python or C.
fn thread_name() -> String {
    if rustix::thread::gettid() == rustix::process::getpid() {
        return "main".into();
    }
    thread::current().name().unwrap_or("unnamed").into()
}
