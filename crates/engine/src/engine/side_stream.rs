//! The stream on which a communicator's started calls on device arrays run.
//!
//! On a stream of their own they neither wait for the program's later kernels nor delay them.

use allcomm_device::{Device, Event, Stream};
use allcomm_types::Result;

use crate::model::describe::DeviceArrays;

/// The events that mark where the source's and the destination's streams had got to when a call was started.
pub(super) struct Marks([Event; 2]);

impl Marks {
    /// Makes the side stream, which is that of the `moved` arrays, wait for the work before the marks.
    ///
    /// # Safety
    /// The [`SideStream`] that moved the arrays is still there.
    pub unsafe fn hold(&self, moved: DeviceArrays) -> Result<()> {
        for mark in &self.0 {
            // SAFETY: the caller has promised that the side stream is live.
            unsafe { mark.hold(moved.work_stream()) }?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct SideStream {
    /// The first call makes it.
    stream: Option<Stream>,
    spare_marks: Vec<Marks>,
    /// The number of calls that have marks, and are not over.
    calls: usize,
}

impl SideStream {
    /// Marks the work so far on the streams of `arrays`, and gives the arrays the side stream instead. The marks come back
    /// through [`finish`](Self::finish).
    pub fn take_over(&mut self, device: &Device, arrays: &mut DeviceArrays) -> Result<Marks> {
        let side = match &mut self.stream {
            Some(side) => side,
            none => none.insert(device.new_stream()?),
        };
        let marks = match self.spare_marks.pop() {
            Some(marks) => marks,
            None => Marks([Event::new(device)?, Event::new(device)?]),
        };
        let marked = marks.0.iter().zip(arrays.streams).try_for_each(|(mark, stream)| {
            side.depend_on(stream)?;
            // SAFETY: the arrays keep their streams alive.
            unsafe { mark.record_raw(stream) }
        });
        arrays.streams = [side.raw(); 2];
        arrays.is_started = true;
        self.calls += 1;
        match marked {
            Ok(()) => Ok(marks),
            Err(error) => {
                self.finish(marks);
                Err(error)
            }
        }
    }

    /// Takes back the `marks` of a call that is over. The stream has inherited the pending work of the calls' arrays, and
    /// a failure of that must not outlast those calls.
    pub fn finish(&mut self, marks: Marks) {
        self.spare_marks.push(marks);
        self.calls -= 1;
        if self.calls == 0
            && let Some(stream) = &self.stream
        {
            stream.device().ledger().clear(stream.raw());
        }
    }
}
