//! rdma-copy, end to end.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use iwarp_tests::endpoint::{Endpoint, defaults, finish, pattern};
use iwarp_tests::process::{Server, eventually};
use rnic_sim::{Buffer, RemoteAddress, SendRequest};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_rdma-copy");

struct Receiver {
    root: TempDir,
    folder: PathBuf,
    server: Server,
}

impl Receiver {
    fn start(flags: &[&str]) -> Self {
        let root = TempDir::new().unwrap();
        let folder = root.path().join("in");
        fs::create_dir(&folder).unwrap();
        let server = Server::start(
            Command::new(PROGRAM).args(["receive", "--listen", "127.0.0.1:0"]).arg(&folder).args(flags),
        );
        Self { root, folder, server }
    }

    fn send(&self, data: &[u8], name: &str, flags: &[&str]) -> Output {
        let source = self.root.path().join("source");
        fs::write(&source, data).unwrap();
        let to = self.server.address.to_string();
        Command::new(PROGRAM)
            .arg("send")
            .arg(source)
            .args([&to, "--name", name])
            .args(flags)
            .output()
            .unwrap()
    }

    fn names(&self) -> Vec<String> {
        fs::read_dir(&self.folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    /// A sender that offers "file", of `size` bytes, and has sent a first chunk of five.
    fn begin(&self, size: u64) -> Endpoint {
        let sender = Endpoint::default();
        (0..2).for_each(|id| sender.receive(id, 250));
        let offer = [b"copy1", &[7; 8][..], &size.to_be_bytes(), b"\0\x01file"].concat();
        let reply = finish(sender.qp.connect(self.server.address, &defaults().private_data(offer))).unwrap();
        let slot = RemoteAddress::from_bytes(&reply.private_data[..RemoteAddress::LEN]).unwrap();
        sender.post(SendRequest::write(0, "hello", slot).unsignaled());
        sender.post(SendRequest::send(0, Buffer::empty()).unsignaled());
        assert_eq!(sender.next().ok().unwrap().len, 0, "a credit");
        sender
    }
}

#[track_caller]
fn assert_fails(output: &Output, why: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && stderr.contains(why), "{stderr}");
}

#[test]
fn files_arrive_whole() {
    for (both, sender) in [(&[][..], &["-q", "1"][..]), (&[], &["-q", "3"]), (&["--tcp"], &["--tcp"])] {
        let receiver = Receiver::start(both);
        for (len, name) in [(0, "empty"), (1, "ü b"), (256 << 10, "chunk"), (9_000_001, &"n".repeat(255))] {
            let data = pattern(len);
            let output = receiver.send(&data, name, sender);
            assert!(output.status.success(), "{output:?}");
            assert!(String::from_utf8(output.stdout).unwrap().contains(&*blake3::hash(&data).to_hex()));
            assert!(fs::read(receiver.folder.join(name)).unwrap() == data);
        }
        assert_eq!(receiver.names().len(), 4);
    }
}

#[test]
fn a_sender_stays_inside_the_folder_and_replaces_nothing() {
    let receiver = Receiver::start(&[]);
    let outside = receiver.root.path().join("outside");
    for name in ["../outside", outside.to_str().unwrap(), "a/b", "a/", "a/.", "..", ".", ""] {
        assert_fails(&receiver.send(b"x", name, &[]), "is not a plain file name");
    }
    std::os::unix::fs::symlink(&outside, receiver.folder.join("link")).unwrap();
    assert_fails(&receiver.send(b"x", "link", &[]), "exists");
    assert!(!outside.exists());
    assert_eq!(receiver.names(), ["link"]);
}

#[test]
fn a_sender_that_goes_away_leaves_nothing() {
    let receiver = Receiver::start(&[]);
    let sender = receiver.begin(1 << 30);
    assert!(receiver.names()[0].starts_with(".partial-"));
    drop(sender);
    eventually(|| receiver.names().is_empty());
}

#[test]
fn a_killed_receiver_leaves_nothing_under_the_name() {
    let mut receiver = Receiver::start(&[]);
    let _sender = receiver.begin(1 << 30);
    receiver.server.child.kill().unwrap();
    receiver.server.child.wait().unwrap();
    assert!(!receiver.folder.join("file").exists());
}

#[test]
fn a_wrong_checksum_is_refused() {
    let receiver = Receiver::start(&[]);
    let sender = receiver.begin(5);
    sender.post(SendRequest::send(0, Buffer::inline(blake3::hash(b"jello").as_bytes())).unsignaled());
    assert_eq!(sender.next().into_data(), b"the checksum is wrong");
    assert!(receiver.names().is_empty());
}
