//! Decompresses a capture as it is read.
//!
//! A cut-off file fails with `UnexpectedEof` and a damaged one with `InvalidInput` or `InvalidData`, in
//! each case after all the bytes that could be recovered.

use std::error::Error;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// The most history that a zstd frame may ask for. The `zstd` program has the same limit.
const MAX_ZSTD_WINDOW: u64 = 128 << 20;
/// An empty last block, and room for a checksum (RFC 8878 3.1.1.2).
const ZSTD_FRAME_END: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];

/// The bytes of `file`, with one layer of gzip, zstd or lz4 taken off if it has one.
pub(crate) fn unpack<'a>(mut file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(file);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(whole)),
        // pzstd opens with a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(Zstd::new(whole)),
        [0x04, 0x22, 0x4d, 0x18] | [0x02, 0x21, 0x4c, 0x18] => {
            Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(BufReader::new(whole))))
        }
        _ => Box::new(whole),
    })
}

/// Reads on from one lz4 frame to the next.
struct Lz4<R: Read>(lz4_flex::frame::FrameDecoder<BufReader<R>>);

impl<R: Read> Read for Lz4<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.0.read(out)?;
            if len > 0 || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(len);
            }
        }
    }
}

/// Reads on from one zstd frame to the next.
struct Zstd<R> {
    file: BufReader<R>,
    frame: FrameDecoder,
    /// Reported once the bytes before it have been read.
    failure: Option<io::Error>,
}

impl<R: Read> Zstd<R> {
    fn new(file: R) -> Self {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(MAX_ZSTD_WINDOW);
        Self { file: BufReader::new(file), frame, failure: None }
    }

    /// Decodes a block or starts a frame. Returns whether the file had more.
    fn advance(&mut self) -> io::Result<bool> {
        if !self.frame.is_finished() {
            let block = self.frame.decode_blocks(&mut self.file, BlockDecodingStrategy::UptoBlocks(1));
            return block.map(|_| true).map_err(classify);
        }
        if self
            .frame
            .get_checksum_from_data()
            .is_some_and(|sum| Some(sum) != self.frame.get_calculated_checksum())
        {
            return Err(ErrorKind::InvalidData.into());
        }
        if self.file.fill_buf()?.is_empty() {
            return Ok(false);
        }
        match self.frame.reset(&mut self.file) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length, ..
            })) => {
                io::copy(&mut self.file.by_ref().take(length.into()), &mut io::sink())?;
            }
            started => started.map_err(classify)?,
        }
        Ok(true)
    }
}

impl<R: Read> Read for Zstd<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            match self.failure.take().map(Err) {
                Some(failure) => return failure,
                None => match self.advance() {
                    Ok(true) => {}
                    Ok(false) => return Ok(0),
                    Err(error) => {
                        self.failure = Some(error);
                        // The decoder keeps a window of bytes back until its frame ends.
                        let _ = self.frame.decode_blocks(&ZSTD_FRAME_END[..], BlockDecodingStrategy::All);
                    }
                },
            }
        }
        self.frame.read(out)
    }
}

fn classify(error: FrameDecoderError) -> io::Error {
    if let FrameDecoderError::WindowSizeTooBig { requested, .. } = error {
        let mib = requested >> 20;
        return io::Error::other(format!(
            "its zstd window of {mib} MiB is over the limit of 128: pipe it in from zstd -dc --long=31"
        ));
    }
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    causes
        .find_map(|cause| cause.downcast_ref().map(io::Error::kind))
        .unwrap_or(ErrorKind::InvalidData)
        .into()
}
