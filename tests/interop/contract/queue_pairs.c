/* Making, changing, querying and resetting queue pairs. */
#include "contract.h"

static struct ibv_pd *pd;

/* Opens the device, and describes a queue pair for `pd`. */
static struct ibv_qp_init_attr described(void)
{
	struct ibv_context *context = open_device();
	CHECK(pd = ibv_alloc_pd(context));
	return qp_on(ibv_create_cq(context, 32, NULL, NULL, 0));
}

static int move(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &(struct ibv_qp_init_attr){ 0 }));
	return attr;
}

CASE(a_new_queue_pair_has_what_was_asked_for, EVERYWHERE)
{
	caps = (struct ibv_qp_cap){ 5, 7, 2, 3, 40 };
	struct ibv_qp_init_attr attr = described(), told;
	struct ibv_qp_attr now;
	attr.qp_context = &attr;
	attr.recv_cq = ibv_create_cq(pd->context, 32, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(pd, &attr), *other = ibv_create_qp(pd, &attr);
	CHECK(qp && other && qp->qp_num != other->qp_num && qp->qp_num < 1 << 24);
	CHECK(qp->context == pd->context && qp->pd == pd && qp->qp_context == &attr && !qp->srq);
	CHECK(qp->send_cq == attr.send_cq && qp->recv_cq == attr.recv_cq && qp->qp_type == IBV_QPT_RC && qp->state == IBV_QPS_RESET);
	CHECK(!ibv_query_qp(qp, &now, IBV_QP_CAP, &told));
	CHECK(told.qp_context == &attr && told.send_cq == attr.send_cq && told.recv_cq == attr.recv_cq && !told.srq);
	CHECK(told.qp_type == IBV_QPT_RC && (side == SIW || !told.sq_sig_all));
	struct ibv_qp_cap granted[] = { attr.cap, now.cap, told.cap };
	for (struct ibv_qp_cap *cap = granted; cap < granted + 3; cap++)
		CHECK(cap->max_send_wr >= 5 && cap->max_recv_wr >= 7 && cap->max_send_sge >= 2 && cap->max_recv_sge >= 3 && cap->max_inline_data >= 40);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_qp(other) && !said("iwarp:"));
}

CASE(capacities_end_where_the_device_says, EVERYWHERE)
{
	struct ibv_qp_init_attr attr = described();
	struct ibv_device_attr device;
	CHECK(!ibv_query_device(pd->context, &device));
	uint32_t depth = device.max_qp_wr, sges = device.max_sge;
	struct ibv_qp_cap over[] = { { depth + 1, 1, 1, 1, 0 }, { 1, depth + 1, 1, 1, 0 }, { 1, 1, sges + 1, 1, 0 }, { 1, 1, 1, sges + 1, 0 }, { 1, 1, 1, 1, 1025 } };
	for (int i = 0; i < 5; i++) {
		attr.cap = over[i];
		REFUSED(!ibv_create_qp(pd, &attr), EINVAL);
	}
	attr.cap = (struct ibv_qp_cap){ depth, depth, sges, sges, 0 };
	CHECK(ibv_create_qp(pd, &attr));
}

CASE(a_queue_pair_needs_its_completion_queues_and_a_reliable_connection, EVERYWHERE)
{
	struct ibv_qp_init_attr attr = described(), no_send = attr, no_receive = attr;
	no_send.send_cq = no_receive.recv_cq = NULL;
	/* rdma-core passes a missing queue on as handle 0, whatever that names. */
	if (side != SIW) {
		REFUSED(!ibv_create_qp(pd, &no_send), EINVAL);
		REFUSED(!ibv_create_qp(pd, &no_receive), EINVAL);
	}
	attr.qp_type = IBV_QPT_UD;
	REFUSED(!ibv_create_qp(pd, &attr), EOPNOTSUPP);
}

/* From the manual: siw checks them all the same. */
CASE(a_shared_receive_queue_overrides_the_receive_capacities, OURS | STRICT)
{
	struct ibv_qp_init_attr attr = described();
	CHECK(attr.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } }));
	attr.cap.max_recv_sge = attr.cap.max_recv_wr = UINT32_MAX;
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);
	CHECK(qp && qp->srq == attr.srq);
}

CASE(a_queue_pair_keeps_its_parents_alive, EVERYWHERE)
{
	struct ibv_qp_init_attr attr = described();
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);
	EQUAL(ibv_destroy_cq(attr.send_cq), EBUSY);
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(attr.send_cq) && !ibv_dealloc_pd(pd));
}

CASE(the_state_follows_the_program_until_the_connection, EVERYWHERE)
{
	struct ibv_qp_init_attr attr = described();
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, 0) && qp->state == IBV_QPS_RESET);
	EQUAL(query(qp).qp_state, IBV_QPS_INIT);
	CHECK(!move(qp, IBV_QPS_INIT) && qp->state == IBV_QPS_INIT && query(qp).qp_state == IBV_QPS_INIT);
	EQUAL(move(qp, 99), EINVAL);
	CHECK(!move(qp, IBV_QPS_RTR) && qp->state == IBV_QPS_RTR);
	CHECK(!move(qp, IBV_QPS_ERR) && query(qp).qp_state == IBV_QPS_ERR && !said("iwarp:"));
}

