// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What a guest draws appears on the driver VM's screen.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::Process;
use xtask::rig::{Config, Rig, Vm};
use xtask::setup::stock_qemu::StockQemu;

pub const ALL: &[Scenario] = &[Scenario::new(
    "display/pictures-and-refusals",
    600,
    pictures_and_refusals,
)];

pub const SLOW: &[Scenario] = &[Scenario::new("display/drawn-in-place", 300, drawn_in_place)];

const TIMEOUT: Duration = Duration::from_secs(120);

/// The id of QEMU's display.
const SCREEN: &str = "screen";
const DRIVER: &str = "virtio_gpu";
const CARD: &str = "/dev/dri/by-path/pci-0000:00:10.0-card";
const VKMS: &str = "/dev/dri/by-path/platform-vkms-card";
/// `CARD` in the guest.
const FORWARDED: &str = "${DEVICES% *}";

type Colour = [u8; 3];

/// The top of modetest's picture, and its last pixel.
const BARS: [Colour; 7] = [
    [192, 192, 192],
    [192, 192, 0],
    [0, 192, 192],
    [0, 192, 0],
    [192, 0, 192],
    [192, 0, 0],
    [0, 0, 192],
];
const LAST_OF_BARS: Colour = [19; 3];
/// What `modetest -v` flips to.
const PLAIN: Colour = [0x77; 3];

#[derive(PartialEq)]
struct Picture {
    width: usize,
    pixels: Vec<Colour>,
}

impl Picture {
    fn from_ppm(file: &[u8]) -> Option<Self> {
        let mut parts = file.splitn(5, u8::is_ascii_whitespace);
        let width = str::from_utf8(parts.nth(1)?).ok()?.parse().ok()?;
        let pixels = parts.nth(2)?.as_chunks().0.to_vec();
        Some(Self { width, pixels })
    }

    fn has_bars(&self) -> bool {
        let bar = |index| self.pixels[(2 * index + 1) * self.width / (2 * BARS.len())];
        (0..BARS.len()).map(bar).eq(BARS) && self.pixels.last() == Some(&LAST_OF_BARS)
    }

    fn is_plain(&self) -> bool {
        self.pixels.iter().all(|pixel| *pixel == PLAIN)
    }

    /// Whether this is kmscube's picture: a cube with shaded faces, on a background of half grey.
    fn has_cube(&self) -> bool {
        let is_background = |pixel: &&Colour| pixel.iter().all(|part| (127..=128).contains(part));
        let mut cube: Vec<_> = self.pixels.iter().filter(|p| !is_background(p)).collect();
        let percent = cube.len() * 100 / self.pixels.len();
        cube.sort_unstable();
        cube.dedup();
        (5..50).contains(&percent) && cube.len() > 1000
    }
}

struct Screen<'a> {
    harness: &'a Harness<'a>,
    rig: &'a Rig<'a>,
}

impl Screen<'_> {
    /// Waits for a picture that is `wanted`, and fails if `program` ends first. The last picture
    /// seen is saved in the logs.
    fn wait_for(
        &self,
        what: &str,
        program: Option<&Process>,
        wanted: impl Fn(&Picture) -> bool,
    ) -> Result<Picture> {
        let path = self.harness.work.join("screen.ppm");
        self.harness.deadline.retry(what, TIMEOUT, || {
            if let Some(program) = program {
                program.check_running(&format!("before {what}, the program"))?;
            }
            let arguments = json!({ "filename": path, "device": SCREEN });
            self.rig.driver().qmp("screendump", arguments)?;
            let file = fs::read(&path)?;
            self.harness.log("screen.ppm", &file)?;
            let picture = Picture::from_ppm(&file).context("QEMU wrote no PPM file")?;
            Ok(Some(picture).filter(&wanted))
        })
    }

    /// Runs `script` on `vm` for as long as `watch` takes.
    fn during<T>(
        &self,
        vm: &Vm,
        script: &str,
        watch: impl FnOnce(&Process) -> Result<T>,
    ) -> Result<T> {
        // Wait for the console to return, so that the previous program's picture is not taken for
        // this program's.
        self.wait_for("the console", None, |picture| picture.width != 640)?;
        let program = vm.start(script)?;
        let seen = watch(&program).with_context(|| script.to_owned())?;
        program.end_with(Signal::SIGTERM)?;
        Ok(seen)
    }

    fn modetest_matches_native(&self, interface: &str) -> Result<()> {
        let script = format!("exec $PROGRAMS/show_test_pattern.sh {DRIVER} {interface}");
        let native = self.during(self.rig.driver(), &script, |modetest| {
            self.wait_for("colour bars", Some(modetest), Picture::has_bars)
        })?;
        self.during(self.rig.guest(), &script, |modetest| {
            self.wait_for("the native picture", Some(modetest), |seen| *seen == native)
        })?;

        self.during(self.rig.guest(), &format!("{script} -v 2>&1"), |modetest| {
            // modetest prints its rate after every 60 flips.
            while !modetest.line()?.contains("freq:") {}
            self.wait_for("one page", Some(modetest), |seen| *seen == native)?;
            if interface == "legacy" {
                self.wait_for("the other page", Some(modetest), Picture::is_plain)?;
            }
            Ok(())
        })
    }

    fn cube_turns(&self) -> Result<()> {
        let script = format!("exec kmscube -D {FORWARDED} -v 640x480");
        self.during(self.rig.guest(), &script, |kmscube| {
            let first = self.wait_for("a cube", Some(kmscube), Picture::has_cube)?;
            let turned = |seen: &Picture| seen.has_cube() && *seen != first;
            self.wait_for("it to turn", Some(kmscube), turned).map(drop)
        })
    }
}

