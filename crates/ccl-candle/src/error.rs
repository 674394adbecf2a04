//! An error of either library, which `?` turns into the error of either.

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of `ccl` or of candle.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Communication failed, or an argument was refused.
    #[error(transparent)]
    Ccl(#[from] ccl::Error),
    /// An operation on a tensor failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl From<Error> for ccl::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Ccl(error) => error,
            Error::Candle(error) => Self::other(error),
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Ccl(error) => Self::wrap(error),
            Error::Candle(error) => error,
        }
    }
}

pub(crate) fn invalid(message: String) -> Error {
    ccl::Error::invalid(message).into()
}

pub(crate) fn unsupported(message: String) -> Error {
    ccl::Error::new(ccl::ErrorKind::Unsupported, message).into()
}
