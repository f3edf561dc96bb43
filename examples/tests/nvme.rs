//! nvme-target against a minimal host. tests/interop/siw-nvme.sh runs it against the kernel's.

use std::process::Command;

use iwarp_tests::endpoint::{Endpoint, all_rights, defaults, finish, pattern};
use iwarp_tests::process::Server;
use rnic_sim::{Error, SendRequest};
use tempfile::NamedTempFile;

const NQN: &str = "nqn.2026-12.invalid.iwarp:disk";
const BLOCKS: u64 = 4096;

fn start() -> (NamedTempFile, Server) {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(BLOCKS * 512).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_nvme-target"));
    let server = Server::start(command.args(["--listen", "127.0.0.1:0"]).arg(file.path()));
    (file, server)
}

fn structure(len: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fields.iter().for_each(|(offset, field)| bytes[*offset..][..field.len()].copy_from_slice(field));
    bytes
}

struct Host(Endpoint);

impl Host {
    fn dial(server: &Server, private_data: Vec<u8>) -> Result<Self, Error> {
        let end = Endpoint::default();
        finish(end.qp.connect(server.address, &defaults().private_data(private_data))).map(|_| Self(end))
    }

    fn queue(server: &Server, id: u8, nqn: &str) -> Result<Self, u16> {
        let host = Self::dial(server, structure(32, &[(2, &[id]), (6, &[31])])).unwrap();
        let data = structure(1024, &[(16, &[1]), (256, nqn.as_bytes()), (512, b"host")]);
        host.run(&[(0, &[0x7f]), (4, &[1]), (42, &[id])], data).map(|_| host)
    }

    /// Gives the data afterwards, or the status.
    fn run(&self, fields: &[(usize, &[u8])], data: Vec<u8>) -> Result<Vec<u8>, u16> {
        let region = self.0.qp.pd().register(data, all_rights()).unwrap();
        let (len, key) = (region.len().to_le_bytes(), region.stag().0.to_le_bytes());
        let sgl: [(usize, &[u8]); 4] = [(2, b"id"), (32, &len[..3]), (35, &key), (39, &[0x4f])];
        self.0.receive(0, 16);
        self.0.post(SendRequest::send(0, structure(64, &[fields, &sgl].concat())).unsignaled());
        let done = self.0.next().ok().unwrap();
        assert_eq!(done.invalidated, Some(region.stag()));
        let response = done.into_data();
        assert_eq!(&response[12..14], b"id");
        match u16::from_le_bytes([response[14], response[15]]) >> 1 & 0x7ff {
            0 => Ok(region.to_vec()),
            status => Err(status),
        }
    }

    fn io(&self, opcode: u8, first: u64, count: u16, data: Vec<u8>) -> Result<Vec<u8>, u16> {
        self.run(
            &[(0, &[opcode]), (4, &[1]), (40, &first.to_le_bytes()), (48, &(count - 1).to_le_bytes())],
            data,
        )
    }
}

#[test]
fn blocks_are_written_read_and_kept() {
    let (file, server) = start();
    let admin = Host::queue(&server, 0, NQN).unwrap();
    let namespace = admin.run(&[(0, &[6]), (4, &[1])], vec![0; 4096]).unwrap();
    assert_eq!(namespace[..8], BLOCKS.to_le_bytes());
    let (queue, data) = (Host::queue(&server, 1, NQN).unwrap(), pattern(1 << 20));
    queue.io(1, 2048, 2048, data.clone()).unwrap();
    assert!(queue.io(2, 2048, 2048, vec![0; 1 << 20]).unwrap() == data);
    queue.io(0, 0, 1, Vec::new()).unwrap();
    drop(server);
    assert!(std::fs::read(file.path()).unwrap() == [vec![0; 1 << 20], data].concat());
}

#[test]
fn wrong_commands_get_their_status() {
    let (file, server) = start();
    let Err(Error::Rejected(reject)) = Host::dial(&server, vec![0; 8]) else { panic!("not rejected") };
    assert_eq!(reject.private_data, [0, 0, 1, 0]);
    assert_eq!(Host::queue(&server, 0, "another").err(), Some(0x182));
    assert_eq!(Host::queue(&server, 1, NQN).err(), Some(0x182), "no admin queue yet");
    let _admin = Host::queue(&server, 0, NQN).unwrap();
    let queue = Host::queue(&server, 1, NQN).unwrap();
    assert_eq!(queue.io(1, BLOCKS - 1, 2, vec![1; 1024]), Err(0x080));
    assert_eq!(queue.io(1, u64::MAX, 1, vec![1; 512]), Err(0x080));
    assert_eq!(queue.io(1, 0, 2, vec![1; 512]), Err(0x00f));
    assert_eq!(queue.io(2, 0, 4096, vec![0; 2 << 20]), Err(0x00f));
    assert_eq!(queue.io(9, 0, 1, vec![1; 512]), Err(0x001));
    assert!(std::fs::read(file.path()).unwrap() == vec![0; BLOCKS as usize * 512]);
}
