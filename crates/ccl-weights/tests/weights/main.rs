//! Plans, files and scattering, through the public interface.

mod experts;
mod files;
mod plans;
mod presharded;
mod quantized;
mod scatter;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;

#[track_caller]
fn assert_refused<T: Debug>(result: ccl::Result<T>, phrases: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(phrases.iter().all(|p| message.contains(p)), "{message:?} lacks one of {phrases:?}");
}

/// Has the safetensors crate write u32 tensors, in which each element is its own index.
fn write_counting(folder: &Path, file: &str, tensors: &[(&str, &[usize])]) -> PathBuf {
    let longest = tensors.iter().map(|tensor| tensor.1.iter().product::<usize>()).max().unwrap();
    let bytes: Vec<u8> = (0..longest as u32).flat_map(u32::to_le_bytes).collect();
    let views = tensors.iter().map(|&(name, shape)| {
        let own = &bytes[..4 * shape.iter().product::<usize>()];
        (name, TensorView::new(Dtype::U32, shape.to_vec(), own).unwrap())
    });
    let path = folder.join(file);
    std::fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
    path
}

fn elements(shard: &ccl_weights::Shard) -> Vec<u32> {
    shard.bytes().as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}
