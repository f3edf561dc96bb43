/* ibv_post_send, ibv_post_recv, ibv_post_srq_recv and the ibv_wr_ calls. */
#include "contract.h"

static struct ibv_send_wr write_of(uint64_t id, struct ibv_sge *part, int flags)
{
	return (struct ibv_send_wr){ .wr_id = id, .sg_list = part, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
				     .send_flags = flags, .wr.rdma = { (uintptr_t)server.bytes, server.mr->rkey } };
}

static void expect(struct end *end, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = completion(end->cq);
	EQUAL(wc.status, status);
	EQUAL(wc.wr_id, id);
	EQUAL(wc.qp_num, end->id->qp->qp_num);
}

/* Returns once the server has acted on all that the client has posted, none of which may complete meanwhile. */
static void round_trip(void)
{
	struct ibv_sge last = { (uintptr_t)client.bytes + ROOM - 1, 1, client.mr->lkey };
	CHECK(!post(&client, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, last));
	struct ibv_wc wc = completion(client.cq);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RDMA_READ && wc.byte_len == 1);
}

CASE(only_signalled_requests_complete_and_in_order, EVERYWHERE)
{
	connected();
	struct ibv_sge part = span(&client, 8);
	struct ibv_send_wr list[4], *bad;
	for (int i = 0; i < 4; i++) {
		list[i] = write_of(i, &part, i % 2 ? IBV_SEND_SIGNALED : 0);
		list[i].next = i < 3 ? &list[i + 1] : NULL;
	}
	CHECK(!ibv_post_send(client.id->qp, list, &bad));
	expect(&client, 1, IBV_WC_SUCCESS);
	expect(&client, 3, IBV_WC_SUCCESS);
	round_trip();
	EQUAL(said("iwarp:"), 0);
}

CASE(sq_sig_all_signals_every_request, EVERYWHERE)
{
	begin();
	struct ibv_qp_init_attr attr = qp_on(client.cq = ibv_create_cq(client.id->verbs, 32, NULL, NULL, 0));
	attr.sq_sig_all = 1;
	CHECK(!rdma_create_qp(client.id, NULL, &attr));
	join();
	CHECK(!post(&client, IBV_WR_RDMA_WRITE, 0, span(&client, 8)));
	EQUAL(completion(client.cq).opcode, IBV_WC_RDMA_WRITE);
}

CASE(a_message_is_gathered_and_scattered, EVERYWHERE)
{
	caps.max_send_sge = caps.max_recv_sge = 3;
	connected();
	uintptr_t from = (uintptr_t)strcpy(client.bytes, "abcdefgh"), to = (uintptr_t)server.bytes;
	struct ibv_sge gather[] = { { from + 6, 2, client.mr->lkey }, { from, 3, client.mr->lkey } };
	struct ibv_sge scatter[] = { { to + 4, 1, server.mr->lkey }, { to, 4, server.mr->lkey }, { to + 5, 9, server.mr->lkey } };
	struct ibv_recv_wr receive = { .sg_list = scatter, .num_sge = 3 }, *bad_receive;
	struct ibv_send_wr send = { .sg_list = gather, .num_sge = 2, .opcode = IBV_WR_SEND }, *bad;
	CHECK(!ibv_post_recv(server.id->qp, &receive, &bad_receive) && !ibv_post_send(client.id->qp, &send, &bad));
	EQUAL(completion(server.cq).byte_len, 5);
	CHECK(!strcmp(server.bytes, "habcg") && !said("iwarp:"));
}

CASE(inline_data_needs_no_key_and_is_free_at_once, EVERYWHERE)
{
	char text[16] = "on the stack";
	caps.max_inline_data = sizeof text;
	connected();
	struct ibv_sge part = { (uintptr_t)text, sizeof text, 0 };
	CHECK(!post_receive(&server, span(&server, 64)) && !post(&client, IBV_WR_SEND, IBV_SEND_INLINE | IBV_SEND_SIGNALED, part));
	strcpy(text, "changed");
	expect(&client, 0, IBV_WC_SUCCESS);
	EQUAL(completion(server.cq).byte_len, sizeof text);
	CHECK(!strcmp(server.bytes, "on the stack") && !said("iwarp:"));
}

