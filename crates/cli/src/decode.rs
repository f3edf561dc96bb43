//! `iwarp decode`: a capture as text or JSON lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use iwarp_capture::{Fpdu, Item, Note, Record, Side, Summary};
use iwarp_ddp::Target;
use iwarp_mpa::{Role, StartupFrame};
use iwarp_rdmap::{Opcode, ReadRequest, Terminate};
use serde::Serialize;
use serde_json::{Value, json};

use crate::output_error;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A pcap or pcapng file, gzipped or not; - is standard input
    file: PathBuf,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Print only what breaks a rule or could not be checked, and the summary
    #[arg(long)]
    violations: bool,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let failed = || format!("cannot read {}", args.file.display());
    let piped = args.file.as_os_str() == "-";
    let input: Box<dyn Read> =
        if piped { Box::new(io::stdin()) } else { Box::new(File::open(&args.file).with_context(failed)?) };
    // Standard input may be a live capture, whose lines should not wait in a buffer.
    let mut out = BufWriter::with_capacity(if piped { 0 } else { 1 << 16 }, io::stdout().lock());
    let mut kinds = BTreeMap::new();
    let summary = iwarp_capture::decode(input, |record| {
        for violation in record.violations {
            kinds.entry(violation.id).or_insert((0u64, record.frame, violation.clone())).0 += 1;
        }
        // What was not decoded was not checked, so such notes are always shown.
        let caveat = matches!(record.item, Item::Note(note) if !matches!(note, Note::Fin | Note::Reset));
        match args.json {
            _ if args.violations && record.violations.is_empty() && !caveat => Ok(()),
            true => write_json(&mut out, &Line::new(record)),
            false => write_text(&mut out, record),
        }
    });
    let Summary { frames, snapped_frames, connections, fpdus, violations, .. } = match summary {
        Err(iwarp_capture::Error::Output(error)) => return Err(output_error(error)),
        summary => summary.with_context(failed)?,
    };
    let mut finish = || {
        if args.json {
            let totals = json!({"type": "summary", "frames": frames, "snapped_frames": snapped_frames,
                "connections": connections, "fpdus": fpdus, "violation_count": violations});
            return write_json(&mut out, &totals).and_then(|()| out.flush());
        }
        writeln!(
            out,
            "\nframes: {frames}, iWARP connections: {connections}, FPDUs: {fpdus}, violations: {violations}"
        )?;
        for (id, (count, frame, first)) in &kinds {
            writeln!(out, "{count:>6} x {id}, first in frame {frame}: {first}")?;
        }
        if snapped_frames > 0 {
            writeln!(
                out,
                "the snap length cut {snapped_frames} frames short: capture with -s 0 to see them whole"
            )?;
        }
        out.flush()
    };
    finish().map_err(output_error).map(|()| ExitCode::SUCCESS)
}

fn write_text(
    out: &mut impl Write,
    Record { frame, time, source, item, violations, .. }: &Record<'_>,
) -> io::Result<()> {
    write!(out, "{frame:>7} {:>4}.{:06} ", time.as_secs(), time.subsec_micros())?;
    match (source, item) {
        (None, _) => writeln!(out, "{item}"),
        (Some((number, _)), Item::Connection { .. } | Item::Negotiated { .. }) => {
            writeln!(out, "#{number}     {item}")
        }
        (Some((number, Side::Client)), _) => writeln!(out, "#{number} C>S {item}"),
        (Some((number, Side::Server)), _) => writeln!(out, "#{number} S>C {item}"),
    }?;
    violations
        .iter()
        .try_for_each(|violation| writeln!(out, "{:27}VIOLATION in frame {frame}: {violation}", ""))
}

fn write_json(out: &mut impl Write, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, line)?;
    out.write_all(b"\n")
}

#[derive(Serialize)]
struct Line {
    r#type: &'static str,
    frame: u64,
    time: f64,
    connection: Option<u64>,
    from: Option<&'static str>,
    #[serde(flatten)]
    fpdu: Option<FpduFields>,
    #[serde(flatten)]
    other: Option<Value>,
    text: String,
    violations: Vec<Value>,
}

