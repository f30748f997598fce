//! Makes a workload of a call on two arrays, in each kind of memory.

use allcomm::{BufferMut, Communicator, DeviceArray, Owned, Result, SharedArray, Stream};

use super::bursts::{Side, Workload, names_of, one_way};
use crate::bench::arrays::{SrcDst, zeros};
use crate::bench::cuda::{self, Pinned};
use crate::bench::kernels;
use crate::bench::values::Verdict;

/// An array that any form of a call takes.
pub trait Array: Owned<f64> + BufferMut<f64> {}

impl<A: Owned<f64> + BufferMut<f64>> Array for A {}

/// A call with a source and a destination, which we can make in any memory and the peer only on the host.
pub trait ArrayCall {
    /// Returns the lengths of this rank's arrays.
    fn lens(&self) -> SrcDst<usize>;

    /// Tells whether the input is in the destination, and the source is empty.
    fn is_in_place(&self) -> bool {
        false
    }

    /// Returns the names of the peer's ways to do the work. Only the first is used on device arrays.
    fn ways(&self) -> Vec<String> {
        one_way()
    }

    /// Writes the `input` of the call that has this `number`.
    fn fill(&self, input: &mut [f64], number: usize);

    /// Makes our call. It takes the arrays and gives them back, as a started call does.
    fn ours<A: Array>(&mut self, arrays: SrcDst<A>) -> Result<SrcDst<A>>;

    fn peer(&mut self, way: usize, src: &mut [f64], dst: &mut [f64]) -> Result<()>;

    /// Checks the whole result of the call that has this `number`.
    fn check(&self, dst: &[f64], number: usize) -> Verdict;
}

/// Returns the one of the `arrays` that has the input of the `call`.
fn input_of<'a, A>(call: &impl ArrayCall, arrays: &'a mut SrcDst<A>) -> &'a mut A {
    if call.is_in_place() { &mut arrays.dst } else { &mut arrays.src }
}

/// Two arrays, which are away only during a call of ours.
pub struct Held<A>(Option<SrcDst<A>>);

impl<A: Array> Held<A> {
    fn allocate(lens: SrcDst<usize>, zeros: impl Fn(usize) -> Result<A>) -> Result<Self> {
        Ok(Self(Some(SrcDst { src: zeros(lens.src)?, dst: zeros(lens.dst)? })))
    }

    fn arrays(&mut self) -> &mut SrcDst<A> {
        self.0.as_mut().expect("a call that fails ends the job")
    }

    fn pass_to_ours(&mut self, call: &mut impl ArrayCall) -> Result<()> {
        let arrays = self.0.take().expect("a call that fails ends the job");
        self.0 = Some(call.ours(arrays)?);
        Ok(())
    }
}

/// Both sides use the same ordinary arrays.
pub struct OnHost<C>(pub C);

impl<C: ArrayCall> Workload for OnHost<C> {
    type Buffers = Held<Vec<f64>>;

    fn ways(&self) -> Vec<String> {
        self.0.ways()
    }

    fn allocate(&self) -> Result<Self::Buffers> {
        Held::allocate(self.0.lens(), zeros)
    }

    fn fill(&mut self, _: Side, held: &mut Self::Buffers, number: usize) -> Result<()> {
        let input = input_of(&self.0, held.arrays());
        self.0.fill(input, number);
        Ok(())
    }

    fn call(&mut self, side: Side, held: &mut Self::Buffers) -> Result<()> {
        let Side::Peer(way) = side else { return held.pass_to_ours(&mut self.0) };
        let SrcDst { src, dst } = held.arrays();
        self.0.peer(way, src, dst)
    }

    fn check(&mut self, _: Side, held: &mut Self::Buffers, number: usize) -> Verdict {
        self.0.check(&held.arrays().dst, number)
    }
}

/// We use shared arrays, and the peer ordinary ones.
pub struct OnShared<'a, C> {
    world: &'a Communicator,
    on_host: OnHost<C>,
}

pub struct SharedAndOrdinary {
    shared: Held<SharedArray<f64>>,
    ordinary: Held<Vec<f64>>,
}

impl<'a, C> OnShared<'a, C> {
    pub fn new(world: &'a Communicator, call: C) -> Self {
        Self { world, on_host: OnHost(call) }
    }
}

