//! RFC 5041: segments that are odd but legal, and each error of section 7.2.

use iwarp_rdmap::Queue;

use super::*;
use crate::check::agent::{MESSAGE, REGION, pattern};
use crate::expect::NOWHERE;
use crate::rping::MESSAGE_LEN;
use crate::{Event, Field};

pub(super) fn add(suite: &mut Suite) {
    legal(suite);
    untagged_errors(suite);
    tagged_errors(suite);
    suite.as_role(Role::Responder, |suite| {
        read_responses(suite);
        with_agent(suite);
    });
}

fn legal(suite: &mut Suite) {
    suite.must("5041/4.1/ignores-reserved-untagged", "ignores reserved bits in an untagged segment", |t| {
        tolerate(t, |message| vec![message.set(Field::DdpReserved, 0xf)])
    });
    suite.must("5041/4.1/ignores-reserved-tagged", "ignores reserved bits in a tagged segment", |t| {
        tolerate(t, |message| vec![Frame::write(NOWHERE, []).set(Field::DdpReserved, 0xf), message])
    });
    suite.must("5041/4.1/header-format", "sends version 1, and reserved bits as zero", |t| {
        t.open()?.ping()?;
        obeys(t.latest(), &["ddp-version", "ddp-reserved", "ulpdu-short"])
    });
    suite.must("5041/4.3/msn-sequence", "counts each queue's messages from 1", |t| {
        let session = t.open_rping()?;
        (0..5).try_for_each(|_| session.ping())?;
        obeys(session, &["msn", "msn-shared"])
    });
    for len in [1, 4, 8] {
        suite.must(
            format!("5041/5.2/segments-of-{len}"),
            format!("reassembles a Send from segments of {len}"),
            move |t| tolerate_send(t, |message| message.segments(len)),
        );
    }
    suite.must("5041/5.2/empty-last-segment", "takes an empty last segment", |t| {
        tolerate_send(t, |message| {
            vec![message.set(Field::Last, 0), Frame::send([]).set(Field::MessageOffset, MESSAGE_LEN as u64)]
        })
    });
    suite.must("5041/5.2/empty-first-segment", "takes an empty first segment", |t| {
        tolerate_send(t, |message| vec![Frame::send([]).set(Field::Last, 0), message])
    });
    suite.must("5041/5.3/segments-out-of-order", "places the segments of a Send in any order", |t| {
        tolerate_send(t, |message| {
            let mut segments = message.segments(4);
            segments[..3].reverse();
            segments
        })
    });
    suite.must("5041/5.2/segmented-read-request", "reassembles a Read Request from two segments", |t| {
        let session = t.open()?;
        session.send_all(Frame::read(SINK, 0, NOWHERE).segments(16));
        done(session.expect_read_response(SINK, 0))
    });
    suite.must("5041/5.4/no-delivery-without-last", "delivers a Send only with its last segment", |t| {
        let session = t.open_rping()?;
        session.ping()?;
        let mut segments = session.message().segments(8);
        let _ = session.send(segments.remove(0));
        stays_quiet(session)?;
        done(session.deliver(segments))
    });
    let empties = [
        ("stag-0", RemoteAddress::default()),
        ("unknown-stag", UNKNOWN),
        ("last-offset", RemoteAddress::new(Stag(1), u64::MAX)),
    ];
    for (name, to) in empties {
        suite.must(
            format!("5041/5.2/empty-write-{name}"),
            format!("does not check an empty Write to {to}"),
            move |t| tolerate(t, |message| vec![Frame::write(to, []), message]),
        );
    }
}

