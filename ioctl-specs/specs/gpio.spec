# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# GPIO chips: gpio_fileops in drivers/gpio/gpiolib-cdev.c.
spec gpio
shim gpio
include <linux/gpio.h>
include <time.h>

match subsystem gpio name gpiochip[0-9]*
sharing concurrent
allow read

queries GPIO_GET_CHIPINFO_IOCTL, GPIO_*GET_LINEINFO*

# A file's first watch decides whether `read` returns version 1 or version 2 structs, so the data is
# walked one 64-bit word at a time. A read returns only whole structs, and in both versions the
# timestamp comes straight after the line's information.
variable change_size
variable info_size
variable walked
data __u64 after {
    if walked == info_size { self: time CLOCK_MONOTONIC }
    set walked = walked + sizeof(__u64)
    if walked >= change_size { set walked = 0 }
}

ioctl GPIO_GET_CHIPINFO_IOCTL: out struct gpiochip_info
ioctl GPIO_GET_LINEINFO_UNWATCH_IOCTL: in __u32 misdeclared

# Version 2
ioctl GPIO_V2_GET_LINEINFO_IOCTL: inout struct gpio_v2_line_info
ioctl GPIO_V2_GET_LINEINFO_WATCH_IOCTL: inout struct gpio_v2_line_info after {
    set change_size = sizeof(struct gpio_v2_line_info_changed)
    set info_size = sizeof(struct gpio_v2_line_info)
}
ioctl GPIO_V2_GET_LINE_IOCTL: inout struct gpio_v2_line_request {
    refuse EOPNOTSUPP "the guest lacks a timestamp engine's clock" if
        config.flags & GPIO_V2_LINE_FLAG_EVENT_CLOCK_HTE
    each config.attrs {
        refuse EOPNOTSUPP "the guest lacks a timestamp engine's clock" if
            position() < config.num_attrs && attr.id == GPIO_V2_LINE_ATTR_ID_FLAGS &&
            attr.flags & GPIO_V2_LINE_FLAG_EVENT_CLOCK_HTE
    }
    fd: fd out gpio_lines
}

# Version 1
ioctl GPIO_GET_LINEINFO_IOCTL: inout struct gpioline_info
ioctl GPIO_GET_LINEINFO_WATCH_IOCTL: inout struct gpioline_info after {
    set change_size = sizeof(struct gpioline_info_changed)
    set info_size = sizeof(struct gpioline_info)
}
ioctl GPIO_GET_LINEHANDLE_IOCTL: inout struct gpiohandle_request { fd: fd out gpio_v1_handle }
ioctl GPIO_GET_LINEEVENT_IOCTL: inout struct gpioevent_request { fd: fd out gpio_v1_event }
