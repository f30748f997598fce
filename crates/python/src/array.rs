//! Any library's array as the engine takes it, with no copy: by the buffer protocol, or else by DLPack.

use std::ffi::CStr;
use std::num::NonZeroU32;
use std::{ptr, slice};

use allcomm_device::dlpack::{Location, Tensor};
use allcomm_device::driver::RawStream;
use allcomm_engine::raw::{Communicator, Place, Raw};
use allcomm_types::{Datatype, ElementType, Order};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};
use pyo3::{ffi, intern};

use crate::wait::mistake;

/// It keeps the array's memory where it is, and must be dropped with the GIL.
pub struct Array {
    pub element: Datatype,
    pub address: usize,
    pub shape: Vec<usize>,
    /// In elements; empty in C order.
    strides: Vec<isize>,
    pub place: Place,
    pub is_read_only: bool,
    /// Its library frees it in the order of its stream, so it outlasts work that is enqueued there.
    pub is_stream_ordered: bool,
    _owner: Owner,
}

#[expect(dead_code, reason = "they are only dropped")]
enum Owner {
    Buffer(Buffer),
    Tensor(Tensor),
    Scratch(Vec<u64>),
}

/// An exporter may keep pointers into it, so it never moves.
struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: it is read only where it is made, and released with the GIL.
unsafe impl Send for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it was filled, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for Array {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        // SAFETY: the object is live, and the view can be written.
        let refusal = unsafe {
            let mut view = Box::new(ffi::Py_buffer::new());
            match ffi::PyObject_CheckBuffer(object.as_ptr()) {
                0 => None,
                _ if ffi::PyObject_GetBuffer(
                    object.as_ptr(),
                    &mut *view,
                    ffi::PyBUF_RECORDS_RO,
                ) == 0 =>
                {
                    return Self::of_buffer(&object, Buffer(view));
                }
                _ => Some(PyErr::fetch(py)),
            }
        };
        match refusal {
            _ if object.hasattr(intern!(py, "__dlpack__"))? => Self::of_dlpack(&object),
            Some(refusal) => Err(refusal),
            None => Err(PyTypeError::new_err(format!(
                "a {} is not an array: it has neither the buffer protocol nor DLPack",
                object.get_type().name()?
            ))),
        }
    }
}

impl Array {
    /// # Safety
    /// The `object` has filled the view, with strides and a format.
    unsafe fn of_buffer(object: &Bound<PyAny>, buffer: Buffer) -> PyResult<Self> {
        refuse_masked(object)?;
        let view = &*buffer.0;
        // SAFETY: the lists are null or have an entry for each axis, and the format is null or a string.
        let (shape, strides, format) = unsafe {
            let list = |first: *mut isize| match first.is_null() {
                true => &[][..],
                false => slice::from_raw_parts(first, view.ndim as usize),
            };
            let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
            (list(view.shape), list(view.strides), format)
        };
        let element = element_of(object, &format.to_string_lossy(), view.itemsize as usize)?;
        let steps =
            || shape.iter().zip(strides).map(|(&len, &stride)| if len > 1 { stride } else { 0 });
        if steps().any(|stride| stride % view.itemsize != 0) {
            return Err(mistake("the array's strides are not whole elements; pass a copy"));
        }
        let strides = steps().map(|stride| stride / view.itemsize);
        let address = view.buf.expose_provenance();
        let is_read_only = view.readonly != 0;
        let shape = Vec::from_iter(shape.iter().map(|&len| len as usize));
        let strides = unless_dense(&shape, strides);
        let place = Place::Host;
        let _owner = Owner::Buffer(buffer);
        Self {
            element,
            address,
            shape,
            strides,
            place,
            is_read_only,
            is_stream_ordered: false,
            _owner,
        }
        .checked()
    }

