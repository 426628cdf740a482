// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A fake driver that intercepts the engine's ioctls and commands. Like a real one, it follows the
//! pointers in its argument, and it checks that each points into the engine's memory. It writes an
//! engine address into every result field where the spec expects one, so that a leak is detected.

use std::cell::RefCell;
use std::ffi::c_long;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};

use devfile_base::limits::MAX_TRANSFER;
use devfile_protocol::{PAGE_SIZE, VARIABLES};
use devfile_table::format::IOC_SIZE_SHIFT;
use devfile_table::{Action, Buffer, Call, DIR_OUT, Reference, Results, Source, Table, Target};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::getpid;

use crate::InputReader;

thread_local! {
    static CURRENT: RefCell<Option<FakeDriver>> = const { RefCell::new(None) };
}

pub struct FakeDriver {
    pub spec: Table,
    pub variables: [u64; VARIABLES],
    /// The fuzzer's input that chooses the driver's result and the bytes that it writes.
    pub choices: Vec<u8>,
    /// The addresses that the engine has passed to the driver.
    pub addresses: Vec<u64>,
}

impl FakeDriver {
    /// Answers this thread's ioctls while `run` runs, and returns the addresses that the driver
    /// got.
    pub fn during(self, run: impl FnOnce()) -> Vec<u64> {
        devfile_base::sys::interrupt::FAKE.get_or_init(|| intercept);
        CURRENT.set(Some(self));
        run();
        CURRENT.take().unwrap().addresses
    }

    /// Handles a command. As a real driver does, it takes the command's number from the written
    /// data.
    fn write(&mut self, data: u64, len: u32) -> i64 {
        let mut number = [0; 4];
        let from = [iovec(data, number.len())];
        let valid = process_vm_readv(getpid(), &mut [IoSliceMut::new(&mut number)], &from);
        assert_eq!(valid, Ok(number.len()));
        let cmd = u32::from_le_bytes(number) | len << IOC_SIZE_SHIFT;
        self.call(cmd, data, true)
    }

    fn call(&mut self, cmd: u32, arg: u64, is_command: bool) -> i64 {
        let call = Call {
            cmd,
            arg,
            compat: false,
            max_bytes: MAX_TRANSFER,
        };
        let mut view = DriverView {
            variables: self.variables,
            ..DriverView::default()
        };
        let walked = match is_command {
            true => self.spec.walk_command(&call, &mut view),
            false => self.spec.walk(&call, &mut view),
        };
        let walked = walked.expect("a driver gets no call that its spec refuses");
        self.addresses.extend(&view.addresses);

        let mut reader = InputReader::new(&self.choices);
        let result = match i32::from(reader.mostly(0i16)).saturating_neg() {
            // After `ENODEV`, the engine might wait for the node to be unplugged.
            libc::ENODEV => -i64::from(libc::EIO),
            errno => -i64::from(errno.min(libc::EHWPOISON)),
        };
        for (buffer, bytes) in &mut view.buffers {
            let written = reader.blob();
            let len = written.len().min(bytes.len());
            if buffer.dir & DIR_OUT != 0 {
                bytes[..len].copy_from_slice(&written[..len]);
            }
        }
        for (parent, slot) in std::mem::take(&mut view.fd_out_slots) {
            let fd = if result < 0 || reader.rarely() {
                -1
            } else {
                new_eventfd()
            };
            view.set(parent, slot, &fd.to_ne_bytes());
        }
        if result >= 0 {
            view.engine_address = arg;
            // If this walk fails, so does the engine's, which reports the error.
            let _ = self
                .spec
                .walk_after(&call, &walked, &mut [0; VARIABLES], &mut view);
        }
        for (buffer, bytes) in view.buffers.iter().filter(|(b, _)| b.dir & DIR_OUT != 0) {
            let iovec = [iovec(buffer.address, bytes.len())];
            let written = process_vm_writev(getpid(), &[IoSlice::new(bytes)], &iovec);
            assert_eq!(written, Ok(bytes.len()));
        }
        result
    }
}

