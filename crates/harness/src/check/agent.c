/*
 * The far end for `iwarp check`, for the cases that rping cannot serve. It serves the others too.
 *
 *     cc -o iwarp-agent agent.c -lrdmacm -libverbs -lpthread
 *     ./iwarp-agent ADDRESS PORT
 *
 * Whoever connects can read and write its test buffers, and nothing else.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#include <endian.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#define HELLO "iwarp-agent/1" /* as private data, in both directions; without it, this is rping */
#define REGION 65536
#define RECEIVES 16
#define MESSAGE 4096
#define PING_MESSAGE 16
#define DEPTH 16
#define READ_WRITE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

/* The first four outlive connections, so that a second one can see what a first one did. */
enum { OPEN, READ_ONLY, WRITE_ONLY, FOREIGN, OWN, REGIONS };

struct __attribute__((packed)) address { uint32_t stag; uint64_t offset; };
struct __attribute__((packed)) report { uint32_t immediate, invalidated, value, length; };

struct client {
	struct rdma_cm_id *id;
	struct ibv_mr *local, *own;
	struct ibv_mw *window;
	char in[RECEIVES][MESSAGE], out[sizeof(struct report) + MESSAGE], text[REGION];
	unsigned char exposed[REGION];
};

static struct ibv_device_attr device;
static struct ibv_pd *pd;
static struct ibv_mr *shared[OWN];

static void *must(void *result, const char *what)
{
	if (!result) {
		perror(what);
		exit(1);
	}
	return result;
}

static struct ibv_mr *expose(struct ibv_pd *domain, unsigned char *bytes, int access)
{
	for (int i = 0; i < REGION; i++)
		bytes[i] = i % 251;
	return must(ibv_reg_mr(domain, bytes, REGION, access), "ibv_reg_mr");
}

static void open_device(struct ibv_context *context)
{
	static _Alignas(4096) unsigned char bytes[OWN][REGION];

	ibv_query_device(context, &device);
	pd = must(ibv_alloc_pd(context), "ibv_alloc_pd");
	shared[OPEN] = expose(pd, bytes[OPEN], READ_WRITE | (device.atomic_cap ? IBV_ACCESS_REMOTE_ATOMIC : 0));
	shared[READ_ONLY] = expose(pd, bytes[READ_ONLY], IBV_ACCESS_REMOTE_READ);
	shared[WRITE_ONLY] = expose(pd, bytes[WRITE_ONLY], IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	shared[FOREIGN] = expose(must(ibv_alloc_pd(context), "ibv_alloc_pd"), bytes[FOREIGN], READ_WRITE);
}

/* Each of these gives 0 on success. */
static int sent(struct client *c, int refused)
{
	struct ibv_wc wc;
	return refused || rdma_get_send_comp(c->id, &wc) != 1 || wc.status;
}

static int received(struct client *c, struct ibv_wc *wc)
{
	return rdma_get_recv_comp(c->id, wc) != 1 || wc->status;
}

static int post_receive(struct client *c, uintptr_t slot, size_t length)
{
	return rdma_post_recv(c->id, (void *)slot, c->in[slot], length, c->local);
}

static int reply(struct client *c, size_t length)
{
	return sent(c, rdma_post_send(c->id, NULL, c->out, length, c->local, IBV_SEND_SIGNALED));
}

/* rping's server: Read the client's text, then Write it back. */
static void serve_ping(struct client *c)
{
	struct ibv_wc wc;
	for (int writing = 0; !received(c, &wc) && wc.byte_len == PING_MESSAGE; writing = !writing) {
		struct { uint64_t offset; uint32_t stag, length; } advert;
		memcpy(&advert, c->in[0], sizeof(advert));
		size_t length = writing ? strlen(c->text) + 1 : be32toh(advert.length);
		if (length >= REGION || post_receive(c, 0, PING_MESSAGE) ||
		    sent(c, (writing ? rdma_post_write : rdma_post_read)(c->id, NULL, c->text, length, c->local,
			 IBV_SEND_SIGNALED, be64toh(advert.offset), be32toh(advert.stag))) ||
		    reply(c, PING_MESSAGE))
			return;
	}
}

/* A type 2 window over the client's own region, if the device has them. Gives its STag, or 0. */
static uint32_t bind_window(struct client *c)
{
	if (!(device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B) || c->window ||
	    !(c->window = ibv_alloc_mw(pd, IBV_MW_TYPE_2)))
		return 0;
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_BIND_MW,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_mw = { c->window, ibv_inc_rkey(c->window->rkey),
			     { c->own, (uintptr_t)c->exposed, REGION, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE } },
	};
	return sent(c, ibv_post_send(c->id->qp, &wr, &bad)) ? 0 : wr.bind_mw.rkey;
}

