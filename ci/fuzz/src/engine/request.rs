// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `request` target: a guest's requests, from the ring's descriptors to the system call.
//!
//! The first byte of an input chooses the spec under which `/dev/null` is open as handle 1, and the
//! requests follow. If the input's length is odd, the spec's state model applies too.

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use devfile_base::limits::MAX_MAPPED;
use devfile_base::sys::negated;
use devfile_control::monitor::{Monitor, Outcome};
use devfile_control::offer::Offer;
use devfile_control::queue::{Control, MapReply, Mapper};
use devfile_control::spec_registry::SpecRegistry;
use devfile_engine::{DirectMemory, Engine, Thread};
use devfile_ipc::SharePolicy;
use devfile_node::Node;
use devfile_protocol::*;
use devfile_table::model::Sharing;
use devfile_table::{self as table, DIR_IN, DIR_OUT, Table};
use devfile_testkit::ring::Descriptor;
use devfile_testkit::whole_transfer;
use devfile_virtio::message::{Message, Service};
use devfile_virtio::window::Place;
use devfile_virtio::{EventRing, MigrationBlocker, Notify, Ring, pool};
use nix::Result;
use zerocopy::{FromBytes, IntoBytes};

use super::fake_driver::FakeDriver;
use crate::fake_vm::{ChainAllocator, RING_SIZE, Ram, RingDriver};
use crate::walk::{self, FakeCaller};
use crate::{InputReader, Target};

pub const TARGET: Target = Target { seeds, run };

const MAX_REQUESTS: usize = 12;
const ROOM: u16 = 8192;

/// An operation that only this target has. It reads the whole request, to show which bytes the
/// chain lets the daemon read.
const OP_ECHO: u16 = 255;

pub(crate) static SPEC_REGISTRY: LazyLock<Arc<SpecRegistry>> =
    LazyLock::new(|| SpecRegistry::new(devfile_spec::builtin(), Vec::new()).into());

static SPECS: LazyLock<Vec<Table>> = LazyLock::new(|| {
    let specs = crate::spec::all_specs();
    specs.map(|spec| spec.table().clone()).collect()
});

static NODES: LazyLock<[Arc<Node>; 2]> = LazyLock::new(|| {
    ["/dev/null", "/dev/zero"].map(|path| devfile_class::find(Path::new(path)).unwrap().into())
});

fn spec_named(name: &str) -> Table {
    let found = SPECS.iter().find(|spec| spec.name() == name);
    found.unwrap().clone()
}

/// The policy is `concurrent`, which needs no arbiter. With a state model it still makes the engine
/// save a context and check global names.
fn policy(spec: &Table, has_model: bool) -> SharePolicy {
    match SPEC_REGISTRY.kind(spec.name()).filter(|_| has_model) {
        Some((_, spec)) => SharePolicy {
            sharing: Sharing::Concurrent,
            model: spec.model().clone(),
            reattach: (!spec.model().states.is_empty()).then_some(Duration::MAX),
            ..SharePolicy::default()
        },
        None => SharePolicy::default(),
    }
}

/// A mapper that maps nothing, and checks the arguments that the control queue passes to it.
pub(crate) struct CheckedMapper;

impl Mapper for CheckedMapper {
    const FEATURES: u64 = 0;

    fn map(&self, _handle: u32, mmap: &Mmap, place: Place, _room: usize) -> Result<MapReply> {
        assert!((mmap.offset | mmap.len | place.offset).is_multiple_of(PAGE_SIZE));
        assert!((1..=MAX_MAPPED).contains(&mmap.len));
        assert!(mmap.offset.checked_add(mmap.len).is_some());
        let writes = mmap.flags & MAP_WRITE != 0 && mmap.flags & MAP_SHARED != 0;
        assert_eq!(place.window, if writes { WINDOW_RW } else { WINDOW_RO });
        Ok(MapReply::default())
    }

    fn evict(&self, _place: Place) -> Result<()> {
        Ok(())
    }

    fn unmap(&self, _place: Place) -> Result<()> {
        Ok(())
    }
}

/// Serves control requests and the engine's requests on a single ring.
struct Daemon {
    control: Control<CheckedMapper>,
    engine: Arc<Engine>,
    monitor: Monitor,
}

impl Service for Daemon {
    /// The engine's per-thread state, and the bytes that the last `OP_ECHO` has read.
    type Thread = (Thread, Option<Vec<u8>>);

    fn new_thread(&self) -> std::io::Result<Self::Thread> {
        Ok((self.engine.new_thread()?, None))
    }

