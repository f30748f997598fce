//! The start of a message, in Dask's layout. All numbers are little-endian.
//!
//! | bytes | what |
//! |---|---|
//! | 16 | the *prefix*: 1 if the sender is closing, seven of padding, and a `u64` count of frames |
//! | the count, rounded up to 8 | for each frame, 1 if it is on a GPU |
//! | 8 a frame | each frame's size, as a `u64` |
//!
//! What a peer sends is untrusted, so nothing here allocates before it has checked the limits.

use allcomm_types::{Error, ErrorKind, Result};

/// The bytes of a number, to which each part of a header is padded.
const WORD: usize = size_of::<u64>();

pub(crate) const PREFIX_BYTES: usize = 2 * WORD;

/// The first byte of a prefix is one of these.
const MESSAGE: u8 = 0;
const CLOSING: u8 = 1;

/// The most that a peer's message may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub frames: usize,
    pub bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { frames: 1 << 16, bytes: 4 << 30 }
    }
}

/// What a header says of one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FrameInfo {
    pub on_device: bool,
    pub size: usize,
}

pub(crate) fn malformed(what: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::PeerFailed,
        format!("the peer's message is refused, and the endpoint closed: {what}"),
    )
}

pub(crate) fn cut_short() -> Error {
    malformed("the peer closed in the middle of a message")
}

fn encode_prefix(flag: u8, frames: usize, bytes: &mut Vec<u8>) {
    bytes.extend([flag, 0, 0, 0, 0, 0, 0, 0]);
    bytes.extend((frames as u64).to_le_bytes());
}

/// Appends the header of a message to `bytes`.
pub(crate) fn encode_message(
    infos: impl ExactSizeIterator<Item = FrameInfo> + Clone,
    bytes: &mut Vec<u8>,
) {
    let frames = infos.len();
    encode_prefix(MESSAGE, frames, bytes);
    bytes.extend(infos.clone().map(|info| u8::from(info.on_device)));
    bytes.resize(bytes.len() + flag_bytes(frames) - frames, 0);
    bytes.extend(infos.flat_map(|info| (info.size as u64).to_le_bytes()));
}

/// Appends the header that says that the sender is closing.
pub(crate) fn encode_closing(bytes: &mut Vec<u8>) {
    encode_prefix(CLOSING, 0, bytes);
}

fn flag_bytes(frames: usize) -> usize {
    frames.next_multiple_of(WORD)
}

/// Returns the length of the *table*, which follows the prefix and describes so many `frames`.
pub(crate) fn table_bytes(frames: usize) -> usize {
    flag_bytes(frames) + frames * WORD
}

/// Returns the number of frames, or `None` if the peer is closing.
pub(crate) fn parse_prefix(bytes: &[u8; PREFIX_BYTES], limits: Limits) -> Result<Option<usize>> {
    let &[flag, _, _, _, _, _, _, _, ref count @ ..] = bytes;
    let count = u64::from_le_bytes(*count);
    match flag {
        CLOSING => Ok(None),
        MESSAGE if count <= limits.frames.min(u32::MAX as usize) as u64 => Ok(Some(count as usize)),
        MESSAGE => Err(malformed(format!(
            "it has {count} frames, and Options::max_frames is {}",
            limits.frames
        ))),
        _ => Err(malformed(format!("its closing flag is {flag}"))),
    }
}

/// Reads the `table` of so many `frames`, which is [as long as they need](table_bytes).
pub(crate) fn parse_table(table: &[u8], frames: usize, limits: Limits) -> Result<Vec<FrameInfo>> {
    let (flags, sizes) = table.split_at(flag_bytes(frames));
    let flags = &flags[..frames];
    let (sizes, _) = sizes.as_chunks();
    let sizes = sizes.iter().map(|&size| u64::from_le_bytes(size));
    let total: u128 = sizes.clone().map(u128::from).sum();
    if total > limits.bytes as u128 {
        return Err(malformed(format!(
            "it has {total} bytes, and Options::max_bytes is {}",
            limits.bytes
        )));
    }
    if let Some(flag) = flags.iter().find(|&&flag| flag > 1) {
        return Err(malformed(format!("a frame's device flag is {flag}")));
    }
    let info = |(&flag, size)| FrameInfo { on_device: flag == 1, size: size as usize };
    Ok(flags.iter().zip(sizes).map(info).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { frames: 20, bytes: 1 << 20 };

    fn encoded(infos: &[FrameInfo]) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode_message(infos.iter().copied(), &mut bytes);
        bytes
    }

    /// Parses as the reader does. Returns `None` unless the bytes start with a whole, acceptable header.
    fn parse(bytes: &[u8]) -> Option<Vec<FrameInfo>> {
        let (prefix, rest) = bytes.split_first_chunk()?;
        let count = parse_prefix(prefix, LIMITS).ok()??;
        let len = table_bytes(count);
        assert!(len <= 9 * LIMITS.frames + 7, "it would allocate {len} bytes");
        parse_table(rest.get(..len)?, count, LIMITS).ok()
    }

    #[test]
    fn it_is_what_python_packs() {
        // struct.pack("?Q", False, 2) + struct.pack("??QQ", True, False, 258, 0)
        let expected = [0, 2, 1, 258, 0].map(u64::to_le_bytes).concat();
        assert_eq!(
            encoded(&[
                FrameInfo { on_device: true, size: 258 },
                FrameInfo { on_device: false, size: 0 }
            ]),
            expected
        );
    }

    /// Valid headers come back as they were, and mutants of them never panic or pass a limit.
    fn fuzz(rounds: usize) {
        let mut random = fastrand::Rng::with_seed(7);
        let mut accepted = 0;
        for _ in 0..rounds {
            let count = random.usize(..=LIMITS.frames);
            let info = |_| FrameInfo {
                on_device: random.bool(),
                size: random.usize(..=LIMITS.bytes / count),
            };
            let infos: Vec<_> = (0..count).map(info).collect();
            let mut bytes = encoded(&infos);
            assert_eq!(parse(&bytes), Some(infos));
            for _ in 0..random.u8(1..4) {
                let at = random.usize(..bytes.len());
                let word = at / 8 * 8..(at / 8 * 8 + 8).min(bytes.len());
                match random.u8(..5) {
                    0 => bytes[at] ^= 1 << random.u8(..8),
                    1 => bytes[word].fill(random.choice([0, 0x7f, 0x80, 0xff]).unwrap()),
                    2 => bytes.truncate(at + 1),
                    3 => bytes.insert(at, random.u8(..)),
                    _ => bytes.extend_from_within(at..),
                }
            }
            if let Some(infos) = parse(&bytes) {
                let total: usize = infos.iter().map(|info| info.size).sum();
                assert!(infos.len() <= LIMITS.frames && total <= LIMITS.bytes, "{bytes:?}");
                accepted += 1;
            }
        }
        assert!(accepted > rounds / 20 && accepted < rounds * 19 / 20, "{accepted}");
    }

    #[test]
    fn mutants_are_refused_or_within_the_limits() {
        fuzz(100_000);
    }

    #[test]
    #[ignore = "needs a minute"]
    fn heavy_fuzzing() {
        fuzz(50_000_000);
    }
}
