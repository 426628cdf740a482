// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The engine in a driver VM: it serves the arena's rings, and takes its specs from the relay.

mod holds;
mod hypercalls;
mod link_node;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use devfile_base::limits::{MAX_CALLS, MAX_CONTROL_CALLS};
use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_control::node_registry::{Binding, NodeProvider};
use devfile_engine::Engine;
use devfile_ipc::arbiter::{GuestPriority, client};
use devfile_node::{Description, NodeKey, Origin};
use devfile_protocol::{self as wire, link};
use devfile_table::Table;
use devfile_virtio::message::{Message, Service};
use devfile_virtio::pool::Pool;
use devfile_virtio::{EventRing, Notify, Ring};
use nix::Result;
use nix::errno::Errno;
use serde::de::DeserializeOwned;

use self::holds::Holds;
use self::hypercalls::{Channel, Events};
pub use self::link_node::LinkNode;
use super::inventory;
use super::local_nodes::LocalNodes;

/// The control calls that the relay may have in flight besides those for the guest's mappings: an
/// `OP_WATCH`, an `OP_REPORT` and an `OP_SEAT`.
const RELAYS_OWN_CALLS: u32 = 3;

/// Serves one session. The process must exit afterwards, which closes the guest's files.
pub fn run(
    link: LinkNode,
    inventory: Arc<inventory::Client>,
    arbiter: UnixStream,
    notify: Option<Notify>,
) -> anyhow::Result<()> {
    let rings = link.rings().context("cannot start the link's rings")?;
    let service = Arc::new(LinkControl {
        link,
        rings: rings.clone(),
        inventory,
        notify,
        session: Mutex::new(None),
        holds: Holds::default(),
        foreground: Mutex::default(),
    });
    let own = service.clone();
    client::start(arbiter, move |priority, _| {
        own.note_foreground(priority.foreground)
    })?;
    let control = &rings[wire::QUEUE_CONTROL..=wire::QUEUE_CONTROL];
    let max_calls = MAX_CONTROL_CALLS + RELAYS_OWN_CALLS;
    let _pool = Pool::start(service.clone(), control, Notify::Interrupt, max_calls)?;
    Ok(service.link.wait_until_over()?)
}

struct Session {
    provider: LocalNodes,
    through_kvm: bool,
    revokes: bool,
    reattaches: bool,
    _pool: Pool,
}

/// Answers the relay on the arena's control ring.
struct LinkControl {
    link: LinkNode,
    rings: Vec<Arc<Ring>>,
    inventory: Arc<inventory::Client>,
    notify: Option<Notify>,
    /// Set by the relay's `OP_HELLO`, once a guest has connected.
    session: Mutex<Option<Arc<Session>>>,
    holds: Holds,
    foreground: Mutex<Foreground>,
}

#[derive(Default)]
struct Foreground {
    /// Whether the guest is in the foreground, as the relay knows it or is about to learn.
    is_ours: bool,
    chords: u32,
}

/// Returns `flag` if `is_set`, and otherwise 0.
fn flag_if<T: Default>(is_set: bool, flag: T) -> T {
    if is_set { flag } else { T::default() }
}

fn encode(key: NodeKey, node: &Description) -> link::Description {
    // Text that does not fit is sent empty. The host only matches specs against it.
    link::Description {
        key,
        origin: match node.origin {
            Origin::Path => link::ORIGIN_PATH,
            Origin::Usb => link::ORIGIN_USB,
            Origin::Related => link::ORIGIN_RELATED,
        },
        flags: flag_if(node.is_raw_input, link::NODE_RAW_INPUT),
        major: node.major,
        minor: node.minor,
        name: wire::field(&node.name).unwrap_or([0; _]),
        subsystem: wire::field(&node.subsystem).unwrap_or([0; _]),
        path: wire::field(&node.path.to_string_lossy()).unwrap_or([0; _]),
    }
}

fn get_sized(message: &mut Message, size: usize, limit: usize) -> Result<Vec<u8>> {
    if size > limit {
        return Err(Errno::E2BIG);
    }
    let mut bytes = vec![0; size];
    message.get_bytes(&mut bytes).map(|()| bytes)
}

