//! What a Terminate says about the segment that caused it (RFC 5040 4.8).

use iwarp_ddp::{EncodedHeader, Header};
use iwarp_mpa::Fpdu;

use crate::host::Ending;
use crate::{Cause, ReadRequest, Terminate};

/// The header and length of a peer's segment, kept in case a Terminate has to name it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub(super) header: EncodedHeader,
    pub(super) ulpdu_len: u16,
}

impl Origin {
    /// Fails if the FPDU's segment is shorter than its own header.
    #[inline]
    pub(super) fn of(fpdu: &Fpdu<'_>) -> Result<Self, Ending> {
        let mut head = [0; Header::UNTAGGED_LEN];
        match fpdu.ulpdu_len() {
            // A copy of constant length needs no call.
            len @ Header::UNTAGGED_LEN.. => {
                fpdu.copy_to(0, &mut head);
                Self::new(&head, len)
            }
            len => {
                fpdu.copy_to(0, &mut head[..len]);
                Self::new(&head[..len], len)
            }
        }
    }

    /// For a segment of `ulpdu_len` bytes that starts with `head`. Fails if `head` has no whole header.
    #[inline]
    pub(super) fn new(head: &[u8], ulpdu_len: usize) -> Result<Self, Ending> {
        match EncodedHeader::copy_from(head) {
            Some(header) => Ok(Self { header, ulpdu_len: ulpdu_len as u16 }),
            // No RFC assigns a code to this fault.
            None => Err(Ending::Violation(Terminate::new(Cause::OPERATION_UNSPECIFIED))),
        }
    }

    #[inline]
    pub(super) fn payload_len(&self) -> usize {
        usize::from(self.ulpdu_len) - self.header.len()
    }

    #[cold]
    pub(super) fn fault(&self, cause: impl Into<Cause>) -> Ending {
        Ending::Violation(Terminate::about(cause.into(), self.ulpdu_len, &self.header, None))
    }

    /// A Send does not fit its receive of `receive_len` bytes.
    #[cold]
    pub(super) fn misfit(&self, cause: impl Into<Cause>, receive_len: usize) -> Ending {
        let terminate = Terminate::about(cause.into(), self.ulpdu_len, &self.header, None);
        Ending::Violation(terminate.with_receive_len(receive_len))
    }

    /// A fault in a Read Request, which the Terminate carries too.
    #[cold]
    pub(super) fn read_fault(&self, cause: Cause, request: &ReadRequest) -> Ending {
        Ending::Violation(Terminate::about(cause, self.ulpdu_len, &self.header, Some(request)))
    }
}
