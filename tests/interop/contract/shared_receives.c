/* Shared receive queues. */
#include "contract.h"

static struct ibv_srq *srq;

/* The client takes its receives from a shared queue of 4. */
static void connect_with_srq(void)
{
	begin();
	struct ibv_srq_init_attr init = { .srq_context = &srq, .attr = { .max_wr = 4, .max_sge = 1 } };
	CHECK((srq = ibv_create_srq(client.id->pd, &init)) && init.attr.max_wr >= 4 && init.attr.max_sge >= 1);
	CHECK(srq->srq_context == &srq && srq->pd == client.id->pd && srq->context == client.id->verbs);
	struct ibv_qp_init_attr attr = qp_on(client.cq = ibv_create_cq(client.id->verbs, 64, NULL, NULL, 0));
	attr.srq = srq;
	CHECK(!rdma_create_qp(client.id, NULL, &attr));
	join();
	/* The side that accepted may not send first. */
	CHECK(!post_receive(&server, span(&server, 8)) && !post(&client, IBV_WR_SEND, 0, span(&client, 8)));
	EQUAL(completion(server.cq).status, IBV_WC_SUCCESS);
}

static int post_shared(uint64_t id)
{
	struct ibv_sge part = span(&client, 8);
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &part, .num_sge = 1 }, *bad;
	return ibv_post_srq_recv(srq, &wr, &bad);
}

static void deliver(uint64_t id)
{
	CHECK(!post(&server, IBV_WR_SEND, 0, span(&server, 8)));
	struct ibv_wc wc = completion(client.cq);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == id && wc.qp_num == client.id->qp->qp_num);
}

CASE(the_limit_raises_an_event, BOTH)
{
	struct ibv_srq_attr attr = { .srq_limit = 5 };
	connect_with_srq();
	CHECK(!post_shared(1) && !post_shared(2) && !post_shared(3));
	EQUAL(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT), EINVAL);
	attr.srq_limit = 2;
	CHECK(!ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
	/* siw's library cannot query. */
	CHECK(side == SIW || (!ibv_query_srq(srq, &attr) && attr.srq_limit == 2 && attr.max_wr == 4 && attr.max_sge == 1));
	deliver(1);
	deliver(2);
	struct ibv_async_event event = next_event(srq->context);
	CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
	EQUAL(ibv_destroy_srq(srq), EBUSY);
}

CASE(sizes_beyond_the_device_are_refused, BOTH)
{
	struct ibv_device_attr device;
	struct ibv_pd *pd = ibv_alloc_pd(open_device());
	CHECK(!ibv_query_device(pd->context, &device));
	REFUSED(!ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 0, 1, 0 } }), EINVAL);
	REFUSED(!ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { device.max_srq_wr + 1, 1, 0 } }), EINVAL);
	REFUSED(!ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, device.max_srq_sge + 1, 0 } }), EINVAL);
}

/* siw cannot resize. */
CASE(resizing_keeps_the_receives_and_a_refusal_changes_nothing, OURS)
{
	struct ibv_device_attr device;
	struct ibv_srq_attr attr;
	connect_with_srq();
	CHECK(!ibv_query_device(srq->context, &device) && device.device_cap_flags & IBV_DEVICE_SRQ_RESIZE);
	CHECK(!post_shared(1) && !post_shared(2) && !post_shared(3) && !post_shared(4) && post_shared(5) == ENOMEM);
	EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 3, .srq_limit = 1 }, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), EINVAL);
	EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 8, .srq_limit = 9 }, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), EINVAL);
	CHECK(!ibv_query_srq(srq, &attr) && attr.max_wr == 4 && attr.srq_limit == 0);
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 5 }, IBV_SRQ_MAX_WR) && !post_shared(5) && post_shared(6) == ENOMEM);
	CHECK(!ibv_query_srq(srq, &attr) && attr.max_wr == 5);
	for (int id = 1; id <= 5; id++)
		deliver(id);
}
