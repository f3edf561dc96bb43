//! What only a client shows: its side of startup, and the memory that it advertises.

use std::time::Instant;

use iwarp_mpa::{Enhanced, Negotiated, RtrSet};

use super::*;
use crate::{Event, Rtr, Split, StartupField, StartupFrame};

pub(super) fn add(suite: &mut Suite) {
    suite.as_role(Role::Initiator, |suite| {
        startup(suite);
        negotiation(suite);
        memory(suite);
    });
}

/// Takes the Request, and returns it with the Reply that would be right and what that would settle.
fn hear(t: &mut Trial<'_>) -> Result<(StartupFrame, StartupFrame, Negotiated), Stop> {
    let request = t.connect()?.expect_startup()?;
    let (reply, settled) =
        t.config.accept(&request, &[]).map_err(|error| Mismatch::new("a usable Request", error))?;
    Ok((request, reply, settled))
}

/// Answers with a Reply that is changed and still legal. The connection must work.
fn works(t: &mut Trial<'_>, change: impl FnOnce(StartupFrame) -> Vec<u8>, split: Split) -> Step {
    let (_, reply, settled) = hear(t)?;
    let session = t.latest();
    session.set_split(split);
    session.send_bytes(&change(reply));
    session.set_split(Split::Whole);
    session.enter(&settled)?;
    session.begin()?;
    done(session.ping())
}

fn startup(suite: &mut Suite) {
    suite.must("5044/7.1.1/request-format", "opens with a well-formed Request", |t| {
        obeys(t.open()?, &["startup", "startup-reserved", "revision", "rtr-flags"])
    });
    suite.must("5044/7.1.2/waits-for-reply", "sends nothing between its Request and the Reply", |t| {
        let (_, reply, _) = hear(t)?;
        let verdict = says_nothing(t.latest());
        // A rejection, since a close would make it try again.
        t.latest().send_startup(&StartupFrame { reject: true, ..reply });
        verdict
    });
    suite.must("5044/7.1.2/rejected", "sends no FPDU after a rejection", |t| {
        let (_, reply, _) = hear(t)?;
        let session = t.latest();
        session.send_startup(&StartupFrame { reject: true, private_data: b"no".into(), ..reply });
        let event = session.receive_within(QUIET);
        let went_on = matches!(event, Event::Fpdu(_)) && Reaction::of(&event) == Reaction::WentOn;
        require(!went_on, "a Terminate, a close or nothing", event)
    });
    suite.must("5044/7.1.1/reply-ignores-reserved", "ignores reserved flags in a Reply", |t| {
        works(t, |reply| StartupField::encode(&reply, &[(StartupField::Reserved, 0x7)]), Split::Whole)
    });
    // Entering full operation after a good Reply is only a SHOULD (RFC 5044 7.1.2, rule 3).
    suite.should(
        "5044/7.1.2/reply-byte-by-byte",
        "waits for the whole of a Reply that comes a byte at a time",
        |t| works(t, |reply| reply.encode(), Split::Every(1)),
    );
    for len in [1, 251, 508] {
        // It may refuse what its application has no room or no use for (RFC 5044 7.1.2, rules 3 and 9).
        let title = format!("takes a Reply with {len} of private data, or sends nothing more");
        let case = suite.should(format!("5044/7.1.1/reply-private-data-{len}"), title, move |t| {
            let (_, reply, settled) = hear(t)?;
            let session = t.latest();
            session.send_startup(&StartupFrame { private_data: vec![0x5a; len], ..reply });
            match session.enter(&settled).and_then(|()| session.begin()) {
                Ok(()) => done(session.ping()),
                Err(_) if !session.has_gone_on => Ok(()),
                Err(mismatch) => Err(mismatch.into()),
            }
        });
        case.dangerous = len == 508;
    }
    suite.should(
        "5044/7.1.1/reply-revision-255",
        "closes on a Reply of revision 255, or works with it",
        |t| {
            let (_, reply, settled) = hear(t)?;
            let session = t.latest();
            session.send_bytes(&StartupField::encode(&reply, &[(StartupField::Revision, 255)]));
            match session.enter(&settled).and_then(|()| session.begin()) {
                Ok(()) => done(session.ping()),
                Err(mismatch) if session.has_gone_on => Err(mismatch.into()),
                Err(_) => closes(session),
            }
        },
    );
    let cases = [
        ("reply-bad-key", "a wrong key", StartupField::KeyStart, u64::from_be_bytes(*b"XPA ID R")),
        ("reply-request-key", "a Request's key", StartupField::KeyEnd, u64::from_be_bytes(*b"eq Frame")),
        ("reply-private-data-513", "513 bytes of private data", StartupField::PrivateLength, 513),
    ];
    for (name, what, field, value) in cases {
        suite
            .must(format!("5044/7.1.1/{name}"), format!("closes on a Reply with {what}"), move |t| {
                let mut bytes = StartupField::encode(&hear(t)?.1, &[(field, value)]);
                if field == StartupField::PrivateLength {
                    bytes.resize(StartupFrame::HEADER_LEN + 513, 0);
                }
                t.latest().send_bytes(&bytes);
                closes(t.latest())
            })
            .dangerous = field == StartupField::PrivateLength;
    }
}