CASE(a_send_without_entries_uses_a_receive, EVERYWHERE)
{
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND }, *bad;
	connected();
	CHECK(!post_receive(&server, span(&server, 64)) && !ibv_post_send(client.id->qp, &send, &bad));
	struct ibv_wc wc = completion(server.cq);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == 0);
}

CASE(a_fence_waits_for_an_earlier_read, EVERYWHERE)
{
	connected();
	strcpy(server.bytes, "fetched");
	CHECK(!post(&client, IBV_WR_RDMA_READ, 0, span(&client, 8)));
	CHECK(!post_to(&client, IBV_WR_RDMA_WRITE, IBV_SEND_FENCE, span(&client, 8), server.bytes + 8, server.mr->rkey));
	round_trip();
	CHECK(!strcmp(server.bytes + 8, "fetched") && !said("iwarp:"));
}

CASE(a_list_stops_at_its_first_bad_request, EVERYWHERE)
{
	connected();
	struct ibv_sge part = span(&client, 8), huge = span(&client, 2000);
	struct ibv_send_wr after = write_of(3, &part, IBV_SEND_SIGNALED), wrong = write_of(2, &huge, IBV_SEND_INLINE);
	struct ibv_send_wr before = write_of(1, &part, IBV_SEND_SIGNALED), *bad;
	before.next = &wrong;
	wrong.next = &after;
	/* siw's library forgets the error once it has posted an earlier request. */
	EQUAL(ibv_post_send(client.id->qp, &before, &bad), side == SIW ? 0 : EINVAL);
	CHECK(bad == &wrong);
	expect(&client, 1, IBV_WC_SUCCESS);
	round_trip();
}

CASE(a_full_receive_queue_names_the_first_request_left_out, EVERYWHERE)
{
	begin();
	equip(&client);
	struct ibv_sge part = span(&client, 8);
	struct ibv_recv_wr list[18], *bad;
	for (int i = 0; i < 18; i++)
		list[i] = (struct ibv_recv_wr){ .next = i < 17 ? &list[i + 1] : NULL, .sg_list = &part, .num_sge = 1 };
	/* siw's library returns the number negated. */
	EQUAL(abs(ibv_post_recv(client.id->qp, list, &bad)), ENOMEM);
	EQUAL(bad - list, 16);
}

CASE(a_full_send_queue_names_the_first_request_left_out, EVERYWHERE)
{
	connected();
	struct ibv_sge part = span(&client, 8);
	struct ibv_send_wr list[18], *bad;
	for (int i = 0; i < 18; i++) {
		list[i] = write_of(i, &part, IBV_SEND_SIGNALED);
		list[i].next = i < 17 ? &list[i + 1] : NULL;
	}
	EQUAL(ibv_post_send(client.id->qp, list, &bad), side == SIW ? 0 : ENOMEM);
	EQUAL(bad - list, 16);
	for (int i = 0; i < 16; i++)
		expect(&client, i, IBV_WC_SUCCESS);
	EQUAL(said("iwarp:"), 0);
}

CASE(a_send_before_the_connection_is_refused, EVERYWHERE)
{
	begin();
	equip(&client);
	CHECK(post(&client, IBV_WR_SEND, 0, span(&client, 8)));
}

/* ---- Bad keys and ranges ---- */

static void fails_in_its_turn(int opcode, struct ibv_sge wrong)
{
	struct ibv_sge part = span(&client, 8);
	struct ibv_send_wr first = write_of(1, &part, IBV_SEND_SIGNALED), second = write_of(2, &wrong, 0), *bad;
	first.next = &second;
	second.opcode = opcode;
	CHECK(!post_receive(&server, span(&server, 64)) && !ibv_post_send(client.id->qp, &first, &bad));
	expect(&client, 1, IBV_WC_SUCCESS);
	struct ibv_wc wc = completion(client.cq);
	CHECK(wc.wr_id == 2 && wc.status != IBV_WC_SUCCESS);
	/* siw's status depends on the operation. */
	CHECK(side == SIW || wc.status == IBV_WC_LOC_PROT_ERR);
	await(client.events, RDMA_CM_EVENT_DISCONNECTED);
}

static struct ibv_sge with_bad_key(struct end *end) { return (struct ibv_sge){ (uintptr_t)end->bytes, 8, end->mr->lkey ^ 0x5500 }; }
static struct ibv_sge past_the_end(struct end *end) { return (struct ibv_sge){ (uintptr_t)end->bytes + ROOM - 4, 8, end->mr->lkey }; }

