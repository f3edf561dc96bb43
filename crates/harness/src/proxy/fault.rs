//! A fault, as users write it: what to do, and at which FPDUs.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use iwarp_capture::Side;
use iwarp_rdmap::Cause;

use crate::Field;

const DEFAULT_DELAY: Duration = Duration::from_millis(200);
/// Long enough for the far end to have read the first piece of a split.
const DEFAULT_SPLIT_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(86_400);

/// Something to do to a connection, parsed from `KIND@N`.
///
/// | `KIND` | what happens at the FPDU |
/// |---|---|
/// | `bad-crc` | One bit of its CRC is flipped. |
/// | `FIELD[=VALUE]` | A [`Field`], by its name, is changed. The CRC covers the change. |
/// | `drop`, `double` | It is left out, or sent twice. |
/// | `reorder` | It follows the next FPDU. |
/// | `delay[=TIME]` | It waits, and so do those behind it. |
/// | `split[=BYTE[:TIME]]` | There is a pause after that many of its bytes. |
/// | `stall[=TIME]` | Nothing passes either way, for that long or for good. |
/// | `terminate[=LAYER/TYPE/CODE]` | A Terminate and a close take its place. |
/// | `reset` | Both ends get a TCP reset. |
///
/// `N` counts the client's FPDUs from 1 on each connection, and `server:N` the server's. `N+` is that FPDU
/// and all later ones, and `P%` is each FPDU with that chance. The seed picks a value or byte that is left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    text: String,
    pub(super) kind: Kind,
    pub(super) sender: Side,
    when: When,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    BadCrc,
    Set(Field, Option<u64>),
    Drop,
    Double,
    Reorder,
    Delay(Duration),
    Split(Option<usize>, Duration),
    Stall(Option<Duration>),
    Terminate(Cause),
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum When {
    At(u64),
    From(u64),
    Chance(f64),
}