fn pictures_and_refusals(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .qemu_args(["-device", &format!("virtio-gpu-pci,id={SCREEN},addr=10")])
        .setup("insmod $PROGRAMS/modules/vkms.ko")
        .devices([CARD, VKMS]);
    harness.with_rig(config, |rig| {
        refusals(rig)?;
        times_are_on_the_guests_clock(rig)?;
        let screen = Screen { harness, rig };
        screen.modetest_matches_native("legacy")?;
        screen.modetest_matches_native("atomic")?;
        screen.cube_turns()
    })
}

/// What drm_paint shows, as a PPM file.
pub(super) fn painted_picture() -> Vec<u8> {
    let pixel = |x: u32, y: u32| [x, y, (x + y) / 5].map(|part| part.to_le_bytes()[0]);
    let mut file = b"P6\n640 480\n255\n".to_vec();
    file.extend((0..480).flat_map(|y| (0..640).flat_map(move |x| pixel(x, y))));
    file
}

/// A program draws into a buffer that is on the screen, and makes no further call. The buffer is
/// in the display's BAR, and the guest has a shadow of it.
fn drawn_in_place(harness: &Harness) -> Result<()> {
    let display = format!("bochs-display,id={SCREEN},addr=10,romfile=");
    let config = Config {
        stock_qemu: Some(StockQemu::Bookworm),
        ..Config::default()
    };
    let config = config.qemu_args(["-device", &display]).devices([CARD]);
    let wanted = Picture::from_ppm(&painted_picture());
    harness.with_rig(config, |rig| {
        let painter = (rig.guest()).start("exec $PROGRAMS/drm_paint paint $DEVICES")?;
        painter.expect_line("painted")?;
        let is_painted = |seen: &Picture| Some(seen) == wanted.as_ref();
        Screen { harness, rig }.wait_for("the picture", Some(&painter), is_painted)?;
        painter.finish()
    })
}

fn refusals(rig: &Rig) -> Result<()> {
    let native = "ok ok ok ok ok flipped";
    let forwarded = "EINVAL EINVAL EINVAL EINVAL ok unchanged";
    for (vm, card, expected) in [
        (rig.driver(), CARD, native),
        (rig.guest(), FORWARDED, forwarded),
    ] {
        let output = vm.sh(&format!("$PROGRAMS/drm_display fence-properties {card}"))?;
        ensure!(
            output.lines().last() == Some(expected),
            "expected {expected:?} of fences in properties:\n{output}"
        );
    }
    let script = format!("$PROGRAMS/drm_buffers refusals {FORWARDED}");
    rig.guest().sh(&script).map(drop)
}

/// The two VMs booted together, so their clocks nearly agree. Pausing the guest sets them apart.
fn times_are_on_the_guests_clock(rig: &Rig) -> Result<()> {
    rig.guest().pause()?;
    sleep(Duration::from_secs(2));
    rig.guest().resume()?;
    let script =
        "for case in legacy-flip vblanks; do $PROGRAMS/drm_display $case ${DEVICES#* }; done";
    rig.guest().sh(script).map(drop)
}
