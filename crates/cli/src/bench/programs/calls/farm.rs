//! A task farm. The root gives the next task to whichever worker has answered, and an empty message to one that it has
//! no task for. A worker's answer is its task, sent back.

use std::ffi::c_int;
use std::iter::repeat_with;
use std::mem;

use allcomm::{Communicator, Request, Result};
use mpi::ffi;

use super::bursts::{Side, Workload};
use super::lists::{self, List};
use super::sizes::block_len;
use crate::bench::arrays::{SrcDst, zeros};
use crate::bench::place::{Place, ROOT};
use crate::bench::programs::plain_messages::{self, TAG};
use crate::bench::values::{Ramp, Verdict};

pub const TASKS: usize = 64;

const NO_TASK: [f64; 0] = [];

pub struct Farm<'a> {
    world: &'a Communicator,
    place: Place,
    /// A worker receives each task here.
    task: Vec<f64>,
    /// The index of the task that each rank was given last.
    task_of: Vec<usize>,
}

impl<'a> Farm<'a> {
    pub fn new(world: &'a Communicator, place: Place, bytes: usize) -> Result<Self> {
        let task = zeros(block_len(bytes, TASKS))?;
        Ok(Self { world, place, task, task_of: vec![0; place.ranks] })
    }

    fn workers(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.place.ranks).filter(|&rank| rank != ROOT)
    }

    fn lead(&mut self, tasks: &List, answers: &mut List) -> Result<()> {
        let world = self.world;
        let mut pending: Vec<Option<Request<Vec<f64>>>> =
            repeat_with(|| None).take(self.place.ranks).collect();
        let mut unused_workers = self.workers();
        let mut indices = 0..TASKS;
        while let Some(worker) = unused_workers.next().or_else(|| allcomm::wait_any(&mut pending)) {
            if let Some(request) = pending[worker].take() {
                answers[self.task_of[worker]] = request.wait()?;
            }
            let Some(index) = indices.next() else {
                world.send(&NO_TASK, worker, 0)?;
                continue;
            };
            self.task_of[worker] = index;
            pending[worker] = Some(world.start_receive(mem::take(&mut answers[index]), worker, 0));
            world.send(&tasks[index], worker, 0)?;
        }
        Ok(())
    }

    fn work(&mut self) -> Result<()> {
        while self.world.receive(&mut self.task, ROOT, 0)? > 0 {
            self.world.send(&self.task, ROOT, 0)?;
        }
        Ok(())
    }

    fn lead_by_mpi(&self, tasks: &List, answers: &mut List) {
        let mut pending = vec![plain_messages::no_request(); self.place.ranks];
        let mut unused_workers = self.workers();
        let mut tasks_and_answers = tasks.iter().zip(answers);
        while let Some(worker) = unused_workers.next().or_else(|| wait_any_by_mpi(&mut pending)) {
            let Some((task, answer)) = tasks_and_answers.next() else {
                plain_messages::send(&NO_TASK, worker);
                continue;
            };
            // SAFETY: no answer is used again here, and the loop ends only when no request is left.
            pending[worker] = unsafe { plain_messages::start_receive(answer, worker, TAG) };
            plain_messages::send(task, worker);
        }
    }

    fn work_by_mpi(&mut self) {
        while plain_messages::doubles_in(&plain_messages::receive(&mut self.task, Some(ROOT))) > 0 {
            plain_messages::send(&self.task, ROOT);
        }
    }
}

/// Waits for one of the `requests` and returns its index, or returns `None` if all are null.
fn wait_any_by_mpi(requests: &mut [ffi::MPI_Request]) -> Option<usize> {
    let count = requests.len() as c_int;
    let mut index = 0;
    // SAFETY: the peer is chosen only while MPI is running. The list has that many requests, each started or null.
    unsafe {
        ffi::MPI_Waitany(count, requests.as_mut_ptr(), &mut index, ffi::RSMPI_STATUS_IGNORE);
        (index != ffi::RSMPI_UNDEFINED).then_some(index as usize)
    }
}

impl Workload for Farm<'_> {
    /// The root's tasks, and their answers.
    type Buffers = SrcDst<List>;

    fn allocate(&self) -> Result<Self::Buffers> {
        let count = if self.place.is_root() { TASKS } else { 0 };
        let len = self.task.len();
        Ok(SrcDst { src: lists::allocate(count, len)?, dst: lists::allocate(count, len)? })
    }

    fn fill(&mut self, _: Side, buffers: &mut Self::Buffers, number: usize) -> Result<()> {
        lists::write(&mut buffers.src, Ramp::of(ROOT, number));
        Ok(())
    }

    fn call(&mut self, side: Side, buffers: &mut Self::Buffers) -> Result<()> {
        let SrcDst { src: tasks, dst: answers } = buffers;
        match side {
            Side::Ours if self.place.is_root() => self.lead(tasks, answers)?,
            Side::Ours => self.work()?,
            Side::Peer(_) if self.place.is_root() => self.lead_by_mpi(tasks, answers),
            Side::Peer(_) => self.work_by_mpi(),
        }
        Ok(())
    }

    fn check(&mut self, _: Side, buffers: &mut Self::Buffers, number: usize) -> Verdict {
        lists::check(&buffers.dst, Ramp::of(ROOT, number))
    }
}
