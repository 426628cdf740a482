// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Limits the objects that a guest creates in the kernel through `rdma_cm`, which has no limit of
//! its own. See `drivers/infiniband/core/ucma.c`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use devfile_base::sys::Locked;
use nix::Result;
use nix::errno::Errno;

use super::{Command, word};

/// The most ids, and the most multicast memberships, that a guest may have.
const MAX_CM_IDS: usize = 4096;

/// The most ids that may listen. The kernel keeps up to 1,024 connection requests for each.
const MAX_CM_LISTENERS: usize = 64;

const CREATE_ID: u32 = 0;
const DESTROY_ID: u32 = 1;
const RESOLVE_IP: u32 = 3;
const RESOLVE_ROUTE: u32 = 4;
const LISTEN: u32 = 7;
const GET_EVENT: u32 = 12;
const JOIN_IP_MCAST: u32 = 16;
const LEAVE_MCAST: u32 = 17;
const MIGRATE_ID: u32 = 18;
const RESOLVE_ADDR: u32 = 21;
const JOIN_MCAST: u32 = 22;

/// Each event with a lower number than this is the result of a `RESOLVE_*`.
const EVENT_CONNECT_REQUEST: u32 = 4;

/// The most unread `RESOLVE_*` results of one id. A normal program reads each before it continues.
const MAX_RESOLVES: u32 = 16;

struct Id {
    /// Distinguishes ids with the same number. The kernel can reuse a number before the call that
    /// freed it has returned.
    serial: u64,
    file: u64,
    listens: bool,
    resolves: u32,
}

/// A multicast membership.
struct Group {
    serial: u64,
    /// The serial number of the id that has joined the group.
    owner: u64,
}

/// The guest's ids and groups, by the kernel's numbers, which are unique among all files.
struct IdTable {
    ids: BTreeMap<u32, Id>,
    groups: BTreeMap<u32, Group>,
}

static ID_TABLE: Mutex<IdTable> = Mutex::new(IdTable {
    ids: BTreeMap::new(),
    groups: BTreeMap::new(),
});

fn next_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(1);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// The number of the id or group that a command acts on, if the command is one that is tracked.
fn subject(number: u32, request: &[u8]) -> Result<Option<u32>> {
    let offset = match number {
        LISTEN | RESOLVE_ROUTE | RESOLVE_ADDR => 8,
        DESTROY_ID | LEAVE_MCAST | MIGRATE_ID => 16,
        JOIN_MCAST => 24,
        JOIN_IP_MCAST => 52,
        RESOLVE_IP => 64,
        _ => return Ok(None),
    };
    word(request, offset).map(Some).ok_or(Errno::EINVAL)
}

impl IdTable {
    /// The limits are not exact: each call in flight can add one more object.
    fn has_room_for(&self, number: u32) -> bool {
        match number {
            CREATE_ID => self.ids.len() < MAX_CM_IDS,
            // An event may create an id, but a guest at the limit must still get the events of its
            // other ids.
            GET_EVENT => self.ids.len() < 2 * MAX_CM_IDS,
            LISTEN => self.ids.values().filter(|id| id.listens).count() < MAX_CM_LISTENERS,
            JOIN_IP_MCAST | JOIN_MCAST => self.groups.len() < MAX_CM_IDS,
            _ => true,
        }
    }

    /// Checks and accounts for a command before it runs. Returns the serial number of its subject.
    fn begin(&mut self, number: u32, key: Option<u32>) -> Result<u64> {
        if !self.has_room_for(number) {
            return Err(Errno::ENOMEM);
        }
        let Some(key) = key else { return Ok(0) };
        if number == LEAVE_MCAST {
            return Ok(self.groups.get(&key).ok_or(Errno::ENOENT)?.serial);
        }
        let id = self.ids.get_mut(&key).ok_or(Errno::ENOENT)?;
        match number {
            // The kernel would refuse a second listen too, but only after it has made room for more
            // requests.
            LISTEN if id.listens => return Err(Errno::EINVAL),
            LISTEN => id.listens = true,
            RESOLVE_IP | RESOLVE_ROUTE | RESOLVE_ADDR => {
                if id.resolves == MAX_RESOLVES {
                    return Err(Errno::ENOMEM);
                }
                id.resolves += 1;
            }
            _ => {}
        }
        Ok(id.serial)
    }

    fn id(&mut self, key: Option<u32>, serial: u64) -> Option<&mut Id> {
        self.ids.get_mut(&key?).filter(|id| id.serial == serial)
    }

    /// Reverses [`Self::begin`] after a command has failed.
    fn undo(&mut self, number: u32, key: Option<u32>, serial: u64) -> Option<()> {
        let id = self.id(key, serial)?;
        match number {
            LISTEN => id.listens = false,
            RESOLVE_IP | RESOLVE_ROUTE | RESOLVE_ADDR => {
                id.resolves = id.resolves.checked_sub(1)?
            }
            _ => {}
        }
        Some(())
    }

