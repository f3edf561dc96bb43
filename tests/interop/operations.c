/*
 * operations server|client ADDRESS PORT all|reject|terminate
 *
 * With "all", each end in turn does to the other every operation that Linux siw has, and checks the data.
 */
#include "common.h"

enum { LARGE = 3 << 20, READS = 64, DEPTH = 16, SENDS = 7, SLOT = 64 };

struct advert { uint64_t address; uint32_t rkey, disposable[2]; };

static const struct { uint32_t length; int solicited, invalidates; } sends[SENDS] = {
	{ LARGE, 0, -1 }, { 0, 0, -1 }, { 1, 0, -1 }, { 33, 1, -1 }, { 34, 0, 0 }, { 35, 1, 1 }, { 0, 0, -1 },
};
static struct { unsigned char source[LARGE], exposed[LARGE], sink[LARGE], large[LARGE], small[SENDS][SLOT]; } memory;
static struct rdma_cm_id *id;
static struct ibv_mr *mr, *disposable[2];
static struct advert theirs;

static void post(enum ibv_wr_opcode opcode, void *local, uint32_t length, uint64_t offset, int flags, uint32_t invalidate)
{
	struct ibv_sge sge = { (uintptr_t)local, length, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = !!length, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED | flags,
		/* siw's library takes the STag to invalidate from the second of these. */
		.invalidate_rkey = invalidate, .wr.rdma = { theirs.address + offset, invalidate ? invalidate : theirs.rkey },
	};
	CHECK(!ibv_post_send(id->qp, &wr, &bad));
}

static void complete(int count)
{
	struct ibv_wc wc;
	while (count--)
		CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static void act(int second)
{
	const uint32_t sizes[] = { 0, 5, 1449, LARGE };

	/* Once siw has sent other things, it sometimes answers an empty Read with data. */
	for (int i = second; i < 4; i++) {
		memset(memory.sink, 0, LARGE);
		post(IBV_WR_RDMA_WRITE, memory.source + 3 - i, sizes[i], 0, 0, 0);
		/* siw refuses a Read with no buffer, even an empty one. */
		CHECK(!rdma_post_read(id, NULL, memory.sink, sizes[i], mr, IBV_SEND_SIGNALED, theirs.address, theirs.rkey));
		complete(2);
		CHECK(!memcmp(memory.sink, memory.source + 3 - i, sizes[i]) && (sizes[i] == LARGE || !memory.sink[sizes[i]]));
	}
	memset(memory.sink, 0, LARGE);
	for (int i = 0; i < READS; i++)
		post(IBV_WR_RDMA_READ, memory.sink + i * 3001, 3001, i * 3001, 0, 0);
	complete(READS);
	CHECK(!memcmp(memory.sink, memory.source, READS * 3001));
	for (int i = 0; i < SENDS; i++) {
		int which = sends[i].invalidates;
		post(which < 0 ? IBV_WR_SEND : IBV_WR_SEND_WITH_INV, memory.source, sends[i].length, 0,
		     sends[i].solicited ? IBV_SEND_SOLICITED : 0, which < 0 ? 0 : theirs.disposable[which]);
	}
	complete(SENDS - 1);
	/* siw fails a Send that has arrived if the peer closes before its own call to TCP returns. */
	CHECK(rdma_get_send_comp(id, &(struct ibv_wc){ 0 }) == 1);
}

static void be_acted_on(void)
{
	struct ibv_wc wc;

	for (int i = 0; i < SENDS; i++) {
		/* siw tells only kernel users which STag was invalidated. */
		int which = strncmp(id->verbs->device->name, "siw", 3) ? sends[i].invalidates : -1;
		CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS && wc.byte_len == sends[i].length);
		CHECK(!memcmp(i ? memory.small[i] : memory.large, memory.source, wc.byte_len));
		CHECK(which < 0 ? !wc.wc_flags : wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == disposable[which]->rkey);
	}
	CHECK(!memcmp(memory.exposed, memory.source, LARGE));
}

int main(int argc, char **argv)
{
	CHECK(argc == 5);
	int server = !strcmp(argv[1], "server"), reject = !strcmp(argv[4], "reject"), terminate = !strcmp(argv[4], "terminate");
	struct rdma_addrinfo *info, hints = { .ai_flags = server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr attr = { .cap = { READS, SENDS + 1, 1, 1, 0 } };
	struct rdma_cm_id *listener = NULL;
	struct advert ours = { 0 };
	struct ibv_wc wc;

	for (int i = 0; i < LARGE; i++)
		memory.source[i] = 1 + i % 251;
	CHECK(!rdma_getaddrinfo(argv[2], argv[3], &hints, &info) && !rdma_create_ep(server ? &listener : &id, info, NULL, &attr));
	if (server) {
		CHECK(!rdma_listen(listener, 1) && !rdma_get_request(listener, &id));
		CHECK(id->event->param.conn.private_data_len >= sizeof(theirs));
		memcpy(&theirs, id->event->param.conn.private_data, sizeof(theirs));
	}
	CHECK(mr = ibv_reg_mr(id->pd, &memory, sizeof(memory), ALL_RIGHTS));
	ours.address = (uintptr_t)memory.exposed;
	ours.rkey = mr->rkey;
	for (int i = 0; i < 2; i++) {
		CHECK(disposable[i] = ibv_reg_mr(id->pd, memory.exposed, SLOT, ALL_RIGHTS));
		ours.disposable[i] = disposable[i]->rkey;
	}
	for (int i = 0; i <= SENDS; i++)
		CHECK(!rdma_post_recv(id, NULL, i ? memory.small[i % SENDS] : memory.large, i ? SLOT : LARGE, mr));

	struct rdma_conn_param param = { .private_data = &ours, .private_data_len = sizeof(ours),
					 .responder_resources = DEPTH, .initiator_depth = DEPTH };
	if (reject && server) {
		CHECK(!rdma_reject(id, "not today", 9));
	} else if (reject) {
		CHECK(rdma_connect(id, &param) && id->event->event == RDMA_CM_EVENT_REJECTED);
		CHECK(id->event->param.conn.private_data && memmem(id->event->param.conn.private_data, id->event->param.conn.private_data_len, "not today", 9));
	} else {
		CHECK(!(server ? rdma_accept : rdma_connect)(id, &param));
		if (!server)
			memcpy(&theirs, id->event->param.conn.private_data, sizeof(theirs));
		if (server)
			be_acted_on();
		act(server);
		if (!server)
			be_acted_on();
		/* Only now: a failure in the instant after siw accepts can crash its kernel. */
		theirs.rkey ^= 0x55555500;
		if (terminate && !server)
			post(IBV_WR_RDMA_WRITE, memory.source + 1, 8, 0, 0, 0);
		/* The server waits for the client's close, so that its own cuts nothing short. */
		if (terminate || server)
			CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
		CHECK(!memcmp(memory.exposed, memory.source, 8));
		rdma_disconnect(id);
	}
	CHECK(!ibv_dereg_mr(mr) && !ibv_dereg_mr(disposable[0]) && !ibv_dereg_mr(disposable[1]));
	rdma_destroy_ep(id);
	if (listener)
		rdma_destroy_ep(listener);
	rdma_freeaddrinfo(info);
	puts("passed");
}
