// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests of what `attach` and `detach` do to a domain's XML.

use clap::Parser;

use super::group::{self, DriverVm, Group};
use super::runtime::Runtime;
use super::selection::Selection;
use super::setting::Setting;
use super::{Emulator, Entry, Xml, command_line, disk, domain, metadata};
use crate::cmd::qemu::FrontEnd;

const PACKAGED: &str = "/usr/bin/qemu-system-devfile";

const OLD_DISK: FrontEnd = FrontEnd::BorrowedDisk {
    has_reconnect_ms: false,
};

/// What the first release wrote for `--unpatched-qemu`.
const GENERIC_DEVICE: &str = include_str!("../../../tests/daemon/released/unpatched-qemu.xml");

const PLAIN: &str = "\
<?xml version='1.0'?>
<!-- Before the domain. -->
<domain type=\"kvm\">
  <name>d</name>
  <uuid>0E1D2C3B4A5968778695A4B3C2D1E0F9</uuid>
  <os><type machine='pc-q35-9.2'>hvm</type></os>
  <devices>
    <emulator>/usr/bin/kvm</emulator>  <!-- Not <emulator>this</emulator>. -->
    <graphics type='vnc' passwd='a&amp;b'/>
  </devices>
</domain>
";

/// What the first release wrote. Users' domains have this form, so never change the sample: only
/// add later versions.
const VERSION_1: &str = r#"<?xml version='1.0'?>
<!-- Before the domain. -->
<domain type="kvm">
  <name>d</name>
  <uuid>0E1D2C3B4A5968778695A4B3C2D1E0F9</uuid>
  <os><type machine='pc-q35-9.2'>hvm</type></os>
  <devices>
    <emulator>/usr/bin/qemu-system-devfile</emulator>  <!-- Not <emulator>this</emulator>. -->
    <graphics type='vnc' passwd='a&amp;b'/>
  </devices>
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <metadata>
    <devfile:forward xmlns:devfile="urn:virtio-devfile:libvirt" version="1">
      <devfile:device path="/dev/a"/>
      <devfile:device path="/dev/b" spec="tty"/>
      <devfile:argument value="--notify=poll"/>
      <devfile:changed setting="emulator" from="/usr/bin/kvm" to="/usr/bin/qemu-system-devfile"/>
      <devfile:changed setting="memory-source" to="memfd"/>
      <devfile:changed setting="memory-access" to="shared"/>
    </devfile:forward>
  </metadata>
  <qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
    <qemu:arg value='-chardev'/>
    <qemu:arg value='socket,id=virtio-devfile-socket,path=/run/virtio-devfile/0e1d2c3b-4a59-6877-8695-a4b3c2d1e0f9.sock,reconnect-ms=500'/>
    <qemu:arg value='-device'/>
    <qemu:arg value='virtio-devfile-pci,id=virtio-devfile,chardev=virtio-devfile-socket,bus=pcie.0,addr=0x1f.7'/>
  </qemu:commandline>
</domain>
"#;

/// Content of the user's, each in a place that `attach` edits.
const EXTRAS: [&str; 7] = [
    "",
    "<metadata><a:b xmlns:a='urn:other'>c</a:b></metadata>",
    "<metadata>\n\t<!-- Only a comment. -->\n</metadata>",
    "<memoryBacking><source type=\"anonymous\"/><access mode='private' /></memoryBacking>",
    "<memoryBacking><source type='file'/><access mode='shared'/></memoryBacking>",
    "<memoryBacking><hugepages/></memoryBacking>",
    "<q:commandline xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'>\
     <q:arg value='-device'/><q:arg value='edu,id=virtio-devfile2'/></q:commandline>",
];

fn with(extra: &str) -> String {
    PLAIN.replace("  <devices>", &format!("  {extra}\n  <devices>"))
}

fn device(path: &str) -> Entry {
    let (path, spec, record) = (path.into(), None, None);
    Entry::Device { path, spec, record }
}

/// Of these emulators, only Debian's lacks our device.
fn try_attach(text: &str, added: &[Entry], emulator: Emulator) -> anyhow::Result<String> {
    let mut xml = Xml::new(text.into())?;
    domain::attach(&mut xml, added, &emulator)?;
    let front_end = match Setting::Emulator.get(&xml)?.as_deref() {
        Some(PACKAGED | "/opt/qemu") => FrontEnd::Own,
        _ => OLD_DISK,
    };
    domain::connect(&mut xml, front_end, &Runtime::system())?;
    Ok(xml.text().into())
}

