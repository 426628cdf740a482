// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#![no_main]

devfile_fuzz::fuzz!(devfile_fuzz::guest_driver::answers::TARGET);
