/*
 * A small iWARP stack under rping's server, with bugs that can be switched on. It shares no code with the
 * rest of the project, so that it is a fair test of the fuzzer. It has no markers and no RFC 7306.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "bugs.h"

#ifndef SIZE
#define SIZE 64 /* of the text's buffer, as in rping without -S */
#endif
#define MESSAGE 16
#define REQUEST 28
#define DEPTH 8
#define SLOTS 64
#define STAG 0x51a60c80u
#define PAGE 4096
#define BASE (0x7f3a10002000ull - 24) /* so that the buffer crosses a page */
#define SLACK 256 /* an overrun within this distance crashes nothing */
#define MAX_FPDU (2 + 65535 + 3 + 4)

enum { WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INVALIDATE, SEND_SE, SEND_SE_INVALIDATE, TERMINATE };

/* What handling a segment comes to: GO_ON, HANG_UP, or a Terminate's layer, type and code. */
enum {
	GO_ON = -1, HANG_UP = -2,
	SOURCE_STAG = 0x0100, SOURCE_BOUNDS = 0x0101, CANNOT_INVALIDATE = 0x0109,
	RDMAP_VERSION = 0x0205, BAD_OPCODE = 0x0206, UNSPECIFIED = 0x02ff,
	BAD_STAG = 0x1100, BOUNDS = 0x1101, TAGGED_VERSION = 0x1104,
	BAD_QUEUE = 0x1201, NO_BUFFER = 0x1202, BAD_MSN = 0x1203, TOO_LONG = 0x1205, UNTAGGED_VERSION = 0x1206,
	BAD_CRC = 0x2002,
};

struct connection {
	int socket, crc, may_read, awaits_send_rtr;
	uint32_t msn_in[3], msn_out[3];
	/* rping waits for a source, for its own Read, or for a sink. */
	enum { SOURCE, READING, SINK } awaits;
	uint32_t asked, placed;
	unsigned ird, unanswered;
	/* How far the sequence that THREE_STEPS needs has come. */
	int progress;
	uint8_t message[MESSAGE + 1], request[REQUEST], memory[SLACK + SIZE + SLACK];
	size_t in_length, out_length;
	uint8_t in[2 * MAX_FPDU], out[4096];
};

static char has[BUG_COUNT];
static atomic_int leaked;
static uint32_t crc_table[256];

int plant(const char *names)
{
#define AS_NAME(id, name, finding, what) name,
	static const char *const known[] = { BUGS(AS_NAME) };

	while (*names) {
		size_t length = strcspn(names, ",");
		int bug = 0;

		while (strlen(known[bug]) != length || memcmp(known[bug], names, length))
			if (++bug == BUG_COUNT)
				return 0;
		has[bug] = 1;
		names += length + (names[length] == ',');
	}
	return 1;
}

/* For an engine that has a main() of its own. */
static void set_up(void)
{
	const char *names = getenv("PLANTED");

	if (names && !plant(names)) {
		fprintf(stderr, "PLANTED names an unknown bug\n");
		exit(2);
	}
	for (uint32_t byte = 0; byte < 256; byte++) {
		uint32_t sum = byte;

		for (int bit = 0; bit < 8; bit++)
			sum = sum >> 1 ^ (sum & 1 ? 0x82f63b78 : 0);
		crc_table[byte] = sum;
	}
}

/* The CRC with its bytes swapped, since it alone is little-endian on the wire. */
static uint32_t checksum(const uint8_t *bytes, size_t length)
{
	uint32_t sum = ~0u;

	while (length--)
		sum = sum >> 8 ^ crc_table[(sum ^ *bytes++) & 0xff];
	return __builtin_bswap32(~sum);
}

static uint64_t get(const uint8_t *bytes, int length)
{
	uint64_t value = 0;

	while (length--)
		value = value << 8 | *bytes++;
	return value;
}

static void put(uint8_t *bytes, int length, uint64_t value)
{
	for (; length--; value >>= 8)
		bytes[length] = value;
}

static size_t fpdu_length(size_t ulpdu)
{
	return (2 + ulpdu + 3) / 4 * 4 + 4;
}

/* Sending */

static void flush(struct connection *c)
{
	if (c->out_length)
		send(c->socket, c->out, c->out_length, MSG_NOSIGNAL);
	c->out_length = c->unanswered = 0;
}

static void emit(struct connection *c, const uint8_t *header, size_t header_length, const void *body, size_t length)
{
	size_t total = fpdu_length(header_length + length);

	if (c->out_length + total > sizeof(c->out))
		flush(c);
	uint8_t *fpdu = memset(c->out + c->out_length, 0, total);
	put(fpdu, 2, header_length + length);
	memcpy(fpdu + 2, header, header_length);
	memcpy(fpdu + 2 + header_length, body, length);
	put(fpdu + total - 4, 4, c->crc ? checksum(fpdu, total - 4) : 0);
	c->out_length += total;
}

