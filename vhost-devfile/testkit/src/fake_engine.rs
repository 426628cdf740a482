// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A fake driver VM and engine, so that the relay can be measured without a VM.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use devfile_protocol::link::{OP_PING, QUEUE_DOORBELL};
use devfile_protocol::{OP_READ, QUEUE_CONTROL, QUEUE_REQUEST};
use nix::unistd::{Pid, gettid};

use crate::driver_vm::{DriverVm, zero_named};

/// How often the thread wakes to check for a ping, or for the request to stop.
const TICK: Duration = Duration::from_millis(200);

/// A thread that sleeps on the doorbell, and answers each read with one byte from /dev/zero.
pub struct FakeEngine {
    pub thread_id: Pid,
    done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl FakeEngine {
    pub fn start(link_socket: &Path) -> Result<Self> {
        let mut vm = DriverVm::connect(link_socket);
        vm.offer(&[zero_named(b"zero")], 1);
        let done = Arc::new(AtomicBool::new(false));
        let (own_done, (send_id, id)) = (done.clone(), sync_channel(1));
        let thread = std::thread::spawn(move || {
            let _ = send_id.send(gettid());
            if let Err(error) = serve(vm, &own_done) {
                eprintln!("the fake engine has failed: {error:#}");
            }
        });
        Ok(Self {
            thread_id: id.recv()?,
            thread: Some(thread),
            done,
        })
    }
}

fn serve(mut vm: DriverVm, done: &AtomicBool) -> Result<()> {
    const DOORBELL: usize = QUEUE_DOORBELL + QUEUE_REQUEST;
    let mut zero = File::open("/dev/zero")?;
    vm.device.queues[DOORBELL].kick_on_send = false;
    let mut buffer = vm.device.queues[DOORBELL].send(&[], 1)?;
    while !done.load(Ordering::Relaxed) {
        while let Some(chain) = vm.try_take(QUEUE_REQUEST) {
            let mut byte = [0];
            let data = &mut byte[..usize::from(chain.request().0.op == OP_READ)];
            zero.read_exact(data)?;
            vm.answer(&chain, data.len().try_into()?, data);
        }
        if let Some(chain) = vm.try_take(QUEUE_CONTROL)
            && chain.request().0.op == OP_PING
        {
            vm.answer(&chain, 0, &[]);
        }
        let doorbell = &mut vm.device.queues[DOORBELL];
        if doorbell.wait_at_most(buffer, TICK)?.is_some() {
            buffer = doorbell.send(&[], 1)?;
        }
    }
    Ok(())
}

impl Drop for FakeEngine {
    fn drop(&mut self) {
        self.done.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
