// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Which kernels and which QEMU a rig runs.

use serde::Deserialize;

use super::kernel::Kernel;
use super::stock_qemu::StockQemu;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Versions {
    pub guest: Kernel,
    pub driver_vm: Kernel,
    /// The VMs' QEMU, if it is not our own build.
    #[serde(skip)]
    pub qemu: Option<StockQemu>,
}

#[derive(clap::Args)]
pub struct VersionArgs {
    /// The guest's kernel
    #[arg(long, value_name = "VERSION", value_enum, default_value_t)]
    kernel: Kernel,
    /// The driver VM's kernel
    #[arg(long, value_name = "VERSION", value_enum, default_value_t)]
    driver_kernel: Kernel,
    /// Give both the debug kernel, and fail if KASAN, lockdep or kmemleak reports anything
    #[arg(long, conflicts_with_all = ["kernel", "driver_kernel"])]
    debug_kernel: bool,
    /// Run the VMs on this release's unpatched QEMU
    #[arg(long, value_name = "RELEASE", value_enum)]
    qemu: Option<StockQemu>,
}

impl VersionArgs {
    pub fn versions(&self) -> Versions {
        let unless_debug = |kernel| match self.debug_kernel {
            true => Kernel::Debug,
            false => kernel,
        };
        Versions {
            guest: unless_debug(self.kernel),
            driver_vm: unless_debug(self.driver_kernel),
            qemu: self.qemu,
        }
    }
}