/// Apart from `Value`, which would be too slow for the millions of them.
#[derive(Default, Serialize)]
struct FpduFields {
    opcode: Option<u8>,
    crc: &'static str,
    ulpdu_length: usize,
    payload_length: usize,
    last: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    stag: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    msn: Option<u32>,
    offset: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_length: Option<u64>,
}

impl Line {
    fn new(record: &Record<'_>) -> Self {
        let (r#type, fpdu, other) = match record.item {
            Item::Connection { client, server, .. } => {
                ("connection", None, Some(json!({"client": client, "server": server})))
            }
            Item::Startup(frame) => ("startup", None, Some(startup_fields(frame))),
            Item::Negotiated { request, reply, .. } => {
                let fields = json!({"revision": reply.revision, "uses_crc": request.crc || reply.crc,
                    "initiator_sends_markers": reply.markers, "responder_sends_markers": request.markers});
                ("negotiated", None, Some(fields))
            }
            Item::Fpdu(fpdu) => ("fpdu", Some(FpduFields::new(&fpdu)), message_fields(&fpdu)),
            Item::Note(note) => ("note", None, Some(json!({"note": note.id()}))),
            _ => ("invalid", None, None),
        };
        let violations = record.violations.iter().map(|violation| {
            json!({"id": violation.id, "section": violation.section, "level": violation.level.to_string(), "text": violation.text})
        });
        Self {
            r#type,
            frame: record.frame,
            time: record.time.as_secs_f64(),
            connection: record.source.map(|(number, _)| number),
            from: record.source.map(|(_, side)| if side == Side::Client { "client" } else { "server" }),
            fpdu,
            other,
            text: record.item.to_string(),
            violations: violations.collect(),
        }
    }
}

impl FpduFields {
    fn new(fpdu: &Fpdu<'_>) -> Self {
        let opcode = fpdu.ulpdu.get(1).map(|control| control & 0x0f);
        let mut fields =
            Self { opcode, crc: fpdu.crc.as_str(), ulpdu_length: fpdu.ulpdu.len(), ..Self::default() };
        let Some(segment) = fpdu.segment() else { return fields };
        (fields.payload_length, fields.last) = (segment.payload.len(), segment.header.last);
        fields.message_length = fpdu.message.map(|(bytes, _)| bytes);
        match segment.header.target {
            Target::Tagged { stag, offset } => (fields.stag, fields.offset) = (Some(stag.0), offset),
            Target::Untagged { queue, msn, offset, ulp_word } => {
                (fields.queue, fields.msn, fields.offset) = (Some(queue), Some(msn), offset.into());
                fields.stag = segment.opcode().is_some_and(Opcode::invalidates).then_some(ulp_word);
            }
        }
        fields
    }
}

fn message_fields(fpdu: &Fpdu<'_>) -> Option<Value> {
    let segment = fpdu.segment().filter(|segment| segment.is_whole())?;
    match segment.opcode()? {
        Opcode::Terminate => {
            let cause = Terminate::from_bytes(segment.payload).cause();
            let (layer, error_type, code) = cause.numbers();
            Some(
                json!({"terminate": {"layer": layer, "error_type": error_type, "code": code, "text": cause.description()}}),
            )
        }
        Opcode::ReadRequest => {
            ReadRequest::parse(segment.payload).map(|ReadRequest { sink, len, source }| {
                json!({"read": {"length": len, "source_stag": source.stag.0, "source_offset": source.offset,
                "sink_stag": sink.stag.0, "sink_offset": sink.offset}})
            })
        }
        _ => None,
    }
}

fn startup_fields(frame: &StartupFrame) -> Value {
    let hex: String = frame.private_data.iter().map(|byte| format!("{byte:02x}")).collect();
    let rtr = frame.enhanced.filter(|word| word.peer_to_peer).map(|word| word.rtr);
    json!({
        "kind": if frame.sender == Role::Initiator { "request" } else { "reply" },
        "revision": frame.revision,
        "wants_crc": frame.crc,
        "wants_markers": frame.markers,
        "reject": frame.reject,
        "ird": frame.enhanced.map(|word| word.ird),
        "ord": frame.enhanced.map(|word| word.ord),
        "rtr": rtr.iter().flat_map(|set| set.iter()).map(|rtr| format!("{rtr:?}").to_lowercase()).collect::<Vec<_>>(),
        "private_data": hex,
    })
}
