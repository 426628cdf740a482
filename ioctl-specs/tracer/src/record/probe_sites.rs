// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds where in the running kernel to put probes.
//!
//! The functions that copy a caller's memory are built without ftrace, so distributions' kernels
//! refuse a kprobe in them. The four most used get the processor's four hardware breakpoints. For
//! the others, a kprobe goes on each instruction that calls them.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};

use super::abi::Convention::*;
use super::abi::{Convention, ProbeSite};
use super::kcore::Kcore;

const ENDBR_SIZE: usize = 4;
const CALL_SIZE: usize = 5;
const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
const NOP5: [u8; CALL_SIZE] = [0x0f, 0x1f, 0x44, 0x00, 0x00];
/// An upper bound on the size of a function. Sizes are taken from the next symbol, which after a
/// module's last function may be far away.
const MAX_FUNCTION_SIZE: u64 = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Breakpoint,
    Callers,
    Entry,
}

fn probe_for(name: &str) -> Option<(Method, ProbeSite)> {
    let site = |convention: Convention| ProbeSite {
        convention,
        width: 0,
    };
    for (stem, convention) in [("__get_user_", GetUser), ("__put_user_", PutUser)] {
        if let Some(rest) = name.strip_prefix(stem) {
            let width = rest.trim_start_matches("nocheck_").parse().ok()?;
            let method = if rest == "4" {
                Method::Breakpoint
            } else {
                Method::Callers
            };
            return Some((method, ProbeSite { convention, width }));
        }
    }
    Some(match name {
        "_copy_from_user" => (Method::Breakpoint, site(CopyFrom)),
        "_copy_to_user" => (Method::Breakpoint, site(CopyTo)),
        "check_zeroed_user" => (Method::Callers, site(Scan)),
        "strncpy_from_user" => (Method::Callers, site(StringCopy)),
        "strnlen_user" => (Method::Callers, site(StringScan)),
        "import_iovec" => (Method::Callers, site(Iovecs)),
        "_copy_from_iter" | "_copy_from_iter_nocache" => (Method::Callers, site(FromIter)),
        "_copy_to_iter" => (Method::Callers, site(ToIter)),
        "copy_page_from_iter" => (Method::Callers, site(PageFromIter)),
        "copy_page_to_iter" => (Method::Callers, site(PageToIter)),
        "pin_user_pages" | "pin_user_pages_fast" | "get_user_pages" | "get_user_pages_fast" => {
            (Method::Entry, site(Pin))
        }
        "pin_user_pages_unlocked" | "get_user_pages_unlocked" => (Method::Entry, site(PinUnlocked)),
        "fget" | "fget_raw" | "fdget" | "__fdget" | "fdget_raw" => (Method::Entry, site(Take)),
        "fd_install" => (Method::Entry, site(Make)),
        "__fput" => (Method::Entry, site(Close)),
        _ => return None,
    })
}

/// Removing a kprobe takes an RCU grace period, so skip the functions that no ioctl can reach.
fn is_unreachable_from_ioctl(name: &str) -> bool {
    let system_calls = [
        "__x64_sys_",
        "__ia32_",
        "__x32_",
        "__do_sys_",
        "__do_compat_sys_",
    ];
    system_calls.iter().any(|stem| name.starts_with(stem)) || name.contains("etsockopt")
}

#[derive(Default)]
pub struct ProbeSites {
    pub breakpoints: Vec<(u64, ProbeSite)>,
    pub entries: Vec<(u64, ProbeSite)>,
    pub calls: Vec<(u64, ProbeSite)>,
}

struct Symbol<'a> {
    address: u64,
    name: &'a str,
    is_code: bool,
}

fn parse_symbol(line: &str) -> Option<Symbol<'_>> {
    let (address, rest) = line.split_once(' ')?;
    let (kind, rest) = rest.split_once(' ')?;
    let (name, module) = rest.split_once('\t').unwrap_or((rest, ""));
    let is_generated = module == "[bpf]" || module.starts_with("[__builtin");
    Some(Symbol {
        address: u64::from_str_radix(address, 16).ok()?,
        is_code: matches!(kind, "t" | "T" | "W") && !is_generated && !name.starts_with("__pfx_"),
        name,
    })
}

