//! RFC 5040: opcodes, Reads, invalidation, ordering, Terminate and teardown.

use iwarp_ddp::Target;

use super::*;
use crate::check::agent::{Agent, DEPTH, REGION, pattern, same_bytes};
use crate::expect::NOWHERE;
use crate::{Event, Field, Opcode};

pub(super) fn add(suite: &mut Suite) {
    header(suite);
    reads(suite);
    terminate(suite);
    teardown(suite);
    suite.as_role(Role::Responder, |suite| {
        agent_reads(suite);
        sends(suite);
        ordering(suite);
    });
    unknown_invalidations(suite);
}

fn header(suite: &mut Suite) {
    suite.must(
        "5040/4.1/header-format",
        "sends right versions, opcodes and queues, and unused fields as zero",
        |t| {
            t.open()?.ping()?;
            obeys(
                t.latest(),
                &[
                    "rdmap-version",
                    "rdmap-reserved",
                    "opcode",
                    "buffer-model",
                    "invalidate-stag",
                    "message-length",
                ],
            )
        },
    );
    suite.must("5040/4.1/ignores-reserved", "ignores the reserved bits of the control byte", |t| {
        tolerate(t, |message| vec![message.set(Field::RdmapReserved, 3)])
    });
    suite.must("5040/4.1/ignores-invalidate-stag", "ignores the Invalidate STag of a plain Send", |t| {
        tolerate_send(t, |message| vec![message.set(Field::Stag, UNKNOWN.stag.0.into())])
    });
    suite.must("5040/5.3/solicited", "takes a Send with Solicited Event", |t| {
        tolerate_send(t, |message| vec![message.set(Field::Opcode, Opcode::SendSolicited as u64)])
    });
    // Version 0 is the RDMA Consortium's, and valid for a peer that speaks it.
    for version in [2, 3] {
        suite.fault(
            format!("5040/7.2/version-{version}"),
            format!("RDMAP version {version} in an untagged message"),
            BadFrame::RdmapVersion,
            move |t| tamper(t, |message| message.set(Field::RdmapVersion, version)),
        );
    }
    suite.code(
        "5040/7.2/version-in-read",
        "RDMAP version 2 in a Read Request",
        BadFrame::RdmapVersion,
        |t| Ok(t.open()?.send(Frame::read(SINK, 0, NOWHERE).set(Field::RdmapVersion, 2))),
    );
    suite.code("5040/7.2/version-in-write", "RDMAP version 2 in a Write", BadFrame::RdmapVersion, |t| {
        Ok(t.open()?.send(Frame::write(NOWHERE, []).set(Field::RdmapVersion, 2)))
    });
    for opcode in 12..16 {
        let (id, what) = (format!("5040/7.2/opcode-{opcode}"), format!("reserved opcode {opcode}"));
        let provoke = move |t: &mut Trial<'_>| tamper(t, |message| message.set(Field::Opcode, opcode));
        if opcode == 15 {
            suite.fault(id, what, BadFrame::Opcode, provoke)
        } else {
            suite.code(id, what, BadFrame::Opcode, provoke)
        }
    }
    type Misfit = fn(Frame) -> Frame;
    let misfits: [(&str, &str, Misfit); 7] = [
        ("untagged-write", "an untagged Write", |message| message.set(Field::Opcode, 0)),
        ("untagged-response", "an untagged Read Response", |message| message.set(Field::Opcode, 2)),
        ("tagged-send", "a tagged Send", |_| Frame::write(UNKNOWN, [0; 16]).set(Field::Opcode, 3)),
        ("tagged-read", "a tagged Read Request", |_| Frame::write(UNKNOWN, [0; 32]).set(Field::Opcode, 1)),
        ("send-on-queue-1", "a Send on the queue for Reads", |_| Frame::send([0; 16]).set(Field::Queue, 1)),
        ("send-on-queue-2", "a Send on the queue for Terminates", |_| {
            Frame::send([0; 16]).set(Field::Queue, 2)
        }),
        ("read-on-queue-0", "a Read Request on the queue for Sends", |_| {
            Frame::read(SINK, 0, NOWHERE).set(Field::Queue, 0)
        }),
    ];
    for (name, what, change) in misfits {
        suite.code(format!("5040/4.1/{name}"), what, BadFrame::Misplaced, move |t| {
            // An unknown service might take what lands in one of its receives for a command.
            if name == "read-on-queue-0" { tamper_send(t, change) } else { tamper(t, change) }
        });
    }
}

