// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads the output of a driver VM and its QEMU. The VM is untrusted, so its text is made harmless
//! to a terminal, and is bounded in memory, on disk and in the log.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use devfile_base::sys::Locked;
use devfile_base::{logging, sys};
use tokio::sync::oneshot;

const MAX_LINE: u64 = 512;
const MAX_FILE: u64 = 1 << 20;

/// How many of a dead VM's last console lines go to the log, when there is no `--console-log`.
const LAST_LINES: usize = 40;

const DAEMON_PREFIX: &str = "vhost-devfile: ";
const PANIC_MARK: &str = "Kernel panic";

/// Splits `source` into lines of printable ASCII. A line longer than `MAX_LINE` comes in pieces.
fn lines(source: impl Read) -> impl Iterator<Item = String> {
    let mut source = BufReader::new(source);
    let next = move || {
        let mut line = Vec::new();
        let count = source.by_ref().take(MAX_LINE).read_until(b'\n', &mut line);
        count.ok().filter(|count| *count > 0)?;
        let printable = |byte: &u8| match byte {
            b'\t' => ' ',
            b' '..=b'~' => char::from(*byte),
            _ => '?',
        };
        Some(line.trim_ascii_end().iter().map(printable).collect())
    };
    std::iter::from_fn(next).filter(|line: &String| !line.is_empty())
}

/// A log file that is renamed to `FILE.old` when it is full.
struct LogFile {
    path: PathBuf,
    file: File,
    size: u64,
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        // Anything but a regular file, such as a device, must be neither opened nor renamed.
        if path.symlink_metadata().is_ok_and(|old| !old.is_file()) {
            return Err(io::Error::other("not a regular file"));
        }
        let file = File::options().create(true).append(true).open(path)?;
        let metadata = file.metadata()?;
        Ok(Self {
            path: path.into(),
            size: metadata.len(),
            file,
        })
    }

    fn write(&mut self, line: &str) -> io::Result<()> {
        let line = format!("{line}\n");
        if self.size + line.len() as u64 > MAX_FILE {
            let mut old = self.path.clone();
            old.as_mut_os_string().push(".old");
            match fs::rename(&self.path, old) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => *self = Self::open(&self.path)?,
            }
        }
        self.size += line.len() as u64;
        self.file.write_all(line.as_bytes())
    }
}

/// Holds the file of `--console-log`, if there is one.
pub struct Console(Option<Arc<Mutex<LogFile>>>);

#[derive(Default)]
struct ConsoleTail {
    panic: Option<String>,
    last_lines: VecDeque<String>,
}

/// One VM's output, as it is being read.
pub struct VmOutput {
    console: oneshot::Receiver<ConsoleTail>,
    messages: oneshot::Receiver<()>,
}

impl Console {
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            LogFile::open(path).with_context(|| format!("--console-log {}", path.display()))
        };
        let file = path.map(open).transpose()?;
        Ok(Self(file.map(Mutex::new).map(Arc::new)))
    }

    /// Reads the VM's console and QEMU's own messages, each to its end.
    pub fn follow(
        &self,
        console: impl Read + Send + 'static,
        messages: impl Read + Send + 'static,
    ) -> io::Result<VmOutput> {
        let (console_over, console_end) = oneshot::channel();
        let (messages_over, messages_end) = oneshot::channel();
        let file = self.0.clone();
        sys::spawn("console", move || {
            let _ = console_over.send(copy(console, file.as_deref()));
        })?;
        sys::spawn("qemu-messages", move || {
            lines(messages).for_each(|line| log::warn!("{line}"));
            let _ = messages_over.send(());
        })?;
        Ok(VmOutput {
            console: console_end,
            messages: messages_end,
        })
    }
}

fn copy(console: impl Read, mut file: Option<&Mutex<LogFile>>) -> ConsoleTail {
    let mut tail = ConsoleTail::default();
    for line in lines(console) {
        if let Some(Err(error)) = file.map(|file| file.locked().write(&line)) {
            log::warn!("--console-log: cannot write: {error}");
            file = None;
        }
        if let Some(start) = line.find(PANIC_MARK) {
            tail.panic.get_or_insert_with(|| line[start..].into());
        }
        if let Some(text) = line.strip_prefix(DAEMON_PREFIX) {
            log::info!("in the driver VM: {text}");
        } else if file.is_none() {
            if tail.last_lines.len() == LAST_LINES {
                tail.last_lines.pop_front();
            }
            tail.last_lines.push_back(line);
        }
    }
    tail
}

impl VmOutput {
    /// Call this once the VM has ended. Logs its last lines, and returns its kernel's panic
    /// message, if there was one.
    pub async fn panic_message(self) -> Option<String> {
        let _ = self.messages.await;
        let tail = self.console.await.ok()?;
        // These lines bypass the log's rate limit. The back-off between restarts bounds them.
        for line in tail.last_lines {
            logging::line(format_args!("console: {line}"));
        }
        tail.panic
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_do_not_reach_a_terminal() {
        let text = b"one\r\n\r\n\x1b]0;two\x07\xc2\x9b\n\tthree";
        let lines: Vec<_> = lines(&text[..]).collect();
        assert_eq!(lines, ["one", "?]0;two???", " three"]);
    }

    #[test]
    fn an_endless_line_is_bounded_in_memory() {
        let tail = copy(io::repeat(b'x').take(1 << 20), None);
        let lengths: Vec<_> = tail.last_lines.iter().map(String::len).collect();
        assert_eq!(lengths, [512; LAST_LINES]);
    }

    #[test]
    fn a_flood_leaves_its_end_in_two_bounded_files() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let file = Mutex::new(LogFile::open(&path).unwrap());
        let flood = io::repeat(b'x').take(3 * MAX_FILE);
        let tail = copy(flood.chain(&b"[1.0] Kernel panic: end\n"[..]), Some(&file));

        assert_eq!(tail.panic.unwrap(), "Kernel panic: end");
        assert!(fs::read_to_string(path).unwrap().ends_with("panic: end\n"));
        let files = fs::read_dir(directory.path()).unwrap();
        let sizes: Vec<_> = files
            .map(|f| f.unwrap().metadata().unwrap().len())
            .collect();
        assert_eq!(sizes.len(), 2);
        assert!(sizes.iter().all(|size| *size <= MAX_FILE), "{sizes:?}");
    }
}
