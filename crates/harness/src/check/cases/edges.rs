//! The exact edges: one byte past each kind of buffer, and one byte before it.
//!
//! Beside these, `5041/7.1/too-long-by-one`, `write-past-end`, `5040/7.2/source-past-end` and
//! `source-past-advert` end one byte too late, and `7306/8.2/atomic-bounds` takes the first word too many.

use super::*;
use crate::Field;
use crate::check::agent::{Agent, MESSAGE, REGION};
use crate::expect::NOWHERE;
use crate::rping::{self, MESSAGE_LEN, TEXT_LEN};

/// Added to an address, this gives the byte before it.
const BEFORE: u64 = u64::MAX;

pub(super) fn add(suite: &mut Suite) {
    suite.code("5041/7.1/offset-one-past", "a Send's byte just past its buffer", BadFrame::Offset, |t| {
        tamper_send(t, |_| Frame::send([0xee]).set(Field::MessageOffset, MESSAGE_LEN as u64))
    });
    suite.code("5040/4.4/request-one-past", "a Read Request of 29 bytes", BadFrame::RequestLength, |t| {
        Ok(t.open()?.send(Frame::read(SINK, 0, NOWHERE).resize(Header::UNTAGGED_LEN + ReadRequest::LEN + 1)))
    });
    suite.as_role(Role::Initiator, adverts);
    suite.as_role(Role::Responder, |suite| {
        read_sink(suite);
        regions(suite);
    });
}

fn adverts(suite: &mut Suite) {
    type Offset = fn(u32) -> u64;
    let edges: [(&str, Offset, _, _); 2] = [
        ("past", u64::from, BadFrame::Bounds, BadFrame::SourceBounds),
        ("before", |_| BEFORE, BadFrame::Wrap, BadFrame::SourceWrap),
    ];
    for (side, offset, write, read) in edges {
        let what = format!("a Write of the byte {side} its buffer");
        suite.code(format!("5041/7.1/write-one-{side}-advert"), what, write, move |t| {
            let _ = tamper_send(t, |message| message)?;
            let (sink, len) = t.latest().expect_advert()?;
            Ok(t.latest().send(Frame::write(sink + offset(len), [0xee])))
        });
        let what = format!("a Read of the byte {side} its buffer");
        suite.code(format!("5040/7.2/source-one-{side}-advert"), what, read, move |t| {
            let session = t.open_rping()?;
            let (source, len) = session.source;
            Ok(session.send(Frame::read(SINK, 1, source + offset(len))))
        });
    }
}

/// A sink need not hold a Response to the length of its Read (RFC 5040 5.2.2), only to its buffer. So a
/// peer that takes the extra byte is at fault only if it cannot serve an honest ping of that length.
fn read_sink(suite: &mut Suite) {
    let title = "refuses a Read Response that ends one byte past its buffer, with a Terminate";
    suite
        .must("5041/7.1/response-one-past", title, |t| {
            let (request, text) = pending_read(t)?;
            let _ = t.latest().send(Frame::read_response(request.sink, [text, vec![0]].concat()));
            let event = reaction(t.latest());
            if Reaction::of(&event) == Reaction::WentOn {
                let session = t.open()?;
                session.text = rping::text(TEXT_LEN + 1);
                if session.ping().is_ok() {
                    return Err(Stop::skip("the peer's buffer is longer than its Read"));
                }
            }
            lawful(BadFrame::Response, &event)
        })
        .grounds = Some(BadFrame::Response.grounds().into());
}

fn regions(suite: &mut Suite) {
    type Pick = fn(&Agent<'_>) -> Option<RemoteAddress>;
    let buffers: [(&str, Pick); 2] = [("region", |agent| Some(agent.open)), ("window", |agent| agent.window)];
    let edges = [
        ("past", REGION, BadFrame::Bounds, BadFrame::SourceBounds),
        ("before", BEFORE, BadFrame::Wrap, BadFrame::SourceWrap),
    ];
    for (buffer, pick) in buffers {
        for (side, offset, write, read) in edges {
            let send = move |t: &mut Trial<'_>, frame: fn(RemoteAddress) -> Frame| {
                let mut agent = t.agent()?;
                let start = pick(&agent).ok_or(Stop::skip("the device has no memory windows"))?;
                Ok(agent.send(frame(start + offset)))
            };
            let what = format!("a Write of the byte {side} a {buffer}");
            suite.code(format!("5041/7.1/write-one-{side}-{buffer}"), what, write, move |t| {
                send(t, |to| Frame::write(to, [0xee]))
            });
            let what = format!("a Read of the byte {side} a {buffer}");
            suite.code(format!("5040/7.2/source-one-{side}-{buffer}"), what, read, move |t| {
                send(t, |from| Frame::read(SINK, 1, from))
            });
        }
    }
    suite.code(
        "5041/7.1/receive-one-past",
        "a long Send that ends one byte past its buffer",
        BadFrame::TooLong,
        |t| {
            let (mut agent, send) = (t.agent()?, Frame::send([0xee; MESSAGE + 1]));
            agent.send_message(send.clone());
            Ok(send)
        },
    );
}
