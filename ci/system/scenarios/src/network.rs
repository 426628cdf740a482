// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Forwarded network interfaces: a tap that leads to the driver VM itself, and NICs that lead to a
//! peer VM.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::Value;
use xtask::agent::{Agent, Job, Process};
use xtask::rig::{Config, Mode, Rig, option_value};
use xtask::setup::stock_qemu::StockQemu::{Bookworm, Trixie};

use crate::stock_qemu;

pub const ALL: &[Scenario] = &[Scenario::new("network/tap", 300, |it| {
    on_a_tap(it, Config::default())
})];

pub const SLOW: &[Scenario] = &[
    Scenario::new("network/debian-12/tap", 300, |it| {
        on_a_tap(it, stock_qemu::on(Bookworm, Mode::DriverVm))
    }),
    Scenario::new("network/debian-13/tap", 300, |it| {
        on_a_tap(it, stock_qemu::on(Trixie, Mode::DriverVm))
    }),
    Scenario::new("network/nics", 900, on_nics),
];

const TIMEOUT: Duration = Duration::from_secs(60);

/// QEMU's model and Linux's driver. NIC `N` is on the network 10.0.`N`.0.
pub const NICS: [(&str, &str); 3] = [
    ("e1000e", "e1000e"),
    ("rtl8139", "8139cp"),
    ("ne2k_pci", "ne2k-pci"),
];

const TAP_SETUP: &str = "modprobe tun
ip tuntap add cable mode tap user root
ip link set cable address 02:00:00:00:00:01 mtu 1400 up
ip address add 10.0.9.1/24 dev cable";

/// Defines `named`, which prints the name of the interface whose MAC address ends in `$1`.
const BY_ADDRESS: &str =
    r#"named() { basename "$(dirname "$(grep -l "$1$" /sys/class/net/*/address)")"; }"#;

fn serve_echo(machine: &Agent) -> Result<()> {
    let server = machine.spawn(Job::shell("exec python3 $PROGRAMS/tcp_echo.py"))?;
    server.line().map(drop)
}

/// Opens a TCP connection from the guest. Each line of input to the process is a number of bytes to
/// have echoed, and a line of output follows once they have come back.
fn connect(rig: &Rig, address: &str) -> Result<Process> {
    let script = format!("exec python3 $PROGRAMS/tcp_echo.py {address}");
    rig.guest().start(&script)
}

fn echo(connection: &Process, bytes: usize) -> Result<()> {
    connection.say(&bytes.to_string()).map(drop)
}

fn counter(rig: &Rig, name: &str) -> Result<u64> {
    let script = format!("cat /sys/class/net/fwd0/statistics/{name}");
    Ok(rig.guest().sh(&script)?.parse()?)
}

/// The frames that have gone one way, and the calls that have carried them.
fn traffic(rig: &Rig, direction: &str, operation: &str) -> Result<[u64; 2]> {
    let status: Value = serde_json::from_slice(&rig.command(&["status", "--json"], 0)?)?;
    let daemon = status.get(0).unwrap_or(&status);
    let mut operations = daemon["operations"].as_array().into_iter().flatten();
    let calls = operations.find(|it| it["name"] == operation);
    let calls = calls.and_then(|it| it["calls"].as_u64());
    let frames = counter(rig, &format!("{direction}_packets"))?;
    Ok([
        frames,
        calls.with_context(|| format!("no calls in {status}"))?,
    ])
}

fn bring_up_tap(rig: &Rig) -> Result<()> {
    let script = "ip link set fwd0 up && ip address replace 10.0.9.2/24 dev fwd0";
    rig.guest().await_true(script, TIMEOUT)?;
    rig.guest().await_true("ping -c 1 -W 1 10.0.9.1", TIMEOUT)
}

fn on_a_tap(harness: &Harness, config: Config) -> Result<()> {
    let config = config.setup(TAP_SETUP).devices(["tap:cable"]);
    harness.with_rig(config, |rig| {
        let (guest, driver) = (rig.guest(), rig.driver());
        let facts = guest.sh("cd /sys/class/net/$DEVICES; cat address mtu | xargs")?;
        ensure!(facts == "06:00:00:00:00:01 1400", "the guest has {facts}");
        bring_up_tap(rig)?;

        serve_echo(driver)?;
        echo(&connect(rig, "10.0.9.1")?, 8 << 20)?;
        for direction in ["tx", "rx"] {
            let bytes = counter(rig, &format!("{direction}_bytes"))?;
            let frames = counter(rig, &format!("{direction}_packets"))?;
            ensure!(bytes / frames > 1414, "{direction}: no frame was offloaded");
        }
        // Each ping is sent as 44 fragments at once, which must be batched into fewer calls.
        for (direction, operation) in [("tx", "write"), ("rx", "read")] {
            let before = traffic(rig, direction, operation)?;
            guest.sh("ping -c 5 -A -w 60 -s 60000 10.0.9.1")?;
            let after = traffic(rig, direction, operation)?;
            let [frames, calls] = [0, 1].map(|index| after[index] - before[index]);
            ensure!(calls < frames, "{frames} frames took {calls} {operation}s");
        }
        let errors = counter(rig, "tx_errors")? + counter(rig, "rx_errors")?;
        ensure!(errors == 0, "{errors} frames were refused");

        guest.sh("ip link set fwd0 down")?;
        driver.await_true("grep 0 /sys/class/net/cable/carrier", TIMEOUT)?;
        bring_up_tap(rig)?;
        driver.sh("ip link delete cable")?;
        guest.await_true("[ ! -e /sys/class/net/fwd0 ]", TIMEOUT)?;
        driver.sh(TAP_SETUP)?;
        bring_up_tap(rig)?;

        // Unloading the shim must not wait for a back end that does not answer.
        driver.pause()?;
        guest.sh("rmmod devfile_net")?;
        driver.resume()?;
        guest.sh("modprobe devfile_net")?;
        bring_up_tap(rig)
    })
}