    fn of_dlpack(object: &Bound<PyAny>) -> PyResult<Self> {
        static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let export = EXPORT.import(object.py(), "allcomm._arrays", "export")?;
        let (capsule, stream, is_read_only, true_type): (
            Bound<PyCapsule>,
            Option<usize>,
            bool,
            Option<String>,
        ) = export.call1((object,))?.extract()?;
        let (name, used, is_versioned) = match capsule.is_valid_checked(Some(c"dltensor")) {
            true => (c"dltensor", c"used_dltensor", false),
            false => (c"dltensor_versioned", c"used_dltensor_versioned", true),
        };
        let managed = capsule.pointer_checked(Some(name))?.as_ptr();
        // SAFETY: the new name makes the tensor ours, and no slice of it is ever made.
        let tensor = unsafe {
            ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
            if is_versioned {
                Tensor::from_versioned(managed)
            } else {
                Tensor::from_legacy(managed)
            }
        };
        let tensor = tensor.map_err(mistake)?;
        let strides = tensor.strides().unwrap_or_default().iter().map(|&stride| stride as isize);
        let element = match true_type.as_deref().filter(|_| tensor.element() == ElementType::U8) {
            None => tensor.element().into(),
            Some("bool") => Datatype::of::<bool>(),
            Some(name) => Datatype::named(name, NonZeroU32::MIN),
        };
        Self {
            element,
            address: tensor.as_ptr().expose_provenance(),
            shape: tensor.shape().into(),
            strides: unless_dense(tensor.shape(), strides),
            place: match tensor.location() {
                Location::Device(ordinal) => {
                    Place::Device { ordinal, stream: RawStream::from_foreign(stream.unwrap_or(0)) }
                }
                _ => Place::Host,
            },
            is_read_only: is_read_only || tensor.is_read_only(),
            is_stream_ordered: stream.is_some(),
            _owner: Owner::Tensor(tensor),
        }
        .checked()
    }

    /// Room on the host for an array of this shape, and of this order if it has one.
    pub fn scratch(&self) -> PyResult<Self> {
        let mut words =
            allcomm_types::zeroed_vec::<u64>(self.bytes().div_ceil(8)).map_err(mistake)?;
        let address = words.as_mut_ptr().expose_provenance();
        let shape = self.shape.clone();
        let strides = if self.is_dense(Order::Fortran) { self.strides.clone() } else { Vec::new() };
        let _owner = Owner::Scratch(words);
        Ok(Self {
            address,
            shape,
            strides,
            place: Place::Host,
            is_read_only: false,
            _owner,
            ..*self
        })
    }

    fn checked(mut self) -> PyResult<Self> {
        let bytes =
            self.shape.iter().try_fold(self.element.size(), |all, &len| all.checked_mul(len));
        let align = match self.element {
            Datatype::Number(number) => number.size() >> usize::from(number.is_complex()),
            Datatype::Other(..) => 1,
        };
        match bytes.filter(|&bytes| bytes <= isize::MAX as usize) {
            None => return Err(mistake("the array has more bytes than there are addresses")),
            Some(0) => self.address = align_of::<u128>(),
            Some(_) if self.address.is_multiple_of(align) => {}
            Some(_) => return Err(mistake("the array is not aligned; pass a copy")),
        }
        Ok(self)
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.element.size()
    }

    /// Whether it is one piece in that order.
    pub fn is_dense(&self, order: Order) -> bool {
        match order {
            Order::C => self.strides.is_empty(),
            _ if self.strides.is_empty() => self.shape.iter().filter(|&&len| len > 1).count() <= 1,
            _ => is_dense(self.shape.iter().zip(self.strides.iter().copied())),
        }
    }

    /// Its elements in that `order`. Its GPU becomes that of the rank, unless that has one.
    pub fn raw(&self, world: &Communicator, order: Order, is_written: bool) -> PyResult<Raw<'_>> {
        if is_written && self.is_read_only {
            return Err(mistake("the destination is read-only"));
        }
        let address = ptr::with_exposed_provenance::<u8>(self.address);
        let raw = Raw { shape: &self.shape, order, ..Raw::flat(address, self.len(), self.place) };
        let repeats = || self.shape.iter().zip(&self.strides).any(|(&len, &by)| len > 1 && by == 0);
        match (self.place, self.is_dense(order)) {
            (Place::Device { ordinal, .. }, true) => world.settle_on(ordinal),
            (Place::Device { .. }, false) => {
                return Err(mistake(format!(
                    "an array on a GPU must be contiguous in {order} order; pass a copy"
                )));
            }
            (_, true) => {}
            // Whoever asked for Fortran's order is told by the engine.
            _ if self.strides.is_empty() => return Ok(Raw { order: Order::C, ..raw }),
            _ if is_written && repeats() => {
                return Err(mistake("the destination is a broadcast view, whose elements overlap"));
            }
            _ => return Ok(Raw { strides: &self.strides, place: Place::Strided, ..raw }),
        }
        Ok(raw)
    }
}

