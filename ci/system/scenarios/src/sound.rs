// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Forwarded sound cards beside the guest's own card, which moves their numbers up by one, and a
//! MIDI interface that two guests share.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use xtask::agent::Job;
use xtask::cmd::words;
use xtask::rig::{Config, Rig, option_value};

pub const ALL: &[Scenario] = &[Scenario::new("sound/beside-own-card", 400, beside_own_card)];

pub const SLOW: &[Scenario] = &[Scenario::new("sound/shared-midi", 400, shared_midi)];

const SETUP: &str = "until [ -e /dev/snd/controlC0 ]; do sleep 0.1; done
modprobe snd_aloop pcm_substreams=4
$PROGRAMS/midi_gadget.sh plug";

const MIDI_SETUP: &str = "$PROGRAMS/midi_gadget.sh plug
modprobe snd_virmidi midi_devs=2
aconnect 'Virtual Raw MIDI 1-0' 'Virtual Raw MIDI 1-1'";

/// Makes the guest's own card number 0. At boot it races the forwarded cards for that number.
const RELOAD_OWN_CARD: &str = "until [ $(ls /dev/snd/controlC* | wc -l) = 1 ] &&
    ! grep -q devfile /proc/asound/cards; do sleep 0.1; done
udevadm settle
modprobe -r snd_hda_intel
modprobe snd_hda_intel
until [ -e /dev/snd/controlC0 ]; do sleep 0.1; done";

const AWAIT_LAST_NODE: &str = "until [ -e /dev/snd/pcmC2D1p ]; do sleep 0.1; done; udevadm settle";

const AWAIT_CLOSED_STREAM: &str =
    "until grep -q closed /proc/asound/card0/pcm0p/sub0/status; do sleep 0.1; done";

const WAV_HEADER_SIZE: usize = 44;

/// QEMU's codec drops samples when the machine is busy, so only this many must arrive.
const MIN_FRAMES: usize = 1000;

/// An intel-hda whose output goes, with no change of volume, to a file.
fn card_writing(wav: &Path) -> Vec<String> {
    let path = option_value(wav);
    let audiodev = format!("wav,id=sound,out.frequency=48000,path={path}");
    let mut args = vec!["-audiodev".into(), audiodev];
    args.extend(words(
        "-device intel-hda -device hda-output,audiodev=sound,mixer=off",
    ));
    args
}

/// Plays on a card's `default` device, which also uses the card's timer, and checks what its codec
/// received.
fn play(rig: &Rig, card: u32, wav: &Path) -> Result<()> {
    let tag = 1000 + i16::try_from(card)?;
    let player = format!("CARD={card} TAG={tag} python3 $PROGRAMS/sound.py play_ramp");
    rig.guest().sh(&player)?;

    let bytes = fs::read(wav)?;
    let (frames, _) = bytes.get(WAV_HEADER_SIZE..).unwrap_or_default().as_chunks();
    let heard: Vec<_> = frames
        .iter()
        .map(|&[a, b, c, d]| (i16::from_le_bytes([a, b]), i16::from_le_bytes([c, d])))
        .filter(|&frame| frame != (0, 0))
        .collect();
    let foreign = heard.iter().find(|frame| frame.1 != tag);
    ensure!(foreign.is_none(), "{foreign:?} was never played");
    ensure!(heard.is_sorted_by(|a, b| a < b), "frames are out of order");
    ensure!(heard.len() >= MIN_FRAMES, "only {} frames", heard.len());
    Ok(())
}

fn midi(case: &str) -> String {
    format!("python3 $PROGRAMS/midi.py {case}")
}

