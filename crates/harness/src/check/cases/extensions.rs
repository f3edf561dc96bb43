//! RFC 7306: atomics and Immediate Data. A peer may lack both.

use iwarp_ddp::Target;
use iwarp_rdmap::AtomicResponse;

use super::*;
use crate::check::agent::{Agent, REGION};
use crate::{Atomic, Field, Opcode};

pub(super) fn add(suite: &mut Suite) {
    suite.code(
        "7306/5.2.2/unsolicited-response",
        "an Atomic Response with no request outstanding",
        BadFrame::Unsolicited,
        |t| Ok(t.open()?.send(Frame::untagged(Opcode::AtomicResponse, [0; 12]))),
    );
    suite.code("7306/8.2/atomic-unknown-stag", "an atomic on an unknown STag", BadFrame::AtomicStag, |t| {
        Ok(t.open()?.send(Frame::atomic(1, UNKNOWN, Atomic::fetch_add(1))))
    });
    for len in [0, 7, 9] {
        suite.code(
            format!("7306/6.3/immediate-of-{len}"),
            format!("Immediate Data of {len} bytes"),
            BadFrame::ImmediateLength,
            move |t| Ok(t.open_rping()?.send(Frame::immediate(1).resize(Header::UNTAGGED_LEN + len))),
        );
    }
    suite.as_role(Role::Responder, |suite| {
        atomics(suite);
        atomic_errors(suite);
        immediate(suite);
    });
}

fn atomic_agent<'a>(t: &'a mut Trial<'_>) -> Result<Agent<'a>, Stop> {
    Some(t.agent()?).filter(|agent| agent.has_atomics).ok_or(Stop::skip("the device has no atomics"))
}

fn expect_original(agent: &mut Agent<'_>, id: u32) -> Result<u64, Stop> {
    let message = agent.expect(&[Opcode::AtomicResponse])?;
    let response =
        AtomicResponse::parse(&message.payload).filter(|_| message.payload.len() == AtomicResponse::LEN);
    let fits = response.is_some_and(|response| response.id == id)
        && matches!(message.header.target, Target::Untagged { queue: 3, .. });
    require(fits, format_args!("12 bytes on queue 3, with identifier {id}"), format_args!("{message:?}"))?;
    Ok(response.map_or(0, |response| response.original))
}

/// Sets the word with an atomic, so that the far end's byte order does not matter. Returns its old value.
fn exchange(agent: &mut Agent<'_>, value: u64) -> Result<u64, Stop> {
    let frame = Frame::atomic(
        0x1000_0001,
        agent.open,
        Atomic::CompareSwap { compare: 0, compare_mask: 0, swap: value, swap_mask: !0 },
    );
    let _ = agent.send(frame);
    expect_original(agent, 0x1000_0001)
}

fn atomics(suite: &mut Suite) {
    let swap = |compare, compare_mask, swap, swap_mask| Atomic::CompareSwap {
        compare,
        compare_mask,
        swap,
        swap_mask,
    };
    let word = 0x0102_0304_0506_0708;
    let cases = [
        (
            "5.1.1/fetch-add",
            "adds, and returns the old value",
            word,
            Atomic::fetch_add(0xff),
            0x0102_0304_0506_0807,
        ),
        ("5.1.1/fetch-add-wraps", "drops the carry out of bit 63", u64::MAX, Atomic::fetch_add(2), 1),
        (
            "5.1.1/fetch-add-fields",
            "carries nothing out of a field",
            0x00ff_00ff,
            Atomic::FetchAdd { add: 0x0001_0001, mask: 0x80 },
            0x0100_0000,
        ),
        ("5.1.2/swap", "swaps when the word matches", word, Atomic::compare_swap(word, 9), 9),
        ("5.1.2/no-swap", "leaves a word that does not match", word, Atomic::compare_swap(word + 1, 9), word),
        ("5.1.2/compare-mask", "compares only the masked bits", word, swap(0x08, 0xff, 9, !0), 9),
        (
            "5.1.2/swap-mask",
            "swaps only the masked bits",
            word,
            swap(word, !0, !0, 0xff00),
            0x0102_0304_0506_ff08,
        ),
    ];
    for (name, title, before, operation, after) in cases {
        suite.must(format!("7306/{name}"), title, move |t| {
            let mut agent = atomic_agent(t)?;
            exchange(&mut agent, before)?;
            let frame = Frame::atomic(7, agent.open, operation);
            let _ = agent.send(frame);
            let seen = (expect_original(&mut agent, 7)?, exchange(&mut agent, 0)?);
            require(
                seen == (before, after),
                format_args!("{:#x?} before and after", (before, after)),
                format_args!("{seen:#x?}"),
            )
        });
    }
    suite.should(
        "7306/5.2.1/ignores-unused",
        "ignores reserved bits, and the compare fields of a FetchAdd",
        |t| {
            let mut agent = atomic_agent(t)?;
            exchange(&mut agent, 1)?;
            let frame = Frame::atomic(7, agent.open, Atomic::fetch_add(1));
            let _ = agent.send(
                frame.set(Field::AtomicReserved, !0).set(Field::CompareData, 5).set(Field::CompareMask, 5),
            );
            expect_original(&mut agent, 7)?;
            let after = exchange(&mut agent, 0)?;
            require(after == 2, 2, after)
        },
    );
    suite.must("7306/5.4/atomics-in-order", "carries out and answers atomics in order", |t| {
        let mut agent = atomic_agent(t)?;
        exchange(&mut agent, 0)?;
        let (at, depth) = (agent.open, u32::from(agent.ird));
        agent.send_all((0..depth).map(|id| Frame::atomic(id, at, Atomic::fetch_add(1))));
        (0..depth).try_for_each(|id| {
            expect_original(&mut agent, id).and_then(|seen| require(seen == u64::from(id), id, seen))
        })?;
        obeys(&agent, &["msn", "msn-shared"])
    });
    suite.should("7306/7/read-before-atomic", "does not let a Read see the atomic behind it", |t| {
        let mut agent = atomic_agent(t)?;
        exchange(&mut agent, 0)?;
        let at = agent.open;
        agent.send_all([Frame::read(SINK, 8, at), Frame::atomic(7, at, Atomic::fetch_add(!0))]);
        let read = agent.expect_read_response(SINK, 8)?;
        require(read == [0; 8], "zeros", format_args!("{read:02x?}"))
    });
}

