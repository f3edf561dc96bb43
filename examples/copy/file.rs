//! The files at the two ends, and their checksums.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use blake3::{Hash, Hasher};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;

use crate::protocol::Offer;

pub(crate) struct Source {
    file: File,
    size: u64,
    hasher: Hasher,
    progress: ProgressBar,
}

impl Source {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let metadata = path.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let progress =
            ProgressBar::new(metadata.len()).with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { file: File::open(path)?, size: metadata.len(), hasher: Hasher::new(), progress })
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn read(&mut self, chunk: &mut [u8]) -> Result<()> {
        self.file.read_exact(chunk).context("cannot read all of the file")?;
        self.hasher.update(chunk);
        self.progress.inc(chunk.len() as u64);
        Ok(())
    }

    /// The checksum, once all has been read.
    pub(crate) fn finish(&mut self) -> Result<Hash> {
        self.progress.finish_and_clear();
        ensure!(
            self.file.read(&mut [0])? == 0,
            "the file has grown past the {} bytes that it had",
            self.size
        );
        Ok(self.hasher.finalize())
    }
}

/// A file that has a hidden name until it is whole. Dropping it deletes it.
pub(crate) struct Sink {
    file: NamedTempFile,
    path: PathBuf,
    hasher: Hasher,
}

impl Sink {
    pub(crate) fn create(folder: &Path, offer: &Offer) -> Result<Self> {
        let name = offer.name.as_os_str();
        ensure!(Path::new(name).file_name() == Some(name), "that is not a plain file name");
        let path = folder.join(name);
        ensure!(path.symlink_metadata().is_err(), "a file of that name exists");
        let file = tempfile::Builder::new()
            .prefix(".partial-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        Ok(Self { file, path, hasher: Hasher::new() })
    }

    pub(crate) fn write(&mut self, chunk: &[u8]) -> Result<()> {
        self.hasher.update(chunk);
        Ok(self.file.write_all(chunk)?)
    }

    /// Gives the file its name, which never replaces another or follows a link.
    pub(crate) fn finish(self, digest: &[u8]) -> Result<()> {
        ensure!(self.hasher.finalize() == *digest, "the checksum is wrong");
        self.file.as_file().sync_all()?;
        self.file.persist_noclobber(&self.path).map_err(|failure| failure.error)?;
        Ok(File::open(self.path.with_file_name("."))?.sync_all()?)
    }
}
