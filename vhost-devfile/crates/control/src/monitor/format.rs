// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Formats a call in the style of strace.

use std::sync::Mutex;

use devfile_base::sys::Locked;
use devfile_protocol as wire;
use devfile_table::format::ENTRY_VALUE;

use super::call_bytes::{CallBytes, Excerpt};
use super::names;
use super::names::operation_name;
use super::open_objects::OpenObjects;

const OPEN_FLAGS: &[(u64, &str)] = &[
    (wire::OPEN_APPEND as u64, "O_APPEND"),
    (wire::OPEN_EXCL as u64, "O_EXCL"),
    (wire::OPEN_SYNC as u64, "O_SYNC"),
];

const POLL_EVENTS: &[(u64, &str)] = &[
    (0x1, "POLLIN"),
    (0x2, "POLLPRI"),
    (0x4, "POLLOUT"),
    (0x8, "POLLERR"),
    (0x10, "POLLHUP"),
    (0x20, "POLLNVAL"),
    (0x40, "POLLRDNORM"),
    (0x80, "POLLRDBAND"),
    (0x100, "POLLWRNORM"),
    (0x200, "POLLWRBAND"),
    (0x400, "POLLMSG"),
    (0x2000, "POLLRDHUP"),
];

const PROTECTIONS: &[(u64, &str)] = &[
    (wire::MAP_READ as u64, "PROT_READ"),
    (wire::MAP_WRITE as u64, "PROT_WRITE"),
];

const WHENCE: [&str; 5] = ["SEEK_SET", "SEEK_CUR", "SEEK_END", "SEEK_DATA", "SEEK_HOLE"];

/// Printed in place of a payload that is not shown.
const HIDDEN: &str = "...";

fn flags(value: u64, names: &[(u64, &str)]) -> String {
    let set = names.iter().filter(|(bit, _)| value & bit != 0);
    let mut words: Vec<_> = set.map(|(_, name)| name.to_string()).collect();
    match names.iter().fold(value, |rest, (bit, _)| rest & !bit) {
        0 if words.is_empty() => words.push("0".into()),
        0 => {}
        rest => words.push(format!("{rest:#x}")),
    }
    words.join("|")
}

fn quoted(excerpt: &Excerpt) -> String {
    let more = if excerpt.is_cut { "..." } else { "" };
    format!("\"{}\"{more}", excerpt.bytes.escape_ascii())
}

fn place(window: u32, offset: u64) -> String {
    let window = if window == wire::WINDOW_RW {
        "rw"
    } else {
        "ro"
    };
    format!("{window}:{offset:#x}")
}

fn failure(errno: u64) -> String {
    match names::errno(errno) {
        Some(errno) => format!("-1 {errno:?} ({})", errno.desc()),
        None if errno == u64::from(wire::ERESTART.unsigned_abs()) => "? ERESTARTSYS".into(),
        None => format!("-1 (errno {errno})"),
    }
}

/// Formats a call with up to `payload` bytes of its data, and with its result if it has ended.
pub(crate) fn call(
    open_objects: &Mutex<OpenObjects>,
    header: &wire::Request,
    bytes: &mut dyn CallBytes,
    payload: usize,
    result: Option<i64>,
) -> String {
    let mut call = Call {
        open_objects,
        header,
        bytes,
        payload,
        result,
    };
    let arguments = call.arguments().unwrap_or_else(|| "<malformed>".into());
    let text = format!("{}({arguments})", operation_name(header.op));
    match result.map(|result| (result < 0, result.unsigned_abs())) {
        None => text,
        Some((true, errno)) => format!("{text} = {}", failure(errno)),
        Some((false, value)) => {
            let value = call.success(value).unwrap_or_else(|| value.to_string());
            format!("{text} = {value}")
        }
    }
}

struct Call<'a> {
    open_objects: &'a Mutex<OpenObjects>,
    header: &'a wire::Request,
    bytes: &'a mut dyn CallBytes,
    payload: usize,
    result: Option<i64>,
}

