// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads a media controller's graph, and finds the nodes of one camera in it. The structures are
//! those of `linux/media.h`.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::Result;
use nix::errno::Errno;

const MEDIA_IOC_G_TOPOLOGY: u64 = 0xc048_7c04;
const MEDIA_ENT_F_CAM_SENSOR: u32 = 0x2_0001;
/// The types of V4L2's interfaces. The others are those of DVB and of sound cards.
const MEDIA_INTF_T_V4L: Range<u32> = 0x200..0x300;

/// A graph changes only while its driver is still finding its parts.
const MAX_ATTEMPTS: usize = 8;

/// A major and a minor number.
type DeviceNumber = (u32, u32);

#[repr(C)]
#[derive(Clone, Default)]
struct Entity {
    id: u32,
    name: [[u8; 32]; 2],
    function: u32,
    rest: [u32; 6],
}

#[repr(C)]
#[derive(Clone, Default)]
struct Interface {
    id: u32,
    kind: u32,
    unused: [u32; 10],
    major: u32,
    minor: u32,
    rest: [u32; 14],
}

#[repr(C)]
#[derive(Clone, Default)]
struct Pad {
    id: u32,
    entity_id: u32,
    rest: [u32; 6],
}

#[repr(C)]
#[derive(Clone, Default)]
struct Link {
    id: u32,
    source_id: u32,
    sink_id: u32,
    rest: [u32; 7],
}

/// One of the four lists in `struct media_v2_topology`.
#[repr(C)]
#[derive(Default)]
struct List {
    count: u32,
    reserved: u32,
    address: u64,
}

#[repr(C)]
#[derive(Default)]
struct Topology {
    version: u64,
    entities: List,
    interfaces: List,
    pads: List,
    links: List,
}

impl List {
    /// Makes room for as many objects as the kernel has counted.
    fn allocate<T: Clone + Default>(&mut self) -> Vec<T> {
        let mut objects = vec![T::default(); self.count as usize];
        self.address = objects.as_mut_ptr() as u64;
        objects
    }
}

impl Topology {
    /// # Safety
    ///
    /// Each list's address must be 0, or have room for its count of objects.
    unsafe fn fill(&mut self, media: BorrowedFd) -> Result<()> {
        // SAFETY: the driver writes only to the struct and, within their counts, to the lists.
        let result =
            unsafe { libc::ioctl(media.as_raw_fd(), MEDIA_IOC_G_TOPOLOGY, &raw mut *self) };
        Errno::result(result).map(drop)
    }
}

/// No two objects have the same id, even if their types differ.
#[derive(Default)]
pub(super) struct Graph {
    entities: Vec<Entity>,
    /// In the order in which the driver registered them.
    interfaces: Vec<Interface>,
    pads: Vec<Pad>,
    links: Vec<Link>,
}

impl Graph {
    pub(super) fn read(media: BorrowedFd) -> Result<Self> {
        for _ in 0..MAX_ATTEMPTS {
            let mut topology = Topology::default();
            // SAFETY: all addresses are 0.
            unsafe { topology.fill(media) }?;
            let counted = topology.version;
            let graph = Self {
                entities: topology.entities.allocate(),
                interfaces: topology.interfaces.allocate(),
                pads: topology.pads.allocate(),
                links: topology.links.allocate(),
            };
            // SAFETY: `graph` owns the lists.
            match unsafe { topology.fill(media) } {
                Ok(()) if topology.version == counted => return Ok(graph),
                Ok(()) | Err(Errno::ENOSPC) => {}
                Err(errno) => return Err(errno),
            }
        }
        Err(Errno::EAGAIN)
    }

    /// The ids of all objects that links and pads join to `start`.
    fn connected_to(&self, start: u32) -> BTreeSet<u32> {
        let links = self.links.iter().map(|it| (it.source_id, it.sink_id));
        let edges = links.chain(self.pads.iter().map(|it| (it.id, it.entity_id)));
        let edges = edges.flat_map(|(a, b)| [(a, b), (b, a)]);
        let (mut found, mut pending) = (BTreeSet::from([start]), vec![start]);
        while let Some(id) = pending.pop() {
            let neighbours = edges.clone().filter(|edge| edge.0 == id).map(|edge| edge.1);
            pending.extend(neighbours.filter(|id| found.insert(*id)));
        }
        found
    }

