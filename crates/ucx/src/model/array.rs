//! An array whose type and shape travel with it.

use allcomm_device::{DeviceArray, DeviceBuffer};
use allcomm_types::{Element, ElementType, Error, HostArray, Layout, Order, Result};

use crate::model::frame::Frame;

/// A host or device array as two frames: a description, and the elements.
///
/// The description is text: the element type, `C` or `Fortran`, and the length of each axis, with spaces
/// between them, such as `f64 C 480 640`.
#[derive(Debug)]
pub struct Array {
    element: ElementType,
    layout: Layout,
    data: Frame,
}

impl<T: Element> From<HostArray<T>> for Array {
    fn from(array: HostArray<T>) -> Self {
        Self { element: T::TYPE, layout: array.layout().clone(), data: array.into() }
    }
}

impl<T: Element> From<DeviceArray<T>> for Array {
    fn from(array: DeviceArray<T>) -> Self {
        Self { element: T::TYPE, layout: array.layout().clone(), data: array.into() }
    }
}

/// The longest description that is looked at, in bytes.
const MAX_DESCRIPTION: usize = 1024;

impl Array {
    /// The frames to send.
    pub fn into_frames(self) -> [Frame; 2] {
        let axes: String = self.layout.shape().iter().map(|len| format!(" {len}")).collect();
        [format!("{} {}{axes}", self.element, self.layout.order()).into_bytes().into(), self.data]
    }

    /// Takes the next two of some received `frames`.
    pub fn from_frames(frames: impl IntoIterator<Item = Frame>) -> Result<Self> {
        let mut frames = frames.into_iter();
        let mut parse = || {
            let description = frames.next().filter(|it| it.len() <= MAX_DESCRIPTION)?;
            let data = frames.next()?;
            let mut words = str::from_utf8(description.as_slice().ok()?).ok()?.split(' ');
            let element = words.next()?;
            let order = words.next()?;
            let &element = ElementType::ALL.iter().find(|it| it.name() == element)?;
            let order =
                [Order::C, Order::Fortran].into_iter().find(|it| it.to_string() == order)?;
            let layout =
                Layout::new(words.map(|len| len.parse().ok()).collect::<Option<Vec<_>>>()?, order);
            (layout.bytes(element).ok()? == data.len()).then_some(Self { element, layout, data })
        };
        parse().ok_or_else(|| {
            Error::invalid("the frames are not a description and an array that fits it")
        })
    }

    /// The type of its elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// Its shape and memory order.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its elements.
    pub fn data(&self) -> &Frame {
        &self.data
    }

    fn expect<T: Element>(&self) -> Result<()> {
        match self.element == T::TYPE {
            true => Ok(()),
            false => {
                Err(Error::invalid(format!("the array holds {}, not {}", self.element, T::TYPE)))
            }
        }
    }

    /// Copies it to the host.
    pub fn to_host<T: Element>(&self) -> Result<HostArray<T>> {
        let mut array = HostArray::from(self.expect::<T>().and_then(|()| self.data.to_vec())?);
        array.reshape(&self.layout).map(|()| array)
    }

    /// The same memory, if it is a [`DeviceArray`] or a [`DeviceBuffer`].
    pub fn into_device_array<T: Element>(self) -> Result<DeviceArray<T>> {
        self.expect::<T>()?;
        match self.data.into_inner::<DeviceBuffer>().map_err(Frame::into_inner::<DeviceArray<T>>) {
            Ok(buffer) => DeviceArray::from_buffer(buffer, self.layout),
            Err(Ok(mut array)) => array.reshape(self.layout).map(|()| array),
            Err(Err(frame)) => Err(Error::invalid(format!("{frame:?} is not a device array"))),
        }
    }
}