fn beside_own_card(harness: &Harness) -> Result<()> {
    let (own, forwarded_wav) = (harness.work.join("own.wav"), harness.work.join("far.wav"));
    let config = Config::default()
        .setup(SETUP)
        .devices([0, 1, 2].map(|card| format!("/dev/snd/controlC{card}")))
        .qemu_args(card_writing(&forwarded_wav))
        .guest_qemu_args(card_writing(&own));
    harness.with_rig(config, |rig| {
        rig.stop_daemon()?;
        rig.guest().sh(RELOAD_OWN_CARD)?;
        rig.start_daemon(&[])?;
        rig.guest().sh(AWAIT_LAST_NODE)?;

        let cards = rig.guest().sh("aplay -l | grep -o '^card [^[]*' | uniq")?;
        ensure!(
            cards.trim() == "card 0: Intel \ncard 1: Intel \ncard 2: Loopback",
            "aplay lists {cards}"
        );
        let native = rig.driver().sh("$PROGRAMS/sound_calls 1")?;
        let forwarded = rig.guest().sh("$PROGRAMS/sound_calls 2")?;
        ensure!(native == forwarded, "{native}\nbut forwarded:\n{forwarded}");
        play(rig, 1, &forwarded_wav).context("on the forwarded card")?;

        let native = rig.driver().sh(&midi("ports"))?;
        let forwarded = rig.guest().sh(&midi("ports"))?;
        ensure!(native == forwarded, "{native}\nbut forwarded:\n{forwarded}");
        rig.guest().sh(&midi("notes"))?;
        rig.guest().sh(&midi("sysex"))?;

        // The engine dies while programs have a timer open, a DMA buffer mapped and a MIDI port
        // connected.
        let holder = rig.guest().start(&midi("hold"))?;
        holder.expect_line("connected")?;
        let player = rig.guest().spawn(Job::shell(
            "ALSA_CARD=1 exec aplay -v -f dat /dev/zero 2>&1",
        ))?;
        while !player.line()?.contains("Direct Stream Mixing") {}
        rig.take_engine()?.signal(Signal::SIGKILL)?;
        ensure!(player.wait()?.status != 0, "aplay has not noticed");
        holder.expect_line("gone")?;
        rig.driver().sh(AWAIT_CLOSED_STREAM)?;
        play(rig, 0, &own).context("on the guest's own card")?;
        rig.guest()
            .sh("until modprobe -r devfile_sound devfile_seq; do sleep 0.1; done")?;
        rig.guest_mut().power_off()
    })
}

/// Naming only the MIDI nodes makes each arrive before its card's control node.
fn shared_midi(harness: &Harness) -> Result<()> {
    let config = Config {
        guests: 2,
        ..Config::default()
    };
    let nodes = ["midiC0D0", "midiC1D0", "midiC1D1"].map(|name| format!("/dev/snd/{name}"));
    harness.with_rig(config.setup(MIDI_SETUP).devices(nodes), |rig| {
        let (first, second) = (&rig.guests()[0], &rig.guests()[1]);
        first.sh(&midi("virtual"))?;

        let holder = first.start(&midi("hold"))?;
        holder.expect_line("connected")?;
        second.expect(&midi("try_cable"), "EAGAIN EAGAIN")?;
        rig.driver().expect(&midi("try_cable"), "EAGAIN EAGAIN")?;
        rig.driver().sh("$PROGRAMS/midi_gadget.sh unplug")?;
        holder.expect_line("gone")?;
        rig.driver().sh("$PROGRAMS/midi_gadget.sh plug")?;
        second.sh(&midi("sysex"))?;

        // A back end that does not answer holds up neither a connection nor its end for good.
        let holder = first.start(&format!("exec {}", midi("hold")))?;
        holder.expect_line("connected")?;
        rig.driver().pause()?;
        holder.signal(Signal::SIGKILL)?;
        holder.wait()?;
        first.expect(&midi("try_output"), "ETIMEDOUT")?;
        rig.driver().resume()?;
        first.await_output(&midi("try_cable"), "done done")?;
        first.sh(&midi("notes"))?;

        rig.restart_daemon(&words("--read-only"))?;
        rig.guest().expect(&midi("try_cable"), "done EACCES")
    })
}