    /// Each V4L2 node, with the first of the sensors that it is connected to.
    fn nodes_with_sensors(&self) -> Vec<(DeviceNumber, Option<u32>)> {
        let is_v4l = |it: &&Interface| MEDIA_INTF_T_V4L.contains(&it.kind);
        let (mut nodes, mut sensor) = (Vec::new(), None);
        for interface in self.interfaces.iter().filter(is_v4l) {
            let connected = self.connected_to(interface.id);
            // A node without pads goes with the one before. uvcvideo registers each stream's
            // metadata node like that, straight after the stream's video node.
            if self.pads.iter().any(|pad| connected.contains(&pad.id)) {
                let mut entities = self.entities.iter().filter(|it| connected.contains(&it.id));
                let found = entities.find(|it| it.function == MEDIA_ENT_F_CAM_SENSOR);
                sensor = found.map(|it| it.id);
            }
            nodes.push(((interface.major, interface.minor), sensor));
        }
        nodes
    }

    /// The V4L2 nodes of the camera that has the node `own`, or `None` if the graph lacks that. They
    /// are all nodes but those that are connected only to other sensors.
    pub(super) fn camera_with(&self, own: DeviceNumber) -> Option<Vec<DeviceNumber>> {
        let mut nodes = self.nodes_with_sensors();
        let own_sensor = nodes.iter().find(|(number, _)| *number == own)?.1;
        nodes.retain(|(_, sensor)| sensor.is_none() || *sensor == own_sensor);
        Some(nodes.into_iter().map(|(number, _)| number).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VIDEO: u32 = 0x200;
    const ALSA_CAPTURE: u32 = 0x300;

    /// Builds a graph. An entity's one pad has the id after the entity's.
    impl Graph {
        fn link(&mut self, source_id: u32, sink_id: u32) {
            self.links.push(Link {
                source_id,
                sink_id,
                ..Link::default()
            });
        }

        fn entity(&mut self, id: u32, function: u32, has_pad: bool) {
            self.entities.push(Entity {
                id,
                function,
                ..Entity::default()
            });
            self.pads.extend(has_pad.then(|| Pad {
                id: id + 1,
                entity_id: id,
                ..Pad::default()
            }));
        }

        /// Adds an entity whose node has the entity's id as its minor number.
        fn node(&mut self, entity: u32, kind: u32, has_pad: bool) {
            self.entity(entity, 0, has_pad);
            self.interfaces.push(Interface {
                id: entity + 2,
                kind,
                minor: entity,
                ..Interface::default()
            });
            self.link(entity + 2, entity);
        }

        fn minors_with(&self, minor: u32) -> Option<Vec<u32>> {
            let nodes = self.camera_with((0, minor))?;
            Some(nodes.into_iter().map(|it| it.1).collect())
        }
    }

    /// Two sensors, 100 and 200. Each has a video node, 10 or 20, and a metadata node.
    fn two_streams() -> Graph {
        let mut graph = Graph::default();
        for (sensor, video) in [(100, 10), (200, 20)] {
            graph.entity(sensor, MEDIA_ENT_F_CAM_SENSOR, true);
            graph.node(video, VIDEO, true);
            graph.node(video + 5, VIDEO, false);
            graph.link(sensor + 1, video + 1);
        }
        graph
    }

    #[test]
    fn the_structures_have_the_kernels_sizes() {
        let objects = [
            size_of::<Entity>(),
            size_of::<Interface>(),
            size_of::<Pad>(),
            size_of::<Link>(),
        ];
        assert_eq!((size_of::<Topology>(), objects), (72, [96, 112, 32, 40]));
    }

    #[test]
    fn another_sensors_nodes_are_left_out() {
        let graph = two_streams();
        assert_eq!(graph.minors_with(10), Some(vec![10, 15]));
        assert_eq!(graph.minors_with(25), Some(vec![20, 25]));
    }

    #[test]
    fn sensors_that_feed_one_node_are_one_camera() {
        let mut graph = two_streams();
        graph.link(201, 11);
        assert_eq!(graph.minors_with(20), Some(vec![10, 15, 20, 25]));
    }

    #[test]
    fn a_scaler_comes_along_but_brings_no_sensor() {
        let mut graph = two_streams();
        graph.node(30, VIDEO, true);
        assert_eq!(graph.minors_with(10), Some(vec![10, 15, 30]));
        assert_eq!(graph.minors_with(30), Some(vec![30]));
    }

    #[test]
    fn a_microphone_is_left_out() {
        let mut graph = two_streams();
        graph.node(30, ALSA_CAPTURE, true);
        assert_eq!(graph.minors_with(10), Some(vec![10, 15]));
    }

    #[test]
    fn a_graph_without_the_node_is_another_cameras() {
        assert_eq!(two_streams().minors_with(30), None);
    }
}
