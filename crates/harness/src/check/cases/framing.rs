//! RFC 5044 in full operation: pad, markers, CRC, and streams cut in odd places.

use super::*;
use crate::check::agent::pattern;
use crate::expect::NOWHERE;
use crate::{Field, Opcode, Split, rping};

pub(super) fn add(suite: &mut Suite) {
    pad(suite);
    markers(suite);
    crc(suite);
    splits(suite);
}

fn pad(suite: &mut Suite) {
    // A first segment of 16 - n bytes needs n bytes of pad.
    for pad in 1..=3 {
        suite.must(
            format!("5044/4.1/takes-pad-{pad}"),
            format!("takes an FPDU with {pad} of pad"),
            move |t| tolerate_send(t, |message| message.segments(16 - pad)),
        );
    }
    suite.must("5044/4.1/ignores-pad", "ignores what is in the pad", |t| {
        tolerate_send(t, |message| message.set(Field::Pad, 0xa5).segments(13))
    });
    suite.as_role(Role::Responder, |suite| {
        for pad in 1..=3 {
            suite.must(
                format!("5044/4.1/sends-pad-{pad}"),
                format!("sends {pad} of pad, as zeros"),
                move |t| {
                    let session = t.open_rping()?;
                    // A long round first leaves something other than zeros in any buffer that is reused.
                    session.ping()?;
                    session.text = rping::text(32 - pad);
                    session.ping()?;
                    obeys(session, &["pad"])
                },
            );
        }
        suite.must("5044/3/longest-ulpdu", "sends no ULPDU over 64,768 bytes", |t| {
            let mut agent = t.agent()?;
            agent.expect_memory(agent.read_only, &pattern(0..65_536))?;
            obeys(&agent, &["ulpdu-long"])
        });
        suite.should("5044/4.5/within-mss", "keeps its FPDUs within the MSS", |t| {
            let mut agent = t.agent()?;
            let (source, socket) = (agent.read_only, socket2::SockRef::from(agent.stream()));
            // The far end's MSS cannot be seen from here, but this side's own limit bounds it.
            let mss = socket
                .tcp_mss()
                .ok()
                .filter(|mss| *mss <= 9000)
                .ok_or(Stop::skip("the link's MSS is too large to tell"))?;
            let _ = agent.send(Frame::read(SINK, 60_000, source));
            let longest = agent.expect(&[Opcode::ReadResponse])?.longest_ulpdu + 6;
            require(longest <= mss as usize + 40, format_args!("FPDUs of about {mss} bytes at most"), longest)
        });
    });
}

fn markers(suite: &mut Suite) {
    suite.must("5044/4.3/sends-markers", "sends markers when asked, the first before its first FPDU", |t| {
        t.config.markers = true;
        let config = t.config.clone();
        let session = t.connect()?;
        session.start(&config)?;
        done(session.ping())
    });
    suite.must(
        "5044/4.3/marker-interval",
        "sends a right marker every 512 bytes, inside and between FPDUs",
        |t| {
            let session = t.open_with_markers()?;
            // Rounds of changing length move the markers through every part of a frame.
            for round in 0..60 {
                session.text = rping::text(rping::TEXT_LEN - round % 7 * 4);
                session.ping()?;
            }
            Ok(())
        },
    );
    suite.must("5044/4.2/marker-reserved-zero", "sends a marker's reserved bits as zero", |t| {
        let session = t.open_with_markers()?;
        (0..8).try_for_each(|_| session.ping())?;
        obeys(session, &["marker-reserved"])
    });
    suite.must("5044/7.1.1/no-markers-unasked", "sends no markers unless asked", |t| {
        t.config.markers = false;
        let session = t.open()?;
        done((0..8).try_for_each(|_| session.ping()))
    });
    suite.as_role(Role::Responder, |suite| {
        suite.must("5044/4.3/many-markers", "points all markers of a long FPDU at its start", |t| {
            t.agent()?;
            t.open_with_markers()?;
            let mut agent = t.agent()?;
            done(agent.expect_memory(agent.read_only, &pattern(0..20_000)))
        });
    });
    suite.must("5044/4.3/takes-markers", "takes the markers that it asked for, wherever they fall", |t| {
        let has_rping = t.has_rping();
        let session = t.open_sending_markers()?;
        let len = |round: usize| if has_rping { 16 - round % 9 } else { ReadRequest::LEN };
        done((0..60).try_for_each(|round| session.deliver(session.message().segments(len(round)))))
    });
    suite.must(
        "5044/4.2/ignores-marker-reserved",
        "ignores a marker's reserved bits and low pointer bits",
        |t| {
            let session = t.open_sending_markers()?;
            session.send_all(vec![Frame::write(NOWHERE, []).set(Field::MarkerFlip, 0xffff_0003); 60]);
            done(session.ping())
        },
    );
    suite
        .should("5044/8/bad-marker", "names a wrong marker as such, if it checks them", |t| {
            let session = t.open_sending_markers()?;
            session.send_all(vec![Frame::write(NOWHERE, []).set(Field::MarkerFlip, 0x100); 30]);
            let _ = session.send(Frame::read(SINK, 0, NOWHERE));
            reacts(session, BadFrame::Marker)
        })
        .grounds = Some(BadFrame::Marker.grounds().into());
}

