//! Byte sizes and durations as people write them. Letter case and spaces don't matter.

use std::fmt;
use std::time::Duration;

/// The bytes in a cache line, which is what passes between two cores at a time.
pub const CACHE_LINE: usize = 64;

/// Rounds `bytes` down to whole cache lines, but not below one. No element is split at such a length.
#[inline]
pub fn whole_lines(bytes: usize) -> usize {
    (bytes / CACHE_LINE).max(1) * CACHE_LINE
}

/// Parses `4096`, `512MiB` or `1.5 GB`. `K`, `M` and `G` alone are binary.
pub fn parse_bytes(text: &str) -> Option<usize> {
    let Quantity { number, unit } = Quantity::parse(text)?;
    let scale: u64 = match unit.as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return None,
    };
    let bytes = number * scale as f64;
    let is_part_of_a_byte = scale == 1 && bytes.fract() != 0.0;
    let largest_exact = (1u64 << f64::MANTISSA_DIGITS) as f64;
    if is_part_of_a_byte || bytes > largest_exact {
        return None;
    }
    Some(bytes.round() as usize)
}

/// Parses `500ms`, `2s`, `10min` or `1.5h`. A bare number has no meaning and is refused.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let Quantity { number, unit } = Quantity::parse(text)?;
    let seconds = match unit.as_str() {
        "ms" => 0.001,
        "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number * seconds).ok()
}

/// `text` in lower case and without spaces.
pub fn normalize(text: &str) -> String {
    text.split_whitespace().collect::<String>().to_lowercase()
}

/// A number, and the unit that follows it.
struct Quantity {
    number: f64,
    unit: String,
}

impl Quantity {
    fn parse(text: &str) -> Option<Self> {
        let mut digits = normalize(text);
        let is_of_unit = |letter: char| !letter.is_ascii_digit() && letter != '.';
        let unit = digits.split_off(digits.find(is_of_unit).unwrap_or(digits.len()));
        Some(Self { number: digits.parse().ok()?, unit })
    }
}

/// Displays a byte count in the largest binary unit that it reaches: `8 B`, `64 MiB`, `7.6 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
        let Self(bytes) = *self;
        let power = (bytes.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
        let scale = 1024usize.pow(power as u32);
        let decimals = if bytes.is_multiple_of(scale) { 0 } else { 1 };
        f.pad(&format!("{:.decimals$} {}", bytes as f64 / scale as f64, UNITS[power]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let good = [("8", 8), ("1KiB", 1024), ("512 mib", 512 << 20), (" 1.5 GB", 1_500_000_000)];
        for (text, bytes) in good {
            assert_eq!(parse_bytes(text), Some(bytes), "{text}");
        }
        for text in ["", "MiB", "-1", "1.5", "1e3", "3 apples", "1..2K", "99999999TiB", "8é"] {
            assert_eq!(parse_bytes(text), None, "{text}");
        }
        let shown = [0, 8, 64 << 20, 8_000_000].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "8 B", "64 MiB", "7.6 MiB"]);
    }

    #[test]
    fn durations() {
        for (text, ms) in [("2s", 2_000), ("10 MIN", 600_000), ("250ms", 250), (".5h", 1_800_000)] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "2", "-2s", "soon", "99999999999999999999999h"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
