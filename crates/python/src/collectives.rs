//! The collectives.

use allcomm_engine::raw::{Arguments, Collective, Communicator, Operator, Parts, Place, Raw, Sent};
use allcomm_types::{ElementType, Op, Order, Result};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::array::{Array, common_element, overlap};
use crate::handle::{Handle, named};
use crate::request::Operation;
use crate::wait::{begin, call, mistake, take_has_entered};

pub fn operator(name: &str) -> PyResult<Op> {
    name.parse().map_err(mistake)
}

/// The usual name of an operator, however it is spelt.
#[pyfunction]
pub fn operator_name(name: &str) -> PyResult<String> {
    Ok(operator(name)?.to_string())
}

/// Whether a call on these `arrays` should return with its work in their streams.
pub fn enqueues<'a>(
    world: &Communicator,
    arrays: impl IntoIterator<Item = &'a Array>,
) -> Result<bool> {
    let is_ordered = |array: &Array| array.is_stream_ordered && array.place != Place::Host;
    Ok(arrays.into_iter().all(is_ordered) && world.prefers_enqueued()?)
}

/// With no source, the call is in place. With no destination, this rank gets nothing.
fn arguments<'a>(
    world: &Communicator,
    (collective, op, root): (Collective, Option<&str>, Option<usize>),
    [src, dst]: &'a [Option<Array>; 2],
) -> PyResult<Arguments<'a>> {
    use Collective::*;
    let arrays = || src.iter().chain(dst);
    let element = common_element(arrays())?;
    // Elements that stay in their places need no copy in Fortran's order either.
    let keeps_places = matches!(collective, AllReduce | Reduce | Broadcast | Scan | ExclusiveScan);
    let is_fortran = |array: &Array| array.is_dense(Order::Fortran) && !array.is_dense(Order::C);
    let order = if keeps_places && arrays().all(is_fortran) { Order::Fortran } else { Order::C };
    let has_root = matches!(
        collective,
        Reduce | Broadcast | Gather | Scatter | GatherVarying | ScatterVarying
    );
    let sends = !matches!(collective, Scatter | ScatterVarying) || root == Some(world.rank());
    if has_root != root.is_some() {
        return Err(mistake(format!("{collective} needs a root")));
    }
    if src.is_none() && sends && !matches!(collective, AllReduce | Reduce | Broadcast) {
        return Err(mistake(format!("{collective} needs a source")));
    }
    let mut src = src.as_ref().map(|src| src.raw(world, order, false)).transpose()?;
    // A root's routes leave its array on the GPU as it is.
    let is_kept = |dst: &Array| {
        collective == Broadcast && root == Some(world.rank()) && dst.place != Place::Host
    };
    let mut dst = match (dst, src) {
        (Some(dst), _) => dst.raw(world, order, !is_kept(dst))?,
        (None, src) => Raw::flat(
            &0u128,
            0,
            src.map(|it| it.place).filter(|&it| it != Place::Strided).unwrap_or(Place::Host),
        ),
    };
    let part_shape = src.map_or(&[][..], |src| src.shape);
    let is_in_place = |src: &mut Raw| {
        let before = match collective {
            AllReduce | Reduce if src.shape == dst.shape => 0,
            AllGather | Gather if src.len.checked_mul(world.size()) == Some(dst.len) => {
                world.rank()
            }
            _ => return false,
        };
        let is_own = src.address == dst.address.wrapping_add(before * src.len * element.size());
        is_own && src.place == dst.place && src.place != Place::Strided
    };
    if src.take_if(is_in_place).is_some() && !keeps_places {
        // The ranks compare the shape of one part.
        dst.shape = part_shape;
    }
    if src.is_some_and(|src| overlap([(&src, element), (&dst, element)])) {
        return Err(mistake("the source and the destination overlap"));
    }
    let op = op.map(operator).transpose()?;
    if op.is_some()
        != matches!(
            collective,
            AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan | MaxWithRank | MinWithRank
        )
    {
        return Err(mistake(format!("{collective} needs an operator, such as \"sum\"")));
    }
    Ok(Arguments { collective, element, op, root, src, dst })
}

/// For a first argument, before the others are converted. It saves the package a call.
fn begin_with<'py>(handle: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Handle>> {
    take_has_entered();
    Ok(handle.cast()?.clone())
}

/// One whose parts are all equally long. If it only `starts`, it gives the operation.
#[pyfunction]
pub fn collective(
    #[pyo3(from_py_with = begin_with)] handle: Bound<Handle>,
    name: &str,
    src: Option<Array>,
    dst: Option<Array>,
    op: Option<&str>,
    root: Option<usize>,
    starts: bool,
) -> PyResult<Option<Operation>> {
    let py = handle.py();
    let collective = named(name)?;
    let mut arrays = [src, dst];
    let world = handle.get().for_collective(py)?;
    // A broadcast's root is a receiver too.
    if let [None, Some(array @ Array { is_read_only: true, place: Place::Host, .. })] = &arrays
        && (collective, root) == (Collective::Broadcast, Some(world.rank()))
    {
        arrays[0] = Some(array.scratch()?);
        arrays.reverse();
    }
    if starts {
        let start = |arrays: &_| {
            let arguments = arguments(&world, (collective, op, root), arrays)?;
            // SAFETY: the operation keeps the arrays until it is over.
            begin(py, || unsafe { world.start(arguments) })
        };
        return Operation::start(py, arrays, start).map(Some);
    }
    let arguments = arguments(&world, (collective, op, root), &arrays)?;
    // SAFETY: the arrays keep their memory until the call is over, and their release is ordered after enqueued work.
    let run = || unsafe {
        match enqueues(&world, arrays.iter().flatten())? {
            true => world.enqueue(&arguments, true),
            false => world.collective(arguments),
        }
    };
    call(py, run).map(|()| None)
}

