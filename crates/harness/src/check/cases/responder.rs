//! Connection startup, with the far end as the responder (RFC 5044 7, RFC 6581).
//!
//! Some kernels do not survive a connection that ends during startup. So unless a case is marked as
//! dangerous, it leaves the closing to the peer or sees startup through, whatever it judges.

use iwarp_mpa::{Enhanced, Negotiated, RtrSet};

use super::*;
use crate::expect::NOWHERE;
use crate::{Event, Rtr, Split, StartupField, StartupFrame};

pub(super) fn add(suite: &mut Suite) {
    suite.as_role(Role::Responder, |suite| {
        frames(suite);
        bad_frames(suite);
        negotiation(suite);
    });
}

fn request(t: &Trial<'_>) -> StartupFrame {
    t.config.request(t.private_data()).expect("the configuration has served a ping")
}

/// An enhanced Request. A run in revision 1 has none.
fn enhanced(t: &Trial<'_>, rtr: &[Rtr], ird: u16, ord: u16) -> Result<StartupFrame, Stop> {
    let word = Enhanced { peer_to_peer: !rtr.is_empty(), rtr: rtr.iter().copied().collect(), ird, ord };
    let frame = Some(request(t))
        .filter(|frame| frame.enhanced.is_some())
        .ok_or(Stop::skip("the peer lacks revision 2, or --mpa-rev is 1"))?;
    Ok(StartupFrame { enhanced: Some(word), ..frame })
}

/// The usual Request, with these read depths.
fn with_depths(t: &Trial<'_>, ird: u16, ord: u16) -> Result<StartupFrame, Stop> {
    enhanced(t, &Vec::from_iter(t.config.rtr.iter()), ird, ord)
}

/// Sends a Request, changed as told, and returns what comes back.
fn send_request(
    t: &mut Trial<'_>,
    request: &StartupFrame,
    changes: &[(StartupField, u64)],
) -> Result<Event, Stop> {
    let session = t.connect()?;
    match changes {
        [] => session.send_startup(request),
        _ => session.send_bytes(&StartupField::encode(request, changes)),
    }
    Ok(session.receive_startup())
}

fn reply_in(event: Event) -> Result<StartupFrame, Mismatch> {
    if let Event::Startup(reply) = event { Ok(reply) } else { Err(Mismatch::new("an MPA Reply", event)) }
}

/// Enters full operation with an RTR that the Reply names, and waits until the far end has taken it.
fn proceed(t: &mut Trial<'_>, request: &StartupFrame, reply: &StartupFrame) -> Step {
    let (asked, word) = (request.enhanced.unwrap_or_default(), reply.enhanced.unwrap_or_default());
    let mut settled = Negotiated::framing_only(request, reply);
    settled.rtr = match reply.enhanced {
        None => t.config.rev1_read_rtr.then_some(Rtr::Read),
        Some(_) => asked.rtr.common(word.rtr).or(word.rtr.iter().next()).filter(|_| word.peer_to_peer),
    };
    let session = t.latest();
    session.enter(&settled)?;
    if matches!(settled.rtr, Some(Rtr::Write | Rtr::Send)) && word.ird > 0 {
        session.first_read()?;
    }
    Ok(())
}

/// Exchanges startup frames, for a case that judges only the Reply.
fn ask(t: &mut Trial<'_>, request: &StartupFrame, changes: &[(StartupField, u64)]) -> Result<Event, Stop> {
    let event = send_request(t, request, changes)?;
    if let Event::Startup(reply @ StartupFrame { reject: false, .. }) = &event {
        let _ = proceed(t, request, reply);
    }
    Ok(event)
}

/// The enhanced word of a Reply, which is only worth judging if the Reply accepts.
fn word_in(reply: &StartupFrame) -> Result<Enhanced, Stop> {
    match reply {
        StartupFrame { reject: true, .. } => Err(rejected()),
        StartupFrame { enhanced: Some(word), .. } => Ok(*word),
        StartupFrame { revision: ..2, .. } => Err(Stop::skip("the peer has revision 1 only")),
        reply => Err(Mismatch::new("an enhanced Reply", reply).into()),
    }
}

fn rejected() -> Stop {
    Stop::skip("the peer's application rejected the connection")
}

/// The depths that answer these. A responder may turn down depths that it cannot work with (RFC 6581 9.1).
fn depths(t: &mut Trial<'_>, ird: u16, ord: u16) -> Result<Enhanced, Stop> {
    match ask(t, &with_depths(t, ird, ord)?, &[])? {
        Event::Silence => Err(Stop::should(Mismatch::new("an MPA Reply", Event::Silence))),
        Event::Startup(reply) => word_in(&reply),
        _ => Err(Stop::skip("the peer turned these depths down")),
    }
}

