//! The life of a store file.

use std::io::Write;
use std::process::{Command, Stdio};
use std::{env, fs};

use ccl_store::{FileStore, Store};

use crate::{assert_fails, later};

#[test]
fn a_killed_jobs_keys_are_never_used() {
    if let Some(path) = env::var_os("STORE_OF_KILLED_JOB") {
        let store = FileStore::open(path).unwrap();
        store.set("old", b"1", later()).unwrap();
        return store.wait(&["never"], later()).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    let survivor = FileStore::open(&path).unwrap();
    let mut job = Command::new(env::current_exe().unwrap())
        .arg("a_killed_jobs_keys_are_never_used")
        .env("STORE_OF_KILLED_JOB", &path)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let seen = survivor.get("old", later());
    drop(survivor);
    job.kill().and_then(|()| job.wait()).unwrap();
    assert_eq!((seen, path.exists()), (Ok(b"1".to_vec()), true));
    assert_eq!(FileStore::open(&path).unwrap().check(&["old"], later()), Ok(false));
    assert!(!path.exists(), "the last user removes the file");
}

#[test]
fn half_a_record_is_discarded() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let store = FileStore::open(&file).unwrap();
    store.set("before", b"1", later()).unwrap();
    let torn = [&[1, 0, 0, 0, 200, 0, 0, 0][..], &[b'x'; 100]].concat();
    fs::File::options().append(true).open(&file).unwrap().write_all(&torn).unwrap();
    store.set("after", b"2", later()).unwrap();
    assert_eq!(FileStore::open(&file).unwrap().check(&["before", "after"], later()), Ok(true));
}

#[test]
fn other_files_are_refused_and_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, why) in [("notes", "other than a store"), ("ccl-store 2\n", "another version")] {
        fs::write(&file, text).unwrap();
        assert_fails(FileStore::open(&file), why);
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
}
