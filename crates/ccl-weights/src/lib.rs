//! Gives each rank its share of a model's weights.
//!
//! ```no_run
//! use ccl_weights::{Checkpoint, Plan, Split};
//!
//! let plan = Plan::new()
//!     .split("*.q_proj.weight", 0, Split::query_heads(28, 4))
//!     .split("*.o_proj.weight", 1, Split::query_heads(28, 4))
//!     .replicate("*");
//! let (rank, world_size) = (1, 8);
//! let checkpoint = Checkpoint::open("models/qwen")?;
//! for shard in checkpoint.shards(&plan, rank, world_size)? {
//!     println!("{}: {:?} of {}", shard.name(), shard.shape(), shard.dtype());
//! }
//! # Ok::<(), ccl::Error>(())
//! ```
//!
//! A [`Plan`] says who holds what, in any file format. A [`Checkpoint`] reads safetensors files by
//! a plan, [`scatter()`] does that for hosts without the files, and [`save_presharded`] keeps the
//! result for the next start.
//!
//! Each module imports only those before it: `sys`, `stored_type`, `split`, `selection`,
//! `quantization`, `experts`, `rule`, `plan`, `shard`, `file`, `index`, `presharded`, `checkpoint`, `scatter`.

#![warn(missing_debug_implementations)]

mod checkpoint;
mod experts;
mod file;
mod index;
mod plan;
mod presharded;
mod quantization;
mod rule;
mod scatter;
mod selection;
mod shard;
mod split;
mod stored_type;
mod sys;

pub use checkpoint::Checkpoint;
pub use experts::Experts;
pub use plan::Plan;
pub use presharded::save_presharded;
pub use quantization::Quantization;
pub use scatter::scatter;
pub use selection::Selection;
pub use shard::Shard;
pub use split::Split;
pub use stored_type::StoredType;
