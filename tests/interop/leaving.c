/* leaving CASE: what a program may count on when it tears down and exits. It forks a peer, and prints "passed". */
#include "common.h"

#include <arpa/inet.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGES = 8, LEN = 256 << 10 };

static struct rdma_event_channel *events;
static struct rdma_cm_id *id;
static struct ibv_mr *mr;
static pid_t peer;
static char buffer[LEN];
/* If set, the child is patient, and the parent has this close timeout. */
static const char *close_timeout;

static struct rdma_cm_event expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(readable(events->fd, 30000) && !rdma_get_cm_event(events, &event) && event->event == type);
	struct rdma_cm_event copy = *event;
	CHECK(!rdma_ack_cm_event(event));
	return copy;
}

/* Forks, and connects the two processes. Returns true in the child, which is the one that connects. */
static int fork_and_connect(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC, .cap = { 256, 256, 1, 1, 0 } };
	int port[2];
	CHECK(!pipe(port) && (peer = fork()) >= 0);
	CHECK(!close_timeout || !setenv("IWARP_CLOSE_TIMEOUT", peer ? close_timeout : "20", 1));
	CHECK((events = rdma_create_event_channel()) && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	if (peer) {
		CHECK(!rdma_bind_addr(id, (struct sockaddr *)&address) && !rdma_listen(id, 1));
		address.sin_port = rdma_get_src_port(id);
		CHECK(write(port[1], &address.sin_port, 2) == 2);
		id = expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
	} else {
		CHECK(read(port[0], &address.sin_port, 2) == 2);
		CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 2000));
		expect(RDMA_CM_EVENT_ADDR_RESOLVED);
		CHECK(!rdma_resolve_route(id, 2000));
		expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	}
	CHECK(!rdma_create_qp(id, NULL, &attr) && (mr = rdma_reg_msgs(id, buffer, LEN)));
	CHECK(!(peer ? rdma_accept(id, NULL) : rdma_connect(id, NULL)));
	expect(RDMA_CM_EVENT_ESTABLISHED);
	return !peer;
}

static void send_one(void)
{
	struct ibv_wc wc;
	CHECK(!rdma_post_send(id, NULL, buffer, LEN, mr, IBV_SEND_SIGNALED));
	CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static void destroy(void)
{
	rdma_destroy_qp(id);
	CHECK(!rdma_destroy_id(id));
}

/* The child's Sends complete, and it leaves at once. The parent takes them one by one, and Writes after each. */
static void sends_arrive(const char *how)
{
	if (fork_and_connect()) {
		for (int i = 0; i < MESSAGES; i++)
			send_one();
		if (strstr(how, "disconnect"))
			CHECK(!rdma_disconnect(id));
		if (strstr(how, "destroy"))
			destroy();
		strstr(how, "_exit") ? _exit(0) : exit(0);
	}
	for (int i = 0; i < MESSAGES; i++) {
		struct ibv_wc wc;
		/* The pause is the point: the receiver is slower than the sender's exit. */
		poll(NULL, 0, 30);
		CHECK(!rdma_post_writev(id, NULL, NULL, 0, 0, 0, 0) && !rdma_post_recv(id, NULL, buffer, LEN, mr));
		CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS && wc.byte_len == LEN);
	}
	int status;
	CHECK(waitpid(peer, &status, 0) == peer && status == 0);
}

/* The child sends one short message and disconnects. The parent posts its receive only after 3 s. */
static void receiver_pauses(int is_spared)
{
	struct ibv_wc wc;
	close_timeout = is_spared ? "20" : "0.1";
	if (fork_and_connect()) {
		CHECK(!rdma_post_send(id, NULL, buffer, 1, mr, IBV_SEND_SIGNALED) && rdma_get_send_comp(id, &wc) == 1);
		CHECK(!rdma_disconnect(id));
		exit(expect(RDMA_CM_EVENT_DISCONNECTED).status != (is_spared ? 0 : -ETIMEDOUT));
	}
	int status;
	CHECK(!poll(NULL, 0, 3000) && !rdma_post_recv(id, NULL, buffer, LEN, mr) && rdma_get_recv_comp(id, &wc) == 1);
	CHECK((wc.status == IBV_WC_SUCCESS) == is_spared && waitpid(peer, &status, 0) == peer && status == 0);
}

static void connect_to_a_peer_and_stop_it(void)
{
	if (fork_and_connect()) {
		/* A responder may not send until it has heard from its peer. */
		struct ibv_wc wc;
		CHECK(!rdma_post_readv(id, NULL, NULL, 0, IBV_SEND_SIGNALED, 0, 0) && rdma_get_send_comp(id, &wc) == 1);
		raise(SIGSTOP);
	}
	CHECK(waitpid(peer, NULL, WUNTRACED) == peer);
}

/* The close of a stopped peer times out after 2 s. If destroying waited for that, DISCONNECTED would be there. */
static void destroy_returns_first(void)
{
	connect_to_a_peer_and_stop_it();
	CHECK(!rdma_disconnect(id));
	rdma_destroy_qp(id);
	CHECK(!readable(events->fd, 100) && expect(RDMA_CM_EVENT_DISCONNECTED).status == 0);
	kill(peer, SIGKILL);
}

static void loss_is_reported(void)
{
	connect_to_a_peer_and_stop_it();
	for (int i = 0; i < 4; i++)
		send_one();
	CHECK(!rdma_disconnect(id) && expect(RDMA_CM_EVENT_DISCONNECTED).status == -ETIMEDOUT);
	kill(peer, SIGKILL);
}

static void no_event_is_lost(void)
{
	enum { COUNT = 50000 };
	struct ibv_context *context = rdma_get_devices(NULL)[0];
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC };
	static struct ibv_qp *qps[COUNT];
	for (int i = 0; i < COUNT; i++)
		CHECK(qps[i] = ibv_create_qp(pd, &attr));
	for (int i = 0; i < COUNT; i++)
		CHECK(!ibv_modify_qp(qps[i], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	for (int i = 0; i < COUNT; i++)
		CHECK(next_event(context).element.qp == qps[i]);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	if (!strcmp(argv[1], "stopped"))
		destroy_returns_first();
	else if (!strcmp(argv[1], "loss"))
		loss_is_reported();
	else if (strstr(argv[1], "pause"))
		receiver_pauses(!strcmp(argv[1], "spared_pause"));
	else if (!strcmp(argv[1], "events"))
		no_event_is_lost();
	else
		sends_arrive(argv[1]);
	puts("passed");
}