    fn run(&self, (thread, echo): &mut Self::Thread, message: &mut Message) -> Result<i64> {
        let call = self.monitor.begin(message.header, message);
        let result = match message.header.op {
            OP_ECHO => {
                let echo = echo.insert(message.header.as_bytes().to_vec());
                for step in [1000, 37, 1] {
                    let mut bytes = vec![0; step];
                    while message.get_bytes(&mut bytes).is_ok() {
                        echo.extend(&bytes);
                    }
                }
                message.put(&echo[..]).map(|()| 0)
            }
            ..OP_OPEN => self.control.run(&mut (), message),
            _ => {
                self.engine.admit(thread, &message.header);
                self.engine.run(thread, message)
            }
        };
        if let Some(call) = call {
            let outcome = Outcome::Opaque(result.unwrap_or_else(negated));
            drop(self.monitor.end(call, message, outcome));
        }
        result
    }
}

struct Guest<'a> {
    input: &'a [u8],
    daemon: Daemon,
    thread: <Daemon as Service>::Thread,
    driver: RingDriver,
    ring: Arc<Ring>,
    /// Whether a chain has been corrupted, so that its reply may have overwritten the ring.
    is_corrupted: bool,
    driver_choices: Vec<u8>,
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes
        .windows(part.len())
        .any(|window| window[0] == part[0] && window == part)
}

impl<'a> Guest<'a> {
    fn new(input: &'a [u8], spec: &Table) -> Self {
        let driver = RingDriver::new(&Ram::new(), 0);
        let ring = driver.start();
        let events = EventRing::new(Ring::new(ring.memory()));
        let direct = DirectMemory {
            pages: ring.clone(),
            blocker: MigrationBlocker::new(|_| Ok(())),
        };
        let engine = Engine::start(events, Some(direct), devfile_class::hooks).unwrap();
        for (id, spec) in (0..).zip([spec.clone(), spec_named("mem")]) {
            let node = &NODES[id as usize];
            let policy = policy(&spec, !input.len().is_multiple_of(2));
            let share = engine.add_node(id, &node.description, &spec, policy);
            share.unwrap().attach(id, node.clone()).unwrap();
        }
        spec.kinds()
            .for_each(|kind| engine.add_kind(&spec_named(kind)));
        let control = Control {
            spec_registry: SPEC_REGISTRY.clone(),
            notify: Notify::Interrupt,
            offer: Offer::new(SPEC_REGISTRY.clone()),
            mapper: CheckedMapper,
        };
        // Withdraw the offer, because `WATCH` would otherwise block.
        control.offer.withdraw();
        let monitor = Monitor::tracing(SPEC_REGISTRY.clone());
        monitor.set_nodes((0..).zip([spec.name(), "mem"]).map(|(id, name)| {
            let node = devfile_protocol::Node {
                id,
                spec: SPEC_REGISTRY
                    .kind(name)
                    .map_or(0, |(id, _)| id.try_into().unwrap()),
                name: field(name).unwrap(),
            };
            (node, SharePolicy::default().sharing)
        }));
        let daemon = Daemon {
            control,
            engine,
            monitor,
        };
        Self {
            input,
            thread: daemon.new_thread().unwrap(),
            daemon,
            driver,
            ring,
            is_corrupted: false,
            driver_choices: Vec::new(),
        }
    }

    fn spec_of(&self, handle: u32) -> Option<Table> {
        Some(self.daemon.engine.file(handle).ok()?.spec().clone())
    }

    /// Makes a chain available, and returns its head.
    fn offer(&mut self, request: &[u8], room: usize, reader: &mut InputReader) -> Option<u16> {
        let (ram, mut allocator) = (self.driver.ram.clone(), ChainAllocator::new());
        let mut chain = allocator.scatter(&ram, request, room, reader)?;
        let mut tamper = |descriptors: &mut [Descriptor]| {
            while reader.rarely() {
                let bytes = descriptors.as_mut_bytes();
                bytes[reader.below(bytes.len())] = reader.get();
                self.is_corrupted = true;
            }
        };
        tamper(&mut chain);
        if request.len().is_multiple_of(16) {
            chain = vec![allocator.indirect(&ram, &chain)?];
            tamper(&mut chain);
        }
        self.driver.set_descriptors(0, &chain);
        let head = reader.mostly(0);
        self.is_corrupted |= head != 0;
        self.driver.offer(head);
        Some(head)
    }

