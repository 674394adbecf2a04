//! The library goes by NCCL's names, and yet finds the vendor's and leaves its calls alone.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use libtest_mimic::{Completion, Failed, Trial};

use crate::{Client, clean, library, run, trial};

/// Makes this program print which NCCL `ccl` loads. That needs no GPU, unlike a C program's init.
const PROBE: &str = "CCL_TEST_PROBE";
const CASE: &str = "a_group_sends_round_a_ring";

type Test = fn(&Client) -> Result<(), Failed>;

pub fn trials() -> impl Iterator<Item = Trial> {
    let (nccl, rccl) = (cfg!(feature = "nccl"), cfg!(feature = "rccl"));
    let tests: [(&str, Test, bool); _] = [
        ("under_nccls_name_it_finds_the_real_one_behind_it", finds_nccl_behind, nccl),
        ("nccls_calls_to_itself_stay_with_it", nccl_binds_to_itself, nccl),
        ("a_program_that_opens_nccl_gets_it_and_nccl_stays_behind", answers_dlopen, nccl),
        ("other_libraries_are_still_found_by_their_openers_run_path", keeps_run_paths, true),
        ("deep_binding_is_refused_beside_another_allocator", refuses_another_allocator, nccl),
        ("under_rccls_name_it_runs_on_the_one_behind_it", runs_on_rccl_behind, rccl),
        ("a_variable_that_names_it_is_an_error", refuses_to_be_chosen, rccl),
        ("a_gpu_without_its_library_is_no_reason_to_take_the_cpu", auto_keeps_the_gpu, rccl),
    ];
    tests.into_iter().map(|(name, test, is_built)| {
        trial(&format!("loading::{name}"), move |client| match is_built {
            true => test(client).map(|()| Completion::Completed),
            false => Ok(Completion::ignored_with("the vendor's feature is off")),
        })
    })
}

pub fn run_if_probe() -> bool {
    let wanted = env::var_os(PROBE).is_some();
    if wanted {
        env::args().skip(1).for_each(|name| println!("{}", opened_file(&name)));
        match ccl::Backend::named("nccl").unwrap().libraries().swap_remove(1) {
            Ok(nccl) => print!("{}", nccl.path.display()),
            Err(error) => print!("{error}"),
        }
    }
    wanted
}

/// Opens `name` as a client would, and returns the file whose `ncclAllReduce` that gives.
fn opened_file(name: &str) -> String {
    let (name, mut info) = (CString::new(name).unwrap(), MaybeUninit::uninit());
    // SAFETY: the names are C strings, and on success `dladdr` fills `info`.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW);
        if handle.is_null() {
            return "nothing".into();
        }
        assert!(
            libc::dladdr(libc::dlsym(handle, c"ncclAllReduce".as_ptr()), info.as_mut_ptr()) != 0
        );
        CStr::from_ptr(info.assume_init().dli_fname).to_string_lossy().into()
    }
}

fn probe() -> Result<Command, Failed> {
    let mut probe = clean(env::current_exe()?);
    probe.env(PROBE, "1");
    Ok(probe)
}

/// A new folder in which `file` is called `name`.
fn install(client: &Client, folder: &str, name: &str, file: &Path) -> Result<PathBuf, Failed> {
    let folder = client.folder.path().join(folder);
    fs::create_dir(&folder)?;
    symlink(file, folder.join(name))?;
    Ok(folder)
}

fn finds_nccl_behind(client: &Client) -> Result<(), Failed> {
    let (ours, real) =
        (install(client, "nccl", "libnccl.so.2", &library()?)?, client.nccl.join("lib"));
    let path = env::join_paths([&ours, &real])?;
    for preload in ["", "libnccl.so.2"] {
        let found = run(probe()?.env("LD_LIBRARY_PATH", &path).env("LD_PRELOAD", preload))?.out;
        assert_eq!(Path::new(&found), real.join("libnccl.so.2"));
    }
    let refusal = run(probe()?.env("CCL_NCCL_LIBRARY", ours))?.out;
    assert!(refusal.contains("it is libccl_nccl.so itself"), "{refusal}");
    Ok(())
}

fn answers_dlopen(client: &Client) -> Result<(), Failed> {
    let (ours, folder) = (library()?, client.nccl.join("lib"));
    let real = folder.join("libnccl.so.2");
    let lines = |printed: &str| printed.lines().map(PathBuf::from).collect::<Vec<_>>();

    // By name, as vLLM does.
    let mut by_name = probe()?;
    by_name.args(["libnccl.so.2", "librccl.so.1", "/nowhere/libnccl.so.2", "libnccl-net.so"]);
    let found = run(by_name.env("LD_PRELOAD", &ours).env("LD_LIBRARY_PATH", &folder))?.out;
    assert_eq!(lines(&found), [&*ours, &ours, "nothing".as_ref(), "nothing".as_ref(), &real]);

    // By path and then by name, as JAX does. Nothing else says where NCCL is.
    let found = run(probe()?.arg(&real).arg("libnccl.so.2").env("LD_PRELOAD", &ours))?.out;
    assert_eq!(lines(&found), [&*ours, &ours, &real]);

    // A program that only opens this library by its path can still open NCCL.
    let found = run(probe()?.args([&ours, &real]))?.out;
    assert_eq!(lines(&found), [&*ours, &real, &real]);
    Ok(())
}

