// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Opens and reads files that the user names, guarding against a path that turns out to be a
//! device, a FIFO or a huge file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

/// Far above the size of any real spec, configuration file or manifest.
pub const MAX_TEXT_SIZE: u64 = 1 << 20;

/// Fails unless `path` is a regular file or a shell's pipe. It does not open the path, because
/// opening a FIFO waits for a writer, and opening a serial port resets some boards.
pub fn check(path: &Path) -> io::Result<()> {
    let kind = fs::metadata(path)?.file_type();
    // Unlike a named FIFO, a pipe such as `<(command)` or /dev/stdin has no canonical path.
    let is_pipe = kind.is_fifo() && fs::canonicalize(path).is_err();
    let found = match () {
        () if kind.is_file() || is_pipe => return Ok(()),
        () if kind.is_fifo() => "a FIFO",
        () if kind.is_dir() => "a directory",
        () if kind.is_socket() => "a socket",
        () => "a device",
    };
    let message = format!("{found}, not a regular file");
    Err(io::Error::new(ErrorKind::InvalidInput, message))
}

pub fn open(path: &Path) -> io::Result<File> {
    check(path).and_then(|()| File::open(path))
}

/// Reads a whole file of at most `max_size` bytes, which is a multiple of 1 MiB.
pub fn read(path: &Path, max_size: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (open(path)?, Vec::new());
    if file.metadata()?.len() > max_size
        || file.take(max_size + 1).read_to_end(&mut bytes)? as u64 > max_size
    {
        let message = format!("too large, at over {} MiB", max_size >> 20);
        return Err(io::Error::new(ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}
