// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves queues with a pool of threads, in the leader/followers pattern.
//!
//! The thread that takes a request also runs it. First it makes sure that kicks are enabled and
//! that another thread is waiting for them. So a call that blocks delays no other call, and a call
//! that does not block wakes no other thread.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devfile_base::sys;
use devfile_base::sys::Waker;

use crate::job::Job;
use crate::message::Service;
use crate::source::{Rings, Source};
use crate::{Notify, Ring, Spinner};

/// A thread that runs out of work exits if this many are already asleep.
const MAX_SLEEPERS: usize = 16;

/// A thread that has slept for this long frees its spare memory.
const IDLE: Duration = Duration::from_millis(250);

/// Dropping a pool kills its source. Each thread then exits when its current call returns.
pub struct Pool {
    close: Box<dyn Fn() + Send + Sync>,
}

struct Shared<Q> {
    source: Q,
    waker: Arc<Waker>,
    /// Locked by the one thread that may spin, which has kicks suppressed while it does.
    spinner: Mutex<Spinner>,
    threads: AtomicUsize,
    sleepers: AtomicUsize,
    max_threads: usize,
    closed: AtomicBool,
}

impl Pool {
    /// Serves `rings`. Up to `max_calls` calls may block at once without stalling them.
    pub fn start<S: Service>(
        service: Arc<S>,
        rings: &[Arc<Ring>],
        notify: Notify,
        max_calls: u32,
    ) -> io::Result<Self> {
        Self::on(service, Rings(rings.to_vec()), notify, max_calls)
    }

    /// Like [`Self::start`], for any source.
    pub fn on<S: Service>(
        service: Arc<S>,
        source: impl Source,
        notify: Notify,
        max_calls: u32,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            source,
            waker: Arc::new(Waker::new()?),
            spinner: Mutex::new(Spinner::new(notify)),
            threads: AtomicUsize::new(0),
            sleepers: AtomicUsize::new(0),
            max_threads: max_calls as usize + 2,
            closed: AtomicBool::new(false),
        });
        let own = shared.clone();
        let pool = Self {
            close: Box::new(move || {
                own.source.kill();
                own.closed.store(true, Ordering::SeqCst);
                own.waker.wake();
            }),
        };
        shared.source.wake_on_kick(&shared.waker)?;
        add_thread(&shared, &service)?;
        Ok(pool)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        (self.close)();
    }
}

fn add_thread<Q: Source, S: Service>(pool: &Arc<Shared<Q>>, service: &Arc<S>) -> io::Result<()> {
    let below_limit = |threads| (threads < pool.max_threads).then_some(threads + 1);
    if pool
        .threads
        .fetch_update(Ordering::SeqCst, Ordering::SeqCst, below_limit)
        .is_err()
    {
        return Ok(());
    }
    pool.sleepers.fetch_add(1, Ordering::SeqCst);
    let never_started = |pool: &Shared<Q>| {
        pool.sleepers.fetch_sub(1, Ordering::SeqCst);
        pool.threads.fetch_sub(1, Ordering::SeqCst);
    };
    let (own_pool, service) = (pool.clone(), service.clone());
    sys::spawn("pool", move || match service.new_thread() {
        Ok(state) => Thread {
            pool: &own_pool,
            service: &service,
            state,
            job: Job::new(&own_pool.source),
        }
        .run(),
        Err(error) => {
            log::warn!("cannot set up a thread: {error}");
            never_started(&own_pool);
        }
    })
    .inspect_err(|_| never_started(pool))
}

/// For the fuzz targets: answers the next request as a pool would, but on this thread and without
/// [`Service::admit`].
pub fn serve_one<S: Service>(ring: &Arc<Ring>, service: &S, state: &mut S::Thread) {
    let source = Rings(vec![ring.clone()]);
    let mut job = Job::new(&source);
    if job.take(None, |_| {}).taken {
        let written = job.answer(service, state);
        let _ = job.complete(written, false);
    }
}

struct Thread<'a, Q: Source, S: Service> {
    pool: &'a Arc<Shared<Q>>,
    service: &'a Arc<S>,
    state: S::Thread,
    job: Job<'a, Q>,
}

impl<Q: Source, S: Service> Thread<'_, Q, S> {
    /// The thread's main loop. `add_thread` has already counted the thread as a sleeper.
    fn run(mut self) {
        let pool = self.pool;
        loop {
            self.sleep();
            pool.sleepers.fetch_sub(1, Ordering::SeqCst);
            if pool.closed.load(Ordering::SeqCst) {
                pool.waker.wake();
                break;
            }
            let mut taken = self.take(None);
            while taken {
                let written = self.answer();
                taken = self.complete_and_spin(written);
            }
            let has_room = |sleepers| (sleepers < MAX_SLEEPERS).then_some(sleepers + 1);
            if pool
                .sleepers
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, has_room)
                .is_err()
            {
                break;
            }
        }
        pool.threads.fetch_sub(1, Ordering::SeqCst);
    }

    fn sleep(&mut self) {
        if !self.service.has_spare(&self.state) {
            return self.pool.waker.wait(None);
        }
        let began = Instant::now();
        self.pool.waker.wait(Some(IDLE));
        if began.elapsed() >= IDLE {
            self.service.free_spare(&mut self.state);
        }
    }

    /// Takes one request if there is one, and wakes a follower if there are more.
    fn take(&mut self, spinner: Option<&mut Spinner>) -> bool {
        let admit = |header: &_| self.service.admit(&mut self.state, header);
        let found = self.job.take(spinner, admit);
        if found.more {
            self.pool.waker.wake();
        }
        found.taken
    }

    fn answer(&mut self) -> usize {
        if self.pool.sleepers.load(Ordering::SeqCst) == 0
            && let Err(error) = add_thread(self.pool, self.service)
        {
            log::warn!("cannot start a thread, so calls may wait for each other: {error}");
        }
        self.job.answer(&**self.service, &mut self.state)
    }

    /// Completes the current request, then spins if no other thread does. Returns whether that has
    /// found and taken another request.
    fn complete_and_spin(&mut self, written: usize) -> bool {
        let spinner = self.pool.spinner.try_lock().ok();
        let mut spinner = spinner.and_then(|mut s| s.wants_to_spin().then_some(s));
        self.job.complete(written, spinner.is_some()).is_ok()
            && spinner.is_some()
            && self.take(spinner.as_deref_mut())
    }
}
