//! Undoes compression, which is known by a file's first bytes and not by its name.

use std::io::{self, BufReader, Cursor, Read};

/// Enough to tell every format apart.
const MAGIC_LENGTH: u64 = 16;

/// The contents of `input`, which may be compressed with gzip, bzip2, xz or zstd. If it was cut
/// short, they end in [`io::ErrorKind::UnexpectedEof`].
pub fn decompress<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (head, input) = peek(input, MAGIC_LENGTH)?;
    let input = BufReader::new(input);
    let refuse = |format: &str| {
        let message = format!("it is compressed as {format}, which is not read: unpack it first");
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    };
    Ok(match head[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(input, true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(input)?),
        [b'7', b'z', 0xbc, 0xaf, ..] => return refuse("7z"),
        [0x04, 0x22, 0x4d, 0x18, ..] => return refuse("lz4"),
        [b'R', b'a', b'r', b'!', 0x1a, ..] => return refuse("rar"),
        _ => Box::new(input),
    })
}

/// Up to `length` of the first bytes, and a reader that still starts with them.
pub fn peek<R: Read>(mut input: R, length: u64) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::new();
    input.by_ref().take(length).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}