static void emit_tagged(struct connection *c, int opcode, uint32_t stag, uint64_t to, const void *body, size_t length)
{
	uint8_t header[14] = { 0xc1, 0x40 | opcode };

	put(header + 2, 4, stag);
	put(header + 6, 8, to);
	emit(c, header, sizeof(header), body, length);
}

static void emit_untagged(struct connection *c, int opcode, int queue, const void *body, size_t length)
{
	uint8_t header[18] = { 0x41, 0x40 | opcode };

	put(header + 6, 4, queue);
	put(header + 10, 4, c->msn_out[queue]++);
	emit(c, header, sizeof(header), body, length);
}

/* RFC 5040 4.8: the cause, then the offending header, then an offending Read Request. */
static void terminate(struct connection *c, int cause, const uint8_t *ulpdu, size_t length)
{
	uint8_t body[6 + 18 + REQUEST] = { cause >> 8, cause };
	size_t header = length && ulpdu[0] & 0x80 ? 14 : 18, total = 4;

	if (cause != BAD_CRC && length >= header) {
		body[2] = 0xc0;
		put(body + 4, 2, length);
		memcpy(body + 6, ulpdu, header);
		total = 6 + header;
	}
	if (cause == SOURCE_STAG || cause == SOURCE_BOUNDS) {
		body[2] |= 0x20;
		memcpy(body + total, c->request, REQUEST);
		total += REQUEST;
	}
	emit_untagged(c, TERMINATE, 2, body, total);
}

/* rping */

static void go_ahead(struct connection *c)
{
	emit_untagged(c, SEND, 0, (uint8_t[MESSAGE]){ 0 }, MESSAGE);
}

static int on_message(struct connection *c, size_t length)
{
	uint64_t to = get(c->message, 8);
	uint32_t stag = get(c->message + 8, 4), size = get(c->message + 12, 4);
	uint8_t request[REQUEST], *text = c->memory + SLACK;

	if (length != MESSAGE || size > SIZE || !c->may_read)
		return HANG_UP;
	if (c->awaits == SINK) {
		emit_tagged(c, WRITE, stag, to, text, strnlen((char *)text, SIZE - 1) + 1);
		go_ahead(c);
		c->awaits = SOURCE;
		return GO_ON;
	}
	put(request, 4, STAG);
	put(request + 4, 8, BASE);
	put(request + 12, 4, size);
	put(request + 16, 4, stag);
	put(request + 20, 8, to);
	emit_untagged(c, READ_REQUEST, 1, request, REQUEST);
	c->awaits = READING;
	c->asked = size;
	c->placed = 0;
	return GO_ON;
}

/* Receiving */

static int is_ours(uint32_t stag)
{
	return has[IGNORED_KEY] ? stag >> 8 == STAG >> 8 : stag == STAG;
}

static int fits(uint64_t at, uint64_t length, uint64_t size)
{
	return at <= size && length <= size - at;
}

static void place(struct connection *c, uint64_t at, const uint8_t *payload, size_t length)
{
	size_t first = PAGE - (BASE + at) % PAGE;
	uint8_t *to = c->memory + (SLACK + at);

	if (has[ODD_OFFSET])
		to -= at & 1;
	memcpy(to, payload, length);
	if (has[PAGE_BOUNDARY] && length <= 16 && first < length && length - first < first)
		memcpy(to + first, payload + (length - first), length - first);
}

static int on_write(struct connection *c, uint64_t at, const uint8_t *payload, size_t length)
{
	int early = has[WRITE_BEFORE_START];

	if (has[WRITE_WRAP])
		at = (uint32_t)at;
	if (!fits(at + early, length, SIZE + early))
		return has[WRONG_CODE] ? BAD_STAG : BOUNDS;
	place(c, at, payload, length);
	return GO_ON;
}

static int on_response(struct connection *c, uint64_t at, const uint8_t *payload, size_t length, int last)
{
	if (c->awaits != READING)
		return BAD_OPCODE;
	if (length) {
		if (has[UNCHECKED_RESPONSE] ? !fits(at + SLACK, length, sizeof(c->memory)) :
					      !fits(at, length, SIZE + has[RESPONSE_OFF_BY_ONE]))
			return BOUNDS;
		place(c, has[ASSUMED_ORDER] && fits(c->placed, length, SIZE) ? c->placed : at, payload, length);
		c->placed += length;
	}
	if (last) {
		go_ahead(c);
		c->awaits = SINK;
	}
	return GO_ON;
}