fn untagged_errors(suite: &mut Suite) {
    for version in [0, 2, 3] {
        let (id, what) = (
            format!("5041/4.1/untagged-version-{version}"),
            format!("DDP version {version} in an untagged segment"),
        );
        let provoke = move |t: &mut Trial<'_>| tamper(t, |message| message.set(Field::DdpVersion, version));
        if version == 2 {
            suite.fault(id, what, BadFrame::UntaggedVersion, provoke)
        } else {
            suite.code(id, what, BadFrame::UntaggedVersion, provoke)
        }
    }
    for queue in [4, u32::MAX] {
        suite.fault(
            format!("5041/7.1/queue-{queue}"),
            format!("queue number {queue}"),
            BadFrame::Queue,
            move |t| tamper(t, |message| message.set(Field::Queue, queue.into())),
        );
    }
    for (name, what, step) in [
        ("old", "an MSN that is past", u32::MAX),
        ("ahead", "an MSN that is far ahead", FAR_AHEAD),
        ("opposite", "an MSN half the range away", 1 << 31),
    ] {
        suite.fault(format!("5041/7.1/msn-{name}"), what, BadFrame::Msn, move |t| {
            let queue = if t.has_rping() { Queue::Send } else { Queue::Request };
            let session = t.open()?;
            let frame = session.message().set(Field::Msn, session.next_msn(queue).wrapping_add(step).into());
            Ok(session.send(frame))
        });
    }
    suite.code("5041/7.1/msn-repeated", "a message that comes again", BadFrame::Msn, |t| {
        let frame = tamper(t, |message| message)?;
        t.latest().confirm()?;
        Ok(t.latest().send(frame))
    });
    suite.fault("5041/7.1/read-msn", "a Read Request whose MSN is far ahead", BadFrame::Msn, |t| {
        Ok(t.open()?.send(Frame::read(SINK, 0, NOWHERE).set(Field::Msn, FAR_AHEAD.into())))
    });
    for (name, offset) in [("outside", 4096), ("wraps", u32::MAX - 3)] {
        suite.fault(
            format!("5041/7.1/offset-{name}"),
            format!("a message offset of {offset}"),
            BadFrame::Offset,
            move |t| tamper(t, |message| message.set(Field::MessageOffset, offset.into())),
        );
    }
    for (name, len) in [("by-one", MESSAGE_LEN + 1), ("by-far", 1000)] {
        suite.fault(
            format!("5041/7.1/too-long-{name}"),
            format!("a Send of {len} bytes for a buffer of 16"),
            BadFrame::TooLong,
            move |t| tamper_send(t, |message| message.resize(Header::UNTAGGED_LEN + len)),
        );
    }
    suite.code(
        "5041/7.1/too-long-later",
        "a Send that outgrows its buffer in its second segment",
        BadFrame::TooLong,
        |t| {
            let session = t.open_rping()?;
            let mut segments = session.message().resize(Header::UNTAGGED_LEN + 20).segments(12);
            let _ = session.send(segments.remove(0));
            Ok(session.send(segments.remove(0)))
        },
    );
    suite
        .should("5041/7.1/no-buffer", "terminates on Sends beyond its receives, or holds them back", |t| {
            const SENDS: usize = 64;
            let session = t.open_rping()?;
            let frames = vec![session.message(); SENDS];
            session.send_all(frames);
            // Each Send that finds a receive draws a few answers.
            let mut events = std::iter::repeat_with(|| session.receive()).take(4 * SENDS);
            match events.find(|event| Reaction::of(event) != Reaction::WentOn) {
                Some(Event::Closed | Event::Reset) => {
                    Err(Stop::skip("rping may itself have closed on the extra Sends"))
                }
                event => event.map_or(Ok(()), |event| lawful(BadFrame::NoBuffer, &event)),
            }
        })
        .grounds = Some(BadFrame::NoBuffer.grounds().into());
    for len in [0, 2, 13, 17] {
        suite.code(
            format!("5041/4.4/ulpdu-of-{len}"),
            format!("a ULPDU of {len} bytes, too short for its header"),
            if len == 0 { BadFrame::EmptyUlpdu } else { BadFrame::ShortUlpdu },
            move |t| tamper(t, |message| message.set(Field::Msn, 1).resize(len)),
        );
    }
}

fn tagged_errors(suite: &mut Suite) {
    suite.fault("5041/4.1/tagged-version", "DDP version 2 in a Write", BadFrame::TaggedVersion, |t| {
        Ok(t.open()?.send(Frame::write(NOWHERE, []).set(Field::DdpVersion, 2)))
    });
    for (name, stag) in [("unknown", UNKNOWN.stag), ("zero", Stag(0)), ("all-ones", Stag(u32::MAX))] {
        suite.fault(
            format!("5041/7.1/stag-{name}"),
            format!("a Write to STag {stag}"),
            BadFrame::Stag,
            move |t| {
                let offset = stray_offset(t);
                Ok(t.open()?.send(Frame::write(RemoteAddress::new(stag, offset), [0; 8])))
            },
        );
    }
    suite.must("5041/7.1/drops-after-error", "delivers nothing after a bad segment", |t| {
        let session = t.open()?;
        let frames = [Frame::write(UNKNOWN, [0; 8]), session.message()];
        session.send_all(frames);
        stops(session)?;
        session.close();
        stops(session)
    });
}

/// rping's server shows tagged placement through its Reads.
fn read_responses(suite: &mut Suite) {
    let served = |t: &mut Trial<'_>, change: fn(Frame) -> Vec<Frame>| {
        let (request, text) = pending_read(t)?;
        t.latest().send_all(change(Frame::read_response(request.sink, text)));
        done(t.latest().expect_echo())
    };
    suite.must(
        "5041/5.2/tagged-segments-of-1",
        "places a tagged message that comes a byte a segment",
        move |t| served(t, |response| response.segments(1)),
    );
    suite.must("5041/5.2/tagged-segments-of-13", "places tagged segments at odd offsets", move |t| {
        served(t, |response| response.segments(13))
    });
    suite.must("5041/5.2/tagged-empty-last", "takes an empty last segment of a tagged message", move |t| {
        served(t, |response| {
            let end =
                response.get(Field::TaggedOffset).unwrap_or(0).wrapping_add(crate::rping::TEXT_LEN as u64);
            vec![
                response.clone().set(Field::Last, 0),
                response.resize(Header::TAGGED_LEN).set(Field::TaggedOffset, end),
            ]
        })
    });
    // A sink may hold each segment to the offset that its Read has reached (RFC 5040 5.2.2).
    suite.should("5041/5.3/tagged-out-of-order", "places tagged segments in any order", move |t| {
        served(t, |response| {
            let mut segments = response.segments(16);
            segments[..3].reverse();
            segments
        })
    });
    suite.fault("5041/7.1/response-stag", "a Read Response to another STag", BadFrame::Response, |t| {
        let (_, text) = pending_read(t)?;
        Ok(t.latest().send(Frame::read_response(UNKNOWN, text)))
    });
    suite.fault("5041/7.1/response-bounds", "a Read Response far past its buffer", BadFrame::Response, |t| {
        let (request, text) = pending_read(t)?;
        Ok(t.latest().send(Frame::read_response(request.sink + (1 << 30), text)))
    });
    suite.fault("5041/7.1/response-wrap", "a Read Response whose offset wraps", BadFrame::Response, |t| {
        let (request, text) = pending_read(t)?;
        Ok(t.latest().send(Frame::read_response(RemoteAddress::new(request.sink.stag, u64::MAX - 7), text)))
    });
}