/* The regions, the window, and whether there are atomics. */
static size_t advertise(struct client *c, char *out)
{
	struct address list[REGIONS + 1];
	for (int i = 0; i < REGIONS; i++) {
		struct ibv_mr *mr = i == OWN ? c->own : shared[i];
		list[i] = (struct address){ htobe32(mr->rkey), htobe64((uintptr_t)mr->addr) };
	}
	list[REGIONS] = (struct address){ htobe32(bind_window(c)), list[OWN].offset };
	memcpy(out, list, sizeof(list));
	out[sizeof(list)] = device.atomic_cap != IBV_ATOMIC_NONE;
	return sizeof(list) + 1;
}

/*
 * Answers each message with a report of its completion, and then its bytes. These ask for more:
 * "!list" is answered by advertise(); "!revoke" deregisters the client's own region;
 * "!read" Reads DEPTH times from STag 1; "!fence" Reads once, and fences the answer.
 */
static void serve_agent(struct client *c)
{
	struct ibv_wc wc;
	while (!received(c, &wc)) {
		int immediate = !!(wc.wc_flags & IBV_WC_WITH_IMM), invalidated = !!(wc.wc_flags & IBV_WC_WITH_INV);
		struct report report = { htobe32(immediate), htobe32(invalidated),
					 invalidated ? htobe32(wc.invalidated_rkey) : wc.imm_data, htobe32(wc.byte_len) };
		char *in = c->in[wc.wr_id], *body = c->out + sizeof(report);
		size_t length = immediate ? 0 : wc.byte_len;
#define ASKS(word) (length == strlen(word) && !memcmp(in, word, length))
		int fence = ASKS("!fence") ? IBV_SEND_FENCE : 0, reads = ASKS("!read") ? DEPTH : !!fence;

		memcpy(c->out, &report, sizeof(report));
		memcpy(body, in, length);
		if (ASKS("!list") && c->own) {
			length = advertise(c, body);
		} else if (ASKS("!revoke") && c->own) {
			if (c->window)
				ibv_dealloc_mw(c->window);
			ibv_dereg_mr(c->own);
			c->window = NULL;
			c->own = NULL;
		}
		for (int i = 0; i < reads; i++)
			if (rdma_post_read(c->id, NULL, c->text, 8, c->local, 0, 8 * i, 1))
				return;
		if (post_receive(c, wc.wr_id, MESSAGE) ||
		    sent(c, rdma_post_send(c->id, NULL, c->out, sizeof(report) + length, c->local, IBV_SEND_SIGNALED | fence)))
			return;
	}
}

static void *serve(void *id)
{
	struct client *c = must(calloc(1, sizeof(*c)), "calloc");
	c->id = id;
	struct rdma_conn_param *asked = &c->id->event->param.conn;
	int agent = asked->private_data_len >= strlen(HELLO) && !memcmp(asked->private_data, HELLO, strlen(HELLO));
	struct rdma_conn_param answer = {
		.private_data = HELLO,
		.private_data_len = agent ? strlen(HELLO) : 0,
		.responder_resources = DEPTH,
		.initiator_depth = asked->initiator_depth && asked->initiator_depth < DEPTH ? asked->initiator_depth : DEPTH,
	};
	struct ibv_qp_init_attr attr = { .cap = { 2 * DEPTH, RECEIVES, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	int windows = device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B ? IBV_ACCESS_MW_BIND : 0;

	/* Some adapters Read only into memory with remote write access. */
	c->local = must(ibv_reg_mr(pd, c->in, (char *)c->exposed - (char *)c->in,
				   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE), "ibv_reg_mr");
	c->own = expose(pd, c->exposed, READ_WRITE | windows);
	if (!rdma_create_qp(c->id, pd, &attr)) {
		for (int slot = 0; slot < (agent ? RECEIVES : 1); slot++)
			post_receive(c, slot, agent ? MESSAGE : PING_MESSAGE);
		if (!rdma_accept(c->id, &answer)) {
			(agent ? serve_agent : serve_ping)(c);
			rdma_disconnect(c->id);
		}
		if (c->window)
			ibv_dealloc_mw(c->window);
		rdma_destroy_qp(c->id);
	}
	if (c->own)
		ibv_dereg_mr(c->own);
	ibv_dereg_mr(c->local);
	rdma_destroy_id(c->id);
	free(c);
	return NULL;
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP }, *address;
	struct rdma_cm_id *listener, *id;
	pthread_t thread;

	if (argc != 3) {
		fprintf(stderr, "usage: %s ADDRESS PORT\n", argv[0]);
		return 2;
	}
	if (rdma_getaddrinfo(argv[1], argv[2], &hints, &address) || rdma_create_ep(&listener, address, NULL, NULL) ||
	    rdma_listen(listener, 64))
		must(NULL, "cannot listen");
	printf("listening on %s:%d\n", argv[1], be16toh(rdma_get_src_port(listener)));
	fflush(stdout);
	while (!rdma_get_request(listener, &id)) {
		if (!pd)
			open_device(id->verbs);
		if (pthread_create(&thread, NULL, serve, id) || pthread_detach(thread))
			must(NULL, "pthread_create");
	}
	must(NULL, "rdma_get_request");
}
