//! Where a soak's buffers live.

use allcomm::{BufferMut, DeviceArray, Element, Stream};

pub trait Memory {
    type Array<T: Element>: BufferMut<T>;
    fn store<T: Element>(&self, values: &[T]) -> Self::Array<T>;
    fn load<T: Element>(array: Self::Array<T>) -> Vec<T>;
}

pub struct Host;

impl Memory for Host {
    type Array<T: Element> = Vec<T>;

    fn store<T: Element>(&self, values: &[T]) -> Vec<T> {
        values.to_vec()
    }

    fn load<T: Element>(array: Vec<T>) -> Vec<T> {
        array
    }
}

impl Memory for Stream {
    type Array<T: Element> = DeviceArray<T>;

    fn store<T: Element>(&self, values: &[T]) -> DeviceArray<T> {
        DeviceArray::from_slice(self, values).unwrap()
    }

    fn load<T: Element>(array: DeviceArray<T>) -> Vec<T> {
        array.to_vec().unwrap()
    }
}
