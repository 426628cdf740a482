// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `link` target: an engine's answers on the link's control ring. They are its greeting, its
//! nodes' descriptions and identities, its reports, and the pages behind a mapping. An input is the
//! answers, in the order in which the relay asks for them.

use std::collections::{BTreeSet, VecDeque};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock, Mutex};

use devfile_base::sys::Locked;
use devfile_control::node_registry::{NodeProvider, NodeRegistry};
use devfile_control::offer::Offer;
use devfile_control::queue::Control;
use devfile_control::spec_registry::SpecRegistry;
use devfile_protocol::link::{Description, Held, MAX_CHECKPOINT, OP_PING, Report, Run};
use devfile_protocol::*;
use devfile_relay::arena::Arena;
use devfile_relay::link::Link;
use devfile_relay::mappings::Mappings;
use devfile_relay::{engine_reports, remote_nodes};
use devfile_testkit::Memory;
use devfile_testkit::driver_vm::ArenaRing;
use devfile_testkit::ring::{self, Descriptor, Used};
use devfile_virtio::window::{Channel, Place, Windows};
use devfile_virtio::{Notify, Ring, pool};
use vhost::vhost_user::Backend;
use zerocopy::{FromBytes, IntoBytes};

use super::{NO_TIMEOUT, fill, map_arena};
use crate::engine::request::CheckedMapper;
use crate::fake_vm::{ChainAllocator, IN_FILE, Ram, RingDriver};
use crate::guest_driver::ffi;
use crate::{InputReader, Target};

pub const TARGET: Target = Target { seeds, run };

const ALLOWED: [&str; 2] = ["mem", "v4l2"];
const MAPPING_SIZE: u64 = 4 * PAGE_SIZE;

static SPEC_REGISTRY: LazyLock<Arc<SpecRegistry>> = LazyLock::new(|| {
    let mut registry = SpecRegistry::new(devfile_spec::builtin(), Vec::new());
    registry.allow(&ALLOWED.map(str::to_owned)).unwrap();
    registry.into()
});

#[derive(Default)]
struct Answer {
    reply: Vec<u8>,
    excess: u32,
    /// A used entry to push before the real one.
    unsolicited: Option<Used>,
}

/// A fake engine that answers as soon as its doorbell rings, so that the relay never waits for
/// long.
struct FakeEngine {
    arena: Memory,
    control: ArenaRing,
    doorbell: RingDriver,
    answers: VecDeque<Answer>,
}

impl FakeEngine {
    fn start(ram: &Ram, arena: &Arena, mut reader: InputReader) -> Arc<Ring> {
        let mut answers = VecDeque::new();
        while !reader.is_empty() {
            answers.push_back(Answer {
                reply: [reader.mostly(0i64).as_bytes(), reader.blob()].concat(),
                excess: reader.mostly(0),
                unsolicited: reader.rarely().then(|| reader.get()),
            });
        }
        let mut doorbell = RingDriver::new(ram, 0);
        doorbell.set_descriptors(0, &[Descriptor::new(0, 1, ring::WRITE, 0)]);
        doorbell.offer(0);
        let (ring, (queue, kick)) = (Ring::new(ram.0.clone()), doorbell.queue());
        let engine = Mutex::new(Self {
            arena: map_arena(arena),
            control: ArenaRing::new(QUEUE_CONTROL),
            doorbell,
            answers,
        });
        ring.start(queue, kick, move || engine.locked().answer())
            .unwrap();
        ring
    }

    fn answer(&mut self) {
        self.doorbell.offer(0);
        while let Some(chain) = self.control.take(&self.arena) {
            let answer = match chain.request().0.op {
                OP_PING => Answer::default(),
                _ => self.answers.pop_front().unwrap_or_default(),
            };
            let used = fill(&self.arena, &chain, &answer.reply);
            let used = Used {
                len: used.len.wrapping_add(answer.excess),
                ..used
            };
            for used in answer.unsolicited.into_iter().chain([used]) {
                self.control.push_used(&self.arena, used);
            }
        }
        self.doorbell.kick();
    }
}

/// Asks for the nodes and their identities as a guest does, checks them, and returns their number.
fn check_offer(ram: &Ram, offer: Arc<Offer>) -> usize {
    let control = Control {
        spec_registry: SPEC_REGISTRY.clone(),
        notify: Notify::Interrupt,
        offer,
        mapper: CheckedMapper,
    };
    let mut guest = RingDriver::new(ram, 1);
    let ring = guest.start();
    let mut ask = |op, body: &[u8]| {
        let header = Request {
            op,
            ..Request::default()
        };
        let request = [header.as_bytes(), body].concat();
        let room = size_of::<Reply>() + MAX_IDENTITY_SIZE;
        let chain = ChainAllocator::new().scatter(ram, &request, room, &mut InputReader::new(&[]));
        guest.set_descriptors(0, &chain.unwrap());
        guest.offer(0);
        pool::serve_one(&ring, &control, &mut ());
        let used = guest.reap().unwrap();
        let mut reply = ram.gather(&guest.grant(0).unwrap().prefix(used.len));
        assert!(Reply::read_from_prefix(&reply).unwrap().0.result >= 0);
        reply.split_off(size_of::<Reply>())
    };

    let mut ids = BTreeSet::new();
    for node in ask(OP_NODES, &[])[size_of::<NodesReply>()..].chunks(size_of::<Node>()) {
        let node = Node::read_from_bytes(node).unwrap();
        assert!(ids.insert(node.id) && ids.len() <= MAX_NODES);
        assert!(ALLOWED.contains(&SPEC_REGISTRY.table(node.spec as usize).unwrap().name()));
        let name = text(&node.name).unwrap();
        let is_harmless = |c: char| c.is_ascii_graphic() && c != '/';
        assert!(
            name.starts_with(|c| c != '.') && name.chars().all(is_harmless),
            "{name:?}"
        );
        let identify = Identify {
            node: node.id,
            reserved: 0,
        };
        let identity = ask(OP_IDENTITY, identify.as_bytes());
        assert!(ffi::accepts_identity(&identity));
    }
    ids.len()
}