impl Fault {
    /// Whether it acts at its sender's FPDU with this number.
    pub(super) fn is_due(&self, number: u64, rng: &mut fastrand::Rng) -> bool {
        match self.when {
            When::At(due) => number == due,
            When::From(first) => number >= first,
            When::Chance(chance) => rng.f64() < chance,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Why a text is not a [`Fault`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct FaultError(String);

fn refuse(text: &str, wanted: impl fmt::Display) -> FaultError {
    FaultError(format!("\"{}\" is not {wanted}", text.escape_debug()))
}

impl FromStr for Fault {
    type Err = FaultError;

    fn from_str(text: &str) -> Result<Self, FaultError> {
        let (kind, place) = text.split_once('@').ok_or_else(|| refuse(text, "KIND@N, such as bad-crc@3"))?;
        let (sender, when) = match place.split_once(':') {
            None => (Side::Client, place),
            Some(("client", when)) => (Side::Client, when),
            Some(("server", when)) => (Side::Server, when),
            Some((other, _)) => return Err(refuse(other, "client or server")),
        };
        Ok(Self { text: text.into(), kind: parse_kind(kind)?, sender, when: parse_when(when)? })
    }
}

fn parse_when(text: &str) -> Result<When, FaultError> {
    let count = |digits: &str| digits.parse().ok().filter(|number| *number > 0);
    let when = match (text.strip_suffix('%'), text.strip_suffix('+')) {
        (Some(percent), _) => percent
            .parse()
            .ok()
            .filter(|percent| (0.0..=100.0).contains(percent))
            .map(|p: f64| When::Chance(p / 100.0)),
        (_, Some(first)) => count(first).map(When::From),
        _ => count(text).map(When::At),
    };
    when.ok_or_else(|| refuse(text, "an FPDU's number from 1, or such as 3+ or 10%"))
}

fn parse_kind(text: &str) -> Result<Kind, FaultError> {
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
    let plain =
        |kind| if value.is_none() { Ok(kind) } else { Err(FaultError(format!("{name} takes no value"))) };
    match name {
        "bad-crc" => plain(Kind::BadCrc),
        "drop" => plain(Kind::Drop),
        "double" => plain(Kind::Double),
        "reorder" => plain(Kind::Reorder),
        "reset" => plain(Kind::Reset),
        "delay" => value.map_or(Ok(DEFAULT_DELAY), parse_time).map(Kind::Delay),
        "stall" => value.map(parse_time).transpose().map(Kind::Stall),
        "split" => value.map_or(Ok(Kind::Split(None, DEFAULT_SPLIT_PAUSE)), parse_split),
        "terminate" => value.map_or(Ok(Cause::LOCAL_CATASTROPHIC), parse_cause).map(Kind::Terminate),
        _ => parse_field(name, value),
    }
}

fn parse_field(name: &str, value: Option<&str>) -> Result<Kind, FaultError> {
    let Some(field) = Field::ALL.iter().find(|field| field.name() == name) else {
        let fields = Field::ALL.iter().map(|field| field.name()).collect::<Vec<_>>().join(", ");
        let kinds = "bad-crc, drop, double, reorder, delay, split, stall, terminate, reset";
        return Err(refuse(name, format_args!("a fault ({kinds}) or a field ({fields})")));
    };
    let width = field.width();
    let parse = |text| {
        let fitting = parse_number(text).filter(|value| value.unbounded_shr(width) == 0);
        fitting.ok_or_else(|| refuse(text, format_args!("a number that fits the {width} bits of {name}")))
    };
    Ok(Kind::Set(*field, value.map(parse).transpose()?))
}

fn parse_split(text: &str) -> Result<Kind, FaultError> {
    let (byte, pause) =
        text.split_once(':').map_or((text, None), |(byte, pause)| (byte, Some(parse_time(pause))));
    let at = parse_number(byte).and_then(|at| usize::try_from(at).ok()).filter(|at| *at > 0);
    let at = at.ok_or_else(|| refuse(byte, "a number of bytes from 1, such as 7 or 4k"))?;
    Ok(Kind::Split(Some(at), pause.unwrap_or(Ok(DEFAULT_SPLIT_PAUSE))?))
}

fn parse_cause(text: &str) -> Result<Cause, FaultError> {
    match text.split('/').map(parse_number).collect::<Vec<_>>()[..] {
        [Some(layer @ ..16), Some(kind @ ..16), Some(code @ ..256)] => {
            Ok(Cause::new(layer as u8, kind as u8, code as u8))
        }
        _ => Err(refuse(text, "LAYER/TYPE/CODE, such as 1/2/0x05")),
    }
}

/// Decimal, hexadecimal after `0x`, or a size such as `4k`, in powers of 1,024.
fn parse_number(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g"]
        .iter()
        .position(|known| *known == unit.trim_end_matches("ib").trim_end_matches('b'))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

fn parse_time(text: &str) -> Result<Duration, FaultError> {
    let (number, scale) =
        text.strip_suffix("ms").map_or((text.trim_end_matches('s'), 1.0), |number| (number, 1e-3));
    let time = number.parse().ok().and_then(|number: f64| Duration::try_from_secs_f64(number * scale).ok());
    time.filter(|time| *time <= MAX_PAUSE)
        .ok_or_else(|| refuse(text, "a time of up to a day, such as 0.5 or 20ms"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_parsed_with_its_value_sender_and_place() {
        let millis = Duration::from_millis;
        for (text, kind, sender, when) in [
            ("drop@3", Kind::Drop, Side::Client, When::At(3)),
            ("stag=0xAB@server:2+", Kind::Set(Field::Stag, Some(0xab)), Side::Server, When::From(2)),
            (
                "read-size=1MiB@client:25%",
                Kind::Set(Field::ReadSize, Some(1 << 20)),
                Side::Client,
                When::Chance(0.25),
            ),
            ("split=4k:5ms@1", Kind::Split(Some(4096), millis(5)), Side::Client, When::At(1)),
            ("delay=1.5@1", Kind::Delay(millis(1500)), Side::Client, When::At(1)),
            ("stall=2s@1", Kind::Stall(Some(millis(2000))), Side::Client, When::At(1)),
            ("terminate=1/2/0x05@1", Kind::Terminate(Cause::TOO_LONG), Side::Client, When::At(1)),
        ] {
            assert_eq!(text.parse(), Ok(Fault { text: text.into(), kind, sender, when }));
        }
    }

    #[test]
    fn a_bad_fault_is_explained() {
        for (text, expected) in [
            ("drop", "is not KIND@N"),
            ("drop@0", "number from 1"),
            ("drop@101%", "number from 1"),
            ("drop@left:1", "client or server"),
            ("drop=1@1", "takes no value"),
            ("lose@1", "or a field (tagged, last,"),
            ("opcode=16@1", "fits the 4 bits of opcode"),
            ("split=0@1", "bytes from 1"),
            ("delay=1e30@1", "up to a day"),
            ("terminate=16/0/0@1", "LAYER/TYPE/CODE"),
        ] {
            let error = text.parse::<Fault>().unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
