// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Configuration files, which `--config` names.

use std::fs;

use devfile_protocol::{NOTIFY_INTERRUPT, NOTIFY_POLL, text};
use devfile_testkit::{Daemon, Guest};
use tempfile::TempDir;

use crate::support::command;

const CLEAN: &str = r#"# Two nodes
socket-path = "s"
device = [
    "/dev/null",
    "/dev/zero",
]
notify = "poll"
hotplug = false
heartbeat-timeout = 2.5
"#;

fn start(file: &[u8], flags: &[&str]) -> (Daemon, TempDir) {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("d.toml"), file).unwrap();
    let mut command = command();
    command.current_dir(&directory).args(flags);
    let daemon = Daemon::spawn(command.args(["--config", "d.toml"])).unwrap();
    (daemon, directory)
}

/// The nodes and the notification mode that a guest gets at `socket`.
fn served(file: &[u8], flags: &[&str], socket: &str) -> (String, u32) {
    let (mut daemon, directory) = start(file, flags);
    let socket = directory.path().join(socket);
    daemon.wait_for_socket(&socket).unwrap();
    let mut guest = Guest::connect(&socket).unwrap();
    let nodes = guest.nodes().unwrap().1;
    let names = Vec::from_iter(nodes.iter().map(|node| text(&node.name).unwrap()));
    (names.join(" "), guest.limits.notify)
}

fn refusal(file: &[u8], flags: &[&str]) -> String {
    let (mut daemon, _directory) = start(file, flags);
    assert_eq!(daemon.wait_for_exit().unwrap().code(), Some(1));
    let log = daemon.log();
    assert_eq!(log.lines().count(), 1, "{log}");
    log.trim_end().replace("vhost-devfile: ", "")
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let variants = [
        CLEAN.into(),
        CLEAN.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{CLEAN}").into_bytes(),
        CLEAN.replace(' ', "\t").into_bytes(),
        CLEAN.replace('\n', " \t \n").into_bytes(),
        CLEAN.trim_end().into(),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
    ];
    for file in variants {
        assert_eq!(served(&file, &[], "s"), ("null zero".into(), NOTIFY_POLL));
    }
}

#[test]
fn flags_replace_what_the_file_says() {
    let flags = [
        "--notify=interrupt",
        "--device=/dev/urandom",
        "--socket-path=t",
    ];
    assert_eq!(
        served(CLEAN.as_bytes(), &flags, "t"),
        ("urandom".into(), NOTIFY_INTERRUPT)
    );
}

#[test]
fn a_flag_replaces_its_alternative() {
    let file = b"fd = 999\ndevice = '/dev/zero'\nnotify = 'poll'";
    assert_eq!(
        served(file, &["--socket-path=s"], "s"),
        ("zero".into(), NOTIFY_POLL)
    );
}

#[test]
fn a_switch_is_turned_on_by_true() {
    let file = b"socket-path = 's'\ndevice = 'absent'\nhotplug = true\nnotify = 'poll'";
    assert_eq!(served(file, &[], "s"), (String::new(), NOTIFY_POLL));
}

#[test]
fn a_fault_gets_its_line_and_a_way_out() {
    let faults = [
        (
            "devcie = 'x'",
            "unknown key `devcie`: did you mean `device`?",
        ),
        ("log_level = 'off'", "did you mean `log-level`?"),
        (
            "xyzzy = 1",
            "unknown key `xyzzy`: choose from socket-path, socket-group,",
        ),
        ("config = 'd.toml'", "unknown key `config`"),
        ("[daemon]", "`daemon` is a section"),
        ("notify = 'pol'", "for `notify`: did you mean `poll`?"),
        (
            "log-level = 'x'",
            "choose from off, error, warn, info, debug",
        ),
        (
            "notify = ['poll']",
            "takes no array here: write notify = \"MODE\"",
        ),
        ("hotplug = 'yes'", "write true or false"),
        (
            "heartbeat-timeout = -1",
            "expected a positive number of seconds",
        ),
        ("link = ''", "give it a value"),
        ("notify = poll", "write each setting as key = \"value\""),
        ("device = '/dev/null'", "several values as a list"),
        ("notify = “poll”", "typographic space or quote"),
        ("deny-ioctl = 'TCGETS,TCGOTS'", "no spec has such an ioctl"),
        ("fd = 3", "`socket-path` cannot be used with `fd`"),
        ("allow-class = 'camera'", "no spec has this name"),
        (
            "spec = ['/dev/zero=absent']",
            "neither a file nor a built-in spec",
        ),
        ("spec = ['/dev/null=stream']", "no --device has this path"),
    ];
    for (line, way_out) in faults {
        let file = format!("\u{feff}socket-path = 's'\r\ndevice = '/dev/zero'\r\n{line}\r\n");
        let message = refusal(file.as_bytes(), &[]);
        assert!(message.starts_with("d.toml:3: "), "{line}: {message}");
        assert!(message.contains(way_out), "{line}: {message}");
    }
}

#[test]
fn a_fault_in_a_list_gets_the_line_of_its_item() {
    let file = CLEAN.replace("/dev/zero", "absent");
    let message = refusal(file.as_bytes(), &[]);
    assert!(message.starts_with("d.toml:5: absent: no such device node"));
}

#[test]
fn an_endless_list_is_refused_as_a_whole() {
    let items = format!("device = [{}]", "'/dev/zero',".repeat(50_000));
    let commas = format!("deny-ioctl = '{}'", ["TCGETS"; 50_000].join(","));
    for (file, key) in [(items, "device"), (commas, "deny-ioctl")] {
        let expected = format!("d.toml:1: `{key}` has 50000 entries: give at most 1024");
        assert_eq!(refusal(file.as_bytes(), &[]), expected);
    }
}

#[test]
fn a_fifo_is_refused_as_a_spec_and_as_the_file() {
    let directory = TempDir::new().unwrap();
    let fifo = directory.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for flag in ["--spec", "--config"] {
        let mut command = command();
        command.current_dir(&directory);
        command.args(["--socket-path=s", "--device=/dev/zero", flag, "fifo"]);
        let mut daemon = Daemon::spawn(&mut command).unwrap();
        assert_eq!(daemon.wait_for_exit().unwrap().code(), Some(1));
        assert!(daemon.log().contains("fifo: a FIFO, not a regular file"));
    }
}

#[test]
fn a_fault_in_a_flag_is_not_laid_to_the_file() {
    let message = refusal(CLEAN.as_bytes(), &["--device=absent"]);
    assert!(message.starts_with("absent: no such device node"));
}

#[test]
fn other_encodings_are_refused_rather_than_misread() {
    let utf16 = Vec::from_iter(CLEAN.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(
        refusal(&utf16, &[]),
        "d.toml: not UTF-8 text: save it as UTF-8"
    );
    let message = refusal(b"socket-path = 'caf\xe9'", &[]);
    assert!(message.starts_with("d.toml:1: ") && message.ends_with("as UTF-8"));
}

#[test]
fn an_empty_file_is_told_what_it_lacks() {
    assert_eq!(
        refusal(b"", &["--device=/dev/zero"]),
        "d.toml: incomplete: add `socket-path` or `fd` or `link`"
    );
}
