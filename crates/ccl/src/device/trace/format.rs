//! The trace file: lines of JSON, a [`Header`] and then [`Line`]s. See docs/reference/tracing.md.
//!
//! Fields may be added within a version, and readers ignore those that they do not know.

#![allow(missing_docs, reason = "the page describes the fields")]

use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "ccl-trace";
pub const VERSION: u32 = 1;
pub const EXTENSION: &str = "jsonl";

/// The fields that the header of every version has.
#[derive(Serialize, Deserialize)]
pub struct Preamble {
    pub format: String,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    #[serde(flatten)]
    pub preamble: Preamble,
    pub job: String,
    pub rank: usize,
    pub world_size: usize,
    pub host: String,
    pub device: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Slice(Slice),
    /// The number of slices that were left out since the last such line.
    Dropped(u64),
}

#[derive(Serialize, Deserialize)]
pub struct Slice {
    /// The time since the Unix epoch, by the clock of the rank's host.
    pub start_ns: u64,
    pub duration_ns: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    pub what: What,
}

/// The fields that slices have in common when a program repeats itself.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct What {
    pub track: String,
    pub name: String,
    pub site: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comm: Option<Group>,
    /// Whether no rank can finish the slice before every rank has begun it.
    pub joint: bool,
}

/// A communicator.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub id: String,
}
