//! Step 6: the solver of step 3, with its fields on the GPU.

use allcomm::{Communicator, DeviceArray, Op, Result};

use crate::halo::{cut_plate, gather_plate};
use crate::kernel::SweepKernel;
use crate::plate::{Solution, TOLERANCE};

pub fn solve(world: &Communicator) -> Result<Solution> {
    let device = world.device()?;
    let kernel = SweepKernel::load(&device)?;
    let stream = device.new_stream()?;

    let (block, mut halo) = cut_plate(world)?;
    let mut field = DeviceArray::from_slice(&stream, &block.initial_field())?;
    let mut next = DeviceArray::from_slice(&stream, &block.initial_field())?;
    let mut change_on_gpu = DeviceArray::zeros(&stream, 1)?;
    let mut sweeps = 0;
    let mut change = f64::INFINITY;
    while change > TOLERANCE {
        halo.exchange(&mut field)?;
        change_on_gpu.copy_from_slice(&[0.0])?;
        kernel.launch(&block, &field, &mut next, &mut change_on_gpu)?;
        world.all_reduce_in_place(&mut change_on_gpu, Op::Max)?;
        change = change_on_gpu.to_vec()?[0];
        std::mem::swap(&mut field, &mut next);
        sweeps += 1;
    }
    Ok(Solution { sweeps, temperatures: gather_plate(world, &halo, &field.to_vec()?)? })
}

pub fn main() -> Result<()> {
    let solutions = allcomm::run_threads(4, |world| solve(&world))?;
    solutions[0].print();
    Ok(())
}