CASE(a_connected_queue_pair_stays_ready_to_send, EVERYWHERE)
{
	connected();
	struct ibv_qp *qp = client.id->qp;
	CHECK(!move(qp, IBV_QPS_INIT) && !move(qp, IBV_QPS_RTR) && !move(qp, IBV_QPS_RTS));
	struct ibv_qp_attr attr = query(qp);
	CHECK(attr.qp_state == IBV_QPS_RTS && attr.max_rd_atomic == 4 && attr.max_dest_rd_atomic == 4);
	CHECK(!post(&client, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, span(&client, 8)) && completion(client.cq).status == IBV_WC_SUCCESS);
	EQUAL(said("iwarp:"), 0);
}

CASE(the_error_state_flushes_the_receives_in_order, EVERYWHERE)
{
	connected();
	for (uintptr_t id = 1; id <= 3; id++)
		CHECK(!rdma_post_recv(client.id, (void *)id, client.bytes, 8, client.mr));
	CHECK(!move(client.id->qp, IBV_QPS_ERR));
	for (uint64_t id = 1; id <= 3; id++) {
		struct ibv_wc wc = completion(client.cq);
		CHECK(wc.wr_id == id && wc.status == IBV_WC_WR_FLUSH_ERR && wc.qp_num == client.id->qp->qp_num);
	}
	EQUAL(query(client.id->qp).qp_state, IBV_QPS_ERR);
}

/* From the manual: siw forgets them. */
CASE(attributes_read_back_until_a_reset_and_a_failure_sets_none, OURS | STRICT)
{
	struct ibv_qp_init_attr init = described();
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_qp_attr attr = { .timeout = 14, .retry_cnt = 6, .rnr_retry = 5, .min_rnr_timer = 12, .max_rd_atomic = 3, .sq_psn = 9 };
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_QP_RD_ATOMIC));
	EQUAL(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = 99, .timeout = 1 }, IBV_QP_STATE | IBV_QP_TIMEOUT), EINVAL);
	attr = query(qp);
	CHECK(attr.timeout == 14 && attr.retry_cnt == 6 && attr.rnr_retry == 5 && attr.min_rnr_timer == 12 && attr.max_rd_atomic == 3);
	CHECK(attr.sq_psn == 0 && !move(qp, IBV_QPS_RESET) && query(qp).timeout == 0);
}

/* siw ignores a reset, and its error state is final. */
CASE(a_reset_drops_requests_and_completions, OURS | STRICT)
{
	struct ibv_wc wc;
	connected();
	CHECK(!post_receive(&client, span(&client, 8)) && !post(&client, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, span(&client, 8)));
	CHECK(!move(client.id->qp, IBV_QPS_RESET) && query(client.id->qp).qp_state == IBV_QPS_RESET);
	await(server.events, RDMA_CM_EVENT_DISCONNECTED);
	EQUAL(post(&client, IBV_WR_SEND, 0, span(&client, 8)), EINVAL);
	CHECK(!move(client.id->qp, IBV_QPS_INIT) && !move(client.id->qp, IBV_QPS_ERR));
	EQUAL(ibv_poll_cq(client.cq, 1, &wc), 0);
	EQUAL(move(client.id->qp, IBV_QPS_INIT), EINVAL);
}

/* As above. */
CASE(a_reset_raises_no_event, OURS | STRICT)
{
	struct ibv_qp_init_attr attr = described();
	CHECK(attr.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } }));
	struct ibv_qp *reset = ibv_create_qp(pd, &attr), *failed = ibv_create_qp(pd, &attr);
	CHECK(!move(reset, IBV_QPS_RESET) && !move(failed, IBV_QPS_ERR));
	struct ibv_async_event event = next_event(pd->context);
	CHECK(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED && event.element.qp == failed);
}

/* As above. */
CASE(a_queue_pair_that_was_reset_connects_again_under_its_number, OURS | STRICT)
{
	connected();
	struct ibv_qp *qp = server.id->qp;
	struct rdma_conn_param again = usual;
	again.qp_num = qp->qp_num;
	for (int round = 0; round < 3; round++) {
		CHECK(!move(qp, IBV_QPS_ERR) && !move(qp, IBV_QPS_RESET) && !move(qp, IBV_QPS_INIT) && !post_receive(&server, span(&server, 8)));
		CHECK((client.events = rdma_create_event_channel()) && (server.events = rdma_create_event_channel()));
		CHECK(!rdma_migrate_id(listener, server.events));
		client.id = new_id(client.events);
		CHECK(!rdma_resolve_addr(client.id, NULL, rdma_get_local_addr(listener), PATIENCE_MS));
		await(client.events, RDMA_CM_EVENT_ADDR_RESOLVED);
		CHECK(!rdma_resolve_route(client.id, PATIENCE_MS));
		await(client.events, RDMA_CM_EVENT_ROUTE_RESOLVED);
		equip(&client);
		CHECK(!rdma_connect(client.id, &usual) && !rdma_accept(await(server.events, RDMA_CM_EVENT_CONNECT_REQUEST).id, &again));
		await(client.events, RDMA_CM_EVENT_ESTABLISHED);
		CHECK(!post(&client, IBV_WR_SEND, 0, span(&client, 1 + round)));
		struct ibv_wc wc = completion(server.cq);
		CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == 1u + round && wc.qp_num == again.qp_num && qp->qp_num == again.qp_num);
	}
}
