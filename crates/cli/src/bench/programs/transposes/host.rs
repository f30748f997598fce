//! Blocking transposes on the host. Each is timed alone, on a source that has just been written, as it is by an FFT.

use allcomm::{Redistribution, Result, SharedArray};
use num_complex::Complex64;

use crate::bench::peer::ArrayKind;
use crate::bench::programs::global_array::{GlobalArray, our_block};
use crate::bench::programs::plain_redistribution::{Block, PlainRedistribution, WAYS, Way};
use crate::bench::programs::steps::{self, Figures, Library, Pace, Steps, Timer};
use crate::bench::turns::Session;
use crate::bench::values::Verdict;

/// One rank's part in one transpose.
struct Transpose<'a> {
    global: GlobalArray,
    have: &'a Block,
    want: &'a Block,
    src: Vec<Complex64>,
    /// If there is one, it takes the place of `src` in our calls.
    shared_src: Option<SharedArray<Complex64>>,
    dst: Vec<Complex64>,
    ours: Redistribution<Complex64>,
    /// The peer is there if the job has MPI.
    plain: Option<PlainRedistribution<Complex64>>,
}

impl Steps for Transpose<'_> {
    type MpiWay = Way;
    const MPI_WAYS: &'static [Way] = &WAYS;

    fn name_of(way: Way) -> String {
        format!("{way:?}").to_lowercase()
    }

    fn step(&mut self, library: Library<Way>, number: u64, timer: &mut Timer) -> Verdict {
        let src: &mut [Complex64] = match (library, &mut self.shared_src) {
            (Library::Ours, Some(shared)) => shared,
            _ => &mut self.src,
        };
        self.global.write(self.have, src, number as usize);
        timer.communicate(|| match library {
            Library::Ours => self.ours.forward(src, &mut self.dst),
            Library::Mpi(way) => {
                self.plain.as_mut().expect("the job has MPI").run(src, &mut self.dst, way);
                Ok(())
            }
        });
        let verdict = self.global.check(self.want, &self.dst, number as usize);
        verdict.map_err(|error| error.during(steps::name_of::<Self>(library)))
    }
}

/// Times the transposes between the `pencils`, and returns the sums of their times. MPI takes its fastest way for each.
pub fn measure(
    session: Session,
    global: GlobalArray,
    pencils: &[Block; 3],
    sources: ArrayKind,
) -> Result<Figures> {
    let Session { job, world, .. } = session;
    let measure_one = |have: &Block, want: &Block| {
        let mut shared_src = None;
        if sources == ArrayKind::Shared {
            shared_src = Some(world.shared_array(have.array_len())?);
        }
        let mut plain = None;
        if job.has_mpi() {
            // SAFETY: MPI runs until the process exits. The ranks' pencils don't overlap, and have one order.
            plain = Some(unsafe { PlainRedistribution::new(have, want) });
        }
        let ours = Redistribution::new(world, our_block(have), our_block(want))?;
        let src = vec![Complex64::default(); have.array_len()];
        let dst = vec![Complex64::default(); want.array_len()];
        let mut transpose = Transpose { global, have, want, src, shared_src, dst, ours, plain };
        steps::measure(session, &mut transpose, Pace::OneByOne)
    };
    let [first, second, third] = pencils;
    Ok(measure_one(first, second)?.followed_by(measure_one(second, third)?))
}
