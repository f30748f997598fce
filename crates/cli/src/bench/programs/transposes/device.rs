//! Enqueued transposes on the GPU, beside one copy of as many bytes.
//!
//! A *burst* takes several fields through both transposes, one field after another, and waits once. All fields are rewritten
//! before it, and all their pencils are checked after it.

use std::time::Instant;

use allcomm::{DeviceArray, Redistribution, Result, Stream};
use num_complex::Complex64;

use crate::bench::cuda;
use crate::bench::peer::Peer;
use crate::bench::programs::global_array::{GlobalArray, our_block};
use crate::bench::programs::plain_redistribution::Block;
use crate::bench::programs::steps::Figures;
use crate::bench::turns::{OUR_NAME, Session};
use crate::bench::values::Verdict;

/// The number of fields in a burst.
const FIELDS: usize = 4;

const TRANSPOSES: usize = 2;

struct Bursts<'a> {
    session: Session<'a>,
    stream: &'a Stream,
    global: GlobalArray,
    pencils: &'a [Block; 3],
    plans: [Redistribution<Complex64>; TRANSPOSES],
    /// Each field has an array for each pencil.
    fields: Vec<[DeviceArray<Complex64>; 3]>,
    /// The CPU writes the inputs and checks the results here. It has room for any of the pencils.
    on_host: Vec<Complex64>,
    /// The source and the destination of the peer's copy, which are empty except on rank 0.
    copied: [DeviceArray<f64>; 2],
    /// The number of fields that have been written so far.
    written: usize,
}

impl<'a> Bursts<'a> {
    /// All ranks call this together.
    fn new(
        session: Session<'a>,
        stream: &'a Stream,
        global: GlobalArray,
        pencils: &'a [Block; 3],
    ) -> Result<Self> {
        let Session { job, world, .. } = session;
        let plan = |from: usize| {
            Redistribution::new(world, our_block(&pencils[from]), our_block(&pencils[from + 1]))
        };
        let plans = [plan(0)?, plan(1)?];

        let array =
            |pencil: usize| job.together(DeviceArray::zeros(stream, pencils[pencil].array_len()));
        let mut fields = Vec::new();
        for _ in 0..FIELDS {
            fields.push([array(0)?, array(1)?, array(2)?]);
        }
        let moved_bytes = FIELDS * TRANSPOSES * global.whole().array_len() * size_of::<Complex64>();
        let copied_len = if job.rank == 0 { moved_bytes / size_of::<f64>() } else { 0 };
        let end_of_copy = || job.together(DeviceArray::zeros(stream, copied_len));
        let copied = [end_of_copy()?, end_of_copy()?];
        job.together(stream.synchronize())?;

        let longest = pencils.iter().map(Block::array_len).fold(0, usize::max);
        let on_host = vec![Complex64::default(); longest];
        Ok(Self { session, stream, global, pencils, plans, fields, on_host, copied, written: 0 })
    }

    /// Makes one burst, and returns this rank's time for each field. A wrong result only goes into the `verdict`.
    fn transpose(&mut self, verdict: &mut Verdict) -> Result<f64> {
        let first_number = self.written;
        self.written += FIELDS;
        for ([source, ..], number) in self.fields.iter_mut().zip(first_number..) {
            let values = &mut self.on_host[..source.len()];
            self.global.write(&self.pencils[0], values, number);
            source.copy_from_slice(values)?;
        }
        self.stream.synchronize()?;

        let seconds = time_of_a_field(self.session, || {
            for [first, second, third] in &mut self.fields {
                self.plans[0].enqueue_forward(first, second)?;
                self.plans[1].enqueue_forward(second, third)?;
            }
            self.stream.synchronize()?;
            self.session.world.synchronize()
        })?;

        for (field, number) in self.fields.iter().zip(first_number..) {
            for (array, pencil) in field.iter().zip(self.pencils).skip(1) {
                let values = &mut self.on_host[..array.len()];
                array.copy_to_slice(values)?;
                if verdict.is_ok() {
                    *verdict = self.global.check(pencil, values, number);
                }
            }
        }
        Ok(seconds)
    }

    /// Copies as many bytes as a burst moves, and returns this rank's time for each field.
    fn copy(&mut self) -> Result<f64> {
        let [src, dst] = &mut self.copied;
        time_of_a_field(self.session, || cuda::copy_within(src, dst))
    }
}

/// Lines the ranks up, runs a `burst`, and returns one field's share of its time.
fn time_of_a_field(session: Session, burst: impl FnOnce() -> Result<()>) -> Result<f64> {
    session.barrier.line_up();
    let start = Instant::now();
    burst()?;
    let elapsed = start.elapsed();
    session.barrier.wait();
    Ok(elapsed.as_secs_f64() / FIELDS as f64)
}

/// Times both transposes between the `pencils`, on arrays of this `stream`.
pub fn measure(
    session: Session,
    global: GlobalArray,
    pencils: &[Block; 3],
    stream: &Stream,
) -> Result<Figures> {
    let job = session.job;
    let mut bursts = Bursts::new(session, stream, global, pencils)?;
    let names = vec![OUR_NAME.to_owned(), Peer::DeviceCopy.to_string()];
    let timings = session.take_turns(names, |index, count| {
        let is_ours = index == 0;
        let mut times = Vec::new();
        let mut verdict = Ok(());
        for _ in 0..count {
            let time = if is_ours { bursts.transpose(&mut verdict) } else { bursts.copy() };
            times.push(time.unwrap_or_else(|error| job.abort(&error)));
        }
        job.together(verdict)?;
        job.maximize(&mut times);
        Ok(times)
    })?;
    Ok(Figures::new(timings))
}