    fn fake_driver(&self, request: &[u8]) -> Option<FakeDriver> {
        let (header, body) = Request::read_from_prefix(request).ok()?;
        Some(FakeDriver {
            spec: self.spec_of(header.handle)?,
            variables: Ioctl::read_from_prefix(body).ok()?.0.variables,
            choices: self.driver_choices.clone(),
            addresses: Vec::new(),
        })
    }

    /// Sends a request, and checks that the daemon kept to its grants. Returns whether the request
    /// succeeded, or at least reached the driver.
    fn send(
        &mut self,
        header: Request,
        body: &[u8],
        room: usize,
        reader: &mut InputReader,
    ) -> bool {
        let request = [header.as_bytes(), body].concat();
        let Some(head) = self.offer(&request, size_of::<Reply>() + room, reader) else {
            return false;
        };
        let grant = self.driver.grant(head).unwrap_or_default();
        let before = self.driver.ram.snapshot();
        let fake_driver = self.fake_driver(&grant.readable);
        let mut serve = || pool::serve_one(&self.ring, &self.daemon, &mut self.thread);
        let addresses = match fake_driver {
            Some(fake_driver) => fake_driver.during(serve),
            None => {
                serve();
                Vec::new()
            }
        };

        let allowed = [&grant.writable[..], &[self.driver.layout.used_ring()]].concat();
        self.driver.ram.assert_changed_only(before, &allowed);
        if let Some(echo) = self.thread.1.take() {
            assert_eq!(echo, grant.readable);
        }
        if self.is_corrupted {
            assert!(head < RING_SIZE || self.ring.lock_live().is_none());
            return false;
        }
        let used = self.driver.reap().expect("each chain comes back");
        assert!(used.id == 0 && used.len as usize <= grant.room());
        let reply = self.driver.ram.gather(&grant.prefix(used.len));
        // An address that is also in the input is no leak: the fuzzer learns addresses from
        // comparisons, and may send them, or their upper bytes, itself.
        for address in addresses.iter().map(|address| &address.as_bytes()[..6]) {
            let leaks = contains(&reply, address) && !contains(self.input, &address[3..]);
            assert!(!leaks, "an address of the engine's has reached the guest");
        }
        let (Reply { result }, _) = Reply::read_from_prefix(&reply).expect("it has room");
        assert!(result >= (-libc::EHWPOISON).into() || header.op == OP_LLSEEK);
        result >= 0 || !addresses.is_empty()
    }

    /// Returns the body of an ioctl that agrees with its spec, and the room that its reply needs.
    /// The pointers and descriptors in it are the fuzzer's raw values. Any kept memory that it
    /// names is first registered with `KEEP`.
    fn prepare_ioctl(
        &mut self,
        header: Request,
        reader: &mut InputReader,
    ) -> Option<(Vec<u8>, usize)> {
        let spec = self.spec_of(header.handle)?;
        self.driver_choices = reader.blob().to_vec();
        let given = [header.handle, HANDLE_CLOSED, HANDLE_FOREIGN][reader.below(3)];
        let entry = reader.choose(spec.entries())?;
        let call = walk::call(entry, reader);
        let mut caller = FakeCaller::new(&call, InputReader::new(reader.blob()));
        // Ignore a refusal: unlike the real guest driver, this guest sends such calls too.
        let _ = walk::ioctl_or_command(&spec, &call, &mut caller);
        let argument = caller.contents.first_mut();
        let number = argument.and_then(|it| it.first_chunk_mut());
        if let Some(number) = number.filter(|_| entry.is_command()) {
            *number = entry.last.get().to_le_bytes();
        }

        let (mut lists, mut data, mut room) = (Vec::new(), Vec::new(), 0);
        for (buffer, bytes) in caller.found.buffers.iter().zip(&caller.contents) {
            let valid = match buffer.dir & DIR_IN {
                0 if buffer.address != 0 => buffer.len.saturating_sub(reader.mostly(0u8).into()),
                _ => bytes.len().try_into().ok()?,
            };
            lists.extend([buffer.len, valid]);
            data.extend(bytes);
            data.resize(padded(data.len()), 0);
            room += 8 + usize::from(buffer.dir & DIR_OUT != 0) * padded(valid as usize);
        }
        for (number, reference) in (2..).zip(&caller.found.references) {
            if let table::Target::Kept { len, dir } = reference.target {
                let keep = Keep {
                    region: number,
                    flags: dir,
                    len,
                    ..Keep::default()
                };
                let header = Request {
                    op: OP_KEEP,
                    ..header
                };
                self.send(header, keep.as_bytes(), 0, &mut InputReader::new(&[]));
            }
            let is_input = reference.target == table::Target::DescriptorIn;
            lists.push(reader.mostly(if is_input { given } else { number }));
            room += 8;
        }
        lists.resize(lists.len().next_multiple_of(2), 0);
        let ioctl = Ioctl {
            arg: call.arg,
            cmd: call.cmd,
            nr_buffers: caller.found.buffers.len().try_into().ok()?,
            nr_references: caller.found.references.len().try_into().ok()?,
            variables: caller.variables,
        };
        let mut body = [ioctl.as_bytes(), lists.as_bytes(), &data].concat();
        while reader.rarely() {
            let at = usize::from(reader.get::<u16>()) % body.len();
            body[at] = reader.get();
        }
        Some((body, room))
    }

