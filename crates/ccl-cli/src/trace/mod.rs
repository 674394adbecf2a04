//! `ccl trace`: merges the files of `CCL_TRACE` for Perfetto, and says where the time went.

mod perfetto;
mod read;
mod skew;
mod summary;

use std::fs::File;
use std::io::{BufWriter, stdout};
use std::path::PathBuf;

use ccl::{Error, Result};

use crate::sys::{eprint_line, print};

#[derive(clap::Args)]
pub struct Args {
    /// The folder that CCL_TRACE named, or files from it
    #[arg(required = true, value_name = "DIR|FILE")]
    inputs: Vec<PathBuf>,
    /// Where the merged trace goes
    #[arg(short, long, value_name = "FILE", default_value = "ccl-trace.json")]
    output: PathBuf,
}

pub fn run(Args { inputs, output }: Args) -> Result<()> {
    if read::is_trace(&output) {
        let message = format!("{output:?} is a rank's trace; choose another file with -o");
        return Err(Error::invalid(message));
    }
    let mut jobs = read::jobs(&inputs)?;
    jobs.iter_mut().for_each(skew::align_clocks);
    File::create(&output)
        .and_then(|file| perfetto::write(&jobs, BufWriter::new(file)))
        .map_err(|error| Error::io(format_args!("cannot write {output:?}"), error))?;
    print(stdout(), &jobs.iter().map(summary::of).collect::<Vec<_>>().join("\n"))?;
    eprint_line(format_args!("wrote {output:?}, which https://ui.perfetto.dev opens"));
    Ok(())
}