fn with_agent(suite: &mut Suite) {
    suite.must("5041/5.2/long-write", "places a Write of many segments", |t| {
        let (mut agent, data) = (t.agent()?, pattern(7..50_007));
        let at = agent.own + 11;
        agent.send_message(Frame::write(at, &data));
        done(agent.expect_memory(at, &data))
    });
    suite.must(
        "5041/7.1/write-last-byte",
        "places a Write to a buffer's last byte, and touches no other",
        |t| {
            let mut agent = t.agent()?;
            let end = agent.own + (REGION - 1);
            let _ = agent.send(Frame::write(end, [0xff]));
            done(agent.expect_memory(
                agent.own + (REGION - 4),
                &[pattern(REGION - 4..REGION - 1), vec![0xff]].concat(),
            ))
        },
    );
    suite.must("5041/7.1/fills-buffer", "takes a Send that just fills its buffer", |t| {
        let (mut agent, data) = (t.agent()?, pattern(0..MESSAGE as u64));
        agent.send_message(Frame::send(&data));
        done(agent.expect_received(&data))
    });
    suite.should("5041/5.3/sends-in-order", "sends a message's segments in rising order", |t| {
        let mut agent = t.agent()?;
        agent.expect_memory(agent.read_only, &pattern(0..REGION))?;
        obeys(&agent, &["segment-order", "segment-mismatch"])
    });
    type Pick = fn(&crate::check::agent::Agent<'_>) -> RemoteAddress;
    let writes: [(&str, &str, BadFrame, Pick); 6] = [
        ("5041/7.1/write-past-end", "a Write that ends past its buffer", BadFrame::Bounds, |agent| {
            agent.open + (REGION - 7)
        }),
        ("5041/7.1/write-before-start", "a Write that starts before its buffer", BadFrame::Wrap, |agent| {
            agent.open + u64::MAX
        }),
        ("5041/7.1/write-wrap", "a Write whose offset wraps", BadFrame::Wrap, |agent| {
            RemoteAddress::new(agent.open.stag, u64::MAX - 3)
        }),
        ("5041/7.1/write-read-only", "a Write to a buffer without write access", BadFrame::Rights, |agent| {
            agent.read_only
        }),
        ("5041/7.1/write-wrong-key", "a Write whose STag is off by one bit", BadFrame::Stag, |agent| {
            RemoteAddress::new(Stag(agent.open.stag.0 ^ 1), agent.open.offset)
        }),
        ("5041/8.2/write-other-domain", "a Write to another protection domain", BadFrame::Stag, |agent| {
            agent.foreign
        }),
    ];
    for (id, what, fault, pick) in writes {
        suite.fault(id, what, fault, move |t| {
            let mut agent = t.agent()?;
            let to = pick(&agent);
            Ok(agent.send(Frame::write(to, [0xee; 8])))
        });
    }
    suite.must(
        "5041/7.1/checks-before-placing",
        "places no byte of a Write that ends past its buffer",
        |t| {
            let mut agent = t.agent()?;
            let at = agent.open + (REGION - 8);
            agent.fill(at, &[0x11; 8])?;
            let _ = agent.send(Frame::write(at, [0x22; 9]));
            // Whatever it says, the memory tells.
            reaction(&mut agent);
            done(t.agent()?.expect_memory(at, &[0x11; 8]))
        },
    );
    suite.code(
        "5041/8.2/write-other-stream",
        "a Write to another connection's window",
        BadFrame::Stag,
        |t| {
            let window = t.agent()?.window.ok_or(Stop::skip("the device has no memory windows"))?;
            Ok(t.agent()?.send(Frame::write(window, [0xee; 8])))
        },
    );
    suite.code(
        "5042/6.2.2/write-after-revoke",
        "a Write to a buffer that has been deregistered",
        BadFrame::Stag,
        |t| {
            let mut agent = t.agent()?;
            let own = agent.own;
            agent.send_all([Frame::write(own, [1; 8]), Frame::send("!revoke")]);
            agent.report()?;
            Ok(agent.send(Frame::write(own, [2; 8])))
        },
    );
}
