//! The timeout of a single call, in few enough bits to fit a log's entry.

use std::time::Duration;

/// The timeout that a call has in place of its communicator's, if any. It is rounded up to
/// milliseconds, and beyond two hours to seconds. Beyond 97 days it is endless.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CallTimeout(u32);

impl CallTimeout {
    /// How many bits [`to_bits`](Self::to_bits) uses.
    pub(super) const BITS: u32 = 24;
    /// The codes from 1 up to this one count milliseconds, and the higher ones count seconds.
    const SECONDS: u32 = 1 << (Self::BITS - 1);
    const ENDLESS: u32 = (1 << Self::BITS) - 1;

    pub fn new(timeout: Duration) -> Self {
        let (millis, first) = (timeout.as_nanos().div_ceil(1_000_000), u128::from(Self::SECONDS));
        let code = if millis <= first { millis.max(1) } else { first + millis.div_ceil(1000) };
        Self(code.min(Self::ENDLESS.into()) as u32)
    }

    /// Returns the timeout, unless the call has its communicator's.
    pub fn get(self) -> Option<Duration> {
        match self.0 {
            0 => None,
            1..=Self::SECONDS => Some(Duration::from_millis(self.0.into())),
            Self::ENDLESS => Some(Duration::MAX),
            code => Some(Duration::from_secs((code - Self::SECONDS).into())),
        }
    }

    #[inline]
    pub(super) fn to_bits(self) -> u64 {
        self.0.into()
    }

    pub(super) fn from_bits(word: u64) -> Self {
        Self(word as u32 & Self::ENDLESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_kept_or_rounded_up() {
        let ms = Duration::from_millis;
        let kept = [1, 1500, 1 << 23, 96 * 86_400_000].map(|it| (ms(it), ms(it)));
        let rounded = [
            (Duration::ZERO, ms(1)),
            (Duration::from_micros(1001), ms(2)),
            (ms((1 << 23) + 1), ms(8_389_000)),
            (ms(98 * 86_400_000), Duration::MAX),
            (Duration::MAX, Duration::MAX),
        ];
        for (given, expected) in kept.into_iter().chain(rounded) {
            let word = 7 << CallTimeout::BITS | CallTimeout::new(given).to_bits();
            assert_eq!(CallTimeout::from_bits(word).get(), Some(expected));
        }
        assert_eq!(CallTimeout::default().get(), None);
    }
}