/// Returns the result of a system call if this thread's fake driver handles it.
fn intercept(number: c_long, [_, second, third, ..]: [u64; 5]) -> Option<i64> {
    CURRENT.with_borrow_mut(|current| {
        let driver = current.as_mut()?;
        match number {
            libc::SYS_ioctl => Some(driver.call(second.try_into().ok()?, third, false)),
            libc::SYS_write if driver.spec.flags() & devfile_table::COMMANDS != 0 => {
                Some(driver.write(second, third.try_into().ok()?))
            }
            _ => None,
        }
    })
}

/// A descriptor for the driver to return. It can be polled, and its reads never block.
fn new_eventfd() -> RawFd {
    let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_SEMAPHORE;
    OwnedFd::from(EventFd::from_value_and_flags(u32::MAX, flags).unwrap()).into_raw_fd()
}

fn iovec(address: u64, len: usize) -> RemoteIoVec {
    RemoteIoVec {
        base: address.try_into().unwrap(),
        len,
    }
}

#[derive(Default)]
struct DriverView {
    variables: [u64; VARIABLES],
    /// Each buffer, with its bytes up to the first fault.
    buffers: Vec<(Buffer, Vec<u8>)>,
    addresses: Vec<u64>,
    fd_out_slots: Vec<(u32, u32)>,
    /// The engine address that the driver writes into its results.
    engine_address: u64,
}

impl DriverView {
    /// Checks that `address` is NULL or mapped. That tells the engine's addresses from the guest's
    /// values, which are mostly too small to be mapped. Guard pages count as mapped.
    fn check_address(&mut self, address: u64) {
        if address != 0 {
            let page = iovec(address - address % PAGE_SIZE, 1).base;
            // SAFETY: this only asks whether the page is mapped.
            let result = unsafe { libc::msync(page as *mut _, 1, libc::MS_ASYNC) };
            assert_eq!(result, 0, "a driver was given the address {address:#x}");
            self.addresses.push(address);
        }
    }

    fn set(&mut self, buffer: u32, offset: u32, value: &[u8]) {
        self.buffers[buffer as usize].1[offset as usize..][..value.len()].copy_from_slice(value);
    }
}

impl Source for DriverView {
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32> {
        self.check_address(buffer.address);
        let mut bytes = vec![0; buffer.len as usize];
        let from = [iovec(buffer.address, bytes.len())];
        let valid = process_vm_readv(getpid(), &mut [IoSliceMut::new(&mut bytes)], &from);
        bytes.truncate(valid.unwrap_or(0));
        self.buffers.push((*buffer, bytes));
        Ok(())
    }

    fn refer(&mut self, reference: &Reference) -> Result<(), i32> {
        let fd = reference.value.cast_signed();
        match reference.target {
            Target::Kept { .. } => self.check_address(reference.value),
            Target::DescriptorIn if fd == -1 || fd == i64::from(RawFd::MAX) => {}
            Target::DescriptorIn => {
                let file = std::fs::metadata(format!("/proc/self/fd/{fd}"));
                let is_guests = fd > 2 && file.is_ok_and(|file| !file.is_file());
                assert!(is_guests, "a driver was given the descriptor {fd}");
            }
            Target::DescriptorOut { .. } => {
                assert_eq!(fd, -1, "the engine could take an old file for a new one");
                self.fd_out_slots.push((reference.parent, reference.slot));
            }
        }
        Ok(())
    }

    fn bytes(&self, index: u32) -> &[u8] {
        &self.buffers[index as usize].1
    }

    fn variable(&mut self, index: usize) -> u64 {
        self.variables[index]
    }
}

impl Results for DriverView {
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32> {
        let mut buffers = (0..).zip(&self.buffers);
        let found = buffers.find(|(_, (buffer, _))| (buffer.parent, buffer.slot) == (parent, slot));
        found.map(|(index, _)| index)
    }

    fn bytes(&self, index: u32) -> &[u8] {
        &self.buffers[index as usize].1
    }

    fn act(&mut self, action: &Action) -> Result<(), i32> {
        if let Action::Recall {
            buffer,
            offset,
            width: 8,
            ..
        } = *action
        {
            self.set(buffer, offset, &self.engine_address.to_ne_bytes());
        }
        Ok(())
    }
}