fn keeps_run_paths(client: &Client) -> Result<(), Failed> {
    const SOURCE: &str = r#"#include <dlfcn.h>
        int main(void) { return !dlopen("libplugin.so", RTLD_NOW) || !dlopen(0, RTLD_NOW); }"#;
    let plugins = install(client, "plugins", "libplugin.so", &ccl_stand_in::path()?)?;
    let [source, program] = ["opener.c", "opener"].map(|it| client.folder.path().join(it));
    fs::write(&source, SOURCE)?;
    let run_path = format!("-Wl,--enable-new-dtags,-rpath,{}", plugins.display());
    run(Command::new("cc").arg(&source).args([&run_path, "-ldl", "-o"]).arg(&program))?;
    run(clean(program).env("LD_PRELOAD", library()?)).map(drop)
}

fn refuses_another_allocator(client: &Client) -> Result<(), Failed> {
    const SOURCE: &str = "void *memalign(unsigned long, unsigned long);
        int posix_memalign(void **to, unsigned long align, unsigned long bytes) {
            return (*to = memalign(align, bytes)) ? 0 : 12;
        }";
    let [source, allocator] = ["other.c", "libother.so"].map(|it| client.folder.path().join(it));
    fs::write(&source, SOURCE)?;
    run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&allocator, &source]))?;
    let (ours, real) = (library()?, client.nccl.join("lib/libnccl.so.2"));
    let load = |preload: &[&PathBuf]| {
        let preload = env::join_paths(preload)?;
        Ok::<_, Failed>(
            run(probe()?.env("CCL_NCCL_LIBRARY", &real).env("LD_PRELOAD", preload))?.out,
        )
    };
    assert_eq!(Path::new(&load(&[&allocator])?), real);
    for preload in [&[&allocator, &ours][..], &[&allocator, &ours, &real]] {
        let refusal = load(preload)?;
        assert!(refusal.contains("libother.so replaces malloc"), "{refusal}");
    }
    Ok(())
}

fn nccl_binds_to_itself(client: &Client) -> Result<(), Failed> {
    let (ours, real) = (library()?, client.nccl.join("lib/libnccl.so.2"));
    // Where each NCCL's own call of one function goes, in the order in which they were loaded.
    let targets = |preload: &[&PathBuf]| {
        let mut probe = probe()?;
        probe.env("CCL_NCCL_LIBRARY", &real).env("LD_PRELOAD", env::join_paths(preload)?);
        let printed = run(probe.envs([("LD_BIND_NOW", "1"), ("LD_DEBUG", "bindings")]))?;
        assert_eq!(Path::new(&printed.out), real);
        let lines = printed.errors.lines().filter(|it| it.ends_with("`ncclBroadcast'"));
        let files = lines.filter_map(|line| {
            let (from, to) = line.split_once("binding file ")?.1.split_once(" [0] to ")?;
            Some((from.to_owned(), PathBuf::from(to.split_once(" [0]")?.0)))
        });
        // Looking a function up in a library shows as a second binding of that library.
        let mut files: Vec<_> = files.collect();
        files.dedup_by(|later, first| later.0 == first.0);
        Ok::<_, Failed>(files.into_iter().map(|(_, to)| to).collect::<Vec<_>>())
    };
    assert_eq!(targets(&[&ours])?, [real.as_path()]);
    // As under PyTorch, which links NCCL: that copy is captured, so another is used.
    let found = targets(&[&ours, &real])?;
    assert!(
        matches!(&found[..], [first, copy] if *first == ours && copy.starts_with("/proc")),
        "{found:?}"
    );
    Ok(())
}

fn runs_on_rccl_behind(client: &Client) -> Result<(), Failed> {
    let ours = install(client, "rccl", "librccl.so.1", &library()?)?;
    let behind = install(client, "behind", "librccl.so.1", &ccl_stand_in::path()?)?;
    let mut command = client.command("rccl", CASE)?;
    command.env_remove("CCL_RCCL_LIBRARY").env("LD_LIBRARY_PATH", env::join_paths([ours, behind])?);
    let printed = run(command.env("LD_PRELOAD", "librccl.so.1"))?;
    assert!(printed.out.contains("1 passed") && printed.errors.is_empty(), "{}", printed.errors);
    Ok(())
}

fn refuses_to_be_chosen(client: &Client) -> Result<(), Failed> {
    fails_for_itself(client.command("rccl", CASE)?)
}

fn auto_keeps_the_gpu(client: &Client) -> Result<(), Failed> {
    let mut command = client.command("auto", CASE)?;
    command.env("CUDA_VISIBLE_DEVICES", "-1");
    fails_for_itself(command)
}

fn fails_for_itself(mut command: Command) -> Result<(), Failed> {
    let failure = run(command.env("CCL_RCCL_LIBRARY", library()?)).err().ok_or("it passed")?;
    let message = failure.message().unwrap_or_default();
    assert!(message.contains("from CCL_RCCL_LIBRARY") && message.contains("itself"), "{message}");
    Ok(())
}