static struct ibv_sge registered(struct ibv_pd *pd, struct end *end, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, end->bytes, ROOM, access);
	CHECK(mr);
	return (struct ibv_sge){ (uintptr_t)end->bytes, 8, mr->lkey };
}

CASE(a_send_with_a_bad_key_completes_with_an_error, EVERYWHERE)
{
	connected();
	fails_in_its_turn(IBV_WR_SEND, with_bad_key(&client));
}

CASE(a_write_past_its_region_completes_with_an_error, EVERYWHERE)
{
	connected();
	fails_in_its_turn(IBV_WR_RDMA_WRITE, past_the_end(&client));
}

CASE(a_key_of_another_domain_completes_with_an_error, EVERYWHERE)
{
	connected();
	fails_in_its_turn(IBV_WR_RDMA_WRITE, registered(ibv_alloc_pd(client.id->verbs), &client, ALL_RIGHTS));
}

CASE(a_read_into_read_only_memory_completes_with_an_error, EVERYWHERE)
{
	connected();
	fails_in_its_turn(IBV_WR_RDMA_READ, registered(client.id->pd, &client, 0));
}

/* siw has no atomics. */
CASE(an_atomic_with_a_bad_key_completes_with_an_error, OURS)
{
	connected();
	struct ibv_mr *words = ibv_reg_mr(server.id->pd, server.bytes, ROOM, ALL_RIGHTS | IBV_ACCESS_REMOTE_ATOMIC);
	struct ibv_sge wrong = with_bad_key(&client);
	struct ibv_send_wr *bad, add = { .wr_id = 7, .sg_list = &wrong, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
					 .wr.atomic = { (uintptr_t)server.bytes, 1, 0, words->rkey } };
	CHECK(!ibv_post_send(client.id->qp, &add, &bad));
	expect(&client, 7, IBV_WC_LOC_PROT_ERR);
}

/* siw's library has no local invalidate. */
CASE(invalidating_a_bad_key_completes_with_an_error, OURS)
{
	connected();
	struct ibv_send_wr *bad, wr = { .wr_id = 7, .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = with_bad_key(&client).lkey };
	CHECK(!ibv_post_send(client.id->qp, &wr, &bad));
	expect(&client, 7, IBV_WC_LOC_PROT_ERR);
}