static int on_tagged(struct connection *c, const uint8_t *ulpdu, size_t length, int opcode, int last)
{
	uint32_t stag = get(ulpdu + 2, 4);
	uint64_t at = get(ulpdu + 6, 8) - BASE;

	if (opcode != WRITE && opcode != READ_RESPONSE)
		return BAD_OPCODE;
	if (length ? !is_ours(stag) : has[EMPTY_STAG_ZERO] && !stag)
		return BAD_STAG;
	if (opcode == READ_RESPONSE)
		return on_response(c, at, ulpdu + 14, length, last);
	c->progress = !length;
	return length ? on_write(c, at, ulpdu + 14, length) : GO_ON;
}

static int on_read_request(struct connection *c)
{
	uint32_t length = get(c->request + 12, 4), stag = get(c->request + 16, 4);
	uint64_t at = length ? get(c->request + 20, 8) - BASE : 0;

	if (length ? !is_ours(stag) : has[EMPTY_STAG_ZERO] && !stag)
		return SOURCE_STAG;
	if (!fits(at, length, SIZE + has[READ_OFF_BY_ONE]))
		return SOURCE_BOUNDS;
	if (++c->unanswered > c->ird) {
		if (has[READ_QUEUE_OVERFLOW] && c->ird == DEPTH) {
			fprintf(stderr, "the Read queue's canary is dead\n");
			abort();
		}
		return NO_BUFFER;
	}
	c->progress = c->progress == 1 && !length ? 2 : 0;
	emit_tagged(c, READ_RESPONSE, get(c->request, 4), get(c->request + 4, 8),
		    c->memory + SLACK + (has[READ_FROM_START] ? 0 : at), length);
	return GO_ON;
}

static int on_send(struct connection *c, const uint8_t *ulpdu, uint64_t at, size_t length, int opcode, int last)
{
	if (c->awaits_send_rtr && !length && last)
		return GO_ON;
	if (c->awaits == READING) {
		if (has[SEND_WITHOUT_RECEIVE])
			raise(SIGSEGV);
		return NO_BUFFER;
	}
	if (!fits(at, length, MESSAGE + has[SEND_OFF_BY_ONE]) || (has[EMPTY_SEND] && !length))
		return TOO_LONG;
	if (has[THREE_STEPS] && c->progress == 2 && !last)
		raise(SIGSEGV);
	c->progress = 0;
	memcpy(c->message + at, ulpdu + 18, length);
	if (!last)
		return GO_ON;
	if (opcode == SEND_INVALIDATE || opcode == SEND_SE_INVALIDATE || (has[SOLICITED] && opcode == SEND_SE))
		return CANNOT_INVALIDATE;
	return on_message(c, at + length);
}

static int on_untagged(struct connection *c, const uint8_t *ulpdu, size_t length, int opcode, int last)
{
	uint32_t queue = get(ulpdu + 6, 4), msn = get(ulpdu + 10, 4), at = get(ulpdu + 14, 4);

	if (queue > 2)
		return BAD_QUEUE;
	if (queue == 0 ? opcode < SEND || opcode >= TERMINATE : opcode != (queue == 1 ? READ_REQUEST : TERMINATE))
		return BAD_OPCODE;
	if (msn - c->msn_in[queue] > (uint32_t)has[SKIPPED_MSN])
		return BAD_MSN;
	c->msn_in[queue] += last;
	if (queue == 0)
		return on_send(c, ulpdu, at, length, opcode, last);
	if (queue == 2)
		return HANG_UP;
	if (!fits(at, length, REQUEST))
		return TOO_LONG;
	memcpy(c->request + at, ulpdu + 18, length);
	return !last ? GO_ON : at + length == REQUEST ? on_read_request(c) : UNSPECIFIED;
}

static int on_fpdu(struct connection *c, const uint8_t *fpdu, size_t length)
{
	const uint8_t *ulpdu = fpdu + 2;
	size_t summed = fpdu_length(length) - 4, header = ulpdu[0] & 0x80 ? 14 : 18;
	int opcode = ulpdu[1] & 15, last = ulpdu[0] >> 6 & 1;

	if (c->crc && !(has[UNCHECKED_EMPTY_CRC] && length == 14) && checksum(fpdu, summed) != get(fpdu + summed, 4)) {
		leaked += has[LEAKED_SLOT];
		return BAD_CRC;
	}
	if (length < header)
		return UNSPECIFIED;
	if ((ulpdu[0] & 3) != 1)
		return header == 14 ? TAGGED_VERSION : UNTAGGED_VERSION;
	if (ulpdu[1] >> 6 > 1)
		return RDMAP_VERSION;
	return (header == 14 ? on_tagged : on_untagged)(c, ulpdu, length - header, opcode, last);
}

