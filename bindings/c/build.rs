//! Names the shared library as it is installed. Until 1.0, each minor version has an ABI of its own.

fn main() {
    let version = concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfarside.so.{version}");
    println!("cargo::rerun-if-changed=build.rs");
}