static void fails_at_the_send(void)
{
	CHECK(!post(&client, IBV_WR_SEND, 0, span(&client, 8)));
	expect(&server, 0, side == SIW ? IBV_WC_GENERAL_ERR : IBV_WC_LOC_PROT_ERR);
	await(client.events, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(a_receive_with_a_bad_key_fails_when_a_send_takes_it, EVERYWHERE)
{
	connected();
	CHECK(!post_receive(&server, with_bad_key(&server)));
	round_trip();
	fails_at_the_send();
}

CASE(a_receive_past_its_region_fails_when_a_send_takes_it, EVERYWHERE)
{
	connected();
	CHECK(!post_receive(&server, past_the_end(&server)));
	fails_at_the_send();
}

CASE(a_receive_into_read_only_memory_fails_when_a_send_takes_it, EVERYWHERE)
{
	connected();
	CHECK(!post_receive(&server, registered(server.id->pd, &server, 0)));
	fails_at_the_send();
}

CASE(a_shared_receive_with_a_bad_key_fails_when_a_send_takes_it, EVERYWHERE)
{
	begin();
	equip(&client);
	CHECK(!rdma_connect(client.id, &usual));
	server.id = await(server.events, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	struct ibv_qp_init_attr attr = qp_on(server.cq = ibv_create_cq(server.id->verbs, 32, NULL, NULL, 0));
	CHECK(attr.srq = ibv_create_srq(client.id->pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } }));
	CHECK(!rdma_create_qp(server.id, client.id->pd, &attr) && !rdma_accept(server.id, &usual));
	await(client.events, RDMA_CM_EVENT_ESTABLISHED);
	struct ibv_sge wrong = with_bad_key(&client);
	struct ibv_recv_wr receive = { .sg_list = &wrong, .num_sge = 1 }, *bad;
	CHECK(!ibv_post_srq_recv(attr.srq, &receive, &bad));
	/* siw's library would divide by the size of a queue that does not exist. */
	CHECK(side == SIW || (ibv_post_recv(server.id->qp, &receive, &bad) == EINVAL && bad == &receive));
	fails_at_the_send();
}

CASE(a_receive_that_is_too_short_fails, EVERYWHERE)
{
	connected();
	CHECK(!post_receive(&server, span(&server, 4)) && !post(&client, IBV_WR_SEND, 0, span(&client, 8)));
	expect(&server, 0, IBV_WC_LOC_LEN_ERR);
}

/* siw's library leaves such requests in their queues, where adapters flush them. */
CASE(a_failed_queue_pair_flushes_requests_whatever_their_keys, OURS | STRICT)
{
	connected();
	CHECK(!ibv_modify_qp(client.id->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(!post(&client, IBV_WR_SEND, 0, with_bad_key(&client)) && !post_receive(&client, with_bad_key(&client)));
	expect(&client, 0, IBV_WC_WR_FLUSH_ERR);
	expect(&client, 0, IBV_WC_WR_FLUSH_ERR);
	EQUAL(said("iwarp:"), 0);
}

/* ---- The ibv_wr_ calls, which siw does not have ---- */

/* Connects, and starts a batch with a signalled Write of "first". */
static struct ibv_qp_ex *start_batch(void)
{
	caps.max_inline_data = 8;
	caps.max_send_sge = 2;
	struct ibv_qp_ex *qp = connected_with(IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND |
					      IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
	ibv_wr_start(qp);
	qp->wr_id = 1;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, server.mr->rkey, (uintptr_t)server.bytes);
	ibv_wr_set_inline_data(qp, "first", 6);
	qp->wr_id = 2;
	return qp;
}

static void nothing_was_posted(void)
{
	round_trip();
	EQUAL(server.bytes[0], 0);
}

CASE(a_batch_is_posted_when_it_is_completed, OURS | STRICT)
{
	struct ibv_qp_ex *qp = start_batch();
	uintptr_t from = (uintptr_t)strcpy(client.bytes, "abcdef");
	CHECK(!post_receive(&server, (struct ibv_sge){ (uintptr_t)server.bytes + 8, 8, server.mr->lkey }));
	ibv_wr_send(qp);
	ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){ { from + 3, 3, client.mr->lkey }, { from, 3, client.mr->lkey } });
	CHECK(!ibv_wr_complete(qp));
	expect(&client, 1, IBV_WC_SUCCESS);
	expect(&client, 2, IBV_WC_SUCCESS);
	EQUAL(completion(server.cq).byte_len, 6);
	CHECK(!strcmp(server.bytes, "first") && !strcmp(server.bytes + 8, "defabc") && !said("iwarp:"));
}

CASE(an_aborted_batch_posts_nothing, OURS | STRICT)
{
	struct ibv_qp_ex *qp = start_batch();
	ibv_wr_abort(qp);
	ibv_wr_start(qp);
	CHECK(!ibv_wr_complete(qp));
	nothing_was_posted();
}

CASE(a_batch_with_a_malformed_request_posts_nothing, OURS | STRICT)
{
	struct ibv_qp_ex *qp = start_batch();
	ibv_wr_atomic_fetch_add(qp, server.mr->rkey, (uintptr_t)server.bytes, 1);
	ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.bytes, 4);
	EQUAL(ibv_wr_complete(qp), EINVAL);
	nothing_was_posted();
}

CASE(a_read_cannot_be_inline, OURS | STRICT)
{
	struct ibv_qp_ex *qp = start_batch();
	ibv_wr_rdma_read(qp, server.mr->rkey, (uintptr_t)server.bytes);
	ibv_wr_set_inline_data(qp, client.bytes, 4);
	EQUAL(ibv_wr_complete(qp), EINVAL);
	nothing_was_posted();
}

CASE(a_bad_key_in_a_batch_completes_with_an_error, OURS | STRICT)
{
	struct ibv_qp_ex *qp = start_batch();
	ibv_wr_rdma_write(qp, server.mr->rkey, (uintptr_t)server.bytes);
	ibv_wr_set_sge(qp, with_bad_key(&client).lkey, (uintptr_t)client.bytes, 4);
	CHECK(!ibv_wr_complete(qp));
	expect(&client, 1, IBV_WC_SUCCESS);
	expect(&client, 2, IBV_WC_LOC_PROT_ERR);
}