/// The Reply must accept, and lead to a working connection.
fn works(t: &mut Trial<'_>, request: &StartupFrame, reply: &StartupFrame) -> Step {
    // A peer that echoes a Request's flag R has accepted, and waits for its RTR.
    let entered = if request.reject || !reply.reject { proceed(t, request, reply) } else { Ok(()) };
    require(!reply.reject, "a Reply that accepts", reply)?;
    entered?;
    done(t.latest().ping())
}

fn frames(suite: &mut Suite) {
    suite.must("5044/7.1.1/reply-format", "answers a Request with a well-formed Reply", |t| {
        obeys(t.open()?, &["startup", "startup-reserved", "revision"])
    });
    suite.must("5044/7.1.1/ignores-reserved", "ignores reserved flags in a Request", |t| {
        let reply = reply_in(send_request(t, &request(t), &[(StartupField::Reserved, 0x7)])?)?;
        works(t, &request(t), &reply)
    });
    suite.must(
        "5044/7.1.1/reserved-not-echoed",
        "sends reserved flags as zero, whatever the Request had",
        |t| {
            reply_in(ask(t, &request(t), &[(StartupField::Reserved, 0x7)])?)?;
            obeys(t.latest(), &["startup-reserved"])
        },
    );
    suite.should("5044/7.1.1/ignores-reject-flag", "ignores flag R in a Request", |t| {
        let request = StartupFrame { reject: true, ..request(t) };
        let reply = reply_in(send_request(t, &request, &[])?)?;
        works(t, &request, &reply)
    });
    for len in [1, 3, 128, 251, 508] {
        // More than its application has room for makes the frame improper (RFC 5044 7.1.2, rule 9).
        suite.should(
            format!("5044/7.1.1/private-data-{len}"),
            format!("accepts, rejects or closes on a Request with {len} of private data"),
            move |t| {
                let mut request = request(t);
                request.private_data.resize(len, 0x5a);
                match send_request(t, &request, &[])? {
                    Event::Closed | Event::Reset | Event::Startup(StartupFrame { reject: true, .. }) => {
                        Ok(())
                    }
                    event => works(t, &request, &reply_in(event)?),
                }
            },
        );
    }
    // Answering a good Request at all is only a SHOULD (RFC 5044 7.1.2, rule 2).
    for (name, how, cut) in
        [("split-request", "in two pieces", StartupFrame::HEADER_LEN), ("split-key", "cut inside its key", 7)]
    {
        suite.should(
            format!("5044/7.1.2/{name}"),
            format!("waits for the whole of a Request that comes {how}"),
            move |t| {
                let (request, bytes) = (request(t), request(t).encode());
                let (head, tail) = bytes.split_at(cut.min(bytes.len() - 1));
                let session = t.connect()?;
                session.send_bytes(head);
                session.expect_silence(QUIET)?;
                session.send_bytes(tail);
                let reply = session.expect_startup()?;
                works(t, &request, &reply)
            },
        );
    }
    suite
        .should(
            "5044/7.1.2/request-byte-by-byte",
            "waits for the whole of a Request that comes a byte at a time",
            |t| {
                let request = request(t);
                let session = t.connect()?;
                session.set_split(Split::Every(1));
                session.send_startup(&request);
                session.set_split(Split::Whole);
                let reply = session.expect_startup()?;
                works(t, &request, &reply)
            },
        )
        .dangerous = true;
    suite.must("5044/7.1.2/waits-for-request", "says nothing before the Request", |t| {
        let config = t.config.clone();
        let session = t.connect()?;
        says_nothing(session)?;
        let _ = session.start(&config);
        Ok(())
    });
    suite.must("5044/7.1.2/waits-for-first-fpdu", "sends no FPDU before it has received one", |t| {
        let request = request(t);
        let reply = reply_in(send_request(t, &request, &[])?).map_err(Stop::should)?;
        let verdict = says_nothing(t.latest());
        let _ = proceed(t, &request, &reply);
        verdict
    });
    suite
        .should("5044/7.1.2/survives-early-close", "outlives a close in the middle of a Request", |t| {
            let bytes = request(t).encode();
            let session = t.connect()?;
            session.send_bytes(&bytes[..18]);
            session.close();
            closes(session)
        })
        .dangerous = true;
}