fn reads(suite: &mut Suite) {
    for (name, source) in [
        ("stag-0", RemoteAddress::default()),
        ("unknown-stag", UNKNOWN),
        ("last-offset", RemoteAddress::new(Stag(1), u64::MAX)),
    ] {
        suite.must(
            format!("5040/5.2.1/empty-read-{name}"),
            format!("answers an empty Read from {source}"),
            move |t| done(t.open()?.read(source, 0)),
        );
    }
    for (name, sink) in [
        ("sink-zero", RemoteAddress::default()),
        ("sink-all-ones", RemoteAddress::new(Stag(u32::MAX), u64::MAX)),
    ] {
        suite.must(
            format!("5040/4.4/{name}"),
            format!("copies a sink of {sink} into its Response"),
            move |t| {
                let _ = t.open()?.send(Frame::read(sink, 0, NOWHERE));
                done(t.latest().expect_read_response(sink, 0))
            },
        );
    }
    suite.must(
        "5040/4.1/read-ignores-invalidate-stag",
        "ignores the Invalidate STag of a Read Request",
        |t| {
            let _ = t.open()?.send(Frame::read(SINK, 0, NOWHERE).set(Field::Stag, UNKNOWN.stag.0.into()));
            done(t.latest().expect_read_response(SINK, 0))
        },
    );
    suite.must("5040/5.2.2/reuses-read-slots", "serves more Reads, one after another, than its IRD", |t| {
        let session = t.open()?;
        done((0..300).try_for_each(|_| session.read(NOWHERE, 0).map(drop)))
    });
    for (name, stag) in [("unknown", UNKNOWN.stag), ("zero", Stag(0))] {
        suite.fault(
            format!("5040/7.2/source-stag-{name}"),
            format!("a Read from STag {stag}"),
            BadFrame::SourceStag,
            move |t| {
                let source = RemoteAddress::new(stag, stray_offset(t));
                Ok(t.open()?.send(Frame::read(SINK, 8, source)))
            },
        );
    }
    for (name, len) in [("short", 24), ("long", 32)] {
        suite.code(
            format!("5040/4.4/{name}-request"),
            format!("a Read Request of {len} bytes"),
            BadFrame::RequestLength,
            move |t| Ok(t.open()?.send(Frame::read(SINK, 0, NOWHERE).resize(Header::UNTAGGED_LEN + len))),
        );
    }
    suite.code(
        "5040/5.2.2/unsolicited-response",
        "a Read Response to an unknown STag, with no Read outstanding",
        BadFrame::Unsolicited,
        |t| Ok(t.open()?.send(Frame::read_response(UNKNOWN, [0; 8]))),
    );
}

