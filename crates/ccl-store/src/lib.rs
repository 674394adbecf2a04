//! The key-value stores through which the ranks of a job find each other.
//!
//! ```
//! use std::time::{Duration, Instant};
//! use ccl_store::{Secret, Store, TcpStore, TcpStoreServer};
//!
//! let deadline = Instant::now() + Duration::from_secs(30);
//! let secret = Secret::generate()?;
//! let server = TcpStoreServer::bind("127.0.0.1:0", Some(&secret))?;
//! let client = TcpStore::connect(&server.local_addr().to_string(), Some(&secret), deadline)?;
//! client.set("greeting", b"hello", deadline)?;
//! assert_eq!(server.store().get("greeting", deadline)?, b"hello");
//! # Ok::<(), ccl_core::Error>(())
//! ```
//!
//! Each module imports only those before it: `limits`, `table`, `prefix`, `hash`, `wire`, `journal`,
//! `file_lock`, `file`, `server`, `client`.

mod client;
mod file;
mod file_lock;
mod hash;
mod limits;
mod prefix;
mod server;
mod table;

#[doc(hidden)]
pub mod journal;
#[doc(hidden)]
pub mod wire;

pub use ccl_core::Store;
pub use ccl_net::Secret;
pub use client::TcpStore;
pub use file::FileStore;
pub use hash::HashStore;
pub use prefix::PrefixStore;
pub use server::TcpStoreServer;
