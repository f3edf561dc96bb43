//! Every rule in specs/ is shown by something that exists, or is said not to apply. The rules that no
//! other test happens to show have theirs here.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use iwarp_harness::{Config, Event, Frame, Opcode, Peer};
use iwarp_mpa::{Decoder, Encoder, Framing};
use iwarp_tests::endpoint::{Endpoint, defaults, finish, pattern};
use rnic_sim::{RemoteAddress, SendRequest, Stag};
use toml::{Table, Value};

/// Adds each test under `path` as `file::function`.
fn find_tests(path: &Path, found: &mut HashSet<String>) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| find_tests(&entry.unwrap().path(), found));
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return;
    }
    let module = if path.ends_with("mod.rs") { path.parent().unwrap() } else { path }.file_stem().unwrap();
    for rest in fs::read_to_string(path).unwrap().split("#[test]").skip(1) {
        let name = rest.trim_start().strip_prefix("fn ").and_then(|rest| rest.split('(').next());
        found.extend(name.map(|name| format!("{}::{name}", module.display())));
    }
}

fn problem(rule: &Value, known: &HashSet<String>) -> Option<String> {
    let has = |key| rule.get(key).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
    let shown_by = rule.get("shown_by").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    if !has("section") || !has("text") || shown_by.is_empty() != has("not_applicable") {
        return Some("needs a section, a text, and either shown_by or not_applicable".into());
    }
    let unknown = shown_by.iter().find(|name| name.as_str().is_none_or(|name| !known.contains(name)));
    unknown.map(|name| format!("names {name}, which does not exist"))
}

#[test]
fn every_rule_is_accounted_for() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut known = HashSet::from_iter(iwarp_harness::check::cases().into_iter().map(|case| case.id));
    ["tests/tests", "crates/cli/tests"].iter().for_each(|folder| find_tests(&root.join(folder), &mut known));
    let mut problems = Vec::new();
    for rfc in [5040, 5041, 5042, 5044, 6581, 7306] {
        let file: Table =
            fs::read_to_string(root.join(format!("specs/rfc{rfc}.toml"))).unwrap().parse().unwrap();
        let rules = file["rules"].as_table().filter(|rules| !rules.is_empty()).unwrap();
        problems
            .extend(rules.iter().filter_map(|(id, rule)| Some(format!("{id} {}", problem(rule, &known)?))));
    }
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn a_rule_with_no_evidence_or_with_unknown_evidence_is_a_problem() {
    for evidence in ["", "shown_by = []", "shown_by = ['gone::test']"] {
        let rule: Table = format!("section = '1'\ntext = 'A rule.'\n{evidence}").parse().unwrap();
        assert!(problem(&rule.into(), &HashSet::new()).is_some());
    }
}

#[test]
fn markers_keep_their_places_past_4_gib_of_stream() {
    const MARKED: Framing = Framing { crc: true, markers: true };
    let (start, ulpdu) = ((1 << 32) - 1000, pattern(1500));
    let (mut encoder, mut decoder, mut wire) =
        (Encoder::at(MARKED, start), Decoder::at(MARKED, start), Vec::new());
    (0..2).for_each(|_| encoder.encode(&ulpdu, &mut wire));
    // The second marker lies at 2^32, and the second FPDU starts at byte 1,520.
    for (at, pointer) in [(488, 488_u32), (1000, 1000), (1512, 1512), (2024, 504), (2536, 1016)] {
        assert_eq!(wire[at..][..4], pointer.to_be_bytes(), "{at}");
    }
    while let Some(fpdu) = decoder.peek(&wire) {
        assert!(fpdu.verify().is_ok() && fpdu.to_vec() == ulpdu);
        let len = fpdu.wire().len();
        decoder.advance(len);
        wire.drain(..len);
    }
    assert!(wire.is_empty());
}

#[test]
fn from_startup_to_the_close_the_stream_is_nothing_but_rdma_messages() {
    let (ours, theirs) = (Endpoint::default(), RemoteAddress::new(Stag(0x100), 0));
    let (listener, region) = (ours.listen(&defaults()), ours.region(100_000));
    let (mut peer, config) = (Peer::connect(listener.local_addr()).unwrap(), Config::default());
    let request = config.request(b"").unwrap();
    peer.send_startup(&request);
    finish(listener.next()).unwrap().accept(&ours.qp).unwrap();
    let settled = config.conclude(&request, &peer.expect_startup().unwrap()).unwrap();
    peer.enter(&settled).unwrap();
    ours.run(SendRequest::send(0, pattern(5)));
    ours.run(SendRequest::write(0, pattern(3001), theirs));
    ours.post(SendRequest::read(0, vec![0; 7], theirs));
    let _ = peer.send(Frame::read(theirs, 100_000, region.remote()));

    // A stray byte would spoil a CRC, or be left over before the close, where the decoder names it.
    let mut messages = Vec::new();
    loop {
        let event = peer.receive();
        let Some(segment) = event.segment() else { break assert_eq!(event, Event::Closed) };
        messages.extend(segment.opcode().filter(|_| segment.header.last));
        if segment.header.last && messages.len() == 4 {
            let _ = peer.send(Frame::write(theirs, [0]));
        }
    }
    assert_eq!(messages.pop(), Some(Opcode::Terminate));
    messages.sort_by_key(|opcode| *opcode as u8);
    assert_eq!(messages, [Opcode::Write, Opcode::ReadRequest, Opcode::ReadResponse, Opcode::Send]);
    assert_eq!(peer.violations(), []);
}