    fn step(&mut self, reader: &mut InputReader) -> bool {
        let header = Request {
            id: 1,
            op: reader.get::<u8>().into(),
            handle: i32::from(reader.get::<i8>()).cast_unsigned(),
            ..reader.mostly(Request::default())
        };
        let is_walked = matches!(header.op, OP_IOCTL | OP_COMMAND);
        let prepared = is_walked.then(|| self.prepare_ioctl(header, reader));
        let (body, room) = prepared
            .flatten()
            .unwrap_or_else(|| (reader.blob().to_vec(), ROOM.into()));
        let room = reader.mostly(u16::try_from(room).unwrap_or(ROOM));
        self.send(header, &body, room.into(), reader)
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.daemon.engine.close();
    }
}

fn run(input: &[u8]) -> bool {
    let mut reader = InputReader::new(input);
    let mut guest = Guest::new(input, &SPECS[reader.below(SPECS.len())]);
    let open = Request {
        op: OP_OPEN,
        handle: 1,
        ..Request::default()
    };
    let flags = OPEN_READ | OPEN_WRITE;
    let body = Open { node: 0, flags };
    assert!(guest.send(open, body.as_bytes(), 0, &mut InputReader::new(&[])));
    let mut all_succeeded = true;
    for _ in 0..MAX_REQUESTS {
        if reader.is_empty() || guest.is_corrupted {
            break;
        }
        all_succeeded &= guest.step(&mut reader);
    }
    all_succeeded
}

