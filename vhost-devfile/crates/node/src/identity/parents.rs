// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds the hardware that a node belongs to, and turns it into typed records.

use devfile_protocol::identity::{
    MAX_USB_DEPTH, PCI, PLATFORM, Parent, Pci, USB_DESCRIPTORS, USB_DETAILS, USB_DEVICE,
    USB_INTERFACE, USB_SIBLING, UsbClass, UsbDetails, UsbDevice, UsbInterface,
};
use devfile_protocol::{MAX_IDENTITY_SIZE, field, text};
use zerocopy::IntoBytes;

use super::check::is_driver_name;
use super::sysfs::Device;
use super::{descriptors, digest};

pub(crate) enum Hardware {
    Usb {
        device: Device,
        interface: Option<Device>,
    },
    Pci(Device),
    Platform(Device),
}

impl Hardware {
    /// The nearest USB, PCI or platform device above `node`.
    pub(crate) fn of(node: &Device) -> Option<Self> {
        let mut interface = None;
        for device in node.ancestors() {
            match device.link("subsystem").as_deref() {
                Some("usb") if device.bytes("bInterfaceNumber").is_some() => {
                    interface = Some(device);
                }
                Some("usb") => return Some(Self::Usb { device, interface }),
                Some("pci") => return Some(Self::Pci(device)),
                Some("platform") => return Some(Self::Platform(device)),
                // The devices further up belong to the Bluetooth adapter, and their ids are not
                // this device's.
                Some("bluetooth") => return None,
                _ => {}
            }
        }
        None
    }

    pub(crate) fn place(&self) -> String {
        match self {
            Self::Usb { device, .. } => {
                let hub = root_hub(device).as_ref().and_then(root_hub_name);
                let ports = device.text("devpath").unwrap_or_else(|| device.name());
                format!("{}/{ports}", hub.unwrap_or_default())
            }
            Self::Pci(device) | Self::Platform(device) => device.name(),
        }
    }

    /// The kind and body of each parent's record, outermost parent first.
    pub(crate) fn records(&self) -> Vec<(u32, Vec<u8>)> {
        let records = match self {
            Self::Usb { device, interface } => vec![
                usb_device(device).map(|body| (USB_DEVICE, body.as_bytes().to_vec())),
                (interface.as_ref().and_then(usb_interface))
                    .map(|body| (USB_INTERFACE, body.as_bytes().to_vec())),
            ],
            Self::Pci(device) => vec![pci(device).map(|body| (PCI, body.as_bytes().to_vec()))],
            Self::Platform(device) => {
                vec![parent(device).map(|body| (PLATFORM, body.as_bytes().to_vec()))]
            }
        };
        records.into_iter().map_while(|record| record).collect()
    }

    /// The further records of a USB device, most important first. A guest can do without them.
    pub(crate) fn optional_records(&self) -> Vec<(u32, Vec<u8>)> {
        let Self::Usb { device, interface } = self else {
            return Vec::new();
        };
        let details = usb_details(device).map(|body| (USB_DETAILS, body.as_bytes().to_vec()));
        let descriptors = Some(usb_descriptors(device)).filter(|it| descriptors::are_valid(it));
        let own = interface.as_ref().map(Device::name);
        let others = device.children().into_iter();
        let siblings = others
            .filter(|child| Some(child.name()) != own)
            .filter_map(|child| usb_interface(&child))
            .map(|body| (USB_SIBLING, body.as_bytes().to_vec()));
        (details.into_iter())
            .chain(descriptors.map(|body| (USB_DESCRIPTORS, body)))
            .chain(siblings)
            .collect()
    }
}

fn root_hub(device: &Device) -> Option<Device> {
    let is_root = |it: &Device| it.text("devpath").as_deref() == Some("0");
    device.ancestors().find(is_root)
}

/// Bus numbers depend on the order of probing, so this names a root hub by its controller and its
/// speed. A controller has one root hub for each speed.
fn root_hub_name(root: &Device) -> Option<String> {
    let controller = root.ancestors().next()?.name();
    Some(format!("{controller}/usb-{}", root.text("speed")?))
}

/// As much of a file's text as fits in a field; empty if there is no such file.
fn string<const N: usize>(device: &Device, path: &str) -> [u8; N] {
    let mut text = device.text(path).unwrap_or_default();
    while text.len() >= N {
        text.pop();
    }
    field(&text).unwrap_or([0; N])
}

