// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Devices that come and go, in host placement.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use devfile_testkit::{Answer, Daemon, Guest, READ_WRITE};
use nix::sys::signal::{Signal, kill};
use tempfile::TempDir;

use crate::support::{Pty, Served, assert_errno, assert_pending, eventually, open};

pub fn ids(guest: &mut Guest) -> Vec<u32> {
    let nodes = guest.nodes().unwrap().1;
    nodes.iter().map(|node| node.id).collect()
}

/// Waits for these node ids as the guest driver does, and so fails if a change does not complete
/// `WATCH`.
#[track_caller]
pub fn await_ids(guest: &mut Guest, expected: &[u32]) {
    loop {
        let (generation, nodes) = guest.nodes().unwrap();
        let ids = Vec::from_iter(nodes.iter().map(|node| node.id));
        if ids == expected {
            return;
        }
        let watch = guest.start_watch(generation).unwrap();
        let result = guest.finish(watch).ok().map(|answer| answer.result);
        assert_eq!(result, Some(0), "the nodes are {ids:?}, not {expected:?}");
    }
}

/// Counts the daemon's descriptors, inotify watches and threads. The pool's threads are left out,
/// as their number follows the load.
pub fn resources(daemon: &Daemon) -> [usize; 3] {
    let entries = |name: &str| {
        let directories = daemon.processes().into_iter();
        let entries = directories.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/{name}")));
        Vec::from_iter(entries.flatten().flatten().map(|entry| entry.path()))
    };
    let descriptors = entries("fdinfo");
    let infos = descriptors.iter().flat_map(fs::read_to_string);
    let watches = infos.map(|info| info.matches("inotify wd:").count()).sum();
    let threads = entries("task").into_iter();
    let names = threads.flat_map(|thread| fs::read_to_string(thread.join("comm")));
    let threads = names.filter(|name| name != "pool\n").count();
    [descriptors.len(), watches, threads]
}

/// A symlink like those of udev in /dev/serial/by-id, whose directories are removed with it.
pub struct ById {
    root: TempDir,
    pub link: PathBuf,
}

impl ById {
    pub fn new() -> Self {
        let root = TempDir::new().unwrap();
        // The daemon watches the deepest directory that exists, and its parent. This extra level
        // keeps it from watching the system's temporary directory, where other tests cause events.
        fs::create_dir(root.path().join("dev")).unwrap();
        let link = root.path().join("dev/serial/by-id/port");
        Self { root, link }
    }

    fn point_at(&self, pty: &Pty) {
        fs::create_dir_all(self.link.parent().unwrap()).unwrap();
        let new = self.link.with_extension("new");
        symlink(&pty.path, &new).unwrap();
        fs::rename(new, &self.link).unwrap();
    }

    pub fn plug(&self) -> Pty {
        let pty = Pty::new();
        self.point_at(&pty);
        pty
    }

    pub fn unplug(&self, pty: Pty) {
        drop(pty);
        fs::remove_dir_all(self.root.path().join("dev/serial")).unwrap();
    }

    fn serve(&self) -> (Served, Guest) {
        let served = Served::start(["--hotplug", "--device", self.link.to_str().unwrap()]);
        let guest = served.guest();
        (served, guest)
    }
}

#[track_caller]
fn assert_leads_to(guest: &mut Guest, id: u32, pty: &Pty) {
    let file = guest.open(id, READ_WRITE).unwrap();
    assert_eq!(guest.write(file, b"hello").unwrap(), 5);
    assert_eq!(pty.receive(5), b"hello");
    assert_eq!(guest.release(file).unwrap(), 0);
}

#[track_caller]
fn assert_cannot_open(guest: &mut Guest, node: u32) {
    let answer = guest.open_as(999, node, READ_WRITE);
    assert_eq!(answer.unwrap(), Answer::error(libc::ENODEV));
}

/// Closes `pty`, and opens new ones until its number is reused and the daemon has refused that pty.
fn reuse_pty_number(served: &Served, pty: Pty) -> Vec<Pty> {
    let path = pty.path.clone();
    drop(pty);
    let mut other_ptys = Vec::new();
    eventually("a stranger to be refused", || {
        // The kernel hands out the lowest free number, to this process or to another.
        while !Path::new(&path).exists() {
            other_ptys.push(Pty::new());
        }
        served.daemon.log().contains("may be another device")
    });
    other_ptys
}

fn kill_worker(served: &Served, guest: Guest) -> Guest {
    kill(served.daemon.processes()[1], Signal::SIGKILL).unwrap();
    served.expect_log("the worker has failed");
    drop(guest);
    served.guest()
}

#[test]
fn absent_device_is_offered_once_its_directories_and_link_appear() {
    let by_id = ById::new();
    let (served, mut guest) = by_id.serve();
    assert_eq!(ids(&mut guest), [0u32; 0]);
    served.expect_log("waiting for this device");
    let pty = by_id.plug();
    await_ids(&mut guest, &[0]);
    assert_leads_to(&mut guest, 0, &pty);
}

#[test]
fn waiting_for_devices_takes_no_cpu_and_wakes_no_guest() {
    let link = ById::new();
    let link = link.link.to_str().unwrap();
    let served = Served::start(["--hotplug", "--device", link, "--device", "usb:0000:0000"]);
    let mut guest = served.guest();
    let generation = guest.nodes().unwrap().0;
    let watch = guest.start_watch(generation).unwrap();
    served.expect_idle();
    assert_pending(&mut guest, watch);
}

