//! Discovery and loading, on folder trees that hold tiny libraries compiled here. A process never
//! unloads them, so each test has a soname of its own.

use std::process::Command;

use super::*;
use crate::api::library::Library;
use crate::api::nccl::{Nccl, ncclResult_t};

const WHEEL: &str = "lib/python3.12/site-packages/vendor/ccl/lib";

fn search(sonames: &'static [&'static str]) -> Search {
    Search {
        name: "TCCL",
        variable: Some("TCCL_LIBRARY"),
        sonames,
        marker: "marker",
        folders: Some(Folders {
            root_variables: &["TOOLKIT"],
            root: "/nonexistent/toolkit",
            wheels: &["vendor/ccl/lib"],
        }),
        advice: "install it",
    }
}

/// Compiles a library whose `marker` counts its calls.
fn compile(folder: &Path, soname: &str, source: &str) -> PathBuf {
    std::fs::create_dir_all(folder).unwrap();
    let (c, library) = (folder.join("library.c"), folder.join(soname));
    std::fs::write(&c, format!("int marker(void) {{ static int n; return ++n; }}\n{source}"))
        .unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}"), "-o"]).args([&library, &c]);
    assert!(cc.status().unwrap().success());
    library
}

fn find(search: &Search, explicit: Option<&Path>, env: &[(&str, &Path)]) -> Result<PathBuf> {
    let env = |name: &str| env.iter().find(|(key, _)| *key == name).map(|(_, path)| path.into());
    search.load_in(explicit, &env).map(|object| object.path().into())
}

#[test]
fn a_wheel_is_found_through_its_environment_or_through_the_path() {
    let root = tempfile::tempdir().unwrap();
    let (venv, bin) = (root.path(), root.path().join("bin"));
    let file = compile(&venv.join(WHEEL), "libvenv.so.2", "");
    assert_eq!(find(&search(&["libvenv.so.2"]), None, &[("VIRTUAL_ENV", venv)]), Ok(file));
    let file = compile(&venv.join(WHEEL), "libpath.so.2", "");
    assert_eq!(find(&search(&["libpath.so.2"]), None, &[("PATH", &bin)]), Ok(file));
}

#[test]
fn a_path_beats_the_variable_which_beats_a_loaded_copy_which_beats_the_folders() {
    let (root, search) = (tempfile::tempdir().unwrap(), search(&["liborder.so.2"]));
    let at = |folder: &str| root.path().join(folder);
    let [toolkit, _, variable, explicit] = ["toolkit/lib64", "conda/lib", "variable", "explicit"]
        .map(|folder| compile(&at(folder), "liborder.so.2", ""));

    let both = [("TOOLKIT", &*at("toolkit")), ("CONDA_PREFIX", &*at("conda"))];
    assert_eq!(find(&search, None, &both).as_ref(), Ok(&toolkit));
    assert_eq!(find(&search, None, &both[1..]), Ok(toolkit));
    let pasted = PathBuf::from(format!(" {}\r\n", at("variable").display()));
    assert_eq!(find(&search, None, &[("TCCL_LIBRARY", &pasted)]), Ok(variable));
    let found = find(&search, Some(&explicit), &[("TCCL_LIBRARY", &pasted)]);
    assert_eq!(found, Ok(explicit));
}

#[test]
fn a_wrong_variable_is_an_error_and_not_a_reason_to_search() {
    let (root, search) = (tempfile::tempdir().unwrap(), search(&["libwrong.so.2"]));
    let file = compile(&root.path().join("lib"), "libwrong.so.2", "");
    let env = |value| [("TCCL_LIBRARY", Path::new(value)), ("TOOLKIT", root.path())];
    let error = find(&search, None, &env("/nonexistent.so")).unwrap_err().to_string();
    assert!(error.starts_with("cannot load TCCL from TCCL_LIBRARY: /nonexistent.so"), "{error}");
    assert_eq!(find(&search, None, &env("")), Ok(file));
}

#[test]
fn a_missing_library_lists_what_was_tried_and_why_a_file_was_refused() {
    let (root, search) = (tempfile::tempdir().unwrap(), search(&["libgone.so.2"]));
    let broken = root.path().join("lib/libgone.so.2");
    std::fs::create_dir(root.path().join("lib")).unwrap();
    std::fs::write(&broken, "text").unwrap();
    let error = find(&search, None, &[("CONDA_PREFIX", root.path())]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let refused = format!("{}: ", broken.display());
    for part in ["install it", "TCCL_LIBRARY", "libgone.so.2,", &refused, "/nonexistent/toolkit"] {
        assert!(error.to_string().contains(part), "{part} is not in: {error}");
    }
}

#[test]
fn each_private_copy_has_its_own_globals() {
    let root = tempfile::tempdir().unwrap();
    let original = SharedObject::open(&compile(root.path(), "libcopy.so.2", ""), "marker").unwrap();
    let count = |object: &SharedObject| {
        // SAFETY: that is the type that `compile` gives it.
        let marker: extern "C" fn() -> i32 =
            unsafe { std::mem::transmute(object.symbol("marker").unwrap()) };
        marker()
    };
    assert_eq!([count(&original), count(&original)], [1, 2]);
    for _ in 0..3 {
        assert_eq!(count(&original.duplicate("marker").unwrap()), 1);
    }
}

/// A library of the given version with every required function but `without`.
fn nccl(soname: &str, version: i32, without: &str) -> Result<Library> {
    let defined = ["ncclGetVersion", "ncclGetErrorString", without];
    let required = Nccl::FUNCTIONS.iter().filter(|function| function.optional.is_none());
    let mut source: String = required
        .filter(|function| !defined.contains(&function.symbol))
        .map(|function| format!("void {}(void) {{}}\n", function.symbol))
        .collect();
    source += &format!(
        r#"int ncclGetVersion(int* version) {{ *version = {version}; return 0; }}
           const char* ncclGetErrorString(int status) {{ return "remote error"; }}
           void ncclRedOpCreatePreMulSum() {{}} void ncclRedOpDestroy() {{}}
           const char* ncclGetLastError(void* comm) {{ return "connection closed"; }}"#
    );
    let root = tempfile::tempdir().unwrap();
    let file = compile(root.path(), soname, &source);
    Library::new("TCCL", SharedObject::open(&file, "marker").unwrap())
}

#[test]
fn an_old_library_loads_and_says_what_it_lacks() {
    let info = nccl("libold.so.2", 21304, "").unwrap().info();
    assert_eq!(info.version, "2.13.4");
    assert_eq!(
        info.missing.iter().map(|it| &it.since).collect::<Vec<_>>(),
        ["2.14", "2.14", "2.19", "2.27"]
    );
}

#[test]
fn a_library_that_is_too_old_names_the_version_needed() {
    for (version, without) in [(2708, ""), (21304, "ncclSend")] {
        let error = nccl("libancient.so.2", version, without).err().unwrap().to_string();
        assert!(error.ends_with("install TCCL 2.10.0 or newer") && error.contains(without));
    }
}

#[test]
fn a_vendor_error_has_the_code_its_text_and_the_last_message() {
    let library = nccl("liberror.so.2", 22809, "").unwrap();
    let error = library.check("ncclSend", ncclResult_t(6)).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Vendor, Some(6)));
    assert_eq!(
        error.to_string(),
        "ncclSend failed with TCCL error 6: remote error; its last message was: connection closed"
    );
}
