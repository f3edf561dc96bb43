/* The connection that most cases start from. */
#include "contract.h"

struct end client, server;
struct rdma_cm_id *listener;
struct ibv_qp_cap caps = { .max_send_wr = 16, .max_recv_wr = 16, .max_send_sge = 1, .max_recv_sge = 1 };
struct rdma_conn_param usual = { .responder_resources = 4, .initiator_depth = 4, .rnr_retry_count = 7 };

struct ibv_context *open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && *devices);
	struct ibv_context *context = ibv_open_device(*devices);
	CHECK(context);
	ibv_free_device_list(devices);
	return context;
}

struct rdma_cm_id *new_id(struct rdma_event_channel *events)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	return id;
}

struct rdma_cm_event await(struct rdma_event_channel *events, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(readable(events->fd, PATIENCE_MS) && !rdma_get_cm_event(events, &event));
	struct rdma_cm_event copy = *event;
	CHECK(!rdma_ack_cm_event(event));
	if (copy.event != type) {
		fprintf(stderr, "waited for %s, saw %s (%d)\n", rdma_event_str(type), rdma_event_str(copy.event), copy.status);
		exit(1);
	}
	return copy;
}

void begin(void)
{
	CHECK((server.events = rdma_create_event_channel()) && (client.events = rdma_create_event_channel()));
	listener = new_id(server.events);
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&host) && !rdma_listen(listener, 512));
	client.id = new_id(client.events);
	CHECK(!rdma_resolve_addr(client.id, NULL, rdma_get_local_addr(listener), PATIENCE_MS));
	await(client.events, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(client.id, PATIENCE_MS));
	await(client.events, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

struct ibv_qp_init_attr qp_on(struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = caps, .qp_type = IBV_QPT_RC };
}

void equip(struct end *end)
{
	CHECK(end->cq || (end->cq = ibv_create_cq(end->id->verbs, 128, NULL, NULL, 0)));
	struct ibv_qp_init_attr attr = qp_on(end->cq);
	CHECK(end->id->qp || !rdma_create_qp(end->id, NULL, &attr));
	if (end->mr)
		return;
	CHECK((end->bytes = mmap(NULL, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
	CHECK(end->mr = ibv_reg_mr(end->id->pd, end->bytes, ROOM, ALL_RIGHTS));
}

void join(void)
{
	equip(&client);
	CHECK(!rdma_connect(client.id, &usual));
	server.id = await(server.events, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	equip(&server);
	CHECK(!rdma_accept(server.id, &usual));
	await(client.events, RDMA_CM_EVENT_ESTABLISHED);
	await(server.events, RDMA_CM_EVENT_ESTABLISHED);
}

void connected(void)
{
	begin();
	join();
}

struct ibv_qp_ex *connected_with(uint64_t send_ops_flags)
{
	begin();
	CHECK(client.cq = ibv_create_cq(client.id->verbs, 128, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex attr = { .send_cq = client.cq, .recv_cq = client.cq, .cap = caps, .qp_type = IBV_QPT_RC,
					    .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = send_ops_flags };
	CHECK(!rdma_create_qp_ex(client.id, &attr));
	join();
	return ibv_qp_to_qp_ex(client.id->qp);
}

struct ibv_sge span(struct end *end, uint32_t len)
{
	return (struct ibv_sge){ (uintptr_t)end->bytes, len, end->mr->lkey };
}

int post_receive(struct end *end, struct ibv_sge part)
{
	struct ibv_recv_wr wr = { .sg_list = &part, .num_sge = 1 }, *bad;
	return ibv_post_recv(end->id->qp, &wr, &bad);
}

int post_to(struct end *end, int opcode, int flags, struct ibv_sge part, void *address, uint32_t rkey)
{
	struct ibv_send_wr wr = { .sg_list = &part, .num_sge = 1, .opcode = opcode, .send_flags = flags }, *bad;
	wr.wr.rdma.remote_addr = (uintptr_t)address;
	wr.wr.rdma.rkey = rkey;
	return ibv_post_send(end->id->qp, &wr, &bad);
}

int post(struct end *end, int opcode, int flags, struct ibv_sge part)
{
	struct end *other = end == &client ? &server : &client;
	return post_to(end, opcode, flags, part, other->bytes, other->mr ? other->mr->rkey : 0);
}

struct ibv_wc completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	for (time_t until = time(NULL) + PATIENCE_MS / 1000; !(count = ibv_poll_cq(cq, 1, &wc)); usleep(200))
		CHECK(time(NULL) < until);
	CHECK(count == 1);
	return wc;
}