/// Whether axes, from the fastest on, leave no gaps.
fn is_dense<'a>(mut axes: impl Iterator<Item = (&'a usize, isize)>) -> bool {
    let next = |dense: isize, (&len, stride): (&usize, isize)| {
        (len == 1 || stride == dense).then(|| dense.saturating_mul(len as isize))
    };
    axes.try_fold(1, next).is_some()
}

fn unless_dense(
    shape: &[usize],
    strides: impl DoubleEndedIterator<Item = isize> + ExactSizeIterator + Clone,
) -> Vec<isize> {
    let is_c = shape.contains(&0) || is_dense(shape.iter().zip(strides.clone()).rev());
    if is_c { Vec::new() } else { strides.collect() }
}

/// A masked array's buffer has only its values, the masked ones among them.
#[inline]
fn refuse_masked(object: &Bound<PyAny>) -> PyResult<()> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    let ndarray = NDARRAY.import(py, "numpy", "ndarray")?;
    let class = object.get_type();
    if class.is(ndarray) || !class.is_subclass(ndarray)? || !class.hasattr(intern!(py, "mask"))? {
        return Ok(());
    }
    Err(PyTypeError::new_err(
        "a masked array would lose its mask; pass array.filled(value), with the operator's identity \
         in a reduction, or pass its data and its mask in a call each",
    ))
}

/// The type of the `object`'s elements, given their `format` of Python's `struct` module. All that is no number travels as bytes.
fn element_of(object: &Bound<PyAny>, format: &str, size: usize) -> PyResult<Datatype> {
    use ElementType::*;
    let native = ['@', '=', if cfg!(target_endian = "little") { '<' } else { '>' }];
    let candidates: &[_] = match format.trim_start_matches(native) {
        "b" | "h" | "i" | "l" | "q" | "n" => &[I64, I32, I16, I8],
        "B" | "H" | "I" | "L" | "Q" | "N" => &[U8, U16, U32, U64],
        "d" | "f" | "e" => &[F64, F32, F16],
        "Zd" | "Zf" | "D" | "F" => &[Complex64, Complex32],
        "?" if size == 1 => return Ok(Datatype::of::<bool>()),
        // The names of fields stand between colons.
        other if other.split(':').step_by(2).any(|types| types.contains('O')) => {
            return Err(PyTypeError::new_err(
                "an array of Python objects can't be sent; use the calls for objects",
            ));
        }
        _ => &[],
    };
    if let Some(&number) = candidates.iter().find(|number| number.size() == size) {
        return Ok(number.into());
    }
    let Some(size) = u32::try_from(size).ok().and_then(NonZeroU32::new) else {
        return Err(mistake(format!("an element can't have {size} bytes")));
    };
    static NAME_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let name_of = NAME_OF.import(object.py(), "allcomm._arrays", "name_of_element")?;
    let name: String = name_of.call1((object, format))?.extract()?;
    Ok(Datatype::named(&name, size))
}

/// Their common element type.
pub fn common_element<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> PyResult<Datatype> {
    let mut elements = arrays.into_iter().map(|array| array.element);
    let first = elements.next().ok_or_else(|| mistake("no array was passed"))?;
    match elements.find(|&other| other != first) {
        None => Ok(first),
        Some(other) => {
            Err(PyTypeError::new_err(format!("one array holds {first}, and another {other}")))
        }
    }
}

/// Whether two arrays on the host have bytes in common. The engine copies a strided one, and checks those on a GPU.
pub fn overlap(arrays: [(&Raw, Datatype); 2]) -> bool {
    let ends = arrays.map(|(raw, element)| raw.address.wrapping_add(raw.len * element.size()));
    let [a, b] = arrays.map(|array| array.0);
    a.place == Place::Host
        && b.place == Place::Host
        && a.address.max(b.address) < ends[0].min(ends[1])
}