fn terminate(suite: &mut Suite) {
    type Provoke = fn(Frame) -> Frame;
    let layers: [(&str, Provoke); 3] = [
        ("rdmap", |_| Frame::read(SINK, 8, UNKNOWN)),
        ("ddp", |message| message.set(Field::Msn, FAR_AHEAD.into())),
        ("mpa", |message| message.set(Field::CrcFlip, 1)),
    ];
    for (layer, provoke) in layers {
        suite.must(
            format!("5040/4.8/layout-{layer}"),
            format!("lays out a Terminate from layer {} as Figure 8 does", layer.to_uppercase()),
            move |t| {
                t.config.crc = true;
                let _ = tamper(t, provoke)?;
                its_terminate(t.latest())?;
                obeys(t.latest(), &["terminate-format", "terminate-bit-order", "terminate-code"])
            },
        );
    }
    suite.must("5040/5.4/terminate-queue", "sends its Terminate on queue 2, with MSN 1", |t| {
        let _ = t.open()?.send(Frame::write(UNKNOWN, [0; 8]));
        let target = t.latest().expect(&[Opcode::Terminate]).map_err(|_| no_terminate())?.header.target;
        require(
            matches!(target, Target::Untagged { queue: 2, msn: 1, .. }),
            "queue 2 and MSN 1",
            format_args!("{target:?}"),
        )
    });
    suite.must("5040/7.1/first-error", "reports the first of two errors", |t| {
        let session = t.open()?;
        let frames = [Frame::write(UNKNOWN, [0; 8]), session.message().set(Field::Opcode, 15)];
        session.send_all(frames);
        let terminate = its_terminate(session)?;
        let blames_second = match terminate.header() {
            Some(header) => !header.is_tagged() && header.ulp_control & 0xf == 15,
            None => terminate.cause() == Cause::UNEXPECTED_OPCODE,
        };
        require(
            !blames_second,
            "a Terminate for the Write",
            format_args!("one for the next message: {terminate}"),
        )
    });
    suite.must("5040/5.4/nothing-after-terminate", "sends nothing after its Terminate", |t| {
        let session = t.open()?;
        let _ = session.send(Frame::write(UNKNOWN, [0; 8]));
        its_terminate(session)?;
        session.send_all([Frame::read(SINK, 0, NOWHERE), Frame::write(UNKNOWN, [0; 8])]);
        session.close();
        let event = session.receive();
        require(matches!(event, Event::Closed | Event::Reset | Event::Silence), "no further message", event)
    });
    suite.should("5040/6.2.1/graceful-after-terminate", "closes gracefully after its Terminate", |t| {
        let session = t.open()?;
        let _ = session.send(Frame::write(UNKNOWN, [0; 8]));
        its_terminate(session)?;
        session.close();
        let event = session.receive();
        require(event == Event::Closed, Event::Closed, event)
    });
    let header = Opcode::ReadRequest.untagged(1, None).encode();
    let bodies = [
        ("bare", "with nothing attached", Terminate::new(Cause::CRC)),
        ("all-zero", "whose control field is zero", Terminate::new(Cause::LOCAL_CATASTROPHIC)),
        (
            "full",
            "with both headers attached",
            Terminate::about(
                Cause::SOURCE_BOUNDS,
                46,
                &header,
                Some(&ReadRequest { sink: SINK, len: 1, source: UNKNOWN }),
            ),
        ),
        ("reserved-bits", "with reserved bits set", Terminate::from_bytes(&[0x20, 0x02, 0x1f, 0xff])),
    ];
    for (name, what, body) in bodies {
        suite.should(
            format!("5040/5.4/takes-terminate-{name}"),
            format!("takes a Terminate {what}, and closes without objecting"),
            move |t| {
                let session = t.open()?;
                let _ = session.send(Frame::untagged(Opcode::Terminate, body.as_bytes()));
                session.close();
                done(session.expect_close())
            },
        );
    }
}

fn teardown(suite: &mut Suite) {
    suite.should("5040/6.2/close-answered", "answers a close with a close", |t| {
        let session = t.open()?;
        session.ping()?;
        session.close();
        let event = session.receive();
        require(event == Event::Closed, Event::Closed, event)
    });
    suite.must("5040/6.2/close-inside-message", "delivers nothing of a Send that a close cuts short", |t| {
        let _ = tamper_send(t, |message| message.segments(8).remove(0))?;
        t.latest().close();
        stops(t.latest())
    });
    // Whether it is still serving is checked after every case.
    suite.should("5040/6.2/survives-reset", "outlives a reset in the middle of a round", |t| {
        let _ = tamper(t, |message| message)?;
        t.latest().expect(&[Opcode::ReadRequest, Opcode::Send, Opcode::ReadResponse])?;
        t.latest().reset_on_drop();
        Ok(())
    });
    suite.as_role(Role::Responder, |suite| {
        suite.should("5040/6.2/close-during-read", "gives up a Read that a close leaves unanswered", |t| {
            pending_read(t)?;
            t.latest().close();
            done(t.latest().expect_refusal())
        });
        suite.must("5040/6.2.1/error-stays-local", "keeps one connection's error from another", |t| {
            t.open()?;
            let second = t.open().map_err(|_| Stop::skip("the peer serves one connection at a time"))?;
            let _ = second.send(Frame::write(UNKNOWN, [0; 8]));
            reaction(second);
            done(t.first().ping())
        });
    });
}