fn get_table(message: &mut Message, size: u32) -> Result<Table> {
    let bytes = get_sized(message, size as usize, wire::MAX_SPEC_SIZE)?;
    Table::parse(&bytes).map_err(|error| {
        log::warn!("cannot use a spec from the host: {error}");
        Errno::EINVAL
    })
}

fn get_texts(message: &mut Message, size: u32) -> Result<Vec<String>> {
    let bytes = get_sized(message, size as usize, wire::MAX_SPEC_SIZE)?;
    let texts = String::from_utf8(bytes).map_err(|_| Errno::EPROTO)?;
    Ok(texts.split_terminator('\0').map(str::to_owned).collect())
}

fn get_json<T: DeserializeOwned>(message: &mut Message, size: usize) -> Result<T> {
    let bytes = get_sized(message, size, link::MAX_CHECKPOINT)?;
    serde_json::from_slice(&bytes).map_err(|error| {
        log::warn!("cannot read what the relay has sent ({error}): use one version for both");
        Errno::EPROTO
    })
}

impl LinkControl {
    fn session(&self) -> Result<Arc<Session>> {
        self.session.locked().clone().ok_or(Errno::EPROTO)
    }

    fn start_engine(&self, notify: Notify, features: u64) -> io::Result<Session> {
        let kvm_offered = features & link::FEATURE_KVM != 0;
        let reattaches = features & link::FEATURE_REATTACH != 0;
        let requests = kvm_offered.then(|| Channel::open(&self.link, link::CHANNEL_REQUEST));
        let requests = requests.transpose()?.filter(Channel::works);
        let through_kvm = requests.is_some();
        let (pool, engine) = if let Some(requests) = requests {
            let events = Channel::open(&self.link, link::CHANNEL_EVENT)?;
            let engine = Engine::start(Events::new(events), None, devfile_class::hooks)?;
            let pool = Pool::on(engine.clone(), requests, notify, MAX_CALLS)?;
            (pool, engine)
        } else {
            let events = EventRing::new(self.rings[wire::QUEUE_EVENT].clone());
            let engine = Engine::start(events, None, devfile_class::hooks)?;
            if reattaches {
                engine.enable_checkpoints();
            }
            let requests = &self.rings[wire::QUEUE_REQUEST..];
            let pool = Pool::start(engine.clone(), requests, notify, MAX_CALLS)?;
            (pool, engine)
        };
        Ok(Session {
            provider: LocalNodes::new(self.inventory.clone(), engine),
            through_kvm,
            revokes: features & link::FEATURE_REVOKE != 0,
            reattaches: reattaches && !through_kvm,
            _pool: pool,
        })
    }

    fn hello(&self, message: &mut Message) -> Result<()> {
        let hello: link::Hello = message.get()?;
        let mut session = self.session.locked();
        if session.is_some() {
            return Err(Errno::EPROTO);
        }
        let notify = self.notify.unwrap_or(Notify::from_wire(hello.notify));
        let started = self
            .start_engine(notify, hello.features)
            .map_err(|error| sys::errno_of(&error))?;
        let features = hello.features & (link::FEATURE_SHARING | link::FEATURE_REVOKE)
            | flag_if(started.through_kvm, link::FEATURE_KVM)
            | flag_if(started.reattaches, link::FEATURE_REATTACH);
        *session = Some(Arc::new(started));
        message.put(&wire::Hello {
            version: wire::VERSION,
            reserved: 0,
            features,
        })
    }

    fn describe(&self, message: &mut Message) -> Result<()> {
        let nodes = self.session()?.provider.list()?;
        nodes
            .iter()
            .try_for_each(|(key, node)| message.put(&encode(*key, node)))
    }

    fn add_kind(&self, message: &mut Message) -> Result<()> {
        let size = message.get::<link::Kind>()?.size;
        self.session()?
            .provider
            .add_kind(&get_table(message, size)?)
    }

