//! The small collectives inside a call that makes something, such as a halo or a group.
//!
//! All ranks call each together, once they have agreed on that call. They do what a [`Team`](crate::progress::team::Team)'s
//! do, but take the host route if that has been set up. Inside a node that is one step, and not `log2 P` transfers.

use allcomm_types::plan::{Pattern, Plan};
use allcomm_types::{ElementType, Op, Plain, Reduction, Result, zeroed_vec};
use bytemuck::Pod;

use super::calls::Engine;
use super::counted::{self, Sent};
use crate::model::buffer::{Place, Raw};
use crate::model::call::Call;
use crate::model::collective::Collective;
use crate::model::describe::Arguments;
use crate::model::outcome::Outcome;

impl Engine {
    /// Runs a `pattern` in which this rank sends `value`, and which fills `results`.
    fn run_step<T: Pod>(&mut self, pattern: Pattern, value: T, results: &mut [T]) -> Outcome<()> {
        let call = Call::bare(self.history.collective());
        let plan = Plan {
            pattern,
            block: size_of::<T>(),
            src: (&raw const value).cast(),
            dst: results.as_mut_ptr().cast(),
            ..Plan::empty(self.comm().rank, self.comm().size())
        };
        assert_eq!(results.len(), plan.incoming_blocks());
        self.on_host(&call, &plan, Ok(()), &"")?;
        Ok(())
    }

    /// Every rank's `value`.
    pub fn gather_from_all<T: Pod + Send>(&mut self, value: T) -> Outcome<Vec<T>> {
        if self.host.choice().is_none() {
            return Ok(self.team().all_gather(value)?);
        }
        let mut all = vec![value; self.comm().size()];
        self.run_step(Pattern::ALL_GATHER, value, &mut all)?;
        Ok(all)
    }

    /// Whether the `condition` holds on any rank.
    pub fn holds_anywhere(&mut self, condition: bool) -> Outcome<bool> {
        if self.host.choice().is_none() {
            return Ok(self.team().first_where(condition)?.is_some());
        }
        let or = Reduction::new(ElementType::U8, Op::BitOr)?;
        let mut anywhere = [0];
        self.run_step(Pattern::all_reduce(or), u8::from(condition), &mut anywhere)?;
        Ok(anywhere != [0])
    }

    /// The greatest of all ranks' values, for each of the `values`. The host route has been set up.
    pub fn greatest_of_all<const N: usize>(&mut self, values: [usize; N]) -> Outcome<[usize; N]> {
        let max = Reduction::new(ElementType::U64, Op::Max)?;
        let mut greatest = [[0; N]];
        self.run_step(Pattern::all_reduce(max), values.map(|value| value as u64), &mut greatest)?;
        Ok(greatest[0].map(|value| value as usize))
    }

    /// Makes a failure on any rank a refusal on all, with the errors of [`Team::all_ok`](crate::progress::team::Team::all_ok).
    pub fn refuse_if_any_failed<T>(&mut self, local: Result<T>) -> Outcome<T> {
        if self.holds_anywhere(local.is_err())? { self.team().all_ok(local) } else { Ok(local?) }
    }

    /// Sends a part of `values` to each of some ranks. `to` has a rank and a count for each part in turn. It returns what
    /// has come, in rank order, and the count from each rank.
    pub fn send_to_some<T: Plain + Pod>(
        &mut self,
        values: &[T],
        to: &[(usize, usize)],
    ) -> Outcome<(Vec<T>, Vec<usize>)> {
        let src = Raw::flat(values.as_ptr(), values.len(), Place::Host);
        let arguments = Arguments::new::<T>(Collective::AllToAllSparse, Some(src), src);
        let mut received = Vec::<T>::new();
        let mut allocate = |len| {
            received = zeroed_vec(len)?;
            Ok(received.as_mut_ptr().cast())
        };
        // The statistics count only the program's data.
        let moved = self.moved.take();
        let counts = counted::within_call(self, &arguments, Sent::Sparse(to), &mut allocate);
        self.moved = moved;
        Ok((received, counts?))
    }
}
