/* Completion queues and their channels. */
#include "contract.h"

CASE(a_send_completes_at_both_ends, BOTH)
{
	connected();
	CHECK(!post_receive(&server, span(&server, 64)) && !post(&client, IBV_WR_SEND, IBV_SEND_SIGNALED, span(&client, 8)));
	struct ibv_wc sent = completion(client.cq), received = completion(server.cq);
	CHECK(sent.status == IBV_WC_SUCCESS && sent.opcode == IBV_WC_SEND && sent.qp_num == client.id->qp->qp_num);
	CHECK(received.status == IBV_WC_SUCCESS && received.opcode == IBV_WC_RECV && received.qp_num == server.id->qp->qp_num);
	EQUAL(received.byte_len, 8);
	EQUAL(received.wc_flags, 0);
}

/* A queue pair that is not connected, with `receives` posted. Their ids are its number. */
static struct ibv_qp *idle_qp(struct ibv_pd *pd, struct ibv_cq *cq, int receives)
{
	struct ibv_qp_init_attr attr = qp_on(cq);
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);
	CHECK(qp && !ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1 },
				   IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	for (struct ibv_recv_wr wr = { .wr_id = qp->qp_num }, *bad; receives--;)
		CHECK(!ibv_post_recv(qp, &wr, &bad));
	return qp;
}

static void flush(struct ibv_qp *qp)
{
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
}

/* A signalled Send of the client's. Once the server has a later one, its completion is in the client's queue. */
static void complete_one_send(int flags)
{
	CHECK(!post_receive(&server, span(&server, 8)) && !post(&client, IBV_WR_SEND, IBV_SEND_SIGNALED | flags, span(&client, 8)));
	CHECK(!post_receive(&server, span(&server, 8)) && !post(&client, IBV_WR_SEND, 0, span(&client, 8)));
	CHECK(completion(server.cq).status == IBV_WC_SUCCESS && completion(server.cq).status == IBV_WC_SUCCESS);
}

CASE(a_poll_after_a_destroy_returns_all_that_is_there, BOTH)
{
	struct ibv_wc wc[16];
	connected();
	complete_one_send(0);
	CHECK(!ibv_destroy_qp(idle_qp(client.id->pd, client.cq, 0)));
	complete_one_send(0);
	EQUAL(ibv_poll_cq(client.cq, 0, wc), 0);
	EQUAL(ibv_poll_cq(client.cq, 16, wc), 2);
}

/* siw leaves a destroyed queue pair's completions in the queue. The drivers of adapters remove them. */
CASE(only_the_living_are_seen_however_many_are_destroyed, OURS)
{
	enum { PAIRS = 20000, EACH = 16 };
	static struct ibv_qp *qps[PAIRS];
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, PAIRS * EACH, NULL, NULL, 0);
	struct ibv_wc wc[EACH];
	for (int i = 0; i < PAIRS; i++)
		flush(qps[i] = idle_qp(pd, cq, EACH));
	/* At a cost that grew with the queue's contents, this would take billions of steps. */
	for (int i = 0; i < PAIRS; i++)
		CHECK(i % 100 == 0 || !ibv_destroy_qp(qps[i]));
	for (int i = 0; i < PAIRS; i += 100) {
		EQUAL(ibv_poll_cq(cq, EACH, wc), EACH);
		CHECK(wc[0].wr_id == qps[i]->qp_num && wc[EACH - 1].wr_id == qps[i]->qp_num);
	}
	EQUAL(ibv_poll_cq(cq, EACH, wc), 0);
}

static void *expect_nothing(void *cq)
{
	for (struct ibv_wc wc;; pthread_testcancel())
		EQUAL(ibv_poll_cq(cq, 1, &wc), 0);
	return NULL;
}

/* siw shows these flushes. */
CASE(a_spinning_thread_never_sees_the_flushes_of_a_destroy, OURS)
{
	pthread_t spinner;
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 64, NULL, NULL, 0);
	CHECK(!pthread_create(&spinner, NULL, expect_nothing, cq));
	for (int i = 0; i < 2000; i++)
		CHECK(!ibv_destroy_qp(idle_qp(pd, cq, 16)));
	CHECK(!pthread_cancel(spinner) && !pthread_join(spinner, NULL));
}

