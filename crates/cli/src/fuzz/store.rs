//! Findings and the corpus on disk.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use iwarp_harness::fuzz::{Replayed, Report, Script};

/// The longest history of 10,000 connections stays below this.
const MAX_FILE: u64 = 64 << 20;
const FORMAT_FILE: &str = "FORMAT";
const CORPUS_FORMAT: &str = "iwarp-corpus 1";

/// Writes the script under a name that is not taken, with its capture beside it.
pub(super) fn save(report: &Report, directory: &Path) -> Result<PathBuf> {
    let Report { finding, script, run, replayed, history, .. } = report;
    fs::create_dir_all(directory)?;
    let mut names = (1..).map(|number| directory.join(format!("{}-{number}.txt", finding.signature())));
    let (path, mut file) = loop {
        let path = names.next().context("no free name")?;
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            file => break (path, BufWriter::new(file?)),
        }
    };
    writeln!(file, "# {finding}\n# Run it again with: iwarp fuzz HOST:PORT --replay FILE")?;
    caveat(*replayed).iter().try_for_each(|caveat| writeln!(file, "# This finding {caveat}."))?;
    write!(file, "{script}")?;
    run.transcript.iter().try_for_each(|line| writeln!(file, "# {line}"))?;
    run.demise.iter().flat_map(|demise| &demise.stderr).try_for_each(|line| writeln!(file, "# | {line}"))?;
    file.flush()?;
    fs::write(path.with_extension("pcap"), &run.capture)?;
    history.iter().try_for_each(|history| fs::write(path.with_extension("history"), history.to_string()))?;
    Ok(path)
}

/// What a reader should know of a finding that is not sure to replay.
pub(super) fn caveat(replayed: Replayed) -> Option<&'static str> {
    match replayed {
        Replayed::Reproduced => None,
        Replayed::NotReproduced => {
            Some("did not reproduce; the .history file has the connections that led to it")
        }
        _ => Some("could not be replayed; the .history file has the connections that led to it"),
    }
}

/// One finding, or all in a folder.
pub(super) fn load_all(path: &Path) -> Result<Vec<(PathBuf, Script)>> {
    let paths = if path.is_dir() { scripts_in(path)? } else { vec![path.into()] };
    ensure!(!paths.is_empty(), "{} has no findings, whose names end in .txt", path.display());
    paths.into_iter().map(|path| load(&path).map(|script| (path, script))).collect()
}

fn scripts_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", directory.display()))?;
    // Editors and macOS leave hidden files beside the real ones.
    paths.retain(|path| {
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt"))
    });
    paths.sort();
    Ok(paths)
}

fn load(path: &Path) -> Result<Script> {
    read(path).and_then(|text| Ok(text.parse()?)).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads UTF-8, or the UTF-16 that Windows tools write.
fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE, "it is over 64 MiB, so it is not a saved finding");
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A folder of scripts, each named by its checksum, so that several runs can add to it at once.
pub(super) struct Corpus(PathBuf);

impl Corpus {
    /// Makes the folder if need be, and returns the scripts in it too.
    pub(super) fn open(directory: &Path) -> Result<(Self, Vec<Script>)> {
        let format = directory.join(FORMAT_FILE);
        if !format.exists() {
            let made = fs::create_dir_all(directory)
                .and_then(|()| write_whole(&format, &format!("{CORPUS_FORMAT}\n")));
            made.with_context(|| format!("cannot write {}", format.display()))?;
        }
        let stated = read(&format).with_context(|| format!("cannot read {}", format.display()))?;
        if stated.trim() != CORPUS_FORMAT {
            bail!("{} does not say \"{CORPUS_FORMAT}\": the corpus may need a later iwarp", format.display());
        }
        let scripts = scripts_in(directory)?.iter().map(|path| load(path)).collect::<Result<_>>()?;
        Ok((Self(directory.into()), scripts))
    }

    pub(super) fn add(&self, script: &Script) -> Result<()> {
        let text = script.to_string();
        let path = self.0.join(format!("{:08x}-{}.txt", iwarp_mpa::crc32c(text.as_bytes()), text.len()));
        write_whole(&path, &text).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A run that is killed, or another that is reading, sees all of the file or none.
fn write_whole(path: &Path, text: &str) -> std::io::Result<()> {
    let partial = path.with_extension(format!("{}.partial", std::process::id()));
    fs::write(&partial, text).and_then(|()| fs::rename(&partial, path))
}
