// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Fetches and builds what the subcommands need. Whatever is slow to build is cached.

mod apt;
pub mod arm64;
pub mod boot;
mod debug_kernel;
pub mod extra_packages;
pub mod kernel;
pub mod kvm;
pub mod layers;
pub mod linux;
pub mod modules;
mod overlay;
pub mod packages;
pub mod qemu;
pub mod root;
pub mod stock_qemu;
pub mod test_modules;
pub mod tools;
pub mod versions;
pub mod virtiofsd;

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::agent::Deadline;
use crate::checkout;
use crate::cmd::Run;
use arm64::Arm64;
use boot::Boot;
use kernel::Kernel;
use root::Root;
use stock_qemu::StockQemu;
use versions::Versions;

/// How many times longer everything may take on the debug kernel.
const DEBUG_SLOWDOWN: u32 = 5;
const NESTED_SLOWDOWN: u32 = 4;

/// Everything that must be built to boot a rig: the VMs' system and kernel, QEMU, and our own code.
pub struct Artifacts {
    pub root: Root,
    pub boot: Boot,
    /// Our own build, or that of `stock_qemu`.
    pub qemu: PathBuf,
    /// The QEMU that all VMs run on, if not our own.
    pub stock_qemu: Option<StockQemu>,
    /// `None` for a native run, which forwards nothing.
    pub product: Option<Product>,
    /// What runs within the VMs, if they are arm64.
    pub arm64: Option<Arm64>,
    /// The driver VM's artifacts, if its kernel differs from the guest's.
    driver_vm: Option<Box<Artifacts>>,
    /// The outer VM's artifacts, if its kernel differs from the guest's.
    outer_vm: Option<Box<Artifacts>>,
    is_nested: bool,
}

/// The builds of this project's own code that a rig runs.
pub struct Product {
    /// A tree to lay over the root, with the modules and their index.
    pub modules: PathBuf,
    pub daemon: PathBuf,
}

impl Artifacts {
    /// Enough for a native run. The modules and the daemon are not built, so they need not compile.
    pub fn native(kernel: Kernel) -> Result<Self> {
        Self::native_on(kernel, None)
    }

    pub fn native_on(kernel: Kernel, stock_qemu: Option<StockQemu>) -> Result<Self> {
        Self::of_root(kernel.root()?, stock_qemu)
    }

    fn of_root(root: Root, stock_qemu: Option<StockQemu>) -> Result<Self> {
        Ok(Self {
            boot: Boot::get(&root)?,
            qemu: stock_qemu.map_or_else(qemu::get, StockQemu::get)?,
            stock_qemu,
            product: None,
            arm64: None,
            driver_vm: None,
            outer_vm: None,
            is_nested: false,
            root,
        })
    }

    pub fn all() -> Result<Self> {
        Self::with_versions(Versions::default())
    }

    pub fn with_versions(versions: Versions) -> Result<Self> {
        let mut artifacts = Self::with_product(versions.guest, versions.qemu)?;
        if versions.driver_vm != versions.guest {
            let driver_vm = Self::with_product(versions.driver_vm, versions.qemu)?;
            artifacts.driver_vm = Some(Box::new(driver_vm));
        }
        Ok(artifacts)
    }

    /// Builds the daemon while the VMs' system is being made, which uses only one processor.
    pub fn for_demo(stock_qemu: Option<StockQemu>) -> Result<Self> {
        // Install these first, because only one installation can run at a time.
        packages::install(packages::WORKSPACE)?;
        packages::install(packages::ROOT)?;
        thread::scope(|scope| {
            let daemon = scope.spawn(|| release_binary("vhost-devfile"));
            let mut artifacts = Self::of_root(Root::for_demo()?, stock_qemu)?;
            artifacts.product = Some(Product {
                modules: modules::installed(&artifacts.root)?,
                daemon: daemon.join().expect("a panic aborts")?,
            });
            Ok(artifacts)
        })
    }

    /// Emulated arm64 VMs on Debian's QEMU. The daemon on this machine is the usual one.
    pub fn for_arm64() -> Result<Self> {
        let root = arm64::root()?;
        Ok(Self {
            boot: Boot::get(&root)?,
            qemu: arm64::qemu()?,
            stock_qemu: Some(StockQemu::Trixie),
            product: Some(Product {
                modules: modules::installed(&root)?,
                daemon: release_binary("vhost-devfile")?,
            }),
            arm64: Some(Arm64::build()?),
            driver_vm: None,
            outer_vm: None,
            is_nested: false,
            root,
        })
    }

    /// For the nested modes, in which only the outer VM's kernel can be chosen.
    pub fn nested(versions: Versions) -> Result<Self> {
        ensure!(
            versions.qemu.is_none(),
            "the nested modes have only our own QEMU: leave out --qemu"
        );
        let mut artifacts = Self::all()?;
        artifacts.is_nested = true;
        if versions != Versions::default() {
            ensure!(
                versions.guest == Kernel::Debug,
                "the nested modes need the default kernel, or --debug-kernel for the outer VM"
            );
            artifacts.outer_vm = Some(Box::new(Self::native(Kernel::Debug)?));
        }
        Ok(artifacts)
    }

    pub fn product(&self) -> Result<&Product> {
        self.product
            .as_ref()
            .context("the product has not been built")
    }

    pub fn of_driver_vm(&self) -> &Self {
        self.driver_vm.as_deref().unwrap_or(self)
    }

    pub fn of_outer_vm(&self) -> &Self {
        self.outer_vm.as_deref().unwrap_or(self)
    }

    pub fn has_debug_kernel(&self) -> bool {
        let all = [self, self.of_driver_vm(), self.of_outer_vm()];
        all.iter()
            .any(|artifacts| artifacts.root.kernel == Kernel::Debug)
    }

    /// A deadline that allows for the speed of these kernels, and of nesting.
    pub fn deadline(&self) -> Deadline {
        let factor = |applies, slowdown| if applies { slowdown } else { 1 };
        let debug = factor(self.has_debug_kernel(), DEBUG_SLOWDOWN);
        Deadline::stretched(debug * factor(self.is_nested, NESTED_SLOWDOWN))
    }

    fn with_product(kernel: Kernel, stock_qemu: Option<StockQemu>) -> Result<Self> {
        let mut artifacts = Self::native_on(kernel, stock_qemu)?;
        artifacts.product = Some(Product {
            modules: modules::installed(&artifacts.root)?,
            daemon: release_binary("vhost-devfile")?,
        });
        Ok(artifacts)
    }
}

/// Builds a package of the workspace in release mode, and returns its binary.
pub fn release_binary(package: &str) -> Result<PathBuf> {
    packages::install(packages::WORKSPACE)?;
    checkout::cargo()
        .args(["build", "--release", "--package", package])
        .run()?;
    Ok(checkout::target_dir()?.join("release").join(package))
}
