//! Connection startup, with the far end as the responder (RFC 5044 7, RFC 6581).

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
    t.config.request(&[]).expect("the configuration has served a ping")
}

/// An enhanced Request. A far end without revision 2 has been told to use revision 1.
fn enhanced(t: &Trial<'_>, rtr: &[Rtr], ird: u16, ord: u16) -> Result<StartupFrame, Stop> {
    let word = Enhanced { peer_to_peer: !rtr.is_empty(), rtr: rtr.iter().copied().collect(), ird, ord };
    let frame = Some(request(t))
        .filter(|frame| frame.enhanced.is_some())
        .ok_or(Stop::Skip("revision 2 is not being tested"))?;
    Ok(StartupFrame { enhanced: Some(word), ..frame })
}

/// The usual Request, with these read depths.
fn with_depths(t: &Trial<'_>, ird: u16, ord: u16) -> Result<StartupFrame, Stop> {
    enhanced(t, &Vec::from_iter(t.config.rtr.iter()), ird, ord)
}

/// Sends a Request, changed as told, and returns the Reply.
fn ask(
    t: &mut Trial<'_>,
    request: &StartupFrame,
    changes: &[(StartupField, u64)],
) -> Result<StartupFrame, Stop> {
    let session = t.connect()?;
    match changes {
        [] => session.send_startup(request),
        _ => session.send_bytes(&StartupField::encode(request, changes)),
    }
    Ok(session.expect_startup()?)
}

/// Like [`ask`], for a Reply that is only worth judging if it accepts.
fn answer(t: &mut Trial<'_>, request: &StartupFrame) -> Result<Enhanced, Stop> {
    match ask(t, request, &[])? {
        StartupFrame { reject: true, .. } => {
            Err(Stop::Skip("the peer's application rejected the connection"))
        }
        StartupFrame { enhanced: Some(word), .. } => Ok(word),
        reply => Err(Mismatch::new("an enhanced Reply", reply).into()),
    }
}

/// The Request must lead to a working connection.
fn works(t: &mut Trial<'_>, request: &StartupFrame, changes: &[(StartupField, u64)]) -> Step {
    let reply = ask(t, request, changes)?;
    proceed(t, request, &reply)?;
    done(t.latest().ping())
}

/// Enters full operation with whichever RTR the Reply names.
fn proceed(t: &mut Trial<'_>, request: &StartupFrame, reply: &StartupFrame) -> Step {
    require(!reply.reject, "a Reply that accepts", reply)?;
    let mut settled = Negotiated::framing_only(request, reply);
    settled.rtr = reply.enhanced.filter(|word| word.peer_to_peer).and_then(|word| word.rtr.iter().next());
    done(t.latest().enter(&settled))
}

