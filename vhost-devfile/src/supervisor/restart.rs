// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps one guest's worker running, by starting another whenever it exits.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::io::AsyncWriteExt;

use super::spawn::{SpawnedWorker, WorkerSpawner};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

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
            () = tokio::time::sleep(pause) => {}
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
