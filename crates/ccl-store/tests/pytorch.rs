//! Our client against PyTorch's server, and its client against ours.

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use ccl_core::ErrorKind;
use ccl_store::{Secret, Store, TcpStore, TcpStoreServer};
use libtest_mimic::{Arguments, Failed, Trial};

const PYTHON: &str = "CCL_TEST_PYTHON";

fn main() -> ExitCode {
    let skip = std::env::var_os(PYTHON).is_none();
    let reason = if skip { format!("needs {PYTHON}, a Python with torch") } else { String::new() };
    let trials = [
        Trial::test("our_server_answers_as_pytorchs_does", our_server),
        Trial::test("our_client_works_with_pytorchs_server", our_client),
    ];
    let trials = trials.map(|trial| trial.with_ignored_flag(skip).with_kind(&reason));
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn python(role: &str) -> Result<Command, Failed> {
    let mut command = Command::new(std::env::var(PYTHON)?);
    command.args(["-c", include_str!("pytorch.py"), role]).env("GLOO_SOCKET_IFNAME", "lo");
    Ok(command)
}

fn our_server() -> Result<(), Failed> {
    let server = TcpStoreServer::bind("127.0.0.1:0", None)?;
    assert!(python("client")?.arg(server.local_addr().port().to_string()).status()?.success());
    server.wait_for_workers(2, Instant::now())?;
    assert_eq!(server.store().get("a", Instant::now())?, b"15");
    Ok(())
}

fn our_client() -> Result<(), Failed> {
    let mut child = python("server")?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(child.stdout.take().ok_or("no pipe")?);
    let addr = format!("127.0.0.1:{}", output.lines().next().ok_or("no port")??);
    let t = Instant::now() + Duration::from_secs(60);
    let refused = TcpStore::connect(&addr, Some(&Secret::generate()?), t);
    assert!(refused.is_err_and(|error| error.to_string().contains("has no secret")));
    let store = TcpStore::connect(&addr, None, t)?;
    store.join(t)?;
    assert_eq!(store.get("answer", Instant::now()).map_err(|e| e.kind()), Err(ErrorKind::Timeout));
    store.set("question", b"why", t)?;
    assert_eq!(store.get("answer", t)?, b"why!");
    store.wait(&["question", "answer"], Instant::now())?;
    store.wait(&[], t)?;
    assert_eq!([store.add("n", 5, t)?, store.add("n", -7, t)?], [5, -2]);
    assert_eq!(store.compare_set("n", b"-2", b"", t)?, b"");
    assert_eq!(store.get("n", t)?, b"");
    assert!(store.delete("n", t)? && !store.check(&["n"], t)?);
    assert!(child.wait()?.success());
    Ok(())
}