fn crc(suite: &mut Suite) {
    let damaged = |t: &mut Trial<'_>, flip| {
        t.config.crc = true;
        tamper(t, |message| message.set(Field::CrcFlip, flip))
    };
    suite.must("5044/4.4/sends-crc", "sends right CRCs when this side asks for them", |t| {
        t.config.crc = true;
        done(t.open()?.ping())
    });
    for (name, flip) in [("bad-crc", 1), ("bad-crc-high-bit", 1 << 31), ("inverted-crc", u32::MAX.into())] {
        suite.must(
            format!("5044/4.4/{name}"),
            format!("refuses an FPDU whose CRC differs by {flip:#x}"),
            move |t| {
                let _ = damaged(t, flip)?;
                stops(t.latest())
            },
        );
    }
    suite.must("5044/4.4/zero-crc", "does not take a zero CRC to mean that there is none", |t| {
        t.config.crc = true;
        let _ = tamper(t, |message| message.set(Field::Crc, 0))?;
        stops(t.latest())
    });
    for (name, back) in [("payload", 9), ("pad", 5)] {
        suite.must(
            format!("5044/4.4/damaged-{name}"),
            format!("refuses an FPDU with a flipped bit in its {name}"),
            move |t| {
                t.config.crc = true;
                // Only a Send can be cut so that it needs a pad.
                let len = if t.has_rping() || name == "pad" {
                    t.needs_rping().map(|()| 13)?
                } else {
                    ReadRequest::LEN
                };
                let session = t.open()?;
                let frames = session.message().segments(len);
                let mut wire = frames.into_iter().map(|frame| session.encode(frame).1).collect::<Vec<_>>();
                let at = wire[0].len() - back;
                wire[0][at] ^= 0x10;
                session.send_bytes(&wire.concat());
                stops(session)
            },
        );
    }
    suite
        .should(
            "5044/8/crc-terminate",
            "reports a bad CRC in a Terminate, unless it drops the FPDU in silence",
            move |t| {
                let _ = damaged(t, 1)?;
                reacts(t.latest(), BadFrame::Crc)
            },
        )
        .grounds = Some(BadFrame::Crc.grounds().into());
    suite.must("5044/8/nothing-after-bad-crc", "delivers nothing after a bad CRC", |t| {
        t.config.crc = true;
        let session = t.open()?;
        let frames = [Frame::write(NOWHERE, []).set(Field::CrcFlip, 1), session.message()];
        session.send_all(frames);
        stops(session)
    });
    suite.must(
        "5044/7.1.1/crc-either-side",
        "checks CRCs if it asked for them, though this side did not",
        |t| {
            t.config.crc = false;
            let (session, theirs) = t.start()?;
            if !theirs.crc {
                return Err(Stop::skip("the peer does not ask for CRCs"));
            }
            session.ping()?;
            let frame = session.message().set(Field::CrcFlip, 1);
            let _ = session.send(frame);
            stops(session)
        },
    );
    suite.must("5044/4.1/crc-off-unchecked", "does not check the CRC field when CRCs are off", |t| {
        t.config.crc = false;
        let (session, theirs) = t.start()?;
        if theirs.crc {
            return Err(Stop::skip("the peer always asks for CRCs"));
        }
        done(session.deliver([session.message().set(Field::Crc, 0xdead_beef)]))
    });
    suite.as_role(Role::Responder, |suite| {
        suite.must("5044/6/bad-crc-places-nothing", "places no byte of an FPDU whose CRC is wrong", |t| {
            t.config.crc = true;
            let mut agent = t.agent()?;
            let at = agent.open + 9000;
            agent.fill(at, &[0x11; 64])?;
            let _ = agent.send(Frame::write(at, [0x22; 64]).set(Field::CrcFlip, 1));
            stops(&mut agent)?;
            done(t.agent()?.expect_memory(at, &[0x11; 64]))
        });
    });
}

