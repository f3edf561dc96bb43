//! Links the library as `librdmacm.so.1`, depending on `libibverbs.so.1`.

include!("../link.rs");

fn main() {
    link_as("librdmacm.so.1", rdmacm_nodes());
    // Cargo cannot link one cdylib against another, so an empty one with the right soname stands in.
    let stand_in = out_dir().join("libibverbs.so.1");
    let built = std::process::Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-shared", "-nostdlib", "-Wl,-soname,libibverbs.so.1", "-x", "c", "/dev/null", "-o"])
        .arg(&stand_in)
        .status();
    assert!(built.expect("a C compiler is needed").success(), "the C compiler failed");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--no-as-needed,{}", stand_in.display());
}
