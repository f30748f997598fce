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
    /// Makes the frames to send.
    pub fn into_frames(self) -> [Frame; 2] {
        let axes: String = self.layout.shape().iter().map(|len| format!(" {len}")).collect();
        let description = format!("{} {}{axes}", self.element, self.layout.order());
        [description.into_bytes().into(), self.data]
    }

    /// Takes the next two of some received `frames`.
    pub fn from_frames(frames: impl IntoIterator<Item = Frame>) -> Result<Self> {
        Self::parse(frames.into_iter()).ok_or_else(|| {
            Error::invalid("the frames are not a description and an array that fits it")
        })
    }

    fn parse(mut frames: impl Iterator<Item = Frame>) -> Option<Self> {
        let description = frames.next().filter(|frame| frame.len() <= MAX_DESCRIPTION)?;
        let data = frames.next()?;
        let mut words = str::from_utf8(description.as_slice().ok()?).ok()?.split(' ');
        let element_name = words.next()?;
        let order_name = words.next()?;
        let &element = ElementType::ALL.iter().find(|element| element.name() == element_name)?;
        let order =
            [Order::C, Order::Fortran].into_iter().find(|order| order.to_string() == order_name)?;
        let shape: Vec<usize> = words.map(|len| len.parse().ok()).collect::<Option<_>>()?;
        let layout = Layout::new(shape, order);
        (layout.bytes(element).ok()? == data.len()).then_some(Self { element, layout, data })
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

    fn check_element<T: Element>(&self) -> Result<()> {
        if self.element != T::TYPE {
            let message = format!("the array holds {}, not {}", self.element, T::TYPE);
            return Err(Error::invalid(message));
        }
        Ok(())
    }

    /// Copies it to the host.
    pub fn to_host<T: Element>(&self) -> Result<HostArray<T>> {
        self.check_element::<T>()?;
        let mut array = HostArray::from(self.data.to_vec()?);
        array.reshape(&self.layout)?;
        Ok(array)
    }

    /// Returns the same memory, if it is a [`DeviceArray`] or a [`DeviceBuffer`].
    pub fn into_device_array<T: Element>(self) -> Result<DeviceArray<T>> {
        self.check_element::<T>()?;
        let frame = match self.data.into_inner::<DeviceBuffer>() {
            Ok(buffer) => return DeviceArray::from_buffer(buffer, self.layout),
            Err(frame) => frame,
        };
        let mut array = frame
            .into_inner::<DeviceArray<T>>()
            .map_err(|frame| Error::invalid(format!("{frame:?} is not a device array")))?;
        array.reshape(self.layout)?;
        Ok(array)
    }
}
