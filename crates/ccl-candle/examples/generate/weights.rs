//! How a Llama checkpoint is divided, and one worker's share of it.

use std::cell::Cell;
use std::ops::Range;
use std::path::Path;

use ccl::{Error, Worker};
use ccl_candle::Result;
use ccl_candle::candle_core::{DType, Device, Tensor};
use ccl_weights::{Checkpoint, Plan, Split};

use crate::config::Config;

/// Loads this worker's shards as f32, by their names without `.weight`.
pub struct Weights<'a> {
    checkpoint: Checkpoint,
    plan: Plan,
    worker: &'a Worker,
    device: &'a Device,
    pub bytes_loaded: Cell<usize>,
}

impl<'a> Weights<'a> {
    pub fn open(
        folder: &Path,
        config: &Config,
        worker: &'a Worker,
        device: &'a Device,
    ) -> Result<Self> {
        let queries = Split::query_heads(config.num_attention_heads, config.num_key_value_heads);
        let kv = Split::kv_heads(config.num_key_value_heads);
        let plan = Plan::new()
            .replicate("*norm.weight")
            .split("*.q_proj.weight", 0, queries.clone())
            .split("*.k_proj.weight", 0, kv.clone())
            .split("*.v_proj.weight", 0, kv)
            .split("*.o_proj.weight", 1, queries)
            .split("*.down_proj.weight", 1, Split::even())
            // The gate and up projections, the embedding and the head.
            .split("*", 0, Split::even())
            .stages(worker.group_count());
        let checkpoint = Checkpoint::open(folder)?;
        Ok(Self { checkpoint, plan, worker, device, bytes_loaded: Cell::new(0) })
    }

    /// Returns the layers of this worker's stage.
    pub fn layers(&self, config: &Config) -> Result<Range<usize>> {
        let (stage, stages) = (self.worker.group_index(), self.worker.group_count());
        let layers = Split::even().ranges(config.num_hidden_layers, stage, stages);
        Ok(layers.map_err(|error| error.context("dividing the layers among stages"))?.remove(0))
    }

    /// Returns this worker's shard of a tensor whose whole has `shape`.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (name, world) = (format!("{name}.weight"), self.worker.world());
        let whole = self.checkpoint.shape(&name)?;
        if whole != shape {
            let message = format!("{name}: {whole:?} is not the {shape:?} of config.json");
            return Err(Error::invalid(message).into());
        }
        let shard = self.checkpoint.shard(&name, &self.plan, world.rank(), world.world_size())?;
        let stored = ccl_candle::tensor(&shard, self.device)?;
        drop(shard);
        let tensor = stored.to_dtype(DType::F32)?;
        self.bytes_loaded.update(|bytes| bytes + tensor.elem_count() * size_of::<f32>());
        Ok(tensor)
    }
}