fn attach(text: &str, path: &str) -> String {
    try_attach(text, &[device(path)], Emulator::Same).unwrap()
}

fn group_of(name: &str, paths: &[&str]) -> Entry {
    Entry::Group(Group {
        name: name.into(),
        entries: paths.iter().map(|path| device(path)).collect(),
        ..Group::default()
    })
}

fn join(text: &str, name: &str, paths: &[&str]) -> String {
    try_attach(text, &[group_of(name, paths)], Emulator::Same).unwrap()
}

fn detach(text: &str, removed: &[Entry]) -> String {
    let mut xml = Xml::new(text.into()).unwrap();
    domain::detach(&mut xml, removed).unwrap();
    xml.text().into()
}

fn daemon_args(text: &str) -> String {
    let entries = metadata::read(&Xml::new(text.into()).unwrap()).unwrap();
    metadata::daemon_args(&entries).join(" ")
}

#[track_caller]
fn assert_refused(text: &str, reason: &str) {
    let error = try_attach(text, &[device("/dev/a")], Emulator::Same).unwrap_err();
    assert!(format!("{error:#}").contains(reason), "{error:#}");
}

#[test]
fn attach_writes_version_1() {
    let (path, spec, record) = ("/dev/b".into(), Some("tty".into()), None);
    let added = [
        device("/dev/a"),
        Entry::Device { path, spec, record },
        Entry::Argument("--notify=poll".into()),
    ];
    let emulator = Emulator::Other(PACKAGED.into());
    assert_eq!(try_attach(PLAIN, &added, emulator).unwrap(), VERSION_1);
}

#[test]
fn version_1_still_starts_and_detaches() {
    assert_eq!(
        daemon_args(VERSION_1),
        "--hotplug --device=/dev/a --device=/dev/b --spec=/dev/b=tty --notify=poll"
    );
    assert_eq!(detach(VERSION_1, &[]), PLAIN);
}

#[test]
fn a_record_makes_it_version_2_and_reaches_the_daemon() {
    let (path, spec, record) = ("/dev/b".into(), None, Some("tty <&> at=x".into()));
    let added = [Entry::Device { path, spec, record }];
    let recorded = try_attach(VERSION_1, &added, Emulator::Same).unwrap();
    assert!(recorded.contains("libvirt\" version=\"2\""), "{recorded}");
    assert_eq!(
        daemon_args(&recorded),
        "--hotplug --device=/dev/a --notify=poll --device=/dev/b --spec=/dev/b=tty \
         --record=/dev/b=tty <&> at=x"
    );
    // The device may be absent at a later `attach`.
    assert_eq!(attach(&recorded, "/dev/b"), recorded);
    assert_eq!(detach(&recorded, &[]), PLAIN);
}

#[test]
fn doing_it_twice_changes_nothing() {
    for text in EXTRAS.map(with) {
        let once = attach(&text, "/dev/a");
        assert_ne!(once, text);
        assert_eq!(attach(&once, "/dev/a"), once);
        assert_eq!(detach(&text, &[]), text);
    }
    assert_eq!(attach(VERSION_1, "/dev/b"), VERSION_1);
}

#[test]
fn detach_restores_every_byte() {
    let texts = EXTRAS.map(with);
    let crlf = texts.iter().map(|text| text.replace('\n', "\r\n"));
    let one_line = texts.iter().map(|text| text.replace('\n', ""));
    for text in texts.iter().cloned().chain(crlf).chain(one_line) {
        let one = attach(&text, "/dev/a");
        let two = attach(&one, "/dev/b");
        assert_eq!(detach(&two, &[device("/dev/b")]), one);
        assert_eq!(detach(&one, &[device("/dev/a")]), text);
        assert_eq!(detach(&two, &[]), text);
    }
}