    fn add_id(&mut self, key: u32, file: u64) {
        let id = Id {
            serial: next_serial(),
            file,
            listens: false,
            resolves: 0,
        };
        self.ids.insert(key, id);
    }

    fn remove_id(&mut self, key: u32, serial: u64) {
        if self.id(Some(key), serial).is_some() {
            self.ids.remove(&key);
        }
        self.groups.retain(|_, group| group.owner != serial);
    }
}

/// One open `rdma_cm` file, identified by a serial number.
pub(super) struct CmFile(u64);

impl CmFile {
    pub(super) fn new() -> Self {
        Self(next_serial())
    }

    pub(super) fn run(&self, command: &mut dyn Command) -> Result<i64> {
        let number = word(command.request(), 0).ok_or(Errno::EINVAL)?;
        // The kernel acts on these commands before it finds that it cannot write their four-byte
        // response.
        if matches!(number, DESTROY_ID | LEAVE_MCAST | MIGRATE_ID) && command.response().len() < 4 {
            return Err(Errno::EFAULT);
        }
        let key = subject(number, command.request())?;
        let serial = ID_TABLE.locked().begin(number, key)?;
        let result = command.run();
        match result {
            Ok(0..) => self.record(number, key, serial, command.response()),
            _ => ID_TABLE.locked().undo(number, key, serial),
        };
        result
    }

    fn record(&self, number: u32, key: Option<u32>, serial: u64, response: &[u8]) -> Option<()> {
        let mut table = ID_TABLE.locked();
        match number {
            CREATE_ID => table.add_id(word(response, 0)?, self.0),
            DESTROY_ID => table.remove_id(key?, serial),
            GET_EVENT => match (word(response, 8)?, word(response, 12)?) {
                (key, EVENT_CONNECT_REQUEST) => table.add_id(key, self.0),
                (key, ..EVENT_CONNECT_REQUEST) => {
                    let id = table.ids.get_mut(&key)?;
                    id.resolves = id.resolves.checked_sub(1)?;
                }
                _ => {}
            },
            MIGRATE_ID => table.id(key, serial)?.file = self.0,
            JOIN_IP_MCAST | JOIN_MCAST => {
                let group = Group {
                    serial: next_serial(),
                    owner: table.id(key, serial)?.serial,
                };
                table.groups.insert(word(response, 0)?, group);
            }
            LEAVE_MCAST => table.groups.retain(|_, group| group.serial != serial),
            _ => {}
        }
        Some(())
    }
}

impl Drop for CmFile {
    fn drop(&mut self) {
        let table = &mut *ID_TABLE.locked();
        let of_file = table.ids.values().filter(|id| id.file == self.0);
        let serials = BTreeSet::from_iter(of_file.map(|id| id.serial));
        table.ids.retain(|_, id| id.file != self.0);
        (table.groups).retain(|_, group| !serials.contains(&group.owner));
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    /// A request, and the response of a kernel that accepts everything.
    struct Accepted([u32; 18], [u32; 4]);

    impl Command for Accepted {
        fn request(&self) -> &[u8] {
            self.0.as_bytes()
        }

        fn response(&self) -> &[u8] {
            self.1.as_bytes()
        }

        fn run(&mut self) -> Result<i64> {
            Ok(0)
        }
    }

    /// Runs a command with `key` in every field that could hold one. An event is an `ADDR_ERROR`.
    fn run(file: &CmFile, number: u32, key: u32) -> Result<i64> {
        let mut request = [key; 18];
        request[0] = number;
        file.run(&mut Accepted(request, [key, 0, key, 1]))
    }

    #[test]
    fn an_id_cannot_pile_up_requests_or_events() {
        let file = CmFile::new();
        assert_eq!(run(&file, LISTEN, 7), Err(Errno::ENOENT));
        run(&file, CREATE_ID, 7).unwrap();
        run(&file, LISTEN, 7).unwrap();
        assert_eq!(run(&file, LISTEN, 7), Err(Errno::EINVAL));

        (0..MAX_RESOLVES).for_each(|_| _ = run(&file, RESOLVE_IP, 7).unwrap());
        assert_eq!(run(&file, RESOLVE_ADDR, 7), Err(Errno::ENOMEM));
        run(&file, GET_EVENT, 7).unwrap();
        run(&file, RESOLVE_ADDR, 7).unwrap();
    }

    #[test]
    fn groups_go_with_their_id_and_ids_with_their_file() {
        let file = CmFile::new();
        for key in [8, 9] {
            run(&file, CREATE_ID, key).unwrap();
            run(&file, JOIN_MCAST, key).unwrap();
        }
        let known = |key| {
            let table = ID_TABLE.locked();
            [
                table.ids.contains_key(&key),
                table.groups.contains_key(&key),
            ]
        };
        run(&file, DESTROY_ID, 8).unwrap();
        assert_eq!([8, 9].map(known), [[false; 2], [true; 2]]);
        drop(file);
        assert_eq!(known(9), [false; 2]);
    }
}
