/*
 * The bugs that server.c can have, each with how the name of its finding may start.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef BUGS_H
#define BUGS_H

#define BUGS(X) \
	X(UNCHECKED_RESPONSE, "unchecked-response", "overrun-response", "no bounds check on a Read Response") \
	X(RESPONSE_OFF_BY_ONE, "response-off-by-one", "overrun-response", "a Read Response may end one byte late") \
	X(WRITE_BEFORE_START, "write-before-start", "overrun-write", "a Write may start one byte early") \
	X(WRITE_WRAP, "write-wrap", "overrun-write", "a Write's offset is cut to 32 bits") \
	X(READ_OFF_BY_ONE, "read-off-by-one", "overrun-read", "a Read may end one byte late") \
	X(SEND_OFF_BY_ONE, "send-off-by-one", "no-terminate-too-long", "a Send may end one byte late") \
	X(IGNORED_KEY, "ignored-key", "accepted", "an STag's low byte is not compared") \
	X(SKIPPED_MSN, "skipped-msn", "accepted-msn", "the MSN after the next is delivered") \
	X(UNCHECKED_EMPTY_CRC, "unchecked-empty-crc", "accepted-bad-crc", "no CRC check on an empty Write") \
	X(ODD_OFFSET, "odd-offset", "corrupted", "a segment at an odd offset lands one byte early") \
	X(PAGE_BOUNDARY, "page-boundary", "corrupted", "a short copy across a page has the wrong first part") \
	X(ASSUMED_ORDER, "assumed-order", "corrupted", "segments are placed in the order of arrival") \
	X(READ_FROM_START, "read-from-start", "corrupted-read", "a Read ignores its offset") \
	X(EMPTY_STAG_ZERO, "empty-stag-zero", "refused-legal", "an empty operation on STag 0 is refused") \
	X(EMPTY_SEND, "empty-send", "refused-legal", "an empty Send segment is refused") \
	X(SOLICITED, "solicited", "refused-legal", "a solicited Send is taken to invalidate") \
	X(SWAPPED_DEPTHS, "swapped-depths", "malformed-ord-above-ird or refused-legal", "IRD and ORD are swapped") \
	X(DROPPED_PEER_TO_PEER, "dropped-peer-to-peer", "malformed-peer-to-peer-echo", "the Reply drops flag A") \
	X(WRONG_CODE, "wrong-code", "wrong-terminate-write", "a Write out of bounds is called an invalid STag") \
	X(TALKS_AFTER_TERMINATE, "talks-after-terminate", "malformed-after-terminate", "it goes on after a Terminate for an STag") \
	X(RESET_AFTER_TERMINATE, "reset-after-terminate", "no-close-after-terminate", "a reset follows its Terminate") \
	X(SPLIT_LENGTH, "split-length", "silent-connection", "it hangs if TCP cuts the length field") \
	X(ZERO_DEPTH, "zero-depth", "died-peer", "an IRD of 0 is divided by") \
	X(READ_QUEUE_OVERFLOW, "read-queue-overflow", "died-peer", "one Read more than the IRD crashes it") \
	X(SEND_WITHOUT_RECEIVE, "send-without-receive", "died-peer", "a Send that finds no receive crashes it") \
	X(THREE_STEPS, "three-steps", "died-peer", "an empty Write, an empty Read and a segmented Send crash it") \
	X(CLOSE_DURING_READ, "close-during-read", "died-peer", "a close inside a Read Response crashes it") \
	X(LEAKED_SLOT, "leaked-slot", "died-peer", "each bad CRC leaks one of 64 connection slots")

#define AS_ENUM(id, name, finding, what) id,
enum bug { BUGS(AS_ENUM) BUG_COUNT };

/* Switches on the bugs in a list such as "odd-offset,solicited". Gives 0 if a name is unknown. */
int plant(const char *names);

/* Serves one connection to its end, and leaves the socket open. */
void iwarp_serve(int socket);

#endif
