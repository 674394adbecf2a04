//! What every exported function shares: refusals, settings and injected faults.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, LazyLock, Mutex};
use std::{env, process, thread};

/// A `hipError_t` or an `ncclResult_t`.
pub type Status = i32;

/// A stream, event, graph or communicator. Handles are never reused, so a stale one is caught.
pub type Handle = usize;

/// A pointer that a function writes its answer to.
pub type Out<'a, T> = Option<&'a mut T>;

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// Why a function does not return success.
#[derive(Clone, Copy)]
pub enum Failure {
    /// An answer that a correct program may get.
    Status(Status),
    /// The caller broke a rule of the real library.
    Misuse(Status, &'static str),
}

impl Failure {
    /// The status to return. Misuse is also printed, since callers drop errors in clean-up code.
    pub fn report(self, function: &str) -> Status {
        let (Self::Status(status) | Self::Misuse(status, _)) = self;
        if let Self::Misuse(_, why) = self {
            eprintln!("stand-in: {function}: {why}");
            if setting("STAND_IN_STRICT", 0) != 0 {
                process::abort();
            }
        }
        status
    }
}

/// Refuses the call unless `holds`.
pub fn require(holds: bool, status: Status, otherwise: &'static str) -> Result {
    if holds { Ok(()) } else { Err(Failure::Misuse(status, otherwise)) }
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    // Orders nothing.
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// The number in an environment variable.
pub fn setting(name: &str, default: i32) -> i32 {
    env::var(name).map_or(default, |text| text.trim().parse().expect(name))
}

/// A value that threads can sleep on.
#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.value.lock().unwrap())
    }

    pub fn update<R>(&self, update: impl FnOnce(&mut T) -> R) -> R {
        let result = update(&mut self.value.lock().unwrap());
        self.changed.notify_all();
        result
    }

    /// Sleeps until `ready` gives something. What `ready` changes wakes nobody.
    pub fn wait<R>(&self, mut ready: impl FnMut(&mut T) -> Option<R>) -> R {
        let mut value = self.value.lock().unwrap();
        loop {
            match ready(&mut value) {
                Some(result) => return result,
                None => value = self.changed.wait(value).unwrap(),
            }
        }
    }
}

/// What `STAND_IN_FAULT` does to a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It returns this status, or the library's usual one.
    Error(Option<Status>),
    /// It does not return, unless its communicator is aborted.
    Hang,
    /// It returns, but its work only ends with an abort.
    Stall,
    /// As `Stall`, and the communicator reports an asynchronous error.
    Async(Option<Status>),
    /// As `Async`, and half a second later the library ends the work by itself.
    Quit(Option<Status>),
}

/// Counts a call, and says what is to go wrong in it.
pub fn fault(function: &str, rank: Option<i32>) -> Option<Fault> {
    crate::unloading::pass(function);
    let mut rules = RULES.lock().unwrap();
    rules.iter_mut().find_map(|rule| rule.apply(function, rank))
}

pub fn hang() -> ! {
    loop {
        thread::park();
    }
}

pub static RULES: LazyLock<Mutex<Vec<Rule>>> = LazyLock::new(|| {
    let text = env::var("STAND_IN_FAULT").unwrap_or_default();
    let rules = text.split(',').filter(|rule| !rule.trim().is_empty());
    Mutex::new(rules.map(|rule| Rule::parse(rule).unwrap_or_else(|| bad_rule(rule))).collect())
});

pub struct Rule {
    function: String,
    fault: Fault,
    rank: Option<i32>,
    after: i32,
    calls: HashMap<Option<i32>, i32>,
}

impl Rule {
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':').map(str::trim);
        let (function, kind) = (fields.next()?.to_owned(), fields.next()?);
        let (mut rank, mut after, mut code) = (None, 0, None);
        for field in fields {
            match field.split_once('=')? {
                ("rank", number) => rank = Some(number.parse().ok()?),
                ("after", number) => after = number.parse().ok()?,
                ("code", number) => code = Some(number.parse().ok()?),
                _ => return None,
            }
        }
        let fault = match kind {
            "error" => Fault::Error(code),
            "hang" => Fault::Hang,
            "stall" => Fault::Stall,
            "async" => Fault::Async(code),
            "quit" => Fault::Quit(code),
            _ => return None,
        };
        Some(Self { function, fault, rank, after, calls: HashMap::new() })
    }

    pub fn apply(&mut self, function: &str, rank: Option<i32>) -> Option<Fault> {
        if function != self.function || self.rank.is_some_and(|only| rank != Some(only)) {
            return None;
        }
        let calls = self.calls.entry(rank).or_default();
        *calls += 1;
        (*calls > self.after).then_some(self.fault)
    }
}

fn bad_rule(rule: &str) -> ! {
    panic!(
        "STAND_IN_FAULT: {rule:?} is not FUNCTION:error|hang|stall|async|quit[:rank|after|code=N]…"
    )
}
