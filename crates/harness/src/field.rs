//! Every field on the wire, by name.

use iwarp_mpa::StartupFrame;

/// A run of bits, counted from the first byte's most significant bit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bits(usize, u32);

impl Bits {
    /// Does nothing where `bytes` ends.
    pub(crate) fn set(self, bytes: &mut [u8], value: u64) {
        for (index, shift) in (self.0..).zip((0..self.1).rev()) {
            if let Some(byte) = bytes.get_mut(index / 8) {
                *byte = *byte & !(0x80 >> (index % 8)) | ((value >> shift) as u8 & 1) << (7 - index % 8);
            }
        }
    }

    pub(crate) fn get(self, bytes: &[u8]) -> Option<u64> {
        (self.0..self.0 + self.1 as usize).try_fold(0, |value, index| {
            Some(value << 1 | u64::from(bytes.get(index / 8)? >> (7 - index % 8) & 1))
        })
    }
}

macro_rules! fields {
    ($(#[$doc:meta])* $name:ident { $($field:ident $label:literal $text:literal $($byte:literal + $bit:literal)? : $width:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = $text] $field,)*
        }

        impl $name {
            /// Every field.
            pub const ALL: &[Self] = &[$(Self::$field),*];

            /// Its name in reports and saved files.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$field => $label,)*
                }
            }

            /// Its width in bits. Higher bits of a value are dropped.
            pub fn width(self) -> u32 {
                match self {
                    $(Self::$field => $width,)*
                }
            }

            /// Where it is, if that does not depend on the framing.
            pub(crate) fn bits(self) -> Option<Bits> {
                match self {
                    $(Self::$field => None $(.or(Some(Bits($byte * 8 + $bit, $width))))?,)*
                }
            }
        }
    };
}

fields! {
    /// A field of an FPDU. Setting one overwrites its place, whatever kind of frame it is.
    Field {
        Tagged "tagged" "DDP flag T." 0 + 0: 1,
        Last "last" "DDP flag L." 0 + 1: 1,
        DdpReserved "ddp-reserved" "The reserved bits of the DDP control byte." 0 + 2: 4,
        DdpVersion "ddp-version" "The DDP version." 0 + 6: 2,
        RdmapVersion "rdmap-version" "The RDMAP version." 1 + 0: 2,
        RdmapReserved "rdmap-reserved" "The reserved bits of the RDMAP control byte." 1 + 2: 2,
        Opcode "opcode" "The RDMAP opcode." 1 + 4: 4,
        Stag "stag" "A tagged segment's STag, or an untagged one's Invalidate STag." 2 + 0: 32,
        TaggedOffset "to" "A tagged segment's offset." 6 + 0: 64,
        Queue "qn" "An untagged segment's queue number." 6 + 0: 32,
        Msn "msn" "An untagged segment's sequence number. Unless it is set, the peer counts." 10 + 0: 32,
        MessageOffset "mo" "An untagged segment's offset." 14 + 0: 32,
        SinkStag "sink-stag" "A Read Request's sink STag." 18 + 0: 32,
        SinkOffset "sink-to" "A Read Request's sink offset." 22 + 0: 64,
        ReadSize "read-size" "A Read Request's size." 30 + 0: 32,
        SourceStag "source-stag" "A Read Request's source STag." 34 + 0: 32,
        SourceOffset "source-to" "A Read Request's source offset." 38 + 0: 64,
        TerminateControl "terminate-control" "A Terminate's layer, type, code, flags and reserved bits." 18 + 0: 32,
        AtomicReserved "atomic-reserved" "The reserved bits of an Atomic Request." 18 + 0: 28,
        AtomicCode "atomic-code" "An Atomic Request's operation code." 21 + 4: 4,
        AtomicId "atomic-id" "An Atomic Request's identifier." 22 + 0: 32,
        AtomicStag "atomic-stag" "An Atomic Request's STag." 26 + 0: 32,
        AtomicOffset "atomic-to" "An Atomic Request's offset." 30 + 0: 64,
        AtomicData "atomic-data" "An Atomic Request's add or swap data." 38 + 0: 64,
        AtomicMask "atomic-mask" "An Atomic Request's add or swap mask." 46 + 0: 64,
        CompareData "compare-data" "An Atomic Request's compare data." 54 + 0: 64,
        CompareMask "compare-mask" "An Atomic Request's compare mask." 62 + 0: 64,
        OriginalId "original-id" "An Atomic Response's identifier." 18 + 0: 32,
        OriginalData "original-data" "An Atomic Response's value." 22 + 0: 64,
        UlpduLength "ulpdu-length" "MPA's length field. The bytes that follow stay as they are.": 16,
        Pad "pad" "Every pad byte.": 8,
        Marker "marker" "All 32 bits of every marker in the FPDU.": 32,
        MarkerFlip "marker-flip" "Bits to flip in every marker.": 32,
        Crc "crc" "The CRC field. Unless it is set, it covers all other changes.": 32,
        CrcFlip "crc-flip" "Bits to flip in the CRC.": 32,
    }
}

fields! {
    /// A field of an MPA Request or Reply that [`StartupFrame`] does not let one set freely.
    StartupField {
        KeyStart "key-start" "The first 8 bytes of the key." 0 + 0: 64,
        KeyEnd "key-end" "The last 8 bytes of the key." 8 + 0: 64,
        Flags "flags" "The byte of flags M, C, R, S and the reserved bits." 16 + 0: 8,
        Reserved "reserved" "The four reserved bits." 16 + 4: 4,
        Revision "revision" "The revision." 17 + 0: 8,
        PrivateLength "pd-length" "PD_Length. The bytes that follow stay as they are." 18 + 0: 16,
        Enhanced "enhanced" "The whole enhanced word." 20 + 0: 32,
    }
}

impl StartupField {
    /// The bytes of `frame`, with these fields overwritten.
    pub fn encode(frame: &StartupFrame, changes: &[(Self, u64)]) -> Vec<u8> {
        let mut bytes = frame.encode();
        changes.iter().for_each(|(field, value)| {
            field.bits().into_iter().for_each(|bits| bits.set(&mut bytes, *value))
        });
        bytes
    }
}
