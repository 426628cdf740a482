// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps one driver VM running, by starting another when it exits or its pulse stops.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use devfile_base::sys;
use tokio::process::Child;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::child;
use super::console::Console;
use super::qemu::Qemu;
use crate::cmd::driver_vm::init::PULSE_PERIOD;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// The back-off is reset after a VM has been up for this long.
const STABLE_AFTER: Duration = Duration::from_secs(60);

/// Silence is counted in ticks, so that time during which this process was stopped or frozen does
/// not count.
const TICK: Duration = Duration::from_secs(1);

/// How long to wait for the rest of a dead VM's output. A script around QEMU may have left its
/// pipes open.
const DRAIN: Duration = Duration::from_secs(5);

pub struct Watchdog {
    pub qemu: Qemu,
    pub console: Console,
    pub boot_timeout: Duration,
    pub hang_timeout: Duration,
    pub running: Option<Child>,
}

/// When a VM came up, if it did, and why it ended.
struct Outcome {
    up_since: Option<Instant>,
    reason: String,
}

impl Watchdog {
    /// Returns only if the first VM does not come up, since a restart would fail in the same way.
    pub async fn keep_running(&mut self) -> anyhow::Error {
        let mut has_worked = false;
        let mut backoff = FIRST_BACKOFF;
        loop {
            let Outcome { up_since, reason } =
                self.run_one().await.unwrap_or_else(|error| Outcome {
                    up_since: None,
                    reason: format!("{error:#}"),
                });
            has_worked |= up_since.is_some();
            if !has_worked {
                return anyhow!("the driver VM did not come up: {reason}");
            }
            if up_since.is_some_and(|since| since.elapsed() >= STABLE_AFTER) {
                backoff = FIRST_BACKOFF;
            }
            // Bypass the log's rate limit, which the VM's own lines may have used up.
            devfile_base::logging::line(format_args!(
                "the driver VM has failed: {reason}: starting another in {backoff:?}"
            ));
            sleep(backoff).await;
            backoff = (2 * backoff).min(MAX_BACKOFF);
        }
    }

    pub async fn stop(&mut self) {
        if let Some(qemu) = &mut self.running {
            child::end(qemu).await;
        }
    }

    async fn run_one(&mut self) -> Result<Outcome> {
        let (console, console_port) = UnixStream::pair()?;
        let (pulses, pulse_port) = UnixStream::pair()?;
        let (events, monitor) = UnixStream::pair()?;
        let (messages, stderr) = std::io::pipe()?;
        let pulse = listen(pulses)?;
        let shutdown = await_shutdown(events.try_clone()?)?;
        let output = self.console.follow(console, messages)?;
        let (qemu, mut late_links) = self.qemu.spawn(console_port, pulse_port, monitor, stderr)?;
        let qemu = self.running.insert(qemu);
        let pid = qemu.id().unwrap_or_default();

        let mut up_since = None;
        let mut silence = Duration::ZERO;
        let reason = loop {
            tokio::select! {
                biased;
                status = qemu.wait() => break match status? {
                    status if status.success() => "it has shut down".into(),
                    status => format!("QEMU has ended ({status})"),
                },
                () = shutdown.notified() => {
                    child::kill_group(qemu).await?;
                    break "it has shut down".into();
                }
                () = pulse.notified() => {
                    silence = Duration::ZERO;
                    if up_since.is_none() {
                        up_since = Some(Instant::now());
                        devfile_base::logging::line(format_args!(
                            "the driver VM is up: QEMU is process {pid}"
                        ));
                    }
                }
                () = sleep(TICK) => silence += TICK,
            }
            if up_since.is_some() {
                // If QEMU has gone, the next round of the loop reports that.
                let _ = self.qemu.links.plug(&mut late_links, &events);
            }
            let (limit, option) = match up_since {
                Some(_) => (self.hang_timeout, "--hang-timeout"),
                None => (self.boot_timeout, "--boot-timeout"),
            };
            if silence >= limit {
                // SIGKILL and not SIGTERM, because QEMU itself may be what hangs.
                child::kill_group(qemu).await?;
                break format!("no sign of life for {limit:?} ({option})");
            }
        };
        let reason = match timeout(DRAIN, output.panic_message()).await {
            Ok(Some(panic)) => format!("{reason}, after \"{panic}\""),
            _ => reason,
        };
        Ok(Outcome { up_since, reason })
    }
}

fn listen(mut pulses: UnixStream) -> std::io::Result<Arc<Notify>> {
    let pulse = Arc::new(Notify::new());
    let own = pulse.clone();
    sys::spawn("pulse", move || {
        while pulses.read(&mut [0; 256]).is_ok_and(|count| count > 0) {
            own.notify_one();
            // Pause, so that a VM that floods the port cannot keep this process busy.
            std::thread::sleep(PULSE_PERIOD / 10);
        }
    })?;
    Ok(pulse)
}

/// Returns a `Notify` that is signalled at QMP's `SHUTDOWN` event, and logs QMP's errors.
fn await_shutdown(mut monitor: UnixStream) -> std::io::Result<Arc<Notify>> {
    let shutdown = Arc::new(Notify::new());
    let own = shutdown.clone();
    monitor.write_all(br#"{"execute": "qmp_capabilities"}"#)?;
    sys::spawn("qmp", move || {
        let messages = serde_json::Deserializer::from_reader(monitor).into_iter();
        for message in messages.map_while(Result::<serde_json::Value, _>::ok) {
            if let Some(error) = message["error"]["desc"].as_str() {
                log::warn!("cannot add a link to the driver VM: {error}");
            } else if message["event"] == "SHUTDOWN" {
                own.notify_one();
            }
        }
    })?;
    Ok(shutdown)
}