#[test]
fn usb_device_may_be_absent_without_the_option() {
    let served = Served::start(["--device", "usb:0000:0000:x", "--device", "/dev/zero"]);
    assert_eq!(ids(&mut served.guest()), [0]);
    served.expect_log("usb:0000:0000:x: waiting");
}

#[test]
fn files_of_an_unplugged_device_fail_as_its_driver_says() {
    let pty = Pty::new();
    let (_served, mut guest, file) = open(&pty.path);
    drop(pty);
    await_ids(&mut guest, &[]);
    assert_eq!(guest.read(file, 1).unwrap(), Answer::bytes(b""));
    assert_errno(guest.write(file, b"x"), libc::EIO);
    assert_cannot_open(&mut guest, 0);
    assert_eq!(guest.release(file).unwrap(), 0);
}

#[test]
fn link_that_is_made_anew_leads_to_its_new_device() {
    let by_id = ById::new();
    let _first = by_id.plug();
    let (_served, mut guest) = by_id.serve();
    assert_eq!(ids(&mut guest), [0]);
    let second = by_id.plug();
    await_ids(&mut guest, &[1]);
    assert_leads_to(&mut guest, 1, &second);
    assert_cannot_open(&mut guest, 0);
}

#[test]
fn device_goes_and_comes_with_a_directory_on_its_path() {
    let by_id = ById::new();
    let _pty = by_id.plug();
    let (_served, mut guest) = by_id.serve();
    let [here, away] = ["dev/serial", "away"].map(|name| by_id.root.path().join(name));
    fs::rename(&here, &away).unwrap();
    await_ids(&mut guest, &[]);
    fs::rename(&away, &here).unwrap();
    await_ids(&mut guest, &[1]);
}

#[test]
fn stranger_at_a_bare_path_is_not_offered_even_by_the_next_worker() {
    let pty = Pty::new();
    let served = Served::start(["--device", &pty.path]);
    let mut guest = served.guest();
    assert_eq!(ids(&mut guest), [0]);
    let _other_ptys = reuse_pty_number(&served, pty);
    await_ids(&mut guest, &[]);
    assert_cannot_open(&mut guest, 0);
    assert_eq!(ids(&mut kill_worker(&served, guest)), [0u32; 0]);
}

#[test]
fn stranger_behind_a_stale_link_is_not_offered_but_the_replugged_device_is() {
    let by_id = ById::new();
    let pty = by_id.plug();
    let (served, mut guest) = by_id.serve();
    let _other_ptys = reuse_pty_number(&served, pty);
    await_ids(&mut guest, &[]);
    let pty = by_id.plug();
    await_ids(&mut guest, &[1]);
    assert_leads_to(&mut guest, 1, &pty);
}

#[test]
fn device_with_new_permissions_is_no_stranger_to_the_next_worker() {
    let (pty, witness) = (Pty::new(), ById::new());
    let link = witness.link.to_str().unwrap();
    let served = Served::start(["--hotplug", "--device", &pty.path, "--device", link]);
    let mut guest = served.guest();
    fs::set_permissions(&pty.path, Permissions::from_mode(0o600)).unwrap();
    let _later = witness.plug();
    await_ids(&mut guest, &[0, 1]);
    assert_leads_to(&mut kill_worker(&served, guest), 0, &pty);
}

#[test]
fn node_is_offered_once_it_is_accessible() {
    let pty = Pty::new();
    fs::set_permissions(&pty.path, Permissions::from_mode(0o000)).unwrap();
    let served = Served::start(["--hotplug", "--device", &pty.path]);
    let mut guest = served.guest();
    assert_eq!(ids(&mut guest), [0u32; 0]);
    served.expect_log("permission denied");

    fs::set_permissions(&pty.path, Permissions::from_mode(0o600)).unwrap();
    await_ids(&mut guest, &[0]);
    assert_leads_to(&mut guest, 0, &pty);
}

#[test]
fn loop_of_links_is_reported_and_can_be_mended() {
    let by_id = ById::new();
    let (served, mut guest) = by_id.serve();
    fs::create_dir_all(by_id.link.parent().unwrap()).unwrap();
    symlink("../by-id/port", &by_id.link).unwrap();
    served.expect_log("symbolic links");
    let _pty = by_id.plug();
    await_ids(&mut guest, &[0]);
}

#[test]
fn twenty_replugs_get_new_ids_and_leak_nothing() {
    let by_id = ById::new();
    let (served, mut guest) = by_id.serve();
    let mut replug = |id| {
        let pty = by_id.plug();
        await_ids(&mut guest, &[id]);
        assert_leads_to(&mut guest, id, &pty);
        by_id.unplug(pty);
        await_ids(&mut guest, &[]);
    };
    replug(0);
    served.expect_idle();
    let before = resources(&served.daemon);
    (1..=20).for_each(replug);
    served.expect_idle();
    assert_eq!(resources(&served.daemon), before);
}

#[test]
fn resets_leave_no_thread_watching() {
    let served = Served::start(["--device", "/dev/zero"]);
    let mut guest = served.guest();
    served.expect_idle();
    let before = resources(&served.daemon);
    (0..5).for_each(|_| guest.reset().unwrap());
    eventually("the old threads to end", || {
        resources(&served.daemon) == before
    });
}
