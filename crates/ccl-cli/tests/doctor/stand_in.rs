//! Hosts with GPUs, imitated by the stand-in for HIP and RCCL.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::json;
use tempfile::tempdir;

use crate::{Report, ccl, text};

fn with_gpus(count: usize, args: &str) -> Command {
    let (mut command, library) = (ccl(args), ccl_stand_in::path().unwrap());
    command.env("CCL_HIP_LIBRARY", &library).env("CCL_RCCL_LIBRARY", &library);
    command.env("STAND_IN_DEVICES", count.to_string()).env("STAND_IN_STRICT", "1");
    command
}

/// A library that runs the C in `on_load`, and exports the stand-in's functions but for those
/// that `functions` defines.
fn wrapper(folder: &Path, on_load: &str, functions: &str) -> PathBuf {
    let (source, library) = (folder.join("wrapper.c"), folder.join("libwrapper.so"));
    let headers =
        ["signal", "stdio", "sys/resource", "unistd"].map(|h| format!("#include <{h}.h>\n"));
    let constructor =
        format!("__attribute__((constructor)) static void load(void) {{ {on_load} }}");
    fs::write(&source, headers.concat() + &constructor + functions).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wl,--no-as-needed", "-o"]).args([&library, &source]);
    assert!(cc.arg(ccl_stand_in::path().unwrap()).status().unwrap().success());
    library
}

fn report_on_wrapper(args: &str, on_load: &str, functions: &str) -> Report {
    let folder = tempdir().unwrap();
    let library = wrapper(folder.path(), on_load, functions);
    Report::of(with_gpus(2, args).env("CCL_RCCL_LIBRARY", library))
}

/// The stderr of a run that fails.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    text(&output.stderr).to_owned()
}

#[test]
fn libraries_devices_and_links_are_reported() {
    let report = Report::of(&mut with_gpus(3, "doctor --json"));
    report.assert_ok();
    let rccl = report.backend("rccl");
    assert_eq!((&rccl["works"], &report.json["default_backend"]), (&json!(true), &json!("rccl")));
    assert_eq!(rccl["libraries"][1]["path"], json!(ccl_stand_in::path().unwrap()));
    assert_eq!(rccl["devices"][2]["pci_bus_id"], "ffff:02:00.0");
    let host = &rccl["topology"]["hosts"][0];
    assert_eq!(host["devices"], rccl["devices"]);
    let [same, xgmi] = ["same", "xgmi"].map(|kind| json!({"kind": kind, "peer_access": true}));
    assert_eq!(host["links"][1], json!([xgmi, same, xgmi]));

    let output = with_gpus(3, "doctor").output().unwrap();
    assert!(text(&output.stdout).contains("from 1         xGMI    -       xGMI\n"), "{output:?}");
}

#[test]
fn two_ranks_share_an_only_gpu() {
    let report = Report::of(&mut with_gpus(1, "doctor --json"));
    report.assert_ok();
    let trip = &report.backend("rccl")["round_trips"][0];
    assert_eq!((&trip["ranks"], &trip["share_devices"]), (&json!(2), &json!(true)));
}

#[test]
fn libraries_without_a_gpu_are_no_failure() {
    Report::of(&mut with_gpus(0, "doctor --json")).assert_ok();
}

#[test]
fn a_variable_that_names_no_library_is_a_failure() {
    for variable in ["CCL_HIP_LIBRARY", "CCL_RCCL_LIBRARY"] {
        let report = Report::of(with_gpus(2, "doctor --json").env(variable, "/no/such.so"));
        report.assert_problem("failure", &["/no/such.so", &format!("=> correct {variable}")]);
    }
}

#[test]
fn a_vendor_error_is_reported_with_its_call() {
    let mut doctor = with_gpus(2, "doctor --json");
    let report = Report::of(doctor.env("STAND_IN_FAULT", "ncclAllGather:error"));
    report.assert_problem("failure", &["2 processes", "ncclAllGather failed", "NCCL_DEBUG=INFO"]);
}

#[test]
fn wrong_values_are_a_failure() {
    let report = report_on_wrapper("doctor --json", "", "int ncclAllReduce(void) { return 0; }");
    report
        .assert_problem("failure", &["all_reduce gave a wrong value: element 0 of 3 is 0, not 4"]);
}

