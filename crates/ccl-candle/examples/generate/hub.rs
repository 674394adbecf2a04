//! Finding a model's files: in a folder, or on the Hugging Face hub.

use std::env;
use std::io::{IsTerminal, stderr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ccl_weights::Checkpoint;
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};

/// The folder that has `model`, which is downloaded unless it is a folder or in the hub's cache.
pub fn fetch(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_word = |part: &str| part.starts_with(char::is_alphanumeric);
    let is_name = model.split('/').count() <= 2 && model.split('/').all(is_word);
    ensure!(is_name && !Path::new(model).exists(), "{model:?} is not a folder or a hub name");
    download(model).with_context(|| {
        format!(
            "{model} is not a folder, and the hub did not give it (a gated model needs HF_TOKEN)"
        )
    })
}

fn download(model: &str) -> Result<PathBuf> {
    let mut api = ApiBuilder::from_env().with_progress(stderr().is_terminal());
    if let Ok(token) = env::var("HF_TOKEN") {
        api = api.with_token(Some(token.trim().into()));
    }
    if let Some(cache) = env::var_os("HF_HUB_CACHE") {
        api = api.with_cache_dir(cache.into());
    }
    let repo = api.build()?.model(model.into());
    let mut folder = repo.get("config.json")?;
    folder.pop();
    // The weights take long, so a model that would be refused is refused first.
    crate::config::Config::read(&folder)?;
    repo.get("tokenizer.json")?;
    get_if_there(&repo, "generation_config.json")?;
    let index = "model.safetensors.index.json";
    if folder.join(index).exists() || !get_if_there(&repo, "model.safetensors")? {
        for file in Checkpoint::open(repo.get(index)?)?.files() {
            repo.get(&file.strip_prefix(&folder)?.to_string_lossy())?;
        }
    }
    Ok(folder)
}

fn get_if_there(repo: &ApiRepo, file: &str) -> Result<bool> {
    match repo.get(file) {
        Ok(_) => Ok(true),
        Err(ApiError::RequestError(e)) if matches!(*e, ureq::Error::Status(404, _)) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
