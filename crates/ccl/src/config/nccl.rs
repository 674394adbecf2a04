//! NCCL's own settings, read as NCCL reads them: from the environment, and then from its files.

use std::path::PathBuf;
use std::sync::OnceLock;

/// Returns the value of one of NCCL's variables. The environment comes first, then the file that
/// `NCCL_CONF_FILE` names or else `~/.nccl.conf`, and then `/etc/nccl.conf`.
pub(crate) fn var(name: &str) -> Option<String> {
    super::var(name).or_else(|| {
        let chosen = super::var("NCCL_CONF_FILE").map(PathBuf::from);
        let own = chosen.or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
        let files = own.into_iter().chain(["/etc/nccl.conf".into()]);
        let mut contents = files.filter_map(|file| std::fs::read(file).ok());
        contents.find_map(|bytes| find_setting(&String::from_utf8_lossy(&bytes), name))
    })
}

/// Returns `NCCL_COMM_ID`. The first value is kept, because a GPU backend takes the variable out of
/// the environment before the vendor's library can listen at that address too.
pub(crate) fn comm_id() -> Option<&'static str> {
    static FIRST: OnceLock<String> = OnceLock::new();
    if let Some(text) = var("NCCL_COMM_ID") {
        FIRST.get_or_init(|| text);
    }
    FIRST.get().map(String::as_str)
}

/// Returns the value in the first line of `text` that has the form `name=value`.
fn find_setting(text: &str, name: &str) -> Option<String> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?.trim();
    (!value.is_empty()).then(|| value.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_sets_a_name_counts() {
        let text = "#NCCL_A=comment\nNCCL_AB=longer\nNCCL_A==eth0\r\nNCCL_A=later\nNCCL_B=";
        assert_eq!(find_setting(text, "NCCL_A").as_deref(), Some("=eth0"));
        assert_eq!(find_setting(text, "NCCL_B"), None);
    }
}
