// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps one guest's worker running.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::io::AsyncWriteExt;

use super::launch::{Launched, Launcher};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// A worker that has lasted this long was not failing at its start.
const SETTLED: Duration = Duration::from_secs(10);

/// How long a killed worker gets to close its files. A serial port may drain for longer.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub async fn keep_worker(
    launcher: &Launcher,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(stop);
    let mut backoff = FIRST_BACKOFF;
    loop {
        let started = Instant::now();
        let Some(status) = run_worker(launcher, &mut stop)
            .await
            .context("cannot start a worker")?
        else {
            return Ok(());
        };
        if let Some(watched) = &launcher.watched {
            watched.worker_has_ended(!status.success());
        }
        // A worker ends by itself when its guest has gone.
        if status.success() || started.elapsed() >= SETTLED {
            backoff = FIRST_BACKOFF;
        }
        let mut pause = FIRST_BACKOFF.saturating_sub(started.elapsed());
        if !status.success() {
            let label = launcher.label().unwrap_or_default();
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

/// Returns `None` if `stop` came first.
async fn run_worker(
    launcher: &Launcher,
    stop: impl Future<Output = ()>,
) -> std::io::Result<Option<ExitStatus>> {
    let Launched {
        mut child,
        config,
        log_end,
        holdings: _until_it_has_ended,
    } = launcher.launch()?;
    let stdin = child.stdin.take();
    let work = async {
        if let Some(mut stdin) = stdin {
            // A worker that does not read this has died, which its status will say.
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
        // A worker has no state to save: the kernel closes its files.
        let _ = child.kill().await;
        log_end.await
    };
    let _ = tokio::time::timeout(EXIT_GRACE, end).await;
    Ok(status)
}
