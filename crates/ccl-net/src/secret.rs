//! The secret that the processes of a job share.

use std::env::{self, VarError};
use std::sync::Arc;

use ccl_core::{Error, Result};

/// Text that only the processes of one job know. They prove that they know it, and never send it.
#[derive(Clone, derive_more::Debug)]
#[debug("Secret(..)")]
pub struct Secret(Arc<str>);

impl Secret {
    /// Makes a secret of 256 random bits, in hexadecimal.
    pub fn generate() -> Result<Self> {
        Self::new(&crate::sys::random()?.map(|byte| format!("{byte:02x}")).concat())
    }

    /// Makes a secret of `text`, without the white space around it. The text must not be empty.
    pub fn new(text: &str) -> Result<Self> {
        match text.trim() {
            "" => Err(Error::invalid("the secret is empty; make one with `openssl rand -hex 32`")),
            text => Ok(Self(text.into())),
        }
    }

    /// Reads the secret in `CCL_SECRET`, if that is set. An empty value is an error, and does not
    /// mean "no secret".
    pub fn from_env() -> Result<Option<Self>> {
        match env::var("CCL_SECRET") {
            Ok(text) => Self::new(&text).map(Some).map_err(|error| error.context("CCL_SECRET")),
            Err(VarError::NotPresent) => Ok(None),
            Err(VarError::NotUnicode(_)) => Err(Error::invalid("CCL_SECRET is not UTF-8 text")),
        }
    }

    /// Returns the text, to hand to a process of the job.
    pub fn expose(&self) -> &str {
        &self.0
    }
}