/// Encodes one request of a seed. The trailing zeros choose a simple chain that is not corrupted.
fn seed_request(op: u16, handle: u8, body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    let is_indirect = (size_of::<Request>() + body.len()).is_multiple_of(16);
    let zeros = vec![0; 5 + usize::from(is_indirect)];
    let head = [op.try_into().unwrap(), handle, 0];
    [&head, &InputReader::encode_blob(&body)[..], &zeros].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let open = Open {
        node: 1,
        flags: OPEN_READ | OPEN_WRITE,
    };
    let transfer = whole_transfer(200);
    let vectored = Transfer {
        nr_segments: 2,
        valid: 150,
        ..transfer
    };
    let batch = Transfer {
        flags: TRANSFER_BATCH,
        ..whole_transfer(16)
    };
    let keep = Keep {
        region: 1,
        len: 5000,
        ..Keep::default()
    };
    let direct = Keep { nr_runs: 1, ..keep };
    let pages = Run {
        address: 0x7000,
        len: 0x2000,
    };
    let part = Region {
        region: 1,
        len: 8,
        ..Region::default()
    };
    let spooled = Transfer {
        flags: TRANSFER_SPOOL,
        ..whole_transfer(60_000)
    };
    let partly_valid = Transfer {
        valid: 16,
        ..spooled
    };
    let piece = |size, offset| Spool {
        id: 1,
        size,
        offset,
        len: 8,
        reserved: 0,
    };
    let hello = Hello {
        version: VERSION,
        ..Hello::default()
    };
    let shadow = |len| Shadow {
        len,
        flags: MAP_READ | MAP_WRITE | MAP_SHARED,
        ..Shadow::default()
    };
    let mmap = Mmap {
        len: PAGE_SIZE,
        window: WINDOW_RO,
        ..Mmap::default()
    };
    let one = |op, body: &[&[u8]]| seed_request(op, 2, body);
    // A chain with two writable descriptors, of which the second has its flags cleared.
    let mut readable_after_writable = one(OP_ECHO, &[&[1; 9]]);
    readable_after_writable.truncate(readable_after_writable.len() - 3);
    readable_after_writable.extend([1, 16, 7, 0, 44]);
    let sequences = [
        vec![one(OP_READ, &[transfer.as_bytes()]), one(OP_RELEASE, &[])],
        vec![one(
            OP_WRITE,
            &[vectored.as_bytes(), [120u32, 80].as_bytes(), &[1; 150]],
        )],
        vec![
            one(OP_POLL, &[&[1; 16]]),
            one(OP_FASYNC, &[&[1; 8]]),
            one(OP_CLOCK, &[]),
        ],
        vec![
            one(OP_LLSEEK, &[&[0; 24]]),
            one(OP_CANCEL, &[]),
            one(OP_FSYNC, &[&[0; 8]]),
            one(OP_FLOCK, &[&[0; 8]]),
        ],
        vec![
            one(OP_SETTING_READ, &[&[0; size_of::<Setting>()]]),
            one(OP_SETTING_WRITE, &[&[0; size_of::<Setting>()]]),
        ],
        vec![
            one(OP_KEEP, &[keep.as_bytes()]),
            one(OP_STORE, &[part.as_bytes(), &[1; 8]]),
            one(OP_FETCH, &[part.as_bytes()]),
            one(OP_UNKEEP, &[part.as_bytes()]),
        ],
        vec![one(OP_KEEP, &[direct.as_bytes(), pages.as_bytes()])],
        vec![
            one(OP_HELLO, &[hello.as_bytes()]),
            one(OP_NODES, &[]),
            one(OP_SPEC, &[&[0; 8]]),
        ],
        vec![
            one(OP_MMAP, &[mmap.as_bytes()]),
            one(OP_MUNMAP, &[&[0; 16]]),
        ],
        vec![
            one(OP_EVICT, &[&[0; 16]]),
            one(OP_REFILL, &[&[0; 16]]),
            one(OP_REVOKED, &[]),
        ],
        vec![
            one(OP_SHADOW, &[shadow(PAGE_SIZE).as_bytes()]),
            one(OP_SHADOW_WRITE, &[shadow(8).as_bytes(), &[0; 8], &[1; 8]]),
            one(OP_SHADOW_READ, &[shadow(8).as_bytes()]),
            one(OP_UNSHADOW, &[shadow(0).as_bytes()]),
        ],
        vec![one(OP_WRITE, &[batch.as_bytes(), 3u64.as_bytes(), &[1; 8]])],
        vec![
            one(OP_FEATURES, &[]),
            one(OP_READ, &[spooled.as_bytes()]),
            one(OP_SPOOL_READ, &[piece(60_000, ROOM.into()).as_bytes()]),
            one(OP_SPOOL_DROP, &[piece(0, 0).as_bytes()]),
        ],
        vec![
            one(OP_SPOOL_WRITE, &[piece(16, 0).as_bytes(), &[1; 8]]),
            one(OP_SPOOL_WRITE, &[piece(16, 8).as_bytes(), &[2; 8]]),
            one(OP_WRITE, &[partly_valid.as_bytes()]),
        ],
        vec![readable_after_writable],
        vec![one(OP_ECHO, &[&[1; 200]]), one(OP_ECHO, &[&[2; 9]])],
    ];
    let opened = [vec![0], one(OP_OPEN, &[open.as_bytes()])].concat();
    let mut seeds =
        Vec::from(sequences.map(|requests| [opened.clone(), requests.concat()].concat()));

    // A seed for each ioctl whose argument is more than one flat struct, with all fields 1 or 2.
    for (number, spec) in (0..).zip(&*SPECS) {
        for (index, entry) in (0..).zip(spec.entries()) {
            let code = &spec.code()[entry.start.get().into()..];
            let mut first_four = code.iter().take(4);
            if first_four.all(|insn| insn.op() != Some(table::format::Op::End)) {
                // The program of most commands begins by loading the command's length.
                let (op, [low, high, ..]) = match entry.is_command() {
                    true => (OP_COMMAND, code[0].imm.get().to_le_bytes()),
                    false => (OP_IOCTL, [0; 4]),
                };
                let start = [number, op.try_into().unwrap(), 1, 0];
                // In the second seed the driver fails, and the descriptors passed in are closed
                // ones.
                for (word, driver, given) in [(1u32, &[][..], 0), (2, &[7, 0xff, 0xff], 1)] {
                    let call = [given, index, low, high, 0, 0, 0, 0];
                    let ioctl = [&start[..], &InputReader::encode_blob(driver), &call].concat();
                    let memory = [&[1, 0, 1, 0, 1, 0, 1, 0, 0], [word; 32].as_bytes()].concat();
                    seeds.push([&ioctl[..], &InputReader::encode_blob(&memory)].concat());
                }
            }
        }
    }
    seeds
}

#[test]
fn no_request_reaches_beyond_its_grants_or_gives_a_driver_a_value_of_the_guests() {
    TARGET.check(600);
}