/// `counts` are those of the side that has a part for each rank, or of both.
#[pyfunction]
pub fn varying(
    handle: &Bound<Handle>,
    name: &str,
    arrays: [Option<Array>; 2],
    counts: [Option<Vec<usize>>; 2],
    root: Option<usize>,
) -> PyResult<()> {
    let py = handle.py();
    let world = handle.get().for_collective(py)?;
    let arguments = arguments(&world, (named(name)?, None, root), &arrays)?;
    let parts = counts.each_ref().map(|counts| counts.as_deref().map(Parts::packed));
    let is_root = root.is_none_or(|root| root == world.rank());
    let needed = match arguments.collective {
        Collective::AllToAllVarying => [true; 2],
        Collective::ScatterVarying => [is_root, false],
        _ => [false, is_root],
    };
    if needed != parts.map(|parts| parts.is_some()) {
        return Err(mistake("the counts are missing"));
    }
    // SAFETY: the arrays keep their memory until the call is over.
    call(py, || unsafe { world.varying(arguments, parts) })
}

/// The bytes of each sender.
#[pyfunction]
pub fn counted<'py>(
    handle: &Bound<'py, Handle>,
    name: &str,
    bytes: &[u8],
    root: Option<usize>,
) -> PyResult<Vec<Bound<'py, PyBytes>>> {
    let src = Raw::flat(bytes.as_ptr(), bytes.len(), Place::Host);
    let mut all = Vec::new();
    let arguments = Arguments { root, ..Arguments::new::<u8>(named(name)?, Some(src), src) };
    let mut allocate = |len| {
        all = allcomm_types::zeroed_vec::<u8>(len)?;
        Ok(all.as_mut_ptr())
    };
    // SAFETY: Python's bytes never change, and the room is as long as was asked.
    let counts = handle.get().collective(handle.py(), |it| unsafe {
        it.counted(arguments, Sent::Whole, &mut allocate)
    })?;
    let mut rest = &all[..];
    let part =
        |count| PyBytes::new(handle.py(), rest.split_off(..count).expect("the counts add up"));
    Ok(counts.into_iter().map(part).collect())
}

/// The first rank that has each result.
#[pyfunction]
pub fn with_rank(handle: &Bound<Handle>, op: &str, src: Array, dst: Array) -> PyResult<Vec<usize>> {
    let py = handle.py();
    let world = handle.get().for_collective(handle.py())?;
    let mut ranks = vec![0; dst.len()];
    let collective = named(&format!("{op}_with_rank"))?;
    let arrays = [Some(src), Some(dst)];
    let arguments = arguments(&world, (collective, Some(op), None), &arrays)?;
    if arguments.element.reduction(Op::Max).is_err() {
        return Err(mistake(format!("{} has no order", arguments.element)));
    }
    let operator = Operator::WithRank(ranks.as_mut_ptr(), ranks.len());
    // SAFETY: the arrays keep their memory until the call is over, and so does the list.
    call(py, || unsafe { world.custom(arguments, operator) }).map(|()| ranks)
}

#[pyfunction]
pub fn many(handle: &Bound<Handle>, arrays: Vec<Array>, op: &str) -> PyResult<()> {
    let py = handle.py();
    let world = handle.get().for_collective(py)?;
    let element =
        if arrays.is_empty() { ElementType::F64.into() } else { common_element(&arrays)? };
    let raws = arrays.iter().map(|array| array.raw(&world, Order::C, true));
    let raws = raws.collect::<PyResult<Vec<_>>>()?;
    let op = operator(op)?;
    let mut sorted =
        Vec::from_iter(raws.iter().filter(|raw| raw.len > 0 && raw.place == Place::Host));
    sorted.sort_unstable_by_key(|raw| raw.address);
    if sorted.windows(2).any(|pair| overlap([(pair[0], element), (pair[1], element)])) {
        return Err(mistake("two of the arrays overlap"));
    }
    // SAFETY: the arrays keep their memory until the call is over.
    call(py, || unsafe { world.many((element, op), raws.into_iter()) })
}

#[pyfunction]
pub fn barrier(handle: &Bound<Handle>, starts: bool) -> PyResult<Option<Operation>> {
    let py = handle.py();
    let handle = handle.get();
    match starts {
        true => {
            let world = handle.for_collective(py)?;
            Operation::start(py, [], |_| begin(py, || world.start_barrier())).map(Some)
        }
        false => handle.collective(py, Communicator::barrier).map(|()| None),
    }
}

/// The exact sum of `x`, or of its products with `y`.
#[pyfunction]
pub fn exact(handle: &Bound<Handle>, x: Array, y: Option<Array>) -> PyResult<f64> {
    let py = handle.py();
    let world = handle.get().for_collective(py)?;
    let element = common_element(y.iter().chain([&x]))?;
    if element != ElementType::F64.into() {
        return Err(mistake(format!("it takes float64, and not {element}")));
    }
    // Elements pair up in C order. Only between arrays of one shape does Fortran's give the same pairs.
    let is_fortran = x.is_dense(Order::Fortran)
        && y.as_ref().is_none_or(|y| y.shape == x.shape && y.is_dense(Order::Fortran));
    let order = if is_fortran { Order::Fortran } else { Order::C };
    let x = x.raw(&world, order, false)?;
    let y = y.as_ref().map(|y| y.raw(&world, order, false)).transpose()?;
    // SAFETY: the arrays hold `f64`, and keep their memory until the call is over.
    call(py, || unsafe { world.exact(x, y) })
}