impl Call<'_> {
    fn file(&self) -> String {
        let handle = self.header.handle;
        match self.open_objects.locked().file_name(handle) {
            Some(name) => format!("{handle}<{name}>"),
            None => handle.to_string(),
        }
    }

    fn node(&self, id: u32) -> String {
        match self.open_objects.locked().node_name(id) {
            Some(name) => format!("\"{name}\""),
            None => format!("node={id}"),
        }
    }

    fn arguments(&mut self) -> Option<String> {
        let rest = match self.header.op {
            wire::OP_OPEN => return self.open(),
            wire::OP_SETTING_READ | wire::OP_SETTING_WRITE => return self.setting(),
            wire::OP_RELEASE | wire::OP_FSYNC => return Some(self.file()),
            wire::OP_MUNMAP | wire::OP_REFILL => {
                let munmap: wire::Munmap = self.bytes.body()?;
                return Some(place(munmap.window, munmap.window_offset));
            }
            wire::OP_CANCEL | wire::OP_CLOCK => return Some(String::new()),
            wire::OP_READ | wire::OP_WRITE => self.transfer()?,
            wire::OP_IOCTL | wire::OP_COMMAND => self.ioctl()?,
            wire::OP_MMAP => self.mmap()?,
            wire::OP_POLL => flags(self.bytes.body::<wire::Poll>()?.events.into(), POLL_EVENTS),
            wire::OP_FASYNC => self.bytes.body::<wire::Fasync>()?.on.to_string(),
            wire::OP_FLOCK => {
                let flock: wire::Flock = self.bytes.body()?;
                let kind = ["LOCK_UN", "LOCK_SH", "LOCK_EX"].get(flock.kind as usize)?;
                let waits = flock.wait != 0 || flock.kind == wire::FLOCK_UNLOCK;
                format!("{kind}{}", if waits { "" } else { "|LOCK_NB" })
            }
            wire::OP_LLSEEK => {
                let seek: wire::Llseek = self.bytes.body()?;
                format!("{}, {}", seek.offset, WHENCE.get(seek.whence as usize)?)
            }
            wire::OP_KEEP => {
                let keep: wire::Keep = self.bytes.body()?;
                format!("region={}, {}", keep.region, keep.len)
            }
            wire::OP_UNKEEP => format!("region={}", self.bytes.body::<wire::Region>()?.region),
            wire::OP_STORE | wire::OP_FETCH => {
                let part: wire::Region = self.bytes.body()?;
                format!(
                    "region={}, {}, offset={}",
                    part.region, part.len, part.offset
                )
            }
            wire::OP_SPOOL_WRITE | wire::OP_SPOOL_READ => {
                let piece: wire::Spool = self.bytes.body()?;
                format!("id={}, {}, offset={}", piece.id, piece.len, piece.offset)
            }
            wire::OP_SPOOL_DROP => format!("id={}", self.bytes.body::<wire::Spool>()?.id),
            wire::OP_SHADOW | wire::OP_SHADOW_READ | wire::OP_SHADOW_WRITE => {
                let range: wire::Shadow = self.bytes.body()?;
                format!("id={}, {}, offset={}", range.id, range.len, range.offset)
            }
            wire::OP_UNSHADOW => format!("id={}", self.bytes.body::<wire::Shadow>()?.id),
            op => return Some(format!("op={op}")),
        };
        Some(format!("{}, {rest}", self.file()))
    }

    /// Formats a successful result that is more than a plain number. `None` for any other.
    fn success(&mut self, value: u64) -> Option<String> {
        match self.header.op {
            wire::OP_OPEN => Some(self.header.handle.to_string()),
            wire::OP_POLL => Some(flags(value, POLL_EVENTS)),
            wire::OP_MMAP => {
                let mmap: wire::Mmap = self.bytes.body()?;
                Some(place(mmap.window, mmap.window_offset))
            }
            wire::OP_IOCTL | wire::OP_COMMAND => {
                let (ioctl, mut text) = (self.bytes.body()?, value.to_string());
                let add = |handle| text += &format!(" (made {handle})");
                self.bytes.for_each_made(&ioctl, add);
                Some(text)
            }
            _ => None,
        }
    }

    fn open(&mut self) -> Option<String> {
        let open: wire::Open = self.bytes.body()?;
        let access = wire::OPEN_READ | wire::OPEN_WRITE;
        let mut words = vec![match open.flags & access {
            0 => "O_ACCMODE",
            wire::OPEN_READ => "O_RDONLY",
            wire::OPEN_WRITE => "O_WRONLY",
            _ => "O_RDWR",
        }];
        if self.header.flags & wire::REQ_NONBLOCK != 0 {
            words.push("O_NONBLOCK");
        }
        let others = flags((open.flags & !access).into(), OPEN_FLAGS);
        words.extend(Some(others.as_str()).filter(|others| *others != "0"));
        Some(format!("{}, {}", self.node(open.node), words.join("|")))
    }

    fn setting(&mut self) -> Option<String> {
        let setting: wire::Setting = self.bytes.body()?;
        let (node, path) = (self.node(setting.node), wire::text(&setting.path)?);
        Some(format!("{node}, {path:?}, {}", setting.len))
    }

    fn transfer(&mut self) -> Option<String> {
        let transfer: wire::Transfer = self.bytes.body()?;
        let data = match (self.header.op, self.result.map(usize::try_from)) {
            _ if self.payload == 0 => None,
            (wire::OP_WRITE, _) => self.bytes.data_written(&transfer, self.payload),
            (_, Some(Ok(len))) => self.bytes.data_read(len, self.payload),
            _ => None,
        };
        let data = data.as_ref().map_or(HIDDEN.into(), quoted);
        let mut text = format!("{data}, {}", transfer.len);
        if transfer.nr_segments > 0 {
            text += &format!(", segments={}", transfer.nr_segments);
        }
        if transfer.offset != 0 {
            text += &format!(", offset={}", transfer.offset);
        }
        Some(text)
    }

    fn ioctl(&mut self) -> Option<String> {
        let ioctl: wire::Ioctl = self.bytes.body()?;
        let (name, takes_value) = {
            let open_objects = self.open_objects.locked();
            let name = open_objects.ioctl(self.header, ioctl.cmd);
            let by_value = name
                .known
                .is_some_and(|known| known.0.flags & ENTRY_VALUE != 0);
            (name.to_string(), by_value)
        };
        if ioctl.nr_buffers == 0 {
            let value = takes_value.then(|| format!(", {:#x}", ioctl.arg));
            return Some(name + &value.unwrap_or_default());
        }
        let mut words = vec![name];
        if self.payload > 0 {
            let input = self.bytes.ioctl_input(&ioctl, self.payload);
            let output = self.bytes.ioctl_output(&ioctl, self.payload);
            for (label, data) in [("in", input), ("out", output)] {
                let data = data.filter(|data| !data.bytes.is_empty());
                words.extend(data.map(|data| format!("{label}={}", quoted(&data))));
            }
        }
        if words.len() == 1 {
            words.push(HIDDEN.into());
        }
        Some(words.join(", "))
    }

    fn mmap(&mut self) -> Option<String> {
        let mmap: wire::Mmap = self.bytes.body()?;
        let access = mmap.flags & (wire::MAP_READ | wire::MAP_WRITE);
        let protection = flags(access.into(), PROTECTIONS);
        let sharing = match mmap.flags & wire::MAP_SHARED {
            0 => "MAP_PRIVATE",
            _ => "MAP_SHARED",
        };
        let wire::Mmap { len, offset, .. } = mmap;
        Some(format!("{len}, {protection}, {sharing}, {offset:#x}"))
    }
}
