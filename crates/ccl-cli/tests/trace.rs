//! `CCL_TRACE` and `ccl trace`, on real runs and on files that are written here.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

fn ccl(folder: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(args.split_whitespace()).current_dir(folder).env_remove("CCL_LOG");
    command.env("CCL_BACKEND", "cpu").env("CCL_TIMEOUT", "120").env("CCL_TRACE", "traces");
    command
}

/// The exit code, stdout and stderr.
fn run(folder: &TempDir, args: &str) -> (i32, String, String) {
    let output = ccl(folder.path(), args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

/// The summary, the notes, and the events of the merged trace.
fn merge(folder: &TempDir, inputs: &str) -> (String, String, Vec<Value>) {
    let (code, summary, notes) = run(folder, &format!("trace {inputs}"));
    assert_eq!(code, 0, "{notes}");
    let merged = fs::read(folder.path().join("ccl-trace.json")).unwrap();
    let merged: Value = serde_json::from_slice(&merged).unwrap();
    (summary, notes, merged["traceEvents"].as_array().unwrap().clone())
}

fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["name"] == name).collect()
}

/// The words of the one line of `text` that contains `phrase`.
fn row<'a>(text: &'a str, phrase: &str) -> Vec<&'a str> {
    let rows: Vec<_> = text.lines().filter(|line| line.contains(phrase)).collect();
    assert_eq!(rows.len(), 1, "{phrase} in {text}");
    rows[0].split_whitespace().collect()
}

/// A file of version 1, as the page describes it. A slice is a name, a start and an end in µs; an
/// `all_reduce` is a call, and all else is a span.
fn file(rank: usize, host: &str, slices: &[(&str, u64, u64)]) -> String {
    let header = json!({"format": "ccl-trace", "version": 1, "job": "j", "rank": rank,
        "world_size": 3, "host": host, "device": "cpu:0", "later": "ignored"});
    let slices = slices.iter().enumerate().map(|(seq, &(name, start, end))| {
        let is_call = name == "all_reduce";
        let comm = is_call.then(|| json!({"name": "tp", "id": "1"}));
        let what =
            json!({"track": "t", "name": name, "site": "a.rs:1", "comm": comm, "joint": is_call});
        let (start, duration) = (start * 1000, (end - start) * 1000);
        json!({"slice": {"start_ns": start, "duration_ns": duration, "seq": seq, "what": what}})
    });
    [header].into_iter().chain(slices).map(|line| format!("{line}\n")).collect()
}