fn bad_frames(suite: &mut Suite) {
    let key = |text: &[u8; 8]| u64::from_be_bytes(*text);
    let cases = [
        ("bad-key", "a wrong key", StartupField::KeyStart, key(b"XPA ID R")),
        ("bad-key-end", "a key that is wrong in its last byte", StartupField::KeyEnd, key(b"eq Framf")),
        ("lower-case-key", "a key in lower case", StartupField::KeyStart, key(b"mpa id r")),
        ("reply-key", "a Reply's key", StartupField::KeyEnd, key(b"ep Frame")),
        ("private-data-513", "513 bytes of private data", StartupField::PrivateLength, 513),
        ("private-data-65535", "a PD_Length of 65,535", StartupField::PrivateLength, 65_535),
    ];
    for (name, what, field, value) in cases {
        suite.must(format!("5044/7.1.1/{name}"), format!("closes on a Request with {what}"), move |t| {
            // A peer may read all that PD_Length announces before it judges the frame.
            let extra = if field == StartupField::PrivateLength { value as usize } else { 0 };
            let mut bytes = StartupField::encode(&request(t), &[(field, value)]);
            bytes.resize(bytes.len().max(StartupFrame::HEADER_LEN + extra), 0);
            closes_on(t, &bytes)
        });
    }
    suite.must("5044/7.1.2/not-mpa", "closes on another protocol", |t| {
        closes_on(t, b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n")
    });
    for revision in [0, 3, 255] {
        // It must close only if it cannot work with that revision, which cannot be seen from here.
        suite.should(
            format!("5044/7.1.1/revision-{revision}"),
            format!("closes on revision {revision}, or answers in a known one"),
            move |t| match ask(t, &request(t), &[(StartupField::Revision, revision)])? {
                Event::Closed | Event::Reset => Ok(()),
                Event::Startup(reply) if reply.revision <= 2 || reply.reject => Ok(()),
                event => require(false, "a close, a rejection, or a Reply of revision 0 to 2", event),
            },
        );
    }
    // The rule binds the sender, and no sentence calls the frame improper.
    suite.should("6581/6/no-enhanced-word", "turns down flag S without the enhanced word", |t| {
        let bytes = StartupField::encode(&enhanced(t, &[], 1, 1)?, &[(StartupField::PrivateLength, 2)]);
        let session = t.connect()?;
        session.send_bytes(&bytes[..StartupFrame::HEADER_LEN + 2]);
        match session.receive_startup() {
            Event::Closed | Event::Reset | Event::Startup(StartupFrame { reject: true, .. }) => Ok(()),
            Event::Startup(reply) => {
                word_in(&reply).and_then(|_| require(false, "a close or a rejection", reply))
            }
            event => require(false, "a close or a rejection", event),
        }
    });
}

fn closes_on(t: &mut Trial<'_>, bytes: &[u8]) -> Step {
    let session = t.connect()?;
    session.send_bytes(bytes);
    closes(session)
}

fn negotiation(suite: &mut Suite) {
    for (name, what, revision) in
        [("revision-1", "revision 1", 1), ("unenhanced-revision-2", "revision 2 without flag S", 2)]
    {
        suite.must(format!("6581/10/{name}"), format!("answers {what} with an unenhanced Reply"), move |t| {
            let request =
                StartupFrame { revision: revision.min(t.config.revision), enhanced: None, ..request(t) };
            let reply = reply_in(send_request(t, &request, &[])?)?;
            require(reply.enhanced.is_none(), "an unenhanced Reply", &reply)?;
            if reply.reject { Err(rejected()) } else { Ok(()) }
        });
    }
    suite.must("6581/10/enhanced-reply", "answers an enhanced Request with an enhanced Reply", |t| {
        word_in(&reply_in(ask(t, &with_depths(t, 4, 4)?, &[])?)?).map(drop)
    });
    for (ird, ord) in [(0, 1), (1, 8), (8, 1)] {
        suite.must(
            format!("6581/9.1/ird-{ird}-ord-{ord}"),
            format!("keeps its ORD within an IRD of {ird}"),
            move |t| {
                let word = depths(t, ird, ord)?;
                let fits = word.ord <= ird || word.ord == Enhanced::UNNEGOTIATED;
                require(fits, format_args!("an ORD of at most {ird}"), word.ord)
            },
        );
    }
    suite.must("6581/9.1/unnegotiated-ord", "answers an ORD of 0x3fff with an IRD of 0x3fff", |t| {
        let word = depths(t, 4, Enhanced::UNNEGOTIATED)?;
        require(word.ird == Enhanced::UNNEGOTIATED, "IRD 16383", word.ird)
    });
    suite.must("6581/9.1/unnegotiated-ird", "answers an IRD of 0x3fff with an ORD of 0x3fff", |t| {
        let word = depths(t, Enhanced::UNNEGOTIATED, 1)?;
        require(word.ord == Enhanced::UNNEGOTIATED, "ORD 16383", word.ord)
    });
    peer_to_peer(suite);
}

fn peer_to_peer(suite: &mut Suite) {
    let offers: [(&str, &[Rtr]); 5] = [
        ("read", &[Rtr::Read]),
        ("write", &[Rtr::Write]),
        ("send", &[Rtr::Send]),
        ("read-write", &[Rtr::Read, Rtr::Write]),
        ("all", &[Rtr::Read, Rtr::Write, Rtr::Send]),
    ];
    for (name, offer) in offers {
        suite.must(
            format!("6581/9.2/rtr-{name}"),
            format!("echoes flag A for {offer:?}, and takes the RTR that it names"),
            move |t| {
                let request = enhanced(t, offer, 4, 4)?;
                let reply = reply_in(send_request(t, &request, &[])?)?;
                let word = word_in(&reply)?;
                let worked = works(t, &request, &reply);
                require(word.peer_to_peer && word.rtr != RtrSet::NONE, "flag A and an RTR type", &reply)?;
                match (word.rtr.common(offer.iter().copied().collect()), worked) {
                    // It may name only types that were not offered, and then expects a Terminate.
                    (None, _) => Ok(()),
                    // An empty Send uses up a receive (RFC 5040 5.3), which may upset the application.
                    (Some(Rtr::Send), Err(_)) => {
                        Err(Stop::skip("its application may have seen the Send RTR"))
                    }
                    (_, worked) => worked,
                }
            },
        );
    }
    suite
        .must("6581/9.2/rtr-none-offered", "names an RTR type even if flag A comes with none", |t| {
            let mut request = enhanced(t, &[], 4, 4)?;
            request.enhanced.iter_mut().for_each(|word| word.peer_to_peer = true);
            let Event::Startup(reply) = ask(t, &request, &[])? else {
                return Err(Stop::skip("the peer took the Request for an improper one"));
            };
            let word = word_in(&reply)?;
            require(word.peer_to_peer && word.rtr != RtrSet::NONE, "flag A and an RTR type", reply)
        })
        .dangerous = true;
    for (name, title, flags) in [
        ("client-server", "leaves flags A to D clear in the client-server model", RtrSet::NONE),
        (
            "rtr-flags-without-a",
            "ignores flags B to D without flag A",
            [Rtr::Read, Rtr::Write, Rtr::Send].into_iter().collect(),
        ),
    ] {
        suite
            .must(format!("6581/9.2/{name}"), title, move |t| {
                let mut request = enhanced(t, &[], 4, 4)?;
                request.enhanced.iter_mut().for_each(|word| word.rtr = flags);
                let reply = reply_in(send_request(t, &request, &[])?)?;
                let word = word_in(&reply)?;
                let worked = works(t, &request, &reply);
                require(!word.peer_to_peer && word.rtr == RtrSet::NONE, "flags A to D clear", &reply)
                    .and(worked)
            })
            .grounds = Some("A responder MUST answer every enhanced Request (RFC 6581 10)".into());
    }
    suite.should("6581/9.1/read-rtr-needs-ird", "keeps an IRD for the Read RTR that it names", |t| {
        let reply = reply_in(ask(t, &enhanced(t, &[Rtr::Read], 4, 1)?, &[])?)?;
        if !word_in(&reply)?.rtr.contains(Rtr::Read) {
            return Err(Stop::skip("the peer takes no Read as the RTR"));
        }
        require(word_in(&reply)?.ird > 0, "an IRD of at least 1", reply)?;
        done(t.latest().read(NOWHERE, 0))
    });
    suite
        .should("6581/9.2/terminate-for-rtr", "closes when a Terminate comes in place of the RTR", |t| {
            let request = enhanced(t, &[Rtr::Read], 4, 4)?;
            let reply = reply_in(send_request(t, &request, &[])?)?;
            word_in(&reply)?;
            let session = t.latest();
            session.enter(&Negotiated::framing_only(&request, &reply))?;
            let _ = session.send(Frame::terminate(Cause::NO_MATCHING_RTR));
            session.close();
            done(session.expect_close())
        })
        .dangerous = true;
}
