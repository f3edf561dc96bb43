//! The Fabrics and admin commands that the Linux host needs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::capsule::{Command, MAX_TRANSFER, Outcome, Status, number, structure};
use crate::disk::Disk;
use crate::queue::{MAX_DEPTH, Queue};

const IDENTIFY: u8 = 0x06;
const SET_FEATURES: u8 = 0x09;
const KEEP_ALIVE: u8 = 0x18;
const FABRICS: u8 = 0x7f;

// The types of Fabrics command.
const PROPERTY_SET: u64 = 0;
const CONNECT: u64 = 1;
const PROPERTY_GET: u64 = 4;

// Properties.
const CAP: u64 = 0x00;
const VS: u64 = 0x08;
const CC: u64 = 0x14;
const CSTS: u64 = 0x1c;

const NUMBER_OF_QUEUES: u64 = 7;
const IO_QUEUES: u64 = 4;
/// 1.2.1, the first with Fabrics. From 1.3 on, the host would ask for more.
const VERSION: u32 = 0x0001_0201;

pub(crate) struct Subsystem {
    nqn: String,
    disk: Disk,
    controllers: Mutex<HashMap<u16, Weak<Controller>>>,
}

/// What one host's queues share. It lasts as long as any of them.
struct Controller {
    id: u16,
    host: Vec<u8>,
}

impl Subsystem {
    pub(crate) fn new(nqn: String, disk: Disk) -> Self {
        Self { nqn, disk, controllers: Mutex::default() }
    }

    /// An admin queue gets a new controller, and an I/O queue joins the one that it names.
    fn connect(&self, queue: u16, data: &[u8]) -> Option<Arc<Controller>> {
        let name = |offset: usize| data[offset..offset + 256].split(|byte| *byte == 0).next();
        let (id, host) = (number(&data[16..18]) as u16, name(512)?);
        if name(256)? != self.nqn.as_bytes() {
            return None;
        }
        let mut controllers = self.controllers.lock().unwrap_or_else(PoisonError::into_inner);
        if queue != 0 {
            return controllers.get(&id)?.upgrade().filter(|controller| controller.host == host);
        }
        controllers.retain(|_, controller| controller.strong_count() > 0);
        let id = (1..0xfff0).find(|id| !controllers.contains_key(id))?;
        let controller = Arc::new(Controller { id, host: host.to_vec() });
        controllers.insert(id, Arc::downgrade(&controller));
        Some(controller)
    }

    fn identify(&self, controller: &Controller) -> Vec<u8> {
        let names = format!("{:20}{:40}{:8}", "1", "iwarp file target", env!("CARGO_PKG_VERSION"));
        structure(
            4096,
            &[
                (4, names.as_bytes()),                        // SN, MN, FR
                (77, &[(MAX_TRANSFER / 4096).ilog2() as u8]), // MDTS
                (78, &controller.id.to_le_bytes()),           // CNTLID
                (80, &VERSION.to_le_bytes()),                 // VER
                (320, &[10]),                                 // KAS: the host insists on keep-alives
                (512, &[0x66, 0x44]),                         // SQES, CQES
                (514, &MAX_DEPTH.to_le_bytes()),              // MAXCMD
                (516, &[1]),                                  // NN
                (525, &[1]),                                  // VWC: the page cache needs Flush
                (536, &[0b101]),                              // SGLS: keyed
                (768, self.nqn.as_bytes()),                   // SUBNQN
                (1792, &[4]),                                 // IOCCSZ: no data in the capsule
                (1796, &[1]),                                 // IORCSZ
                (1803, &[1]),                                 // MSDBD
            ],
        )
    }
}

/// The NVMe state of one queue.
pub(crate) struct Session<'a> {
    subsystem: &'a Subsystem,
    controller: Option<Arc<Controller>>,
    /// The property CC, on the admin queue.
    configuration: u64,
}

impl<'a> Session<'a> {
    pub(crate) fn new(subsystem: &'a Subsystem) -> Self {
        Self { subsystem, controller: None, configuration: 0 }
    }

    pub(crate) fn execute(&mut self, queue: &Queue, command: &Command) -> Outcome {
        let is_connect = command.opcode() == FABRICS && command.field(4, 1) == CONNECT;
        let controller = match (&self.controller, is_connect) {
            (None, true) => return self.connect(queue, command),
            (Some(controller), false) => controller,
            _ => return Err(Status::SequenceError),
        };
        let disk = &self.subsystem.disk;
        match (command.opcode(), command.field(40, 1)) {
            _ if queue.id != 0 => disk.execute(queue, command),
            (FABRICS, _) => self.property(command),
            (IDENTIFY, 0) if command.namespace() == 1 => queue.push(command, disk.identify()),
            (IDENTIFY, 1) => queue.push(command, self.subsystem.identify(controller)),
            // The namespaces after the one named.
            (IDENTIFY, 2) => {
                queue.push(command, structure(4096, &[(0, &[(command.namespace() == 0).into()])]))
            }
            (SET_FEATURES, NUMBER_OF_QUEUES) => Ok((IO_QUEUES - 1) << 16 | (IO_QUEUES - 1)),
            (IDENTIFY | SET_FEATURES, _) => Err(Status::InvalidField),
            (KEEP_ALIVE, _) => Ok(0),
            _ => Err(Status::InvalidOpcode),
        }
    }

    fn connect(&mut self, queue: &Queue, command: &Command) -> Outcome {
        if command.field(42, 2) != u64::from(queue.id) || u64::from(queue.id) > IO_QUEUES {
            return Err(Status::ConnectInvalid);
        }
        self.controller = self.subsystem.connect(queue.id, &queue.pull(command, 1024)?);
        self.controller.as_ref().map(|controller| controller.id.into()).ok_or(Status::ConnectInvalid)
    }

    fn property(&mut self, command: &Command) -> Outcome {
        let (enabled, shutdown) = (self.configuration & 1, self.configuration >> 14 & 3 != 0);
        match (command.field(4, 1), command.field(44, 4)) {
            // The NVM command set, ready within 15 half-seconds, and the depth of a queue.
            (PROPERTY_GET, CAP) => Ok(1 << 37 | 15 << 24 | u64::from(MAX_DEPTH - 1)),
            (PROPERTY_GET, VS) => Ok(VERSION.into()),
            (PROPERTY_GET, CC) => Ok(self.configuration),
            (PROPERTY_GET, CSTS) if shutdown => self.subsystem.disk.flush().map(|_| enabled | 0b1000),
            (PROPERTY_GET, CSTS) => Ok(enabled),
            (PROPERTY_SET, CC) => {
                self.configuration = command.field(48, 4);
                Ok(0)
            }
            _ => Err(Status::InvalidField),
        }
    }
}
