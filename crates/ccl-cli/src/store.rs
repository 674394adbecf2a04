//! `ccl store`: a TCP store that stands alone.

use std::io::{Write, stdout};

use ccl::store::{Secret, TcpStoreServer};
use ccl::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

#[derive(clap::Args)]
pub struct Args {
    /// HOST:PORT, where port 0 is a free one, or a port on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
}

/// Prints the address, and serves until SIGINT or SIGTERM.
pub fn run(args: Args) -> Result<()> {
    let text = args.listen.trim();
    let (host, port) = text.rsplit_once(':').unwrap_or(("127.0.0.1", text));
    let port = port.parse().ok().filter(|_| !host.is_empty()).ok_or_else(|| {
        Error::invalid(format!("--listen is {text:?}; write HOST:PORT, such as 127.0.0.1:29500"))
    })?;
    // As the first process of a container, this would otherwise ignore both signals.
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    crate::sys::raise_descriptor_limit();
    let server =
        TcpStoreServer::bind(ccl::hidden::authority(host, port), Secret::from_env()?.as_ref())?;
    writeln!(stdout(), "{}", server.local_addr())?;
    signals.forever().next();
    Ok(())
}