fn folder_of(files: &[(&str, &str)]) -> TempDir {
    let folder = tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

#[test]
fn two_jobs_in_one_folder_keep_their_files_and_are_told_apart() {
    let folder = tempdir().unwrap();
    for session in ["thread", "process"] {
        let bench = format!("bench all-gather -n 2 --sizes 1K --seconds 0 --session {session}");
        assert_eq!(run(&folder, &bench).0, 0);
    }
    let (summary, _, events) = merge(&folder, "traces");
    assert_eq!(summary.matches("2 of 2 ranks").count(), 2, "{summary}");
    assert_eq!(summary.matches("last to arrive").count(), 2, "{summary}");
    assert_eq!(named(&events, "process_name").len(), 4);
    for pid in 1..=4 {
        let timed = |it: &&Value| it["pid"] == pid && it["args"]["call"] == "all_gather(128 × f32)";
        assert!(named(&events, "all_gather").iter().any(timed), "{pid}");
    }
}

#[test]
fn the_files_of_a_killed_job_can_be_read() {
    let folder = tempdir().unwrap();
    let mut bench = ccl(folder.path(), "bench -n 2 --sizes 4M --seconds 60");
    let mut bench = bench.stdout(Stdio::null()).spawn().unwrap();
    let written = || {
        let files = fs::read_dir(folder.path().join("traces")).into_iter().flatten().flatten();
        files
            .filter(|it| fs::read_to_string(it.path()).is_ok_and(|it| it.contains("(1048576")))
            .count()
    };
    let deadline = Instant::now() + Duration::from_secs(50);
    while written() < 2 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    bench.kill().unwrap();
    assert_eq!(bench.wait().unwrap().code(), None);
    let (summary, _, events) = merge(&folder, "traces");
    assert!(summary.contains("2 of 2 ranks"), "{summary}");
    assert!(events.iter().any(|event| event["args"]["call"] == "all_reduce(1048576 × f32, sum)"));
}

#[test]
fn a_folder_that_cannot_be_written_is_an_error_that_names_it() {
    let (code, _, error) = run(&folder_of(&[("traces", "")]), "bench -n 2 --sizes 8 --seconds 0");
    assert_eq!(code, 1);
    assert!(error.contains("CCL_TRACE: cannot write in \"traces\""), "{error}");
}

#[test]
fn the_late_rank_is_found_whatever_the_clocks_say() {
    // Rank 1 arrives 300 µs after rank 0, twice. The clock of rank 2, which is early, is an hour on.
    const HOUR: u64 = 3_600_000_000;
    let calls = |at| {
        [
            ("all_reduce", at, at / HOUR * HOUR + 500),
            ("all_reduce", at + 1000, at / HOUR * HOUR + 1500),
        ]
    };
    let files =
        [file(0, "a", &calls(100)), file(1, "a", &calls(400)), file(2, "b", &calls(HOUR + 150))];
    let folder =
        folder_of(&[("0.jsonl", &files[0]), ("1.jsonl", &files[1]), ("2.jsonl", &files[2])]);
    let (summary, _, events) = merge(&folder, ".");
    assert_eq!(
        row(&summary, "2 of 2")[..7],
        ["1", "2", "of", "2", "600.0µs", "300.0µs", "all_reduce"]
    );
    assert_eq!(
        row(&summary, "all_reduce on")[..5],
        ["6", "1.7ms", "283.3µs", "350.0µs", "400.0µs"]
    );
    let starts = named(&events, "all_reduce").into_iter().map(|it| it["ts"].as_f64().unwrap());
    assert_eq!(Vec::from_iter(starts), [0.0, 1000.0, 300.0, 1300.0, 50.0, 1050.0]);
}

#[test]
fn a_call_from_another_language_is_shown_without_a_site() {
    let [early, late] = [(0, 0), (1, 400)]
        .map(|(rank, start)| file(rank, "h", &[("all_reduce", start, 500)]).replace("a.rs:1", ""));
    let (summary, ..) = merge(&folder_of(&[("0.jsonl", &early), ("1.jsonl", &late)]), ".");
    assert_eq!(row(&summary, "all_reduce #0").last(), Some(&"\"tp\""));
}

#[test]
fn spans_that_do_not_nest_get_rows_of_their_own() {
    let spans = [("inner", 2, 4), ("outer", 0, 10), ("astride", 5, 15), ("after", 10, 12)];
    let (_, _, events) = merge(&folder_of(&[("0.jsonl", &file(0, "a", &spans))]), "0.jsonl");
    assert_eq!(spans.map(|(name, ..)| named(&events, name)[0]["tid"].clone()), [1, 1, 2, 1]);
}

#[test]
fn damage_and_foreign_files_are_noted_and_the_rest_is_read() {
    let whole = file(0, "a", &[("first", 0, 1), ("second", 1, 2)]);
    let damaged =
        file(2, "a", &[("third", 0, 1)]).replacen('\n', "\r\nnoise\n{\"dropped\":7}\n", 1);
    let folder = folder_of(&[
        ("cut.jsonl", &whole[..whole.len() - 9]),
        ("damaged.jsonl", &damaged),
        ("empty.jsonl", ""),
        ("other.jsonl", "{\"loss\": 1}\n"),
        ("notes.txt", "hello"),
    ]);
    let (summary, notes, events) = merge(&folder, ". cut.jsonl");
    assert_eq!(["first", "second", "third"].map(|name| named(&events, name).len()), [1, 0, 1]);
    let wanted = [
        "ends in mid-line",
        "damaged lines",
        "empty.jsonl\" is not",
        "other.jsonl\" is not",
        "repeats rank 0",
    ];
    assert!(wanted.iter().all(|phrase| notes.contains(phrase)), "{notes}");
    assert!(
        summary.contains("no file of rank 1") && summary.contains("rank 2 dropped 7"),
        "{summary}"
    );
}

#[test]
fn what_cannot_be_merged_is_refused_with_the_reason() {
    let trace = file(0, "a", &[]);
    let newer = trace.replace("\"version\":1", "\"version\":2");
    let folder = folder_of(&[("0.jsonl", &trace), ("newer", &newer), ("notes.txt", "hello")]);
    fs::create_dir(folder.path().join("empty")).unwrap();
    for (args, code, phrase) in [
        ("empty", 2, "there are no traces in [\"empty\"]"),
        ("absent", 2, "cannot read \"absent\""),
        ("notes.txt", 2, "is not a trace"),
        ("newer", 2, "version 2"),
        ("0.jsonl -o 0.jsonl", 2, "is a rank's trace"),
        ("0.jsonl -o absent/out.json", 1, "cannot write \"absent/out.json\""),
    ] {
        let outcome = run(&folder, &format!("trace {args}"));
        assert!(outcome.0 == code && outcome.2.contains(phrase), "{args}: {outcome:?}");
    }
    assert_eq!(fs::read_to_string(folder.path().join("0.jsonl")).unwrap(), trace);
    assert!(!folder.path().join("ccl-trace.json").exists());
}

#[test]
fn names_stay_text_in_the_trace_and_on_the_terminal() {
    let name = "层 \"}],\\\n\u{1b}[2J\u{9b}\u{202e}";
    let text = file(0, name, &[(name, 0, 1)]).replace("\"j\"", "\"\\u001b[H\"");
    let (summary, _, events) = merge(&folder_of(&[("0.jsonl", &text)]), ".");
    assert_eq!(named(&events, name).len(), 1);
    assert!(summary.contains('层') && !summary.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
}

/// Release 0.1.0 wrote the files, in which only the host and the program have been renamed. They
/// are never to be made again.
#[test]
fn released_files_of_version_1_are_read() {
    let folder = folder_of(&[
        ("0.jsonl", include_str!("trace-version-1/1d7300b15ebaf0b5-rank0.jsonl")),
        ("1.jsonl", include_str!("trace-version-1/1d7300b15ebaf0b5-rank1.jsonl")),
    ]);
    let (summary, notes, events) = merge(&folder, ".");
    assert!(summary.contains("2 of 2 ranks") && !notes.contains("note:"), "{summary}{notes}");
    assert_eq!(row(&summary, "span \"attention\"")[..2], ["2", "213.6µs"]);
    assert_eq!(row(&summary, "all_reduce #2")[..5], ["1", "2", "of", "3", "330.0µs"]);
    let counts = ["all_reduce", "barrier", "batch"].map(|name| named(&events, name).len());
    assert_eq!(counts, [4, 2, 2]);
    let call = "all_reduce(77 × f32, sum)";
    let args = json!({"call": call, "comm": "world", "seq": 2, "site": "src/main.rs:9"});
    assert_eq!(named(&events, "all_reduce")[1]["args"], args);
}
