//! Keeps the library loaded after `dlclose`, since its threads outlive their callers.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