/* Reads what has come. Gives 0 at the end of the stream. */
static int fill(struct connection *c)
{
	ssize_t length = recv(c->socket, c->in + c->in_length, sizeof(c->in) - c->in_length, 0);

	c->in_length += length > 0 ? length : 0;
	return length > 0;
}

static void drain(struct connection *c)
{
	do
		c->in_length = 0;
	while (fill(c));
}

static void run(struct connection *c)
{
	while (fill(c)) {
		size_t used = 0, length;

		while (c->in_length - used >= 2 && c->in_length - used >= fpdu_length(length = get(c->in + used, 2))) {
			int result = on_fpdu(c, c->in + used, length);

			if (result >= 0)
				terminate(c, result, c->in + used + 2, length);
			if (result != GO_ON && !(has[TALKS_AFTER_TERMINATE] && result == BAD_STAG))
				return;
			c->awaits_send_rtr = 0;
			used += fpdu_length(length);
		}
		memmove(c->in, c->in + used, c->in_length -= used);
		flush(c);
		if (has[SPLIT_LENGTH] && c->in_length == 1)
			drain(c);
	}
	if (has[CLOSE_DURING_READ] && c->awaits == READING && c->placed)
		raise(SIGBUS);
}

/* Setting up */

static unsigned at_most(unsigned value, unsigned limit)
{
	return value < limit ? value : limit;
}

/* RFC 6581 9: answers the enhanced word. */
static uint32_t negotiate(struct connection *c, uint32_t asked)
{
	unsigned their_ird = asked >> 16 & 0x3fff, their_ord = asked & 0x3fff;
	unsigned ord = at_most(has[SWAPPED_DEPTHS] ? their_ord : their_ird, DEPTH);
	uint32_t rtr = asked & 1u << 14 ? 1u << 14 : asked & 1u << 15 ? 1u << 15 : asked & 1u << 30 ? 1u << 30 : 1u << 14;

	if (has[ZERO_DEPTH] && !their_ird)
		raise(SIGFPE);
	c->ird = their_ord ? at_most(their_ord, DEPTH) : 1;
	c->may_read = ord > 0;
	uint32_t word = (their_ord == 0x3fff ? 0x3fff : c->ird) << 16 | (their_ird == 0x3fff ? 0x3fff : ord);
	if (!(asked >> 31) || has[DROPPED_PEER_TO_PEER])
		return word;
	c->awaits_send_rtr = rtr == 1u << 30;
	return word | 1u << 31 | rtr;
}

/* RFC 5044 7.1: answers the Request. Gives 0 unless full operation follows. */
static int start(struct connection *c)
{
	uint8_t request[20 + 512], reply[24] = "MPA ID Rep Frame";

	if (recv(c->socket, request, 20, MSG_WAITALL) != 20 || memcmp(request, "MPA ID Req Frame", 16))
		return 0;
	int flags = request[16], revision = request[17], enhanced = revision == 2 && flags & 0x10;
	ssize_t length = get(request + 18, 2);
	if (revision < 1 || revision > 2 || length > 512 || length < 4 * enhanced ||
	    (length && recv(c->socket, request + 20, length, MSG_WAITALL) != length))
		return 0;
	int reject = flags & 0x80 || leaked >= SLOTS;
	c->crc = flags & 0x40;
	reply[16] = c->crc | reject << 5 | enhanced << 4;
	reply[17] = revision;
	reply[19] = 4 * enhanced;
	if (enhanced)
		put(reply + 20, 4, negotiate(c, get(request + 20, 4)));
	send(c->socket, reply, 20 + reply[19], MSG_NOSIGNAL);
	return !reject;
}

void iwarp_serve(int socket)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct connection *c = malloc(sizeof(*c));

	pthread_once(&once, set_up);
	if (!c)
		return;
	memset(c, 0, offsetof(struct connection, in));
	c->socket = socket;
	c->ird = DEPTH;
	c->may_read = 1;
	for (int queue = 0; queue < 3; queue++)
		c->msn_in[queue] = c->msn_out[queue] = 1;
	setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	if (start(c))
		run(c);
	/* Closing over unread bytes would send a reset, which may overtake the Terminate. */
	flush(c);
	if (has[RESET_AFTER_TERMINATE] && c->msn_out[2] > 1)
		setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 }, sizeof(struct linger));
	else
		shutdown(socket, SHUT_WR);
	drain(c);
	free(c);
}
