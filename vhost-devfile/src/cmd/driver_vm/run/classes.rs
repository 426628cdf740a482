// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Chooses the classes that a driver VM may offer by default. They follow from the user's modules
//! and options, and never from what the untrusted VM or its device reports.

use devfile_class::tap;

use crate::cmd::driver_vm::image::Manifest;

/// Three lists, each separated by spaces: the names of specs, the modules that create such nodes,
/// and the prefixes of those nodes' paths. A module name that ends in `_` is a prefix.
type Row = (&'static str, &'static str, &'static str);

/// A module is listed only if no driver of another class needs it too. For example, a camera's
/// driver registers a button as an input device, but only `evdev` creates a node for that.
#[rustfmt::skip]
const CLASSES: &[Row] = &[
    ("tty", "usbserial cdc_acm rfcomm 8250 8250_", "/dev/tty /dev/rfcomm /dev/pts/"),
    ("v4l2 v4l2_subdev media", "videodev", "/dev/video /dev/v4l /dev/media"),
    ("evdev", "evdev", "/dev/input/"),
    ("hidraw", "hid usbhid", "/dev/hidraw"),
    ("snd_control snd_pcm snd_timer snd_rawmidi", "snd", "/dev/snd/"),
    ("drm", "drm", "/dev/dri/"),
    ("sg", "sg", "/dev/sg"),
    ("i2c", "i2c_dev", "/dev/i2c-"),
    ("spidev", "spidev", "/dev/spidev"),
    ("gpio", "gpio_", "/dev/gpiochip"),
    ("block", "", "/dev/sd /dev/sr /dev/vd /dev/nvme /dev/mmcblk /dev/ram /dev/loop /dev/pmem"),
    ("tap", "macvtap tun", tap::PREFIX),
    ("mem", "", "/dev/null /dev/zero /dev/full /dev/random /dev/urandom"),
];

/// `devices` are the engine's `--device` values. A disk can be selected only by its path, so no
/// module allows the block class.
pub fn of(manifest: &Manifest, devices: &[String]) -> Vec<&'static str> {
    let has_module = |wanted: &str| {
        let fits =
            |name: &String| name == wanted || wanted.ends_with('_') && name.starts_with(wanted);
        manifest.modules.iter().chain(&manifest.built_in).any(fits)
    };
    let has_device = |start: &str| devices.iter().any(|path| path.starts_with(start));
    let is_wanted = |(_, modules, paths): &&Row| {
        modules.split_whitespace().any(has_module) || paths.split(' ').any(has_device)
    };
    let rows = CLASSES.iter().filter(is_wanted);
    rows.flat_map(|row| row.0.split(' ')).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classes(modules: &str, device: &str) -> String {
        // A manifest as the first release wrote it.
        let manifest = serde_json::json!({
            "version": "0.1.0",
            "release": "6.12",
            "modules": Vec::from_iter(modules.split(' ')),
            "usb": true,
        });
        of(&serde_json::from_value(manifest).unwrap(), &[device.into()]).join(" ")
    }

    #[test]
    fn a_camera_gets_no_keyboard_disk_or_interface() {
        let modules = "usbcore mc videodev videobuf2_common uvcvideo virtio_devfile_link";
        assert_eq!(classes(modules, "usb:046d:0825"), "v4l2 v4l2_subdev media");
    }

    #[test]
    fn a_path_stands_for_a_driver_that_is_built_in() {
        assert_eq!(classes("virtio_devfile_link", "/dev/ttyS2"), "tty");
        assert_eq!(classes("nvme_core nvme", "/dev/nvme0n1"), "block");
        assert_eq!(classes("usbhid evdev", "usb:0627:0001"), "evdev hidraw");
    }
}