fn splits(suite: &mut Suite) {
    suite.must("5044/6/split-send", "takes a Send that TCP splits, at every position", |t| {
        let session = t.open_rping()?;
        for cut in 1..40 {
            session.set_split(Split::At(vec![cut]));
            let message = session.message();
            let _ = session.send(message);
            session.set_split(Split::Whole);
            session.confirm()?;
        }
        Ok(())
    });
    suite.must("5044/6/split-read-request", "takes a Read Request that TCP splits, at every position", |t| {
        let session = t.open()?;
        done((1..52).try_for_each(|cut| {
            session.set_split(Split::At(vec![cut]));
            session.read(NOWHERE, 0).map(drop)
        }))
    });
    suite.must("5044/6/byte-by-byte", "takes a stream that comes a byte at a time", |t| {
        let session = t.open()?;
        session.set_split(Split::Every(1));
        done(session.ping())
    });
    suite.must("5044/6/unaligned", "takes segments that start and end inside FPDUs", |t| {
        let len = if t.has_rping() { 4 } else { ReadRequest::LEN };
        let session = t.open()?;
        session.set_split(Split::Every(37));
        done(session.deliver([vec![Frame::write(NOWHERE, [])], session.message().segments(len)].concat()))
    });
    suite.must("5044/5.1/packed", "takes many FPDUs in one TCP segment", |t| {
        let session = t.open()?;
        session.align_fpdus = false;
        done(session.deliver([vec![Frame::write(NOWHERE, []); 50], vec![session.message()]].concat()))
    });
    suite.must("5044/6/waits-for-whole-fpdu", "delivers nothing before the FPDU's last byte", |t| {
        let session = t.open()?;
        // One round first, so that the far end has no reason of its own to speak.
        session.ping()?;
        let message = session.message();
        let (_, wire) = session.encode(message);
        session.send_bytes(&wire[..wire.len() - 1]);
        stays_quiet(session)?;
        session.send_bytes(&wire[wire.len() - 1..]);
        done(session.confirm())
    });
    suite.must("5044/8/close-inside-fpdu", "delivers nothing of an FPDU that a close cuts short", |t| {
        let session = t.open()?;
        let message = session.message();
        let (_, wire) = session.encode(message);
        session.send_bytes(&wire[..wire.len() - 6]);
        session.close();
        stops(session)
    });
    suite.as_role(Role::Responder, |suite| {
        suite.must("5044/6/split-tagged", "takes a tagged segment that TCP splits, at every position", |t| {
            let session = t.open_rping()?;
            session.text = rping::text(27);
            for cut in 1..48 {
                let (message, text) = (session.message(), session.text.clone());
                let _ = session.send(message);
                let request = session.expect_read()?;
                session.set_split(Split::At(vec![cut]));
                session.serve(&request, &text);
                session.set_split(Split::Whole);
                session.expect_echo()?;
            }
            Ok(())
        });
    });
}
