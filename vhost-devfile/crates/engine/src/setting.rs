// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads and writes the sysfs files that a node's spec names as settings. The supervisor opens each
//! file, and refuses any other.

use devfile_protocol as wire;
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;

use crate::Engine;
use crate::cancel::Caller;

/// The request's path, and a buffer of its length.
fn parse(request: &wire::Setting) -> Result<(&str, Vec<u8>)> {
    let len = request.len as usize;
    let path = wire::text(&request.path).filter(|_| len <= wire::MAX_SETTING_SIZE);
    Ok((path.ok_or(Errno::EPROTO)?, vec![0; len]))
}

fn count(len: usize) -> Result<i64> {
    len.try_into().map_err(|_| Errno::EOVERFLOW)
}

pub(crate) fn read(engine: &Engine, message: &mut Message) -> Result<i64> {
    let request: wire::Setting = message.get()?;
    let (path, mut value) = parse(&request)?;
    message.need_room(value.len())?;
    let len = engine.share(request.node)?.read_setting(path, &mut value)?;
    message.put(&value[..len])?;
    count(len)
}

pub(crate) fn write(engine: &Engine, caller: &Caller, message: &mut Message) -> Result<i64> {
    let request: wire::Setting = message.get()?;
    let (path, mut value) = parse(&request)?;
    message.get_bytes(&mut value)?;
    let share = engine.share(request.node)?;
    count(share.write_setting(caller, path, &value)?)
}
