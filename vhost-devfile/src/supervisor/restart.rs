// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps one guest's worker running, by starting another whenever it exits.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::io::AsyncWriteExt;

use super::spawn::{SpawnedWorker, WorkerSpawner};
use crate::worker::VmChannels;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// The longest that the back-off keeps a QEMU waiting.
const LONGEST_WAIT: Duration = Duration::from_millis(400);

/// The back-off is reset after a worker has run for this long.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// How long a killed worker gets to close its files. A serial port may drain for longer.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub async fn keep_running(
    spawner: &WorkerSpawner,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(stop);
    let mut backoff = FIRST_BACKOFF;
    loop {
        let started = Instant::now();
        let ended = run_worker(spawner, &mut stop).await;
        let Some(status) = ended.context("cannot start a worker")? else {
            return Ok(());
        };
        if let Some(monitoring) = &spawner.monitoring {
            monitoring.worker_has_ended(!status.success());
        }
        // Success is the normal case: a worker exits when its guest has gone.
        if status.success() || started.elapsed() >= STABLE_AFTER {
            backoff = FIRST_BACKOFF;
        }
        let mut pause = FIRST_BACKOFF.saturating_sub(started.elapsed());
        if !status.success() {
            let label = spawner.label().unwrap_or_default();
            log::warn!("{label}the worker has failed ({status}): starting another in {backoff:?}");
            pause = backoff;
            backoff = (2 * backoff).min(MAX_BACKOFF);
        }
        tokio::select! {
            () = &mut stop => return Ok(()),
            () = back_off(spawner, pause) => {}
        }
    }
}

/// Sleeps for `pause`, or less if a QEMU has connected. An unpatched QEMU's monitor stands still
/// until a worker answers, and QEMU 7.2 would not try again if we hung up.
async fn back_off(spawner: &WorkerSpawner, pause: Duration) {
    let end = Instant::now() + pause;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        tokio::time::sleep(left.min(LONGEST_WAIT)).await;
        let is_awaited = match &spawner.channels {
            VmChannels::Guest(guest) => guest.has_caller(),
            VmChannels::GuestAndLink(guest, link) => guest.has_caller() || link.has_caller(),
            VmChannels::LinkNode(_) => false,
        };
        if is_awaited && left > LONGEST_WAIT {
            return log::info!("a QEMU is waiting: starting the next worker now");
        }
    }
}

/// Runs one worker, and returns its exit status, or `None` if `stop` resolved first.
async fn run_worker(
    spawner: &WorkerSpawner,
    stop: impl Future<Output = ()>,
) -> std::io::Result<Option<ExitStatus>> {
    let SpawnedWorker {
        mut child,
        config,
        log_end,
        registrations: _until_it_has_ended,
    } = spawner.spawn()?;
    let stdin = child.stdin.take();
    let work = async {
        if let Some(mut stdin) = stdin {
            // The write fails only if the worker has died, which its exit status reports.
            let _ = stdin.write_all(&config).await;
        }
        child.wait().await
    };
    let status = tokio::select! {
        biased;
        () = stop => None,
        status = work => Some(status?),
    };
    let end = async {
        // SIGKILL is enough: a worker has no state to save, and the kernel closes its files.
        let _ = child.kill().await;
        log_end.await
    };
    let _ = tokio::time::timeout(EXIT_GRACE, end).await;
    Ok(status)
}