/// Answers an enhanced Request with the word that `choose` makes of it and of the usual answer.
fn reply_with(
    t: &mut Trial<'_>,
    choose: impl FnOnce(Enhanced, Enhanced) -> Result<Enhanced, Stop>,
) -> Result<Enhanced, Stop> {
    let (request, reply, settled) = hear(t)?;
    let word = request.enhanced.zip(reply.enhanced).ok_or(Stop::skip("the peer does not use revision 2"));
    let word = word.and_then(|(asked, usual)| choose(asked, usual));
    let session = t.latest();
    session.send_startup(&StartupFrame { enhanced: word.as_ref().ok().copied().or(reply.enhanced), ..reply });
    session.set_framing(settled.send, settled.receive);
    word
}

fn works_with(t: &mut Trial<'_>, word: Enhanced) -> Step {
    let session = t.latest();
    word.rtr.iter().try_for_each(|rtr| session.expect_rtr(rtr))?;
    session.begin()?;
    done(session.ping())
}

/// An initiator that can do what the Reply asks after all just goes on. One that cannot must give `cause`.
/// Its application may close for reasons of its own (RFC 6581 9.1), and a reset may overtake a Terminate.
fn terminates_or_copes(peer: &mut Peer, cause: Cause) -> Step {
    let event = peer.receive_within(peer.deadline().duration_since(Instant::now()));
    let mismatch = Mismatch::new(format_args!("a Terminate for {cause}"), &event);
    match Reaction::of(&event) {
        Reaction::Terminate(given) if given.canonical() == cause => Ok(()),
        Reaction::WentOn if event.segment().is_some() => Ok(()),
        Reaction::Closed | Reaction::Reset => Err(Stop::should(mismatch)),
        _ => Err(mismatch.into()),
    }
}

fn negotiation(suite: &mut Suite) {
    fn no_rtr() -> Stop {
        Stop::skip("the peer does not use the peer-to-peer model")
    }
    suite.must("6581/9.2/sends-rtr", "sends the RTR that the Reply names, before anything else", |t| {
        let word = reply_with(t, |asked, usual| if asked.peer_to_peer { Ok(usual) } else { Err(no_rtr()) })?;
        works_with(t, word)
    });
    suite.must(
        "6581/9.2/no-matching-rtr",
        "terminates if the Reply names no RTR type that it offered",
        |t| {
            reply_with(t, |asked, usual| {
                let rtr: RtrSet = [Rtr::Send, Rtr::Write, Rtr::Read]
                    .into_iter()
                    .filter(|rtr| !asked.rtr.contains(*rtr))
                    .take(1)
                    .collect();
                match asked.peer_to_peer {
                    true if rtr == RtrSet::NONE => Err(Stop::skip("the peer offers every RTR type")),
                    true => Ok(Enhanced { rtr, ..usual }),
                    false => Err(no_rtr()),
                }
            })?;
            terminates_or_copes(t.latest(), Cause::NO_MATCHING_RTR)
        },
    );
    suite.must("6581/9.1/insufficient-ird", "terminates if it cannot meet the Reply's ORD", |t| {
        reply_with(t, |_, usual| Ok(Enhanced { ord: 0x3ffe, ..usual }))?;
        terminates_or_copes(t.latest(), Cause::INSUFFICIENT_IRD)
    });
    suite.should("6581/9.1/larger-ird", "takes a Reply whose IRD is above its ORD", |t| {
        let word = reply_with(t, |_, usual| Ok(Enhanced { ird: 100, ..usual }))?;
        works_with(t, word)
    });
    suite.must("6581/9.1/reply-unnegotiated", "keeps its depths if the Reply's are 0x3fff", |t| {
        let word = reply_with(t, |_, usual| {
            Ok(Enhanced { ird: Enhanced::UNNEGOTIATED, ord: Enhanced::UNNEGOTIATED, ..usual })
        })?;
        works_with(t, word)
    });
}

fn memory(suite: &mut Suite) {
    suite.must("5040/5.2.1/reads-part", "serves a Read of part of a buffer", |t| {
        let session = t.open_rping()?;
        let (source, len) = session.source;
        let whole = session.read(source, len)?;
        let part = session.read(source + 3, len.saturating_sub(5))?;
        require(
            whole.get(3..).is_some_and(|rest| rest.starts_with(&part)),
            "the same bytes as a whole Read",
            "others",
        )
    });
    suite.fault(
        "5040/7.2/source-past-advert",
        "a Read past the end of its buffer",
        BadFrame::SourceBounds,
        |t| {
            let session = t.open_rping()?;
            let (source, len) = session.source;
            Ok(session.send(Frame::read(SINK, len.saturating_add(1), source)))
        },
    );
    suite.fault("5041/7.1/write-past-advert", "a Write past the end of its buffer", BadFrame::Bounds, |t| {
        let _ = tamper_send(t, |message| message)?;
        let session = t.latest();
        let (sink, len) = session.expect_advert()?;
        Ok(session.send(Frame::write(sink + u64::from(len).saturating_sub(4), [0; 8])))
    });
}
