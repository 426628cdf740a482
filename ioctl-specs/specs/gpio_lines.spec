# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# What GPIO_V2_GET_LINE_IOCTL returns: line_fileops in drivers/gpio/gpiolib-cdev.c.
spec gpio_lines
include <linux/gpio.h>
include <time.h>

allow read

# Each line has its own clock, which may change while events are queued, and an event does not name
# its clock. So infer it from the time: 2^59 ns is a date in 1988, or an uptime of 18 years.
data struct gpio_v2_line_event after {
    if timestamp_ns >> 59 {
        timestamp_ns: time CLOCK_REALTIME
    } else {
        timestamp_ns: time CLOCK_MONOTONIC
    }
}

ioctl GPIO_V2_LINE_GET_VALUES_IOCTL: inout struct gpio_v2_line_values
ioctl GPIO_V2_LINE_SET_VALUES_IOCTL: in struct gpio_v2_line_values misdeclared
ioctl GPIO_V2_LINE_SET_CONFIG_IOCTL: in struct gpio_v2_line_config misdeclared {
    refuse EOPNOTSUPP "the guest lacks a timestamp engine's clock" if
        flags & GPIO_V2_LINE_FLAG_EVENT_CLOCK_HTE
    each attrs {
        refuse EOPNOTSUPP "the guest lacks a timestamp engine's clock" if
            position() < num_attrs && attr.id == GPIO_V2_LINE_ATTR_ID_FLAGS &&
            attr.flags & GPIO_V2_LINE_FLAG_EVENT_CLOCK_HTE
    }
}
