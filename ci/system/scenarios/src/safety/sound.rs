// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Forwarding a playback node gives the guest no capture node or capture timer, and a guest's boot
//! leaves the mixer alone.

use anyhow::Result;
use xtask::rig::Rig;

use super::restart;

const CONTROL: &str = "name='PCM Rate Shift 100000'";

/// What alsa-restore.service would run.
const SERVICE: &str = r#"unit=/usr/lib/systemd/system/alsa-restore.service.d/virtio-devfile.conf
eval "$(sed -n '/^ExecStart=-/,$ { s/^ExecStart=-//; s/\$\$/$/g; p }' $unit)""#;

/// Selects the timer of the first PCM's playback stream, and then that of its capture stream.
const SELECT_TIMERS: &str = r#"python3 -c 'import errno, fcntl, struct
def select(subdevice):
    try:
        fcntl.ioctl(open("/dev/snd/timer"), 0x40345410, struct.pack("5i32x", 3, 0, 0, 0, subdevice))
        return "ok"
    except OSError as error:
        return errno.errorcode[error.errno]
print(select(0), select(1))'"#;

pub fn run(rig: &mut Rig) -> Result<()> {
    let set = |value| format!("amixer -q -c 0 cset iface=PCM,{CONTROL} {value}");
    let get = format!("amixer -c 0 cget iface=PCM,{CONTROL} | sed -n 's/.*: values=//p'");
    let card = "modprobe snd_aloop pcm_substreams=1; udevadm settle";
    rig.device_side().sh(card)?;
    let whole = "controlC0 pcmC0D0c pcmC0D0p pcmC0D1c pcmC0D1p timer";
    restart(rig, "--device /dev/snd/controlC0", whole)?;
    let store = "mkdir -p /var/lib/alsa $(realpath -m /var/lock); alsactl store";
    rig.guest().sh(&format!("{}; {store}", set(90000)))?;
    rig.device_side().sh(&set(110_000))?;

    let playback = "controlC0 pcmC0D0p pcmC0D1p timer";
    restart(rig, "--device /dev/snd/pcmC0D0p", playback)?;
    rig.guest().sh(SERVICE)?;
    rig.device_side().expect(&get, "110000")?;
    rig.guest().sh("aplay -q -f dat -s 4800 /dev/zero")?;
    rig.guest().expect(SELECT_TIMERS, "ok ENODEV")?;
    // An `alsactl restore` that the user runs does change the mixer.
    rig.guest().sh("alsactl restore || true")?;
    rig.device_side().expect(&get, "90000")
}
