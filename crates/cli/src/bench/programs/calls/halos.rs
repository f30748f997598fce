//! What a program does with a halo, whether of a grid or of a mesh.

use allcomm::{Communicator, Halo, Op, Result};

use super::bursts::{Form, Side, Workload, one_way};
use super::lists::{self, List};
use super::memories::{Array, ArrayCall};
use crate::bench::arrays::SrcDst;
use crate::bench::values::{Ramp, Verdict, wrong_element};

/// The number of fields in a call on several.
const FIELDS: usize = 3;

/// Which way the values go.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The ghosts get their owners' values.
    Exchange,
    /// The ghosts are added to their owners' cells.
    Accumulate,
}

/// The cell at the index `here` of this rank's field gets the one at the index `there` of that `rank`'s.
pub struct Link {
    pub here: usize,
    pub rank: usize,
    pub there: usize,
}

/// One rank's part of a grid or a mesh. Its methods that end in `by_mpi` are called only while MPI is running.
pub trait Domain {
    /// Returns the number of cells in a field, ghosts included.
    fn field_len(&self) -> usize;

    /// Returns a link for each value that comes to this rank.
    fn links(&self, direction: Direction) -> Vec<Link>;

    /// Makes our halo from nothing but a description of the domain. It is collective.
    fn make_halo(&self, world: &Communicator) -> Result<Halo<f64>>;

    /// Returns the names of MPI's ways to transfer the values.
    fn ways(&self, _: Direction) -> Vec<String> {
        one_way()
    }

    /// Transfers the values, by a plan that the first such call makes.
    fn transfer_by_mpi(&mut self, direction: Direction, way: usize, field: &mut [f64]);

    /// Makes a plan, fills the ghosts by it, and drops it.
    fn exchange_once_by_mpi(&self, field: &mut [f64]);
}

/// What one call does.
#[derive(Clone, Copy)]
pub enum Use {
    /// It makes a halo, exchanges one field, and drops the halo.
    Once,
    /// It transfers the values by a halo that is kept. MPI's side is the same in both forms, since it always starts its
    /// messages and then waits.
    Again(Direction, Form),
}

impl Use {
    fn direction(self) -> Direction {
        match self {
            Self::Once => Direction::Exchange,
            Self::Again(direction, _) => direction,
        }
    }
}

pub struct HaloCall<'a, D> {
    world: &'a Communicator,
    domain: D,
    usage: Use,
    links: Vec<Link>,
    /// The first call that needs the halo makes it.
    halo: Option<Halo<f64>>,
}

impl<'a, D: Domain> HaloCall<'a, D> {
    pub fn new(world: &'a Communicator, domain: D, usage: Use) -> Self {
        Self { world, links: domain.links(usage.direction()), domain, usage, halo: None }
    }

    fn halo(&mut self) -> Result<&mut Halo<f64>> {
        if self.halo.is_none() {
            self.halo = Some(self.domain.make_halo(self.world)?);
        }
        Ok(self.halo.as_mut().expect("it has just been made"))
    }

    /// Checks a `field` whose values on each rank began at the element `start` of that rank's input.
    fn check_from(&self, field: &[f64], number: usize, start: usize) -> Verdict {
        let input = |rank| Ramp::of(rank, number).skip(start);
        if self.usage.direction() == Direction::Exchange {
            // Only the linked ghosts are checked, because one of MPI's ways also writes those at the edges.
            for &Link { here, rank, there } in &self.links {
                let expected = input(rank).at(there);
                if field[here] != expected {
                    return Err(wrong_element(here, field[here], expected));
                }
            }
            return Ok(());
        }
        let mut expected = vec![0.0; field.len()];
        input(self.world.rank()).write(&mut expected);
        for link in &self.links {
            expected[link.here] += input(link.rank).at(link.there);
        }
        match (0..field.len()).find(|&index| field[index] != expected[index]) {
            Some(index) => Err(wrong_element(index, field[index], expected[index])),
            None => Ok(()),
        }
    }
}

impl<D: Domain> ArrayCall for HaloCall<'_, D> {
    fn lens(&self) -> SrcDst<usize> {
        SrcDst { src: 0, dst: self.domain.field_len() }
    }

    fn is_in_place(&self) -> bool {
        true
    }

    fn ways(&self) -> Vec<String> {
        match self.usage {
            Use::Once => one_way(),
            Use::Again(direction, _) => self.domain.ways(direction),
        }
    }

    fn fill(&self, field: &mut [f64], number: usize) {
        Ramp::of(self.world.rank(), number).write(field);
    }

    fn ours<A: Array>(&mut self, mut arrays: SrcDst<A>) -> Result<SrcDst<A>> {
        let field = &mut arrays.dst;
        let Use::Again(direction, form) = self.usage else {
            self.domain.make_halo(self.world)?.exchange(field)?;
            return Ok(arrays);
        };
        let halo = self.halo()?;
        match (direction, form) {
            (Direction::Exchange, Form::Blocking) => halo.exchange(field)?,
            (Direction::Exchange, Form::Started) => halo.start_exchange(field)?.finish(field)?,
            (Direction::Accumulate, Form::Blocking) => halo.accumulate(field, Op::Sum)?,
            (Direction::Accumulate, Form::Started) => {
                halo.start_accumulate(field, Op::Sum)?.finish(field)?;
            }
        }
        Ok(arrays)
    }

    fn peer(&mut self, way: usize, _: &mut [f64], field: &mut [f64]) -> Result<()> {
        match self.usage {
            Use::Once => self.domain.exchange_once_by_mpi(field),
            Use::Again(direction, _) => self.domain.transfer_by_mpi(direction, way, field),
        }
        Ok(())
    }

    fn check(&self, field: &[f64], number: usize) -> Verdict {
        self.check_from(field, number, 0)
    }
}

/// The `_many` form of a call on a halo that is kept. MPI transfers the fields one after another.
pub struct SeveralFields<'a, D>(pub HaloCall<'a, D>);

impl<D: Domain> Workload for SeveralFields<'_, D> {
    type Buffers = List;

    fn ways(&self) -> Vec<String> {
        self.0.ways()
    }

    fn allocate(&self) -> Result<List> {
        lists::allocate(FIELDS, self.0.domain.field_len())
    }

    fn fill(&mut self, _: Side, fields: &mut List, number: usize) -> Result<()> {
        lists::write(fields, Ramp::of(self.0.world.rank(), number));
        Ok(())
    }

    fn call(&mut self, side: Side, fields: &mut List) -> Result<()> {
        if let Side::Peer(way) = side {
            return fields.iter_mut().try_for_each(|field| self.0.peer(way, &mut [], field));
        }
        let Use::Again(direction, form) = self.0.usage else {
            unreachable!("a halo for several fields is kept")
        };
        let halo = self.0.halo()?;
        match (direction, form) {
            (Direction::Exchange, Form::Blocking) => halo.exchange_many(fields),
            (Direction::Exchange, Form::Started) => {
                halo.start_exchange_many(fields)?.finish_many(fields)
            }
            (Direction::Accumulate, Form::Blocking) => halo.accumulate_many(fields, Op::Sum),
            (Direction::Accumulate, Form::Started) => {
                halo.start_accumulate_many(fields, Op::Sum)?.finish_many(fields)
            }
        }
    }

    fn check(&mut self, _: Side, fields: &mut List, number: usize) -> Verdict {
        for (index, field) in fields.iter().enumerate() {
            self.0.check_from(field, number, index * field.len())?;
        }
        Ok(())
    }
}