fn parent(device: &Device) -> Option<Parent> {
    let driver = device.link("driver").and_then(|name| field(&name));
    Some(Parent {
        key: device.key()?,
        driver: driver
            .filter(|name| text(name).is_some_and(is_driver_name))
            .unwrap_or_default(),
    })
}

fn usb_class(device: &Device, prefix: &str) -> Option<UsbClass> {
    Some(UsbClass {
        base: device.hex(&format!("{prefix}Class"))?,
        subclass: device.hex(&format!("{prefix}SubClass"))?,
        protocol: device.hex(&format!("{prefix}Protocol"))?,
    })
}

fn usb_descriptors(device: &Device) -> Vec<u8> {
    let descriptors = device.bytes_up_to("descriptors", MAX_IDENTITY_SIZE);
    descriptors.unwrap_or_default()
}

/// The USB speed in kbit/s. Sysfs gives Mbit/s, as `1.5`, `480` or `unknown`.
fn speed(device: &Device) -> Option<u32> {
    match device.text("speed")?.as_str() {
        "1.5" => Some(1500),
        whole => whole.parse::<u32>().ok()?.checked_mul(1000),
    }
}

fn usb_device(device: &Device) -> Option<UsbDevice> {
    let version = device.text("version")?.trim().replace('.', "");
    let classes = descriptors::interface_classes(&usb_descriptors(device));
    let mut record = UsbDevice {
        parent: parent(device)?,
        vendor_id: device.hex("idVendor")?,
        product_id: device.hex("idProduct")?,
        release: device.hex("bcdDevice")?,
        usb_version: u16::from_str_radix(&version, 16).ok()?,
        speed: speed(device).unwrap_or(0),
        class_code: usb_class(device, "bDevice")?,
        nr_interfaces: device.decimal("bNumInterfaces").unwrap_or(0),
        configuration: device.decimal("bConfigurationValue").unwrap_or(0),
        nr_classes: classes.len().try_into().ok()?,
        manufacturer: string(device, "manufacturer"),
        product: string(device, "product"),
        serial: string(device, "serial"),
        ..UsbDevice::default()
    };
    record.classes[..classes.len()].copy_from_slice(&classes);
    Some(record)
}

fn usb_details(device: &Device) -> Option<UsbDetails> {
    let (root, path) = (root_hub(device)?, device.text("devpath")?);
    let mut ports = [0; MAX_USB_DEPTH];
    for (index, port) in path.split('.').enumerate() {
        *ports.get_mut(index)? = port.parse().ok()?;
    }
    let max_power = device.text("bMaxPower").unwrap_or_default();
    Some(UsbDetails {
        controller: digest(&root_hub_name(&root)?),
        root_speed: speed(&root)?,
        max_power: max_power.trim_end_matches("mA").parse().unwrap_or(0),
        bus: device.decimal("busnum")?,
        address: device.decimal("devnum")?,
        ports,
        attributes: device.hex("bmAttributes").unwrap_or(0),
        rx_lanes: device.decimal("rx_lanes").unwrap_or(1),
        tx_lanes: device.decimal("tx_lanes").unwrap_or(1),
        max_packet_size: device.decimal("bMaxPacketSize0")?,
        nr_configurations: device.decimal("bNumConfigurations")?,
        configuration: string(device, "configuration"),
    })
}

fn usb_interface(device: &Device) -> Option<UsbInterface> {
    Some(UsbInterface {
        parent: parent(device)?,
        class_code: usb_class(device, "bInterface")?,
        number: device.hex("bInterfaceNumber")?,
        nr_endpoints: device.hex("bNumEndpoints")?,
        alternate_setting: device.decimal("bAlternateSetting").unwrap_or(0),
        name: string(device, "interface"),
        ..UsbInterface::default()
    })
}

fn pci(device: &Device) -> Option<Pci> {
    Some(Pci {
        parent: parent(device)?,
        vendor_id: device.hex("vendor")?,
        device_id: device.hex("device")?,
        subsystem_vendor_id: device.hex("subsystem_vendor")?,
        subsystem_device_id: device.hex("subsystem_device")?,
        class_code: device.hex("class")?,
        revision: device.hex("revision")?,
        ..Pci::default()
    })
}
