//! Gives the library hiprtc's soname: once it is loaded as HIP, the search for hiprtc finds it too.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libhiprtc.so.7");
}
