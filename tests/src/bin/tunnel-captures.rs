//! `tunnel-captures FILE FOLDER`: writes a capture again in each tunnel, for Wireshark to check.

use std::path::Path;
use std::{env, fs, io};

use iwarp_tests::tunnels::{TUNNELS, erspan_2, fragments, rewrite};

fn main() -> io::Result<()> {
    let [_, file, folder] = &env::args().collect::<Vec<_>>()[..] else {
        return Err(io::Error::other("usage: tunnel-captures FILE FOLDER"));
    };
    let (file, folder) = (fs::read(file)?, Path::new(folder));
    for (name, wrap) in TUNNELS {
        fs::write(folder.join(name), rewrite(&file, |frame| vec![wrap(frame)]))?;
    }
    let mut ids = 1..;
    let fragmented = rewrite(&file, |frame| fragments(&erspan_2(frame), ids.next().unwrap_or(0), 48));
    fs::write(folder.join("ip:gre:erspan:eth in fragments"), fragmented)
}