impl<C: ArrayCall> Workload for OnShared<'_, C> {
    type Buffers = SharedAndOrdinary;

    fn ways(&self) -> Vec<String> {
        self.on_host.ways()
    }

    fn allocate(&self) -> Result<Self::Buffers> {
        let shared = Held::allocate(self.on_host.0.lens(), |len| self.world.shared_array(len))?;
        Ok(SharedAndOrdinary { shared, ordinary: self.on_host.allocate()? })
    }

    fn fill(&mut self, side: Side, buffers: &mut Self::Buffers, number: usize) -> Result<()> {
        if side != Side::Ours {
            return self.on_host.fill(side, &mut buffers.ordinary, number);
        }
        let OnHost(call) = &self.on_host;
        let input = input_of(call, buffers.shared.arrays());
        call.fill(input, number);
        Ok(())
    }

    fn call(&mut self, side: Side, buffers: &mut Self::Buffers) -> Result<()> {
        match side {
            Side::Ours => buffers.shared.pass_to_ours(&mut self.on_host.0),
            Side::Peer(_) => self.on_host.call(side, &mut buffers.ordinary),
        }
    }

    fn check(&mut self, side: Side, buffers: &mut Self::Buffers, number: usize) -> Verdict {
        match side {
            Side::Ours => self.on_host.0.check(&buffers.shared.arrays().dst, number),
            Side::Peer(_) => self.on_host.check(side, &mut buffers.ordinary, number),
        }
    }
}

/// What each rank has in its stream before a call on device arrays.
#[derive(Clone, Copy, PartialEq)]
pub enum Before {
    Nothing,
    /// A tiny kernel, for which each process must have its turn on the GPU.
    Kernel,
}

/// How the peer copies between the GPU and its pinned arrays.
#[derive(Clone, Copy, Debug)]
enum Copies {
    /// It calls the driver, which hands a short upload to the compute engine.
    Driver,
    /// It calls `copy_to_slice` and `copy_from_slice`, which keep to the copy engines.
    Slices,
}

const COPIES: [Copies; 2] = [Copies::Driver, Copies::Slices];

/// Both sides use the same device arrays. The peer copies the input down, calls MPI, and copies the result up.
pub struct OnGpu<C> {
    call: C,
    before: Before,
    stream: Stream,
    /// The peer calls MPI on these arrays, and the CPU also makes the inputs and checks the results in them.
    pinned: SrcDst<Pinned>,
}

impl<C: ArrayCall> OnGpu<C> {
    pub fn new(world: &Communicator, call: C, before: Before) -> Result<Self> {
        let stream = cuda::open_stream(world)?;
        let lens = call.lens();
        let src = Pinned::zeros(stream.device(), lens.src)?;
        let dst = Pinned::zeros(stream.device(), lens.dst)?;
        Ok(Self { call, before, stream, pinned: SrcDst { src, dst } })
    }

    fn by_hand(&mut self, copies: Copies, arrays: &mut SrcDst<DeviceArray<f64>>) -> Result<()> {
        let Self { call, stream, pinned, .. } = self;
        let input = input_of(call, arrays);
        let pinned_input = input_of(call, pinned);
        match copies {
            Copies::Driver => {
                // SAFETY: both arrays stay borrowed until the next line has waited for the copy.
                unsafe { cuda::copy_down(input, pinned_input, stream) }?;
                cuda::wait(stream)?;
            }
            Copies::Slices => input.copy_to_slice(pinned_input)?,
        }
        call.peer(0, &mut pinned.src, &mut pinned.dst)?;
        match copies {
            Copies::Driver => {
                // SAFETY: both arrays stay borrowed until the next line has waited for the copy.
                unsafe { cuda::copy_up(&pinned.dst, &mut arrays.dst, stream) }?;
                cuda::wait(stream)
            }
            Copies::Slices => arrays.dst.copy_from_slice(&pinned.dst),
        }
    }
}

impl<C: ArrayCall> Workload for OnGpu<C> {
    type Buffers = Held<DeviceArray<f64>>;

    /// Writing and checking cost a copy each, for which a longer burst would leave no time.
    const MAX_BURST: usize = 10;

    fn ways(&self) -> Vec<String> {
        names_of(&COPIES)
    }

    fn allocate(&self) -> Result<Self::Buffers> {
        let held = Held::allocate(self.call.lens(), |len| DeviceArray::zeros(&self.stream, len))?;
        self.stream.synchronize()?;
        Ok(held)
    }

    fn fill(&mut self, _: Side, held: &mut Self::Buffers, number: usize) -> Result<()> {
        let values = input_of(&self.call, &mut self.pinned);
        self.call.fill(values, number);
        input_of(&self.call, held.arrays()).copy_from_slice(values)
    }

    fn call(&mut self, side: Side, held: &mut Self::Buffers) -> Result<()> {
        if self.before == Before::Kernel {
            kernels::idle(&self.stream)?;
        }
        match side {
            Side::Ours => held.pass_to_ours(&mut self.call),
            Side::Peer(way) => self.by_hand(COPIES[way], held.arrays()),
        }
    }

    fn check(&mut self, _: Side, held: &mut Self::Buffers, number: usize) -> Verdict {
        held.arrays().dst.copy_to_slice(&mut self.pinned.dst)?;
        self.call.check(&self.pinned.dst, number)
    }
}