/// Asks for a mapping, and checks that the relay has QEMU map only whole pages of the driver VM's
/// RAM. Returns whether the mapping was made.
fn check_mapping(link: &Link) -> bool {
    let (ours, mut qemu) = UnixStream::pair().unwrap();
    let (channel, backend) = (Channel::default(), Backend::from_stream(ours));
    backend.set_shmem_flag(true);
    channel.connect(backend);
    let mappings = Mappings::new(Windows::new(channel).for_session(), Arc::default());
    let mmap = Mmap {
        len: MAPPING_SIZE,
        ..Mmap::default()
    };
    let place = Place {
        window: WINDOW_RW,
        offset: 0,
    };
    let filled = mappings.map(link, 1, &mmap, place, 4096);
    drop(mappings);

    // Each `SHMEM_MAP` message has a 12-byte header, 8 bytes for the window's id, and four words.
    let mut messages = Vec::new();
    qemu.read_to_end(&mut messages).unwrap();
    let mut mapped = 0;
    for message in messages.chunks(52) {
        let [in_file, in_window, len, _flags] =
            <[u64; 4]>::read_from_bytes(&message[20..]).unwrap();
        let is_ram = IN_FILE
            .iter()
            .any(|half| half.start <= in_file && in_file + len <= half.end);
        assert!(
            is_ram && (in_file | len).is_multiple_of(PAGE_SIZE),
            "{in_file:#x}+{len:#x}"
        );
        assert_eq!(in_window, mapped);
        mapped += len;
    }
    assert_eq!(mapped, filled.as_ref().map_or(0, |_| MAPPING_SIZE));
    filled.is_ok_and(|mut filled| {
        filled.order.sort_unstable();
        assert!(filled.order.is_empty() || filled.order == [0, 1, 2, 3]);
        assert!(filled.cache <= CACHE_UC);
        true
    })
}

/// Returns whether the last valid report had a checkpoint.
fn check_reports(link: &Link, offer: &Offer) -> bool {
    let checkpoint = Mutex::new(None);
    let Err(_) = engine_reports::follow(link, &offer.monitor, Some(&checkpoint));
    let kept = checkpoint.into_inner().unwrap();
    kept.inspect(|bytes| assert!((1..=MAX_CHECKPOINT).contains(&bytes.len())))
        .is_some()
}

fn run(input: &[u8]) -> bool {
    let (ram, arena) = (Ram::new(), Arena::new().unwrap());
    let doorbell = FakeEngine::start(&ram, &arena, InputReader::new(input));
    let link = Link::start(arena, &[doorbell.clone(), doorbell.clone()], NO_TIMEOUT).unwrap();
    let mut node_registry = NodeRegistry::new(SPEC_REGISTRY.clone());
    let offer = Offer::new(SPEC_REGISTRY.clone());

    let greeted = remote_nodes::greet(&link, Notify::Interrupt, 0).is_ok();
    let mapped = check_mapping(&link);
    let reported = check_reports(&link, &offer);
    let mut nodes = 0;
    for _ in 0..3 {
        if node_registry.update(&*link).is_err() {
            break;
        }
        node_registry.publish(&offer);
        nodes += check_offer(&ram, offer.clone());
        if link.watch().is_err() {
            break;
        }
    }
    link.end();
    doorbell.kill();
    greeted && mapped && reported && nodes > 0
}

fn seeds() -> Vec<Vec<u8>> {
    let hello = Hello {
        version: VERSION,
        ..Hello::default()
    };
    let held = Held {
        nr_runs: 2,
        ..Held::default()
    };
    let runs = [(0x7000, 0x3000), (0xf000, 0x1000)].map(|(address, len)| Run { address, len });
    let pages = [held.as_bytes(), runs.as_bytes()].concat();
    let report = Report {
        nr_held: 2,
        chords: 1,
        ..Report::default()
    };
    let report = [report.as_bytes(), b"{}"].concat();
    let node = |key, name, subsystem, major, minor| Description {
        key,
        major,
        minor,
        name: field(name).unwrap(),
        subsystem: field(subsystem).unwrap(),
        ..Description::default()
    };
    let zero = node(1, "zero", "mem", 1, 5);
    let keys = node(2, "event0", "input", 13, 64);
    let camera = node(3, "video0", "video4linux", 81, 0);
    let (zero, both, camera) = (zero.as_bytes(), [zero, keys], camera.as_bytes());
    let both = both.as_bytes();
    let seed = |answers: &[&[u8]]| {
        let all = [hello.as_bytes(), &pages, &report, &[]]
            .into_iter()
            .chain(answers.iter().copied());
        Vec::from_iter(
            all.flat_map(|data| [&[0], &InputReader::encode_blob(data)[..], &[0, 0]].concat()),
        )
    };
    let identities = crate::guest_driver::identity::seeds();
    vec![
        seed(&[zero, &[]]),
        seed(&[both, &identities[2], &[], &[], &[], zero, &identities[1]]),
        seed(&[camera, &[], &[], &identities[0], camera]),
    ]
}

#[test]
fn only_allowed_nodes_and_the_driver_vms_own_pages_reach_the_guest() {
    TARGET.check(400);
}
