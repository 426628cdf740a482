// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds kernel warnings, oopses and similar reports ("complaints") in a console's output.

/// How the kernel begins a report of something that should never happen.
const COMPLAINTS: &[&str] = &[
    "------------[ cut here ]",
    "BUG:",
    "Call Trace:",
    "INFO: task ",
    "Kernel panic",
    "Oops",
    "UBSAN:",
    "WARNING:",
    "kernel BUG",
    "rcu: INFO:",
    "kmemleak: unreferenced object ",
    "watchdog: BUG:",
];

/// The first complaint, with the lines that follow it.
pub fn complaint(console: &str) -> Option<String> {
    let lines = console[before_complaint(console).len()..].lines();
    let lines: Vec<_> = lines.take(50).map(|line| format!("    {line}")).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

/// The text before the first complaint, or all of it.
pub fn before_complaint(console: &str) -> &str {
    let mut calm = 0;
    for line in console.split_inclusive('\n') {
        if is_complaint(line) && !is_late_vivid(&console[calm..]) {
            break;
        }
        calm += line.len();
    }
    &console[..calm]
}

/// Recognises a harmless stack dump from vivid. Its threads read `jiffies` twice, and ask for a
/// negative timeout if they are delayed in between. That also happens with nothing forwarded.
fn is_late_vivid(report: &str) -> bool {
    let mut frames = report.lines().take(8).filter(|line| !line.contains(" ? "));
    let is = |frame: Option<&str>, text| frame.is_some_and(|line| line.contains(text));
    is(frames.next(), "Call Trace:")
        && frames.any(|line| line.contains(" dump_stack_lvl+"))
        && is(frames.next(), " schedule_timeout+")
        && is(frames.next(), " vivid_thread_")
}

fn is_complaint(line: &str) -> bool {
    // The kernel's text follows a time stamp, which may come in the middle of a program's line.
    let mut texts = line.split("] ").skip(1);
    texts.any(|text| COMPLAINTS.iter().any(|start| text.starts_with(start)))
        || line.contains("[ cut here ]")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_report_is_found() {
        for report in [
            "[    9.1] WARNING: CPU: 0 PID: 1 at fs/open.c:1 f+0x1/0x2",
            "[    9.1] BUG: scheduling while atomic: cat/1/0x00000002",
            "[    9.1] Oops: general protection fault, probably for non-canonical address",
            "[    9.1] INFO: task cat:1 blocked for more than 120 seconds.",
            "[    9.1] kmemleak: unreferenced object 0xffff888003a1c000 (size 8):",
            "unfinished line[    9.1] kernel BUG at lib/list_debug.c:29!",
        ] {
            let found = complaint(&format!("[    1.0] fine\r\n{report}\r\n[    9.2] more\r\n"));
            assert_eq!(found, Some(format!("    {report}\n    [    9.2] more")));
        }
    }

    #[test]
    fn only_vivid_may_be_late() {
        let trace = |caller| {
            format!(
                "[ 1.0] Call Trace:\n[ 1.0]  <TASK>\n[ 1.0]  dump_stack_lvl+0x5d/0x80\n\
                 [ 1.0]  schedule_timeout+0x14d/0x160\n[ 1.0]  {caller}+0x2e0/0x4d0\n"
            )
        };
        assert_eq!(complaint(&trace("vivid_thread_vid_cap")), None);
        assert!(complaint(&(trace("vivid_thread_vid_cap") + &trace("devfile_wait"))).is_some());
    }

    #[test]
    fn ordinary_lines_are_no_complaint() {
        let console = "[    5.0] m: loading out-of-tree module taints kernel.\n\
                       [    6.0] traps: a.out[99] general protection fault ip:1 sp:2\n\
                       modprobe: WARNING: Module x not found\n";
        assert_eq!(complaint(console), None);
    }
}
