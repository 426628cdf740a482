// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The records of a node's identity. They mirror `virtio_devfile_identity.h`.

shared_with_c! {
    const USB_DEVICE: u32 = 1;
    const USB_INTERFACE: u32 = 2;
    const PCI: u32 = 3;
    const PLATFORM: u32 = 4;
    const ATTRIBUTE: u32 = 5;
    const USB_DETAILS: u32 = 16;
    const USB_DESCRIPTORS: u32 = 17;
    const USB_SIBLING: u32 = 18;
    const SETTING: u32 = 19;

    const DRIVER_SIZE: usize = 32;
    const STRING_SIZE: usize = 256;
    const MAX_USB_CLASSES: usize = 32;
    const MAX_USB_DEPTH: usize = 7;
    const MAX_USB_CONFIGURATIONS: usize = 8;
    const PATH_SIZE: usize = 64;
    const MAX_VALUE_SIZE: usize = 4096;
    const PLACE: &str = "@place";
    const LINK_NAME: &str = "@name";
    const SETTING_READABLE: u32 = 0x1;
    const SETTING_WRITABLE: u32 = 0x2;
    const IN_PARENT: &str = "device/";
    const ALLOWED: &str = "@allowed/";

    struct Record = record {
        kind: u32,
        len: u32,
    }

    struct Parent = parent {
        key: u64,
        driver: [u8; DRIVER_SIZE],
    }

    struct UsbClass = usb_class {
        base: u8,
        subclass: u8,
        protocol: u8,
    }

    struct UsbDevice = usb_device {
        parent: Parent,
        vendor_id: u16,
        product_id: u16,
        release: u16,
        usb_version: u16,
        speed: u32,
        class_code: UsbClass,
        nr_interfaces: u8,
        configuration: u8,
        nr_classes: u8,
        reserved: [u8; 6],
        classes: [UsbClass; MAX_USB_CLASSES],
        manufacturer: [u8; STRING_SIZE],
        product: [u8; STRING_SIZE],
        serial: [u8; STRING_SIZE],
    }

    struct UsbInterface = usb_interface {
        parent: Parent,
        class_code: UsbClass,
        number: u8,
        nr_endpoints: u8,
        alternate_setting: u8,
        reserved: [u8; 2],
        name: [u8; STRING_SIZE],
    }

    struct UsbDetails = usb_details {
        controller: u32,
        root_speed: u32,
        max_power: u16,
        bus: u8,
        address: u8,
        ports: [u8; MAX_USB_DEPTH],
        attributes: u8,
        rx_lanes: u8,
        tx_lanes: u8,
        max_packet_size: u8,
        nr_configurations: u8,
        configuration: [u8; STRING_SIZE],
    }

    struct Pci = pci {
        parent: Parent,
        vendor_id: u16,
        device_id: u16,
        subsystem_vendor_id: u16,
        subsystem_device_id: u16,
        class_code: u32,
        revision: u8,
        reserved: [u8; 3],
    }

    struct Attribute = attribute {
        path: [u8; PATH_SIZE],
    }

    struct Setting = setting {
        path: [u8; PATH_SIZE],
        flags: u32,
        reserved: u32,
    }
}