fn atomic_errors(suite: &mut Suite) {
    type Make = fn(&Agent<'_>) -> Frame;
    fn add_at(at: RemoteAddress) -> Frame {
        Frame::atomic(1, at, Atomic::fetch_add(1))
    }
    let faults: [(&str, &str, BadFrame, Make); 4] = [
        ("8.2/misaligned", "an atomic that is not 8-aligned", BadFrame::Misaligned, |agent| {
            add_at(agent.open + 4)
        }),
        ("8.2/atomic-bounds", "an atomic past its buffer", BadFrame::AtomicBounds, |agent| {
            add_at(agent.open + REGION)
        }),
        ("8.2/atomic-rights", "an atomic on a read-only buffer", BadFrame::AtomicRights, |agent| {
            add_at(agent.read_only)
        }),
        ("5.2.1/reserved-code", "a reserved atomic operation code", BadFrame::AtomicCode, |agent| {
            add_at(agent.open).set(Field::AtomicCode, 7)
        }),
    ];
    for (name, what, fault, make) in faults {
        suite.fault(format!("7306/{name}"), what, fault, move |t| {
            let mut agent = atomic_agent(t)?;
            let frame = make(&agent);
            Ok(agent.send(frame))
        });
    }
    suite.must(
        "7306/5.1.1/misaligned-changes-nothing",
        "leaves memory alone when an atomic is not aligned",
        |t| {
            let mut agent = atomic_agent(t)?;
            let at = agent.open + 64;
            agent.fill(at, &[0; 16])?;
            let _ = agent.send(Frame::atomic(1, at + 4, Atomic::fetch_add(!0)));
            agent.receive();
            done(t.agent()?.expect_memory(at, &[0; 16]))
        },
    );
}

fn immediate(suite: &mut Suite) {
    // Verbs shows 32 of the 64 bits, and devices differ on which.
    const VALUE: u32 = 0x1234_5678;
    let notice = || Frame::immediate(u64::from(VALUE) << 32 | u64::from(VALUE));
    let expect_notice = |agent: &mut Agent<'_>| {
        let report = agent.report_unless_refused()?.ok_or(Stop::skip("the device has no Immediate Data"))?;
        require(
            report.immediate == Some(VALUE),
            format_args!("a receive with immediate data {VALUE:#x}"),
            format_args!("{report:x?}"),
        )
    };
    for (name, opcode) in
        [("immediate", Opcode::Immediate), ("immediate-solicited", Opcode::ImmediateSolicited)]
    {
        suite.must(format!("7306/6.3/{name}"), format!("delivers {opcode} after a Write"), move |t| {
            let mut agent = t.agent()?;
            let at = agent.own;
            agent.send_all([Frame::write(at, [0x42; 90]), notice().set(Field::Opcode, opcode as u64)]);
            expect_notice(&mut agent)?;
            done(agent.expect_memory(at, &[0x42; 90]))
        });
    }
    suite.must(
        "7306/6.4/immediate-among-sends",
        "delivers Immediate Data on its own, in order with Sends",
        move |t| {
            let mut agent = t.agent()?;
            let _ = agent.send(Frame::send("before"));
            agent.expect_received(b"before")?;
            agent.send_all([notice(), Frame::send("after")]);
            expect_notice(&mut agent)?;
            done(agent.expect_received(b"after"))
        },
    );
}