#[test]
fn detach_keeps_what_the_user_changed_since() {
    let own = |text: &str| text.replace(">/usr/bin/qemu-system-devfile<", ">/opt/qemu<");
    let locked = own(VERSION_1).replace("<memoryBacking>", "<memoryBacking><locked/>");
    let expected = PLAIN.replace("/usr/bin/kvm", "/opt/qemu").replace(
        "</devices>",
        "</devices>\n  <memoryBacking><locked/>\n  </memoryBacking>",
    );
    assert_eq!(detach(&locked, &[]), expected);
    assert_eq!(attach(&locked, "/dev/a"), locked);
}

#[test]
fn memory_stays_shared_for_another_vhost_user_device() {
    let added = "<filesystem><driver type='virtiofs'/></filesystem></devices>";
    let text = detach(&VERSION_1.replace("</devices>", added), &[]);
    assert!(text.contains("<access mode='shared'/>") && !text.contains("devfile"));
}

#[test]
fn a_source_that_can_be_shared_is_kept() {
    for extra in &EXTRAS[4..6] {
        let text = attach(&with(extra), "/dev/a");
        assert!(text.contains("<access mode='shared'/>") && !text.contains("memfd"));
    }
}

#[test]
fn comments_among_the_entries_stay() {
    let text = VERSION_1.replace("\"/dev/a\"/>", "\"/dev/a\"/> <!-- The modem. -->");
    let text = detach(&attach(&text, "/dev/c"), &[device("/dev/b")]);
    assert!(text.contains("<devfile:device path=\"/dev/a\"/> <!-- The modem. -->"));
}

#[test]
fn an_empty_element_gets_children() {
    let text = attach(&with("<metadata /><memoryBacking/>"), "/dev/a");
    assert_eq!(daemon_args(&text), "--hotplug --device=/dev/a");
    assert_eq!(text.matches("<memoryBacking>").count(), 1);
}

#[test]
fn entries_written_by_hand_are_completed() {
    let entry = "<metadata><forward xmlns='urn:virtio-devfile:libvirt' version='1'>\
                 <device path='/dev/a'/></forward></metadata>";
    let text = try_attach(&with(entry), &[], Emulator::Same).unwrap();
    assert!(text.contains("<changed setting=\"memory-access\"") && text.contains("'-chardev'"));
}

#[test]
fn any_path_survives() {
    let path = "/dev/a \"b\" <'c'> &amp; ü\n";
    let args = daemon_args(&attach(PLAIN, path));
    assert_eq!(args, format!("--hotplug --device={path}"));

    let runtime = Runtime::of_socket("/a,b/virtio-devfile/x".as_ref()).unwrap();
    let mut xml = Xml::new(PLAIN.into()).unwrap();
    domain::attach(&mut xml, &[device("/dev/a")], &Emulator::Same).unwrap();
    domain::connect(&mut xml, OLD_DISK, &runtime).unwrap();
    let socket = runtime.socket(&domain::uuid(&xml).unwrap(), None);
    assert_eq!(domain::sockets(&xml).unwrap(), [(None, socket)]);
}

#[test]
fn a_clone_gets_its_own_socket() {
    let text = attach(&VERSION_1.replace("0E1D2C3B", "11111111"), "/dev/a");
    assert!(text.contains("/11111111-4a59-") && !text.contains("0e1d2c3b"));
}

#[test]
fn the_address_suits_the_machine_and_is_free() {
    let pc = attach(&PLAIN.replace("pc-q35", "pc-i440fx"), "/dev/a");
    assert!(pc.contains("bus=pci.0,addr=0x1f.0'"));
    let taken =
        "<sound><address type='pci' bus='0x00' slot='31' function='0x7'/></sound></devices>";
    assert!(attach(&PLAIN.replace("</devices>", taken), "/dev/a").contains("addr=0x1f.6'"));
}

#[test]
fn the_domain_keeps_its_emulator_and_lends_a_disk() {
    let text = attach(PLAIN, "/dev/a");
    assert!(text.contains("<emulator>/usr/bin/kvm</emulator>"));
    assert!(text.contains("'vhost-user-blk-pci,num-queues=3,queue-size=512,id="));
    assert!(text.contains(".sock,reconnect=1'") && !text.contains("<disk"));
}

