// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Forwarded network interfaces: a tap that leads to the driver VM itself, and NICs that lead to a
//! peer VM.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::Value;
use xtask::agent::{Agent, Job, Process};
use xtask::rig::{Config, Rig, option_value};

pub const ALL: &[Scenario] = &[Scenario {
    name: "network/tap",
    limit: Duration::from_secs(300),
    run: on_a_tap,
}];

pub const SLOW: &[Scenario] = &[Scenario {
    name: "network/nics",
    limit: Duration::from_secs(900),
    run: on_nics,
}];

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

fn until(harness: &Harness, machine: &Agent, condition: &str) -> Result<()> {
    let script = format!("if ({condition}) >/dev/null 2>&1; then echo yes; fi");
    harness.deadline.retry(condition, TIMEOUT, || {
        Ok((machine.sh(&script)? == "yes").then_some(()))
    })
}

fn serve_echo(machine: &Agent) -> Result<()> {
    let server = machine.spawn(Job::shell("exec python3 $PROGRAMS/tcp_echo.py"))?;
    server.line().map(drop)
}

/// One TCP connection of the guest's.
struct Connection(Process);

impl Connection {
    fn to(rig: &Rig, address: &str) -> Result<Self> {
        let job = Job::shell(&format!("exec python3 $PROGRAMS/tcp_echo.py {address}"));
        rig.guest().spawn(job.keep_stdin()).map(Self)
    }

    fn send(&self, bytes: usize) -> Result<()> {
        self.0.write(format!("{bytes}\n").as_bytes())
    }

    fn echo(&self, bytes: usize) -> Result<()> {
        self.send(bytes)?;
        self.0.line().map(drop)
    }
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

fn bring_up_tap(harness: &Harness, rig: &Rig) -> Result<()> {
    let script = "ip link set fwd0 up && ip address replace 10.0.9.2/24 dev fwd0";
    until(harness, rig.guest(), script)?;
    until(harness, rig.guest(), "ping -c 1 -W 1 10.0.9.1")
}

fn on_a_tap(harness: &Harness) -> Result<()> {
    let config = Config {
        setup: Some(TAP_SETUP.into()),
        devices: vec!["tap:cable".into()],
        ..Config::default()
    };
    harness.with_rig(config, |rig| {
        let (guest, driver) = (rig.guest(), rig.driver());
        let facts = guest.sh("cd /sys/class/net/$DEVICES; cat address mtu | xargs")?;
        ensure!(facts == "06:00:00:00:00:01 1400", "the guest has {facts}");
        bring_up_tap(harness, rig)?;

        serve_echo(driver)?;
        Connection::to(rig, "10.0.9.1")?.echo(8 << 20)?;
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
        until(harness, driver, "grep 0 /sys/class/net/cable/carrier")?;
        bring_up_tap(harness, rig)?;
        driver.sh("ip link delete cable")?;
        until(harness, guest, "[ ! -e /sys/class/net/fwd0 ]")?;
        driver.sh(TAP_SETUP)?;
        bring_up_tap(harness, rig)?;

        // Unloading the shim must not wait for a back end that does not answer.
        driver.qmp("stop", serde_json::json!({}))?;
        guest.sh("rmmod devfile_net")?;
        driver.qmp("cont", serde_json::json!({}))?;
        guest.sh("modprobe devfile_net")?;
        bring_up_tap(harness, rig)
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
    Config {
        setup: Some(setup),
        devices: Vec::from_iter((0..NICS.len()).map(|index| format!("tap:vm{index}"))),
        qemu_args: cables(harness, false),
        daemon_args: daemon_args.iter().copied().map(String::from).collect(),
        ..Config::default()
    }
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
        until(
            harness,
            rig.guest(),
            &format!("ping -c 1 -W 1 10.0.{index}.1"),
        )?;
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
            let connection = Connection::to(rig, &format!("10.0.{index}.1"))?;
            connection.echo(4 << 20).context(*model)?;
            connections.push(connection);
        }

        rig.check_kernels()?;
        rig.take_engine()?;
        rig.driver_mut().kill()?;
        connections.iter().try_for_each(|it| it.send(1 << 20))?;
        rig.relaunch_driver_vm(&cables)?;
        for (connection, (model, _)) in connections.iter().zip(NICS) {
            connection.0.line().context(model)?;
            connection.echo(1 << 20).context(model)?;
        }

        // Without --reattach, a new driver VM is a replug.
        rig.stop_daemon()?;
        rig.start_daemon(&[])?;
        rig.guest().sh(&format!(
            "{BY_ADDRESS}; nic=$(named :00:02)
            ip link set $nic up; ip address add 10.0.0.2/24 dev $nic"
        ))?;
        connections[0].echo(1 << 20)
    })
}
