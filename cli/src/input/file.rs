//! Opening and naming the files on the command line.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::text;

/// A file, or standard input for `-`.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

pub fn name(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { text::printable(&path.to_string_lossy()) }
}

/// Drops a byte-order mark, and decodes UTF-16 that has one.
pub fn decoded(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}