#[test]
fn changing_qemu_remembers_the_original() {
    let unpatched = try_attach(VERSION_1, &[], Emulator::Original).unwrap();
    assert!(unpatched.contains("<emulator>/usr/bin/kvm</emulator>"));
    assert!(unpatched.contains("'vhost-user-blk-pci,"));
    assert_eq!(attach(&unpatched, "/dev/a"), unpatched);

    for text in [VERSION_1, &unpatched] {
        let other = try_attach(text, &[], Emulator::Other("/opt/qemu".into())).unwrap();
        assert!(other.contains("<emulator>/opt/qemu<") && other.contains("'virtio-devfile-pci,"));
        assert_eq!(detach(&other, &[]), PLAIN);
    }
}

#[test]
fn the_generic_device_becomes_a_disk_at_the_same_address() {
    let is_outdated =
        |text: &str| command_line::is_outdated(&Xml::new(text.into()).unwrap()).unwrap();
    let text = try_attach(GENERIC_DEVICE, &[], Emulator::Same).unwrap();
    assert!(is_outdated(GENERIC_DEVICE) && !is_outdated(&text) && !is_outdated(VERSION_1));
    assert!(text.contains("bus=pci.0,addr=0x1f.0'") && !text.contains("unpatched-qemu/>"));
    assert_eq!(daemon_args(&text), daemon_args(GENERIC_DEVICE));
    assert_eq!(detach(&text, &[]), detach(GENERIC_DEVICE, &[]));
}

#[test]
fn a_hot_plugged_disk_does_not_stay_in_the_definition() {
    let attached = attach(PLAIN, "/dev/a");
    let xml = Xml::new(attached.clone()).unwrap();
    let element = disk::element(&xml, None, "/run/'a'".as_ref()).unwrap();
    let text = attached.replace("<devices>", &format!("<devices>{element}"));
    let xml = Xml::new(text.clone()).unwrap();
    assert_eq!(disk::sockets(&xml).unwrap(), [(None, "/run/'a'".into())]);
    assert!(
        disk::element(&xml, Some("g"), "/s".as_ref())
            .unwrap()
            .contains("'vdy'")
    );
    assert_eq!(attach(&text, "/dev/a"), attached);
    assert_eq!(detach(&text, &[]), PLAIN);
}

#[test]
fn memory_is_shared_only_if_every_cell_is() {
    let is_shared =
        |extra: &str| domain::has_shared_memory(&Xml::new(with(extra)).unwrap()).unwrap();
    let cells =
        |second| format!("<cpu><numa><cell memAccess='shared'/><cell {second}/></numa></cpu>");
    assert!(!is_shared("") && !is_shared(EXTRAS[3]) && is_shared(EXTRAS[4]));
    assert!(!is_shared(&cells("")) && is_shared(&cells("memAccess='shared'")));
    assert!(is_shared(&(cells("") + EXTRAS[4])));
}

#[test]
fn each_group_has_a_qemu_device_that_keeps_its_address() {
    let own = attach(PLAIN, "/dev/a");
    let both = join(&own, "desk", &["/dev/k", "/dev/m"]);
    assert!(both.contains("version=\"3\"") && both.contains("f9.desk.sock,"));
    assert_eq!(daemon_args(&both), daemon_args(&own));
    assert_eq!(join(&both, "desk", &[]), both);

    let desk = "id=virtio-devfile.desk,chardev=virtio-devfile-socket.desk,bus=pcie.0,addr=0x1f.6'";
    let only_desk = join(&detach(&both, &[device("/dev/a")]), "desk", &[]);
    assert!(only_desk.contains(desk) && !only_desk.contains("0x1f.7"));
    let one_left = detach(&only_desk, &[group_of("desk", &["/dev/k"])]);
    assert!(one_left.contains("/dev/m") && !one_left.contains("/dev/k"));
    assert_eq!(detach(&one_left, &[group_of("desk", &["/dev/m"])]), PLAIN);
    assert_eq!(detach(&only_desk, &[group_of("desk", &[])]), PLAIN);
    assert_eq!(detach(&both, &[]), PLAIN);
}