fn frames(suite: &mut Suite) {
    suite.must("5044/7.1.1/reply-format", "answers a Request with a well-formed Reply", |t| {
        obeys(t.open()?, &["startup", "startup-reserved", "revision"])
    });
    suite.must("5044/7.1.1/ignores-reserved", "ignores reserved flags in a Request", |t| {
        works(t, &request(t), &[(StartupField::Reserved, 0x7)])
    });
    suite.must(
        "5044/7.1.1/reserved-not-echoed",
        "sends reserved flags as zero, whatever the Request had",
        |t| {
            ask(t, &request(t), &[(StartupField::Reserved, 0x7)])?;
            obeys(t.latest(), &["startup-reserved"])
        },
    );
    suite.must("5044/7.1.1/ignores-reject-flag", "ignores flag R in a Request", |t| {
        works(t, &StartupFrame { reject: true, ..request(t) }, &[])
    });
    for len in [1, 3, 128, 251, 508] {
        // A limit of the application's is a reason to reject, and a Reply all the same.
        suite.should(
            format!("5044/7.1.1/private-data-{len}"),
            format!("answers a Request with {len} of private data"),
            move |t| {
                let request = StartupFrame { private_data: vec![0x5a; len], ..request(t) };
                let reply = ask(t, &request, &[])?;
                if reply.reject {
                    Ok(())
                } else {
                    proceed(t, &request, &reply).and_then(|()| done(t.latest().ping()))
                }
            },
        );
    }
    for (name, split) in [
        ("split-request", Split::At(vec![20])),
        ("split-key", Split::At(vec![7])),
        ("request-byte-by-byte", Split::Every(1)),
    ] {
        suite.must(
            format!("5044/7.1.2/{name}"),
            format!("waits for the whole of a Request cut as {split:?}"),
            move |t| {
                let (config, session) = (t.config.clone(), t.connect()?);
                session.set_split(split.clone());
                done(session.initiate(&config, b"split"))
            },
        );
    }
    suite.must("5044/7.1.2/waits-for-request", "says nothing before the Request", |t| {
        done(t.connect()?.expect_silence(QUIET))
    });
    suite.must("5044/7.1.2/waits-for-first-fpdu", "sends no FPDU before it has received one", |t| {
        let request = request(t);
        let reply = ask(t, &request, &[])?;
        t.latest().expect_silence(QUIET)?;
        proceed(t, &request, &reply)?;
        done(t.latest().ping())
    });
    suite.must("5044/7.1.2/survives-early-close", "outlives a close in the middle of a Request", |t| {
        let bytes = request(t).encode();
        let session = t.connect()?;
        session.send_bytes(&bytes[..18]);
        session.close();
        done(session.expect_close())
    });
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
            let extra = if field == StartupField::PrivateLength { 513 } else { 0 };
            let mut bytes = StartupField::encode(&request(t), &[(field, value)]);
            bytes.resize(bytes.len().max(StartupFrame::HEADER_LEN + extra), 0);
            closes(t, &bytes)
        });
    }
    suite.must("5044/7.1.2/not-mpa", "closes on another protocol", |t| {
        closes(t, b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n")
    });
    for revision in [0, 3, 255] {
        // It may be able to work with that revision, and must then say which one it speaks.
        suite.must(
            format!("5044/7.1.1/revision-{revision}"),
            format!("closes on revision {revision}, or answers in a known one"),
            move |t| {
                let bytes = StartupField::encode(&request(t), &[(StartupField::Revision, revision)]);
                let session = t.connect()?;
                session.send_bytes(&bytes);
                let event = session.receive_startup();
                let known = matches!(&event, Event::Startup(reply) if reply.revision <= 2);
                require(
                    known || matches!(event, Event::Closed | Event::Reset),
                    "a close, or a Reply of revision 0 to 2",
                    event,
                )
            },
        );
    }
    suite.must("6581/6/no-enhanced-word", "closes on flag S without the enhanced word", |t| {
        let bytes = StartupField::encode(&enhanced(t, &[], 1, 1)?, &[(StartupField::PrivateLength, 2)]);
        closes(t, &bytes[..StartupFrame::HEADER_LEN + 2])
    });
}

fn closes(t: &mut Trial<'_>, bytes: &[u8]) -> Step {
    let session = t.connect()?;
    session.send_bytes(bytes);
    let event = session.receive_startup();
    require(matches!(event, Event::Closed | Event::Reset), "a close or a reset", event)
}