pub fn find() -> Result<ProbeSites> {
    let text = fs::read_to_string("/proc/kallsyms").context("cannot read /proc/kallsyms")?;
    let mut symbols: Vec<_> = text.lines().filter_map(parse_symbol).collect();
    symbols.sort_by_key(|symbol| symbol.address);
    let address_of = |name| {
        symbols
            .iter()
            .find(|s| s.name == name)
            .map_or(0, |s| s.address)
    };
    let freed = address_of("_sinittext")..address_of("__init_end");
    ensure!(
        address_of("_stext") != 0,
        "/proc/kallsyms hides the kernel's addresses: run as root, with kernel.kptr_restrict below 2"
    );

    let (mut kcore, mut sites) = (Kcore::open()?, ProbeSites::default());
    let mut callees = BTreeMap::new();
    for symbol in symbols.iter().filter(|symbol| symbol.is_code) {
        match probe_for(symbol.name) {
            Some((Method::Breakpoint, site)) => sites.breakpoints.push((symbol.address, site)),
            Some((Method::Callers, site)) => _ = callees.insert(symbol.address, site),
            Some((Method::Entry, site)) => {
                let code = kcore.read(symbol.address, (ENDBR_SIZE + CALL_SIZE) as u64)?;
                let offset = ftrace_offset(code).with_context(|| {
                    format!("cannot probe {}: the kernel lacks ftrace", symbol.name)
                })?;
                sites.entries.push((symbol.address + offset as u64, site));
            }
            None => {}
        }
    }
    ensure!(
        sites.breakpoints.len() == 4,
        "this kernel lacks _copy_from_user or its kin: trace on a distribution's x86-64 kernel"
    );

    for (function, next) in symbols.iter().zip(&symbols[1..]) {
        if !function.is_code || freed.contains(&function.address) {
            continue;
        }
        let len = (next.address - function.address).min(MAX_FUNCTION_SIZE);
        let code = kcore.read(function.address, len)?;
        if ftrace_offset(code).is_none() && !function.name.contains(".cold") {
            continue;
        }
        let calls = calls(function.address, code);
        let calls = calls.filter_map(|(place, target)| Some((place, *callees.get(&target)?)));
        sites
            .calls
            .extend(calls.filter(|_| !is_unreachable_from_ioctl(function.name)));
    }
    Ok(sites)
}

/// The offset of a function's ftrace hook. The kernel refuses kprobes in a function that has none.
fn ftrace_offset(code: &[u8]) -> Option<usize> {
    [0, ENDBR_SIZE].into_iter().find(|&offset| {
        let hook = code.get(offset..offset + CALL_SIZE);
        hook.is_some_and(|hook| hook == NOP5 || hook[0] == CALL)
    })
}

/// The address and target of every byte sequence that looks like a direct call or jump. False
/// matches in the middle of another instruction are harmless, as the kernel refuses to probe them.
fn calls(address: u64, code: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let windows = code.windows(CALL_SIZE).zip(address..);
    windows.filter_map(|(bytes, place)| match *bytes {
        [CALL | JUMP, a, b, c, d] => {
            let distance = i64::from(i32::from_le_bytes([a, b, c, d])) + 5;
            Some((place, place.wrapping_add_signed(distance)))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_and_tail_calls_are_found() {
        let code = [0x90, CALL, 0xfa, 0xff, 0xff, 0xff, JUMP, 0x10, 0, 0, 0];
        let found: Vec<_> = calls(0x1000, &code).collect();
        assert_eq!(found, [(0x1001, 0x1000), (0x1006, 0x101b)]);
    }

    #[test]
    fn a_stubs_name_gives_its_width() {
        let width = |name| probe_for(name).map(|(_, site)| site.width);
        assert_eq!(width("__put_user_nocheck_8"), Some(8));
        assert_eq!(width("__get_user_2"), Some(2));
        assert_eq!(width("__put_user_ns"), None);
    }
}
