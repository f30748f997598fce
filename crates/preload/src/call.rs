//! An MPI call in allcomm's terms, as far as this rank can tell alone.

use std::ffi::c_int;

use allcomm_engine::raw::Collective;
use allcomm_engine::raw::interpose::Signature;
use allcomm_types::ElementType;
use mpi::ffi::{MPI_Datatype, MPI_Op};

use crate::handles::Types;
use crate::tally::Why;

/// A count, and what it counts.
pub type Counted = (i64, MPI_Datatype);

pub struct Call {
    pub signature: Signature,
    pub on_truths: bool,
    /// This rank's buffers are plain runs of bytes.
    pub is_plain: bool,
}

fn index(value: impl TryInto<usize>) -> Result<usize, Why> {
    value.try_into().map_err(|_| Why::Invalid)
}

impl Call {
    pub const BARRIER: Self = Self::bytes(Collective::Barrier, 0, None, true);

    const fn bytes(
        collective: Collective,
        count: usize,
        root: Option<usize>,
        is_plain: bool,
    ) -> Self {
        let signature = Signature { collective, element: ElementType::U8, op: None, root, count };
        Self { signature, on_truths: false, is_plain }
    }

    #[inline]
    pub fn reduction(
        types: &Types,
        collective: Collective,
        (count, datatype): Counted,
        op: MPI_Op,
        root: Option<c_int>,
    ) -> Result<Self, Why> {
        let it = types.arithmetic(datatype, op).ok_or(Why::Arithmetic)?;
        let (count, root) = (index(count)?, root.map(index).transpose()?);
        let signature = Signature { collective, element: it.element, op: Some(it.op), root, count };
        Ok(Self { signature, on_truths: it.on_truths, is_plain: true })
    }

    /// A call that only moves data, and so is compared in bytes.
    ///
    /// # Safety
    /// The types are null or live.
    #[inline]
    pub unsafe fn movement(
        types: &Types,
        collective: Collective,
        sent: Option<Counted>,
        received: Counted,
        root: Option<c_int>,
    ) -> Result<Self, Why> {
        let measure = |(count, datatype): Counted| {
            // SAFETY: the caller's promise.
            let (size, is_plain) = unsafe { types.measure(datatype) }.ok_or(Why::Invalid)?;
            Ok((index(count)?.checked_mul(size).ok_or(Why::Invalid)?, is_plain))
        };
        let (bytes, is_plain) = measure(received)?;
        let sent_plainly = sent.map(measure).transpose()?.is_none_or(|sent| sent == (bytes, true));
        Ok(Self::bytes(collective, bytes, root.map(index).transpose()?, is_plain && sent_plainly))
    }
}
