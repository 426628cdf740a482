// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Restricts a guest to the ALSA timers of its own PCMs. One node offers the timers of all sound
//! cards, and their ticks reveal when this machine plays and records.
//!
//! The check is not an `escape` in the spec, because the engine in an older driver VM would refuse
//! a spec that named it.

use std::os::fd::{AsRawFd, BorrowedFd};

use devfile_engine::Engine;
use devfile_engine::hooks::{Hooks, Target};
use devfile_node::Description;
use nix::Result;
use nix::errno::Errno;
use zerocopy::FromBytes;

use crate::Class;

const SUBSYSTEM: &str = "sound";

const SNDRV_TIMER_IOCTL_NEXT_DEVICE: u32 = 0xc014_5401;
const SNDRV_TIMER_IOCTL_SELECT: u32 = 0x4034_5410;
const SNDRV_TIMER_CLASS_PCM: i32 = 3;

/// `struct snd_timer_id`, with which the arguments of both ioctls begin.
#[repr(C)]
#[derive(FromBytes)]
struct TimerId {
    dev_class: i32,
    dev_sclass: i32,
    card: i32,
    device: i32,
    subdevice: i32,
}

impl TimerId {
    /// `snd_pcm_timer_init()` puts the stream's direction in the lowest bit of the subdevice.
    fn pcm_name(&self) -> String {
        let direction = if self.subdevice & 1 == 0 { 'p' } else { 'c' };
        format!("pcmC{}D{}{direction}", self.card, self.device)
    }
}

/// The card number in a node name such as `controlC1` or `pcmC1D0p`.
fn card_of(name: &str) -> Option<i32> {
    name.split(['C', 'D']).nth(1)?.parse().ok()
}

pub(crate) struct AlsaTimer;

impl Class for AlsaTimer {
    fn hooks(&self, target: &Target) -> Option<Box<dyn Hooks>> {
        (target.node).filter(|node| node.subsystem == SUBSYSTEM && node.name == "timer")?;
        Some(Box::new(Self))
    }
}

impl Hooks for AlsaTimer {
    fn check_ioctl(
        &self,
        engine: &Engine,
        fd: BorrowedFd,
        cmd: u32,
        argument: &[u8],
    ) -> Result<()> {
        check(fd, cmd, argument, &engine.nodes())
    }
}

/// Fails as if the timers that do not belong to the guest's `nodes` did not exist.
fn check(fd: BorrowedFd, cmd: u32, argument: &[u8], nodes: &[Description]) -> Result<()> {
    if cmd != SNDRV_TIMER_IOCTL_SELECT && cmd != SNDRV_TIMER_IOCTL_NEXT_DEVICE {
        return Ok(());
    }
    let (mut id, _) = TimerId::read_from_prefix(argument).or(Err(Errno::EFAULT))?;
    let mut names = nodes
        .iter()
        .filter(|it| it.subsystem == SUBSYSTEM)
        .map(|it| &it.name);
    let is_given = if cmd == SNDRV_TIMER_IOCTL_SELECT {
        names.any(|name| *name == id.pcm_name())
    } else {
        // The driver's answer must not name another card, so make the call here first and check the
        // answer. Any node of the card is enough, because the guest may list its timers before its
        // PCMs have been added.
        //
        // SAFETY: the driver writes only to the struct.
        Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), cmd.into(), &raw mut id) })?;
        names.any(|name| card_of(name) == Some(id.card))
    };
    match id.dev_class == SNDRV_TIMER_CLASS_PCM && is_given {
        true => Ok(()),
        false => Err(Errno::ENODEV),
    }
}

#[cfg(test)]
mod tests {
    use devfile_node::Node;
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn only_the_timer_of_a_given_pcm_can_be_selected() {
        let node = Node::look_up("/dev/null".as_ref()).unwrap();
        let given = [Description {
            subsystem: SUBSYSTEM.into(),
            name: "pcmC1D0p".into(),
            ..node.description.clone()
        }];
        let select = |id: &[i32]| {
            check(
                node.inode(),
                SNDRV_TIMER_IOCTL_SELECT,
                id.as_bytes(),
                &given,
            )
        };
        assert_eq!(select(&[3, 0, 1, 0, 2]), Ok(()));
        for other in [
            [3, 0, 0, 0, 0],
            [3, 0, 1, 1, 0],
            [3, 0, 1, 0, 1],
            [1, 0, 1, 0, 0],
        ] {
            assert_eq!(select(&other), Err(Errno::ENODEV), "{other:?}");
        }
        assert_eq!(select(&[3, 0, 1]), Err(Errno::EFAULT));
    }
}