fn negotiation(suite: &mut Suite) {
    for (name, what, revision) in
        [("revision-1", "revision 1", 1), ("unenhanced-revision-2", "revision 2 without flag S", 2)]
    {
        suite.must(format!("6581/10/{name}"), format!("answers {what} with an unenhanced Reply"), move |t| {
            let request =
                StartupFrame { revision: revision.min(t.config.revision), enhanced: None, ..request(t) };
            let reply = ask(t, &request, &[])?;
            require(reply.enhanced.is_none() && !reply.reject, "an unenhanced Reply that accepts", reply)
        });
    }
    suite.must("6581/10/enhanced-reply", "answers an enhanced Request with an enhanced Reply", |t| {
        answer(t, &with_depths(t, 4, 4)?).map(drop)
    });
    for (ird, ord) in [(0, 1), (1, 8), (8, 1)] {
        suite.must(
            format!("6581/9.1/ird-{ird}-ord-{ord}"),
            format!("keeps its ORD within an IRD of {ird}"),
            move |t| {
                let word = answer(t, &with_depths(t, ird, ord)?)?;
                require(word.ord <= ird, format_args!("an ORD of at most {ird}"), word.ord)
            },
        );
    }
    suite.must("6581/9.1/unnegotiated-ord", "answers an ORD of 0x3fff with an IRD of 0x3fff", |t| {
        let word = answer(t, &with_depths(t, 4, Enhanced::UNNEGOTIATED)?)?;
        require(word.ird == Enhanced::UNNEGOTIATED, "IRD 16383", word.ird)
    });
    suite.must("6581/9.1/unnegotiated-ird", "answers an IRD of 0x3fff with an ORD of 0x3fff", |t| {
        let word = answer(t, &with_depths(t, Enhanced::UNNEGOTIATED, 1)?)?;
        require(word.ord == Enhanced::UNNEGOTIATED, "ORD 16383", word.ord)
    });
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
                let reply = ask(t, &request, &[])?;
                let named = reply.enhanced.is_some_and(|word| word.peer_to_peer && word.rtr != RtrSet::NONE);
                require(named, "flag A and an RTR type", &reply)?;
                proceed(t, &request, &reply)?;
                done(t.latest().ping())
            },
        );
    }
    suite.must("6581/9.2/rtr-none-offered", "names an RTR type even if flag A comes with none", |t| {
        let mut request = enhanced(t, &[], 4, 4)?;
        request.enhanced.iter_mut().for_each(|word| word.peer_to_peer = true);
        let word = answer(t, &request)?;
        require(
            word.peer_to_peer && word.rtr != RtrSet::NONE,
            "flag A and an RTR type",
            format_args!("{word:?}"),
        )
    });
    for (name, title, flags) in [
        ("client-server", "leaves flags A to D clear in the client-server model", RtrSet::NONE),
        (
            "rtr-flags-without-a",
            "ignores flags B to D without flag A",
            [Rtr::Read, Rtr::Write, Rtr::Send].into_iter().collect(),
        ),
    ] {
        suite.must(format!("6581/9.2/{name}"), title, move |t| {
            let mut request = enhanced(t, &[], 4, 4)?;
            request.enhanced.iter_mut().for_each(|word| word.rtr = flags);
            let reply = ask(t, &request, &[])?;
            require(
                reply.enhanced.is_some_and(|word| !word.peer_to_peer && word.rtr == RtrSet::NONE),
                "flags A to D clear",
                &reply,
            )?;
            proceed(t, &request, &reply)?;
            done(t.latest().ping())
        });
    }
    suite.must("6581/9.1/read-rtr-needs-ird", "keeps an IRD for the Read RTR that it names", |t| {
        let request = enhanced(t, &[Rtr::Read], 4, 1)?;
        let reply = ask(t, &request, &[])?;
        require(
            reply.enhanced.is_some_and(|word| word.ird > 0 || !word.rtr.contains(Rtr::Read)),
            "an IRD of at least 1",
            &reply,
        )?;
        proceed(t, &request, &reply)?;
        done(t.latest().read(NOWHERE, 0))
    });
    suite.should("6581/9.2/terminate-for-rtr", "closes when a Terminate comes in place of the RTR", |t| {
        let request = enhanced(t, &[Rtr::Read], 4, 4)?;
        let reply = ask(t, &request, &[])?;
        let session = t.latest();
        session.enter(&Negotiated::framing_only(&request, &reply))?;
        let _ = session.send(Frame::terminate(Cause::NO_MATCHING_RTR));
        session.close();
        done(session.expect_close())
    });
}
