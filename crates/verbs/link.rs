// Shared by the build scripts of the two libraries.

use std::path::PathBuf;
use std::{env, fs};

fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR").into()
}

fn rdmacm_nodes() -> impl Iterator<Item = String> {
    (0..=20).map(|minor| format!("RDMACM_1.{minor}"))
}

/// Gives the library its soname, and declares the version nodes that programs look for in it.
///
/// This adds a second version script to rustc's own. LLD takes that, and is the default on x86-64 Linux;
/// GNU ld does not.
fn link_as(soname: &str, nodes: impl Iterator<Item = String>) {
    let script = out_dir().join("versions.map");
    fs::write(&script, nodes.map(|node| format!("{node} {{}};\n")).collect::<String>()).expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", script.display());
    if env::var("TARGET").is_ok_and(|target| target != "x86_64-unknown-linux-gnu") {
        println!("cargo::rustc-cdylib-link-arg=-fuse-ld=lld");
    }
}