fn agent_reads(suite: &mut Suite) {
    for (name, start, len) in [("first-byte", 0, 1), ("last-byte", REGION - 1, 1), ("odd-part", 4093, 7001)] {
        suite.must(
            format!("5040/5.2.1/read-{name}"),
            format!("serves a Read of {len} from offset {start}"),
            move |t| {
                let mut agent = t.agent()?;
                done(agent.expect_memory(agent.read_only + start, &pattern(start..start + len)))
            },
        );
    }
    suite.must("5040/5.2.2/deep-reads", "serves as many Reads at once as its IRD, in order", |t| {
        let mut agent = t.agent()?;
        let (source, depth) = (agent.read_only, u64::from(agent.ird));
        agent.send_all((0..depth).map(|index| Frame::read(SINK + index, 3000, source + index)));
        done((0..depth).try_for_each(|index| {
            same_bytes(&pattern(index..index + 3000), &agent.expect_read_response(SINK + index, 3000)?)
        }))
    });
    suite.must("5040/6.1/keeps-ord", "has no more Reads outstanding than this side's IRD", |t| {
        t.config.ird = 2;
        let mut agent = t.agent()?;
        if !agent.is_enhanced {
            return Err(Stop::skip("revision 1 does not negotiate depths"));
        }
        let _ = agent.send(Frame::send("!read"));
        let mut waiting = vec![agent.expect_read_request()?];
        while let Some(request) =
            agent.receive_within(QUIET).segment().and_then(|segment| ReadRequest::parse(segment.payload))
        {
            waiting.push(request);
            require(waiting.len() <= 2, "2 Reads at once", "a third")?;
        }
        let seen = waiting.len() as u64;
        waiting.iter().for_each(|request| agent.serve(request, &[0; 8]));
        for _ in seen..DEPTH {
            let request = agent.expect_read_request()?;
            agent.serve(&request, &[0; 8]);
        }
        done(agent.report())
    });
    type Pick = fn(&Agent<'_>) -> (RemoteAddress, u32);
    let faults: [(&str, &str, BadFrame, Pick); 6] = [
        ("5040/7.2/source-past-end", "a Read that ends past its buffer", BadFrame::SourceBounds, |agent| {
            (agent.open + (REGION - 7), 8)
        }),
        (
            "5040/7.2/source-before-start",
            "a Read that starts before its buffer",
            BadFrame::SourceWrap,
            |agent| (agent.open + u64::MAX, 8),
        ),
        (
            "5040/7.2/source-longest",
            "a Read of 2^32 - 1 bytes from a small buffer",
            BadFrame::SourceBounds,
            |agent| (agent.open, u32::MAX),
        ),
        ("5040/7.2/source-wrap", "a Read whose offset wraps", BadFrame::SourceWrap, |agent| {
            (RemoteAddress::new(agent.open.stag, u64::MAX - 3), 8)
        }),
        (
            "5042/6.3.5/source-write-only",
            "a Read from a buffer without read access",
            BadFrame::SourceRights,
            |agent| (agent.write_only, 8),
        ),
        (
            "5040/8.1.1/source-other-domain",
            "a Read from another protection domain",
            BadFrame::SourceStag,
            |agent| (agent.foreign, 8),
        ),
    ];
    for (id, what, fault, pick) in faults {
        suite.fault(id, what, fault, move |t| {
            let mut agent = t.agent()?;
            let (source, len) = pick(&agent);
            Ok(agent.send(Frame::read(SINK, len, source)))
        });
    }
}

fn sends(suite: &mut Suite) {
    suite.must("5040/5.3/empty-send", "delivers an empty Send, in a receive of its own", |t| {
        let mut agent = t.agent()?;
        agent.send_all([Frame::send([]), Frame::send("next")]);
        agent.expect_received(b"")?;
        done(agent.expect_received(b"next"))
    });
    for (name, opcode) in
        [("invalidate", Opcode::SendInvalidate), ("solicited-invalidate", Opcode::SendSolicitedInvalidate)]
    {
        suite.must(
            format!("5040/5.3/{name}"),
            format!("no longer honours the STag of a {opcode}"),
            move |t| {
                let mut agent = t.agent()?;
                let (at, alone) = (agent.disposable(), agent.window.is_some());
                let _ = agent
                    .send(Frame::send_with_invalidate("done", at.stag).set(Field::Opcode, opcode as u64));
                match agent.report_unless_refused()? {
                    Some(_) => {}
                    None if alone => require(false, "the Send to be delivered", "the end of the connection")?,
                    None => return Err(Stop::skip("the device invalidates no region, and has no windows")),
                }
                let _ = agent.send(Frame::write(at, [0; 8]));
                reacts(&mut agent, BadFrame::Stag)
            },
        );
    }
    suite.code(
        "5040/5.3/invalidate-other-domain",
        "a Send that invalidates in another protection domain",
        BadFrame::Invalidate,
        |t| {
            let mut agent = t.agent()?;
            let stag = agent.foreign.stag;
            Ok(agent.send(Frame::send_with_invalidate("", stag)))
        },
    );
    suite.must(
        "5040/8.1.1/invalidate-shared",
        "lets no peer invalidate an STag that two connections use",
        |t| {
            let shared = t.agent()?.own;
            let mut second = t.agent()?;
            second.read(shared, 8).map_err(|_| Stop::skip("the device does not share the STag"))?;
            let _ = second.send(Frame::send_with_invalidate("", shared.stag));
            second.receive();
            done(t.first().read(shared, 8))
        },
    );
}

fn unknown_invalidations(suite: &mut Suite) {
    for (name, opcode) in [
        ("invalidate-unknown", Opcode::SendInvalidate),
        ("solicited-invalidate-unknown", Opcode::SendSolicitedInvalidate),
    ] {
        suite.fault(
            format!("5040/5.3/{name}"),
            format!("a {opcode} for an unknown STag"),
            BadFrame::Invalidate,
            move |t| {
                tamper_send(t, |message| {
                    message.set(Field::Opcode, opcode as u64).set(Field::Stag, UNKNOWN.stag.0.into())
                })
            },
        );
    }
}

fn ordering(suite: &mut Suite) {
    suite.must("5040/5.5/sends-in-order", "delivers Sends in the order they were sent", |t| {
        let mut agent = t.agent()?;
        agent.send_all((0..8).map(|index| Frame::send(vec![index; 1 + usize::from(index)])));
        done((0..8).try_for_each(|index| agent.expect_received(&vec![index; 1 + usize::from(index)])))
    });
    suite.must("5040/5.5/read-sees-write", "lets a Read see the Write before it", |t| {
        let mut agent = t.agent()?;
        let at = agent.own;
        let write = Frame::write(at, [0x77; 900]).segments(agent.segment_len());
        agent.send_all([write, vec![Frame::read(SINK, 900, at)]].concat());
        done(same_bytes(&[0x77; 900], &agent.expect_read_response(SINK, 900)?))
    });
    suite.must("5040/5.1/write-not-delivered", "uses no receive for a Write", |t| {
        let mut agent = t.agent()?;
        let at = agent.own;
        agent.send_all([Frame::write(at, [1; 8]), Frame::send("after")]);
        done(agent.expect_received(b"after"))
    });
    // RFC 5040 leaves fencing to the upper layer. The flag that does it is the verbs'.
    suite.should("5040/5.5/fence", "holds a fenced Send until its Read has been answered", |t| {
        let mut agent = t.agent()?;
        let _ = agent.send(Frame::send("!fence"));
        let request = agent.expect_read_request()?;
        stays_quiet(&mut agent)?;
        agent.serve(&request, &[0; 8]);
        done(agent.report())
    });
    suite.must(
        "5040/5.5/read-completes-last",
        "completes a Read only with the last segment of its Response",
        |t| {
            let (request, text) = pending_read(t)?;
            let (session, mut segments) = (t.latest(), Frame::read_response(request.sink, text).segments(48));
            let _ = session.send(segments.remove(0));
            stays_quiet(session)?;
            session.send_all(segments);
            done(session.expect_echo())
        },
    );
}