#[test]
fn the_domains_of_a_group_stay_alike() {
    let other = PLAIN.replace("0E1D2C3B", "11111111");
    let texts = [
        join(PLAIN, "g", &["/dev/new"]),
        join(&other, "g", &["/dev/old"]),
    ];
    let mut domains = texts.map(|text| Xml::new(text).unwrap());
    let uuids = domains.each_ref().map(|it| domain::uuid(it).unwrap());
    let copy = |xml: &Xml| group::find([xml], "g").unwrap().unwrap();
    group::spread_settings(&mut domains, "g").unwrap();
    group::recount(&mut domains, "g").unwrap();
    assert_eq!(copy(&domains[0]), copy(&domains[1]));
    assert_eq!(copy(&domains[1]).entries, [device("/dev/new")]);
    assert_eq!(copy(&domains[1]).domains, uuids);

    domain::leave(&mut domains[0], "g").unwrap();
    group::recount(&mut domains, "g").unwrap();
    assert_eq!(copy(&domains[1]).domains, uuids[1..]);
    group::spread_settings(&mut domains, "g").unwrap();
    assert_eq!(domains[1].text(), other);
}

#[test]
fn a_driver_vm_is_stored_and_does_not_mix_with_the_host() {
    let driver_vm = [Entry::Group(Group {
        name: "g".into(),
        domains: Vec::new(),
        driver_vm: Some(DriverVm {
            image: "/a <b>".into(),
            user: "u".into(),
        }),
        entries: vec![Entry::Argument("--usb=0403:6001".into())],
    })];
    let xml = Xml::new(try_attach(PLAIN, &driver_vm, Emulator::Same).unwrap()).unwrap();
    let args = group::find([&xml], "g").unwrap().unwrap().daemon_args();
    assert_eq!(args, ["driver-vm", "run", "/a <b>", "--usb=0403:6001"]);
    assert!(try_attach(&join(PLAIN, "g", &["/dev/a"]), &driver_vm, Emulator::Same).is_err());
}

#[test]
fn what_a_usb_device_is_gets_stored_once_even_if_it_is_absent() {
    #[derive(Parser)]
    struct Options {
        #[command(flatten)]
        selection: Selection,
    }
    // Linux has at most 64 USB buses, so no device is at this port.
    let selection = Options::parse_from(["attach", "--driver-vm=/vm", "--usb=255-1"]).selection;
    let mut entries = selection.entries(None, None).unwrap();
    entries.extend(selection.new_input_records(None));
    let added = [Entry::Group(Group {
        name: "g".into(),
        domains: Vec::new(),
        driver_vm: Some(DriverVm {
            image: "/vm".into(),
            user: "u".into(),
        }),
        entries,
    })];
    let xml = Xml::new(try_attach(PLAIN, &added, Emulator::Same).unwrap()).unwrap();
    let stored = group::find([&xml], "g").unwrap().unwrap();

    let record = "--usb-input=255-1=gamepad";
    assert_eq!(
        stored.daemon_args(),
        ["driver-vm", "run", "/vm", "--usb=255-1", record]
    );
    // A second `attach` keeps the record, and `detach` finds it.
    assert!(selection.new_input_records(Some(&stored)).is_empty());
    assert_eq!(
        selection.input_records(Some(&stored)),
        [Entry::Argument(record.into())]
    );
}

#[test]
fn what_cannot_work_is_refused_with_the_cure() {
    let changed = |old, new| VERSION_1.replace(old, new);
    assert_refused(&changed("version=\"1\"", "version=\"4\""), "upgrade");
    assert_refused(&changed(" version=\"1\"", ""), "write version=\"3\"");
    assert_refused(&changed("spec=", "spek="), "unknown attribute \"spek\"");
    assert_refused(&changed(":argument", ":option"), "unknown element");
    assert_refused(&changed("pc-q35-9.2", "microvm"), "use q35 or pc");
    assert_refused(&changed("0E1D", "../."), "is not a UUID");
    assert_refused(&changed("</os>", ""), "malformed");
    assert_refused("<network/>", "not a domain");
    let grouped = join(PLAIN, "g", &["/dev/a"]);
    assert_refused(
        &grouped.replace("name=\"g", "name=\"../g"),
        "cannot name a group",
    );
    assert_refused(
        &grouped.replace("domains=\"", "domains=\"../ "),
        "is not a UUID",
    );
    let numa = "<cpu><numa><cell memAccess='private'/></numa></cpu>";
    assert_refused(&with(numa), "make it 'shared'");
}