#[test]
fn what_a_library_prints_goes_to_stderr() {
    let report = report_on_wrapper("doctor --json", r#"printf("{{RCCL"); fflush(stdout);"#, "");
    report.assert_ok();
    assert!(text(&report.output.stderr).contains("{RCCL"));
}

#[test]
fn a_library_that_crashes_or_exits_takes_only_its_own_check_with_it() {
    let crash = "setrlimit(RLIMIT_CORE, &(struct rlimit){0}); raise(SIGABRT);";
    for (on_load, how) in [(crash, "SIGABRT"), ("_exit(0);", "exit status: 0")] {
        let report = report_on_wrapper("doctor --json", on_load, "");
        report.assert_problem("failure", &["loading the libraries of rccl ended the process", how]);
        assert_eq!(report.backend("cpu")["works"], true);
    }
}

#[test]
fn a_driver_that_hangs_is_given_up_at_the_deadline() {
    let mut doctor = with_gpus(2, "doctor --json --timeout 3s");
    let report = Report::of(doctor.env("STAND_IN_FAULT", "hipGetDeviceCount:hang"));
    report.assert_problem("failure", &["of rccl did not finish in 3s", "--timeout"]);
}

#[test]
fn a_collective_that_hangs_is_given_up_at_the_deadline() {
    let hang = "int ncclAllGather(void) { for (;;) pause(); }";
    let report = report_on_wrapper("doctor --json --timeout 10", "", hang);
    for ranks in ["2 threads", "2 processes"] {
        report.assert_problem("failure", &["rccl: the round trip", ranks]);
    }
}

#[test]
fn hung_workers_end_when_the_doctor_is_killed() {
    let folder = tempdir().unwrap();
    // It fails in threads, so that the doctor gets on to process workers.
    let hang = r#"#include <stdlib.h>
        int ncclAllGather(void) {
            if (!getenv("CCL_WORKER")) return 1;
            write(2, "stuck\n", 6);
            sleep(120);
            write(2, "survived\n", 9);
            _exit(1);
        }"#;
    let mut doctor = with_gpus(2, "doctor --timeout 600");
    doctor.env("CCL_RCCL_LIBRARY", wrapper(folder.path(), "", &format!("\n{hang}")));
    let mut doctor = doctor.stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = BufReader::new(doctor.stderr.take().unwrap());
    let stuck = stderr.by_ref().lines().any(|line| line.unwrap() == "stuck");
    doctor.kill().unwrap();
    doctor.wait().unwrap();
    // The pipe ends when every process that inherited it has gone.
    assert!(stuck && !std::io::read_to_string(stderr).unwrap().contains("survived"));
}

#[test]
#[cfg(feature = "nccl")]
fn nccl_is_found_in_a_virtual_environment() {
    let venv = tempdir().unwrap();
    let folder = venv.path().join("lib/python3.12/site-packages/nvidia/nccl/lib");
    fs::create_dir_all(&folder).unwrap();
    let library = folder.join("libnccl.so.2");
    ccl_stand_in::copy_without(&[], &library).unwrap();
    let found = |command: &mut Command| Report::of(command).backend("nccl")["libraries"][1].clone();
    // One that the system has comes first.
    let expected = found(&mut ccl("doctor --json")).get("path").cloned().unwrap_or(json!(library));
    assert_eq!(found(ccl("doctor --json").env("VIRTUAL_ENV", venv.path()))["path"], expected);
}

#[test]
fn an_old_library_works_and_the_version_needed_is_named() {
    let folder = tempdir().unwrap();
    let library = folder.path().join("librccl.so.1");
    let newer = ["ncclGetLastError", "ncclCommInitRankConfig", "ncclCommFinalize"];
    ccl_stand_in::copy_without(&newer, &library).unwrap();
    let report = Report::of(with_gpus(2, "doctor --json").env("CCL_RCCL_LIBRARY", library));
    assert_eq!(report.backend("rccl")["works"], true, "{}", report.json);
    report.assert_problem("warning", &["lacks detailed error messages", "RCCL 2.13 or newer"]);
}

#[test]
fn too_many_ranks_get_the_count_and_the_masks_as_they_stand() {
    let masks = [("ROCR_VISIBLE_DEVICES", "GPU-4b2c1a9f,GPU-77,3,0"), ("HIP_VISIBLE_DEVICES", "1")];
    for session in ["thread", "process"] {
        let mut bench = with_gpus(2, &format!("bench --backend rccl -n 3 --session {session}"));
        let error = refusal(bench.envs(masks));
        assert!(error.contains("2 GPUs are visible"), "{error}");
        assert!(masks.iter().all(|(name, mask)| error.contains(&format!("{name}={mask:?}"))));
    }
}

#[test]
fn two_ranks_on_one_gpu_are_named_before_the_library_is_called() {
    for session in ["thread", "process"] {
        let mut bench = with_gpus(1, &format!("bench --backend rccl -n 2 --session {session}"));
        let error = refusal(bench.env("STAND_IN_FAULT", "ncclGetUniqueId:error"));
        assert!(error.contains("ranks 0, 1 are on the same GPU"), "{error}");
    }
}

#[test]
fn auto_takes_the_cpu_only_if_no_gpu_is_visible() {
    let without_rccl = |gpus, args| {
        let mut command = with_gpus(gpus, args);
        command.env("CCL_RCCL_LIBRARY", "/no/such.so");
        command
    };
    let bench = "bench -n 2 --sizes 8 --seconds 0 --json";
    let error = refusal(&mut without_rccl(2, bench));
    assert!(error.contains("the rccl backend cannot run") && error.contains("/no/such.so"));
    assert_eq!(Report::of(&mut without_rccl(2, "doctor --json")).json["default_backend"], "rccl");

    for command in [&mut without_rccl(0, bench), without_rccl(2, bench).env("CCL_BACKEND", "cpu")] {
        let output = command.output().unwrap();
        assert!(text(&output.stdout).contains(r#""backend":"cpu""#), "{output:?}");
    }
    assert_eq!(Report::of(&mut without_rccl(0, "doctor --json")).json["default_backend"], "cpu");
}

#[test]
fn ranks_that_share_a_gpu_start_its_driver_with_enough_queues() {
    for (args, variable) in [("-n 2 --share-devices", "0"), ("-n 2", "1"), ("", "")] {
        let mut bench = with_gpus(1, &format!("bench --sizes 8 --seconds 0 --json {args}"));
        bench.env("STAND_IN_LEAST_QUEUES", "16").env("CCL_SHARE_DEVICES", variable);
        let output = bench.output().unwrap();
        assert!(output.status.success() && text(&output.stdout).contains("rccl"), "{output:?}");
    }
}

#[test]
fn auto_reports_a_driver_that_is_installed_and_does_not_start() {
    let bench = "bench -n 2 --sizes 8 --seconds 0 --json";
    let error = refusal(with_gpus(2, bench).env("STAND_IN_FAULT", "hipGetDeviceCount:error"));
    assert!(
        error.contains("hipGetDeviceCount failed") && error.contains("CCL_BACKEND=cpu"),
        "{error}"
    );
    let error = refusal(with_gpus(2, bench).env("CCL_HIP_LIBRARY", "/no/such.so"));
    assert!(error.contains("/no/such.so"), "{error}");

    // With this status, a toolkit's stub says that there is no driver.
    let mut stub = with_gpus(2, bench);
    for command in [stub.env("STAND_IN_FAULT", "hipGetDeviceCount:error:code=34"), &mut ccl(bench)]
    {
        let output = command.output().unwrap();
        assert!(text(&output.stdout).contains(r#""backend":"cpu""#), "{output:?}");
    }
}

#[test]
fn a_library_that_uses_another_runtime_is_refused() {
    let folder = tempdir().unwrap();
    let other = folder.path().join("libamdhip64.so.7");
    ccl_stand_in::copy_without(&[], &other).unwrap();
    let library =
        wrapper(folder.path(), "", "int ncclGetVersion(int *v) { return !(*v = 22707); }");
    let mut bench = with_gpus(2, "bench --sizes 8 --seconds 0");
    let error = refusal(bench.env("CCL_RCCL_LIBRARY", library).env("CCL_HIP_LIBRARY", other));
    assert!(error.contains("libccl_stand_in.so") && error.contains("libamdhip64.so.7"), "{error}");
}
