// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The records of a node's identity. They mirror `virtio_devfile_identity.h`.

shared_with_c! {
    const USB_DEVICE: u32 = 1;
    const USB_INTERFACE: u32 = 2;
    const PCI: u32 = 3;
    const PLATFORM: u32 = 4;
    const ATTRIBUTE: u32 = 5;

    const DRIVER_SIZE: usize = 32;
    const STRING_SIZE: usize = 256;
    const MAX_USB_CLASSES: usize = 32;
    const PATH_SIZE: usize = 64;
    const MAX_VALUE_SIZE: usize = 4096;
    const PLACE: &str = "@place";
    const LINK_NAME: &str = "@name";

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
        reserved: [u8; 3],
        name: [u8; STRING_SIZE],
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
}
