// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A name in the guest, or one that is stored, never passes to another device.

use anyhow::{Result, ensure};
use xtask::rig::Rig;

use super::{await_nodes, restart};

/// Shell functions. `board N` plugs a board without a serial number into port N, with N as its
/// product name. `unplug` removes all boards.
const BOARDS: &str = r#"G=/sys/kernel/config/usb_gadget
board() {
    [ -e $G/$1 ] || {
        mkdir -p $G/$1/{functions/acm.$1,configs/c.1,strings/0x409}
        echo 0x1209 >$G/$1/idVendor; echo 2 >$G/$1/idProduct
        echo $1 >$G/$1/strings/0x409/product
        ln -s $G/$1/functions/* $G/$1/configs/c.1
    }
    echo dummy_udc.$1 >$G/$1/UDC
    until [ -e /dev/serial/by-path/platform-dummy_hcd.$1-usb-0:1:1.0 ]; do sleep 0.1; done
}
unplug() {
    echo | tee $G/*/UDC
    while [ -e /dev/serial ]; do sleep 0.1; done
}
"#;

const GADGETS: &str = "modprobe dummy_hcd num=2; modprobe libcomposite
mount -t configfs none /sys/kernel/config";

/// Prints each link, and the board that it leads to.
const LINKS: &str = r#"for link in /dev/devfile/* /dev/serial/by-path/*-usb-*; do
    echo $link $(udevadm info --query=property --property=ID_MODEL --value $link)
done"#;

const ANOTHER_DISK_FIRST: &str = "modprobe -r uas usb_storage
modprobe scsi_debug
until [ -e /dev/sda ]; do sleep 0.1; done
modprobe usb_storage
until [ -e /dev/sdb ]; do sleep 0.1; done
udevadm settle";

const BOTH: &str = "ttyACM0 ttyACM1";

fn replug(rig: &Rig, order: &str) -> Result<()> {
    let script = format!("{BOARDS} unplug; for port in {order}; do board $port; done");
    rig.device_side().sh(&script).map(drop)
}

pub fn twins(rig: &mut Rig) -> Result<()> {
    let first = format!("{GADGETS}\n{BOARDS} board 0; board 1");
    rig.device_side().sh(&first)?;
    let port = |n| format!("--device /dev/serial/by-path/platform-dummy_hcd.{n}-usb-0:1:1.0");
    for arguments in [
        format!("{} {}", port(0), port(1)),
        "--device usb:1209:0002".into(),
    ] {
        restart(rig, &arguments, BOTH)?;
        let links = rig.guest().sh(LINKS)?;
        ensure!(links.lines().count() == 4, "the links are:\n{links}");

        rig.device_side().sh(&format!("{BOARDS} unplug"))?;
        await_nodes(rig, "")?;
        rig.device_side()
            .sh(&format!("{BOARDS} board 1; board 0"))?;
        await_nodes(rig, BOTH)?;
        rig.guest().expect(LINKS, &links)?;
        restart(rig, &arguments, BOTH)?;
        rig.guest().expect(LINKS, &links)?;
        replug(rig, "0 1")?;
    }
    Ok(())
}

/// The devices' names change while the daemon is stopped, as across a reboot. The record file must
/// lead the daemon to the same devices.
pub fn records(rig: &mut Rig) -> Result<()> {
    let disks = |order: &str| {
        format!(
            "modprobe loop; losetup -D; udevadm settle; cd /tmp; echo ours >ours; echo other >other
            truncate -s 1M ours other; for file in {order}; do losetup -f $file; done"
        )
    };
    let arguments = "--record-file /tmp/records --device /dev/ttyACM0 --device /dev/loop0 \
        --device /dev/null";
    let contents = "head -c 4 /dev/devfile/loop0
        udevadm info --query=property --property=ID_MODEL --value /dev/devfile/ttyACM0";
    rig.device_side().sh(&disks("ours other"))?;
    restart(rig, arguments, "loop0 null ttyACM0")?;
    rig.guest().expect(contents, "ours0")?;

    rig.stop_daemon()?;
    replug(rig, "1 0")?;
    rig.device_side().sh(&disks("other ours"))?;
    restart(rig, arguments, "loop1 null ttyACM1")?;
    rig.guest().expect(contents, "ours0")?;

    rig.stop_daemon()?;
    replug(rig, "1")?;
    rig.device_side().sh(&disks("other"))?;
    restart(rig, arguments, "null")?;

    // The same for a disk whose name has no number. The stick is `sda`, and comes back as `sdb`.
    let arguments = "--record-file /tmp/records --device /dev/sda";
    restart(rig, arguments, "sda")?;
    rig.stop_daemon()?;
    rig.device_side().sh(ANOTHER_DISK_FIRST)?;
    restart(rig, arguments, "sdb")?;
    rig.guest()
        .expect("blockdev --getsize64 /dev/devfile/sda", "16777216")
}