CASE(a_queue_takes_only_sizes_and_vectors_that_exist, BOTH)
{
	struct ibv_device_attr device;
	struct ibv_context *context = open_device();
	CHECK(!ibv_query_device(context, &device));
	REFUSED(!ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
	REFUSED(!ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
	REFUSED(!ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);
	struct ibv_cq *cq = ibv_create_cq(context, 100, &device, NULL, 0);
	CHECK(cq && cq->cqe >= 100 && cq->context == context && cq->cq_context == &device && !cq->channel);
}

CASE(what_is_in_use_cannot_be_destroyed, BOTH)
{
	struct ibv_context *context = open_device();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 64, NULL, channel, 0);
	struct ibv_qp *qp = idle_qp(pd, cq, 0);
	EQUAL(channel->refcnt, 1);
	EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
	EQUAL(ibv_destroy_cq(cq), EBUSY);
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
	EQUAL(channel->refcnt, 0);
	CHECK(!ibv_destroy_comp_channel(channel) && !ibv_close_device(context));
}

static struct ibv_comp_channel *connect_with_channel(void)
{
	begin();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(client.id->verbs);
	CHECK(channel && (client.cq = ibv_create_cq(client.id->verbs, 64, &client, channel, 0)));
	join();
	return channel;
}

CASE(an_armed_queue_raises_one_event, BOTH)
{
	struct ibv_comp_channel *channel = connect_with_channel();
	struct ibv_cq *cq;
	void *context;
	CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	complete_one_send(0);
	CHECK(!ibv_req_notify_cq(client.cq, 0));
	REFUSED(ibv_get_cq_event(channel, &cq, &context) == -1, EAGAIN);
	complete_one_send(0);
	complete_one_send(0);
	CHECK(readable(channel->fd, PATIENCE_MS) && !ibv_get_cq_event(channel, &cq, &context));
	CHECK(cq == client.cq && context == &client && !readable(channel->fd, 0));
	ibv_ack_cq_events(cq, 1);
	EQUAL(cq->comp_events_completed, 1);
}

/* siw raises no event for a solicited Send. */
CASE(only_a_solicited_send_wakes_a_queue_that_asked_for_those, OURS)
{
	struct ibv_comp_channel *channel = connect_with_channel();
	complete_one_send(0);
	CHECK(completion(client.cq).opcode == IBV_WC_SEND && !ibv_req_notify_cq(client.cq, 1));
	CHECK(!post_receive(&client, span(&client, 8)) && !post(&server, IBV_WR_SEND, 0, span(&server, 8)));
	CHECK(completion(client.cq).opcode == IBV_WC_RECV && !readable(channel->fd, 0));
	CHECK(!post_receive(&client, span(&client, 8)) && !post(&server, IBV_WR_SEND, IBV_SEND_SOLICITED, span(&server, 8)));
	CHECK(readable(channel->fd, PATIENCE_MS));
}

/* siw has none of the following: resizing, extended queues, timestamps. */
CASE(a_resized_queue_keeps_its_completions, OURS)
{
	connected();
	complete_one_send(0);
	EQUAL(ibv_resize_cq(client.cq, 0), EINVAL);
	CHECK(!ibv_resize_cq(client.cq, 1000) && client.cq->cqe >= 1000);
	EQUAL(completion(client.cq).opcode, IBV_WC_SEND);
}

static struct ibv_cq_ex *connect_with_extended(struct ibv_cq_init_attr_ex attr)
{
	begin();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(client.id->verbs, &attr);
	CHECK(cq);
	client.cq = ibv_cq_ex_to_cq(cq);
	join();
	return cq;
}

CASE(a_queue_that_ignores_overruns_goes_on, OURS)
{
	struct ibv_wc wc[256];
	caps.max_send_wr = 256;
	connect_with_extended((struct ibv_cq_init_attr_ex){
		.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN });
	for (int i = 0; i < client.cq->cqe + 8; i++)
		complete_one_send(0);
	EQUAL(ibv_poll_cq(client.cq, 256, wc), client.cq->cqe + 8);
	CHECK(!readable(client.id->verbs->async_fd, 0));
}

static uint64_t device_time(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	CHECK(!ibv_query_rt_values_ex(client.id->verbs, &values) && values.comp_mask == IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_nsec;
}

CASE(a_timestamp_is_the_time_of_completing_and_not_of_polling, OURS)
{
	struct ibv_device_attr_ex device;
	struct ibv_cq_ex *cq = connect_with_extended((struct ibv_cq_init_attr_ex){
		.cqe = 64, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK });
	CHECK(!ibv_query_device_ex(cq->context, NULL, &device) && device.hca_core_clock == 1000000 && device.completion_timestamp_mask);
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }), ENOENT);
	uint64_t wall = time(NULL), before = device_time();
	complete_one_send(0);
	uint64_t after = device_time();
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ .comp_mask = 1 }), EINVAL);
	CHECK(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
	CHECK(before < ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) < after);
	uint64_t seconds = ibv_wc_read_completion_wallclock_ns(cq) / 1000000000;
	CHECK(wall <= seconds && seconds <= (uint64_t)time(NULL) + 1);
	EQUAL(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
}