/// QEMU's arguments for one end of each cable. The peer is the server, because it outlives the
/// driver VM.
fn cables(harness: &Harness, is_peer: bool) -> Vec<String> {
    let end = |(index, (model, _)): (usize, &(&str, &str))| {
        let path = option_value(&harness.work.join(format!("cable{index}")));
        let (role, model, side) = match is_peer {
            true => ("server=on", "virtio-net-pci", 1),
            false => ("server=off,reconnect-ms=200", *model, 3),
        };
        [
            "-netdev".into(),
            format!("stream,id=net{index},addr.type=unix,addr.path={path},{role}"),
            "-device".into(),
            format!("{model},netdev=net{index},romfile=,mac=02:00:00:00:0{index}:0{side}"),
        ]
    };
    NICS.iter().enumerate().flat_map(end).collect()
}

/// The driver VM is 10.0.`N`.3 on each NIC, and has a macvtap there for the guest.
pub fn with_nics(harness: &Harness, daemon_args: &[&str]) -> Config {
    let mut setup = format!("modprobe ipv6; {BY_ADDRESS}\n");
    for (index, (_, driver)) in NICS.iter().enumerate() {
        setup += &format!(
            "modprobe {driver}; udevadm settle; nic=$(named :0{index}:03)
            ip link set $nic up; ip address add 10.0.{index}.3/24 dev $nic
            ip link add link $nic name vm{index} address 02:00:00:00:0{index}:02 type macvtap
            sysctl -q net.ipv4.conf.all.arp_ignore=1 net.ipv6.conf.vm{index}.disable_ipv6=1
            ip link set vm{index} up\n"
        );
    }
    Config::default()
        .setup(setup)
        .devices((0..NICS.len()).map(|index| format!("tap:vm{index}")))
        .qemu_args(cables(harness, false))
        .daemon_args(daemon_args.iter().copied())
}

/// Boots the peer as 10.0.`N`.1, and returns once the guest, as 10.0.`N`.2, reaches it.
pub fn connect_peer(harness: &Harness, rig: &mut Rig) -> Result<()> {
    rig.launch_peer(&cables(harness, true))?;
    rig.peer().sh("modprobe virtio_net; udevadm settle")?;
    for index in 0..NICS.len() {
        for (machine, side) in [(rig.peer(), 1), (rig.guest(), 2)] {
            machine.sh(&format!(
                "{BY_ADDRESS}; nic=$(named :0{index}:0{side})
                ip link set $nic up; ip address add 10.0.{index}.{side}/24 dev $nic"
            ))?;
        }
        rig.guest()
            .await_true(&format!("ping -c 1 -W 1 10.0.{index}.1"), TIMEOUT)?;
    }
    Ok(())
}

fn on_nics(harness: &Harness) -> Result<()> {
    let config = with_nics(harness, &["--reattach", "--reattach-timeout=900"]);
    let cables = config.qemu_args.clone();
    harness.with_rig(config, |rig| {
        connect_peer(harness, rig)?;
        serve_echo(rig.peer())?;
        let mut connections = Vec::new();
        for (index, (model, _)) in NICS.iter().enumerate() {
            let connection = connect(rig, &format!("10.0.{index}.1"))?;
            echo(&connection, 4 << 20).context(*model)?;
            connections.push(connection);
        }

        rig.kill_driver_vm()?;
        let mebibyte = (1 << 20).to_string();
        connections.iter().try_for_each(|it| it.send(&mebibyte))?;
        rig.relaunch_driver_vm(&cables)?;
        for (connection, (model, _)) in connections.iter().zip(NICS) {
            connection.line().context(model)?;
            echo(connection, 1 << 20).context(model)?;
        }

        // Without --reattach, a new driver VM is a replug.
        rig.restart_daemon(&[])?;
        rig.guest().sh(&format!(
            "{BY_ADDRESS}; nic=$(named :00:02)
            ip link set $nic up; ip address add 10.0.0.2/24 dev $nic"
        ))?;
        echo(&connections[0], 1 << 20)
    })
}
