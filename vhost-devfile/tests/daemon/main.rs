// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests of the real binary through its sockets, with a user-space front end and no VM.

mod batches;
mod blocking;
mod borrowed_disk;
mod command_line;
mod commands;
mod config;
mod costs;
mod dirty_log;
mod doctor;
mod files;
mod guests;
mod handoff;
mod hostile_driver_vm;
mod hostile_guest;
mod hostile_ioctls;
mod hotplug;
mod image;
mod libvirt;
mod lifetime;
mod limits;
mod list;
mod load;
mod locks;
mod malformed;
mod mappings;
mod offer;
mod policy;
mod ram_checks;
mod readiness;
mod reattach;
mod references;
mod relay;
mod relay_nodes;
mod released;
mod revocations;
mod sandbox;
mod shadows;
mod shared_relay;
mod sockets;
mod spools;
mod status;
mod supervised_vm;
mod support;
mod trace;