    fn bind(&self, message: &mut Message) -> Result<()> {
        let bind: link::Bind = message.get()?;
        let table = get_table(message, bind.size)?;
        let attributes = get_texts(message, bind.attributes_size)?;
        let related = get_texts(message, bind.related_size)?;
        let (sharing, away) = match bind.sharing_size {
            0 => Default::default(),
            size => get_json(message, size as usize)?,
        };
        let size = message.unread().try_into().map_err(|_| Errno::E2BIG)?;
        let settings = get_texts(message, size)?;
        let binding = Binding {
            settings: &settings,
            table: &table,
            attributes: &attributes,
            related: &related,
            sharing: &sharing,
            away,
        };
        let session = self.session()?;
        let identity = session.provider.bind(bind.key, bind.node, &binding)?;
        message.put(&identity[..])
    }

    fn set_priority(&self, message: &mut Message) -> Result<()> {
        let priority: link::Seat = message.get()?;
        let priority = GuestPriority {
            guest: priority.guest,
            weight: priority.weight,
            foreground: priority.foreground != 0,
        };
        self.foreground.locked().is_ours = priority.foreground;
        client::set_priority(priority)
    }

    /// If the guest comes to the foreground although the relay has not asked for that, the user
    /// must have pressed the switch keys. This counts such switches, and tells the relay of each.
    fn note_foreground(&self, is_ours: bool) {
        let mut foreground = self.foreground.locked();
        if !std::mem::replace(&mut foreground.is_ours, is_ours) && is_ours {
            foreground.chords = foreground.chords.wrapping_add(1);
            if let Ok(session) = self.session() {
                session.provider.engine.notifier.announce();
            }
        }
    }

    fn report(&self, message: &mut Message) -> Result<()> {
        let (known, session) = (message.get::<link::Known>()?, self.session()?);
        let engine = &session.provider.engine;
        let (sequence, held) = engine.notifier.next(known.sequence).ok_or(Errno::ENODEV)?;
        let mut report = link::Report {
            sequence,
            chords: self.foreground.locked().chords,
            ..link::Report::default()
        };
        for (place, id) in report.held.iter_mut().zip(held) {
            *place = id;
            report.nr_held += 1;
        }
        message.put(&report)?;
        let checkpoint = session.reattaches.then(|| engine.checkpoint()).flatten();
        let bytes = checkpoint.and_then(|it| serde_json::to_vec(&it).ok());
        let bytes = bytes.filter(|bytes| bytes.len() <= link::MAX_CHECKPOINT);
        message.put(&bytes.unwrap_or_default()[..])
    }

    fn restore(&self, message: &mut Message) -> Result<()> {
        let checkpoint = match message.request_len() - size_of::<wire::Request>() {
            0 => Default::default(),
            size => get_json(message, size)?,
        };
        self.session()?.provider.engine.restore(checkpoint)
    }

    fn hold(&self, message: &mut Message) -> Result<()> {
        let (mmap, session) = (message.get()?, self.session()?);
        let token = if session.revokes { message.get()? } else { 0 };
        let flags = flag_if(session.through_kvm, link::HOLD_IO);
        let file = session.provider.engine.file(message.header.handle)?;
        let (held, runs) = self.holds.map(&self.link, &file, &mmap, flags, token)?;
        session.provider.engine.notifier.wait_until_stored();
        message.put(&held)?;
        message.put(&runs[..])
    }

    fn hold_again(&self, message: &mut Message) -> Result<()> {
        let (held, runs) = self.holds.hold_again(&self.link, message.get()?)?;
        message.put(&held)?;
        message.put(&runs[..])
    }
}

impl Service for LinkControl {
    type Thread = ();

    fn new_thread(&self) -> io::Result<()> {
        Ok(())
    }

    fn run(&self, (): &mut (), message: &mut Message) -> Result<i64> {
        match message.header.op {
            link::OP_HELLO => self.hello(message),
            link::OP_DESCRIBE => self.describe(message),
            link::OP_BIND => self.bind(message),
            link::OP_KIND => self.add_kind(message),
            link::OP_WATCH => self.session()?.provider.watch(),
            link::OP_HOLD => self.hold(message),
            link::OP_DROP => self
                .holds
                .unmap(&self.link, message.get::<link::Unhold>()?.id),
            link::OP_REHOLD => self.hold_again(message),
            link::OP_SEAT => self.set_priority(message),
            link::OP_REPORT => self.report(message),
            link::OP_RESTORE => self.restore(message),
            link::OP_PING => Ok(()),
            _ => Err(Errno::ENOSYS),
        }
        .map(|()| 0)
    }
}
