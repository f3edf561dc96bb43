//! The target for the capture decoder.

use iwarp_capture::Item;

/// Any file decodes, in printable lines, to no more payload than it holds.
pub fn capture(input: &[u8]) {
    let (mut payload, mut fpdus) = (0, 0);
    let summary = iwarp_capture::decode(input, |record| {
        let lines = record.violations.iter().map(ToString::to_string).chain([record.item.to_string()]);
        lines.for_each(|line| assert!(!line.contains(char::is_control), "{line:?}"));
        if let Item::Fpdu(fpdu) = record.item {
            // A bad one may be read again from its fifth byte on.
            payload += if record.violations.is_empty() { fpdu.ulpdu.len() } else { 0 };
            fpdus += 1;
        }
        Ok(())
    });
    match summary {
        Ok(summary) => {
            let plain = matches!(input, [0xd4 | 0x4d | 0x34 | 0xa1 | 0x0a, ..]);
            assert!(summary.fpdus == fpdus && (payload <= input.len() || !plain));
            assert!(summary.unread.total() <= summary.frames);
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
}
