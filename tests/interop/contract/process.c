/* Threads, forks and limits. */
#include "contract.h"

#include <sys/resource.h>

static void (*calls)(void);
static int has_returned;

static void *call_while_cancelled(void *unused)
{
	pthread_cancel(pthread_self());
	calls();
	has_returned = 1;
	pthread_testcancel();
	return unused;
}

/* Runs `run` on a thread with a cancellation pending, and says whether it got to its end first. */
static int outlasts_cancellation(void (*run)(void))
{
	pthread_t thread;
	void *result;
	calls = run;
	has_returned = 0;
	CHECK(!pthread_create(&thread, NULL, call_while_cancelled, NULL) && !pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
	return has_returned;
}

static void poll_and_post(void)
{
	struct ibv_wc wc;
	for (int i = 0; i < 3000; i++)
		ibv_poll_cq(client.cq, 1, &wc);
	post(&client, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, span(&client, 8));
}

/* siw posts with `write`, where the thread is cancelled. */
CASE(a_process_survives_a_cancellation_while_polling, BOTH)
{
	connected();
	outlasts_cancellation(poll_and_post);
}

static void make_and_free_everything(void)
{
	struct ibv_context *context = open_device();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = ibv_reg_mr(pd, &caps, sizeof caps, ALL_RIGHTS);
	struct ibv_qp_init_attr attr = qp_on(ibv_create_cq(context, 64, NULL, channel, 0));
	CHECK(mr && !ibv_destroy_qp(ibv_create_qp(pd, &attr)) && !ibv_destroy_cq(attr.send_cq) && !ibv_dereg_mr(mr));
	CHECK(!ibv_dealloc_pd(pd) && !ibv_destroy_comp_channel(channel) && !ibv_close_device(context));
}

static void make_a_connection(void)
{
	struct rdma_cm_id *id = new_id(rdma_create_event_channel());
	CHECK(!rdma_bind_addr(id, (struct sockaddr *)&host) && !rdma_listen(id, 1) && !rdma_destroy_id(id));
	CHECK(!rdma_disconnect(client.id));
	rdma_destroy_qp(client.id);
}

/* rdma-core may be cancelled at any system call, and leaks what it held. */
CASE(a_call_that_does_not_wait_finishes_before_a_cancellation, OURS)
{
	CHECK(outlasts_cancellation(make_and_free_everything));
	connected();
	CHECK(outlasts_cancellation(poll_and_post) && outlasts_cancellation(make_a_connection));
}

static void wait_for_a_completion_event(void)
{
	struct ibv_cq *cq;
	void *context;
	ibv_get_cq_event(client.cq->channel, &cq, &context);
}

static void wait_for_an_asynchronous_event(void)
{
	ibv_get_async_event(client.cq->context, &(struct ibv_async_event){ 0 });
}

CASE(waiting_for_an_event_is_a_cancellation_point, BOTH)
{
	struct ibv_context *context = open_device();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	CHECK(client.cq = ibv_create_cq(context, 64, NULL, channel, 0));
	CHECK(!outlasts_cancellation(wait_for_a_completion_event) && !outlasts_cancellation(wait_for_an_asynchronous_event));
	CHECK(!ibv_destroy_cq(client.cq) && !ibv_destroy_comp_channel(channel));
}

static int status_of(pid_t child)
{
	int status;
	CHECK(child > 0 && waitpid(child, &status, 0) == child);
	return status;
}

static pthread_t main_thread;
static int has_worked;

static void *work_after_main(void *unused)
{
	CHECK(!pthread_join(main_thread, NULL));
	connected();
	REFUSED(!ibv_reg_mr(client.id->pd, (void *)PAGE, 1, 0), EFAULT);
	CHECK(!post(&client, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, span(&client, 8)) && completion(client.cq).status == IBV_WC_SUCCESS);
	has_worked = 1;
	return unused;
}

static void exit_with_proof(void)
{
	_exit(has_worked ? 42 : 1);
}

CASE(a_process_ends_with_the_last_thread_of_its_own, BOTH)
{
	pthread_t worker;
	pid_t child = fork();
	if (child == 0) {
		main_thread = pthread_self();
		CHECK(ibv_alloc_pd(open_device()) && !atexit(exit_with_proof) && !pthread_create(&worker, NULL, work_after_main, NULL));
		pthread_exit(NULL);
	}
	EQUAL(status_of(child), 42 << 8);
}

static void *keep_busy(void *cq)
{
	for (struct ibv_wc wc;; ibv_dealloc_pd(ibv_alloc_pd(((struct ibv_cq *)cq)->context)))
		for (int i = 0; i < 2000; i++)
			ibv_poll_cq(cq, 1, &wc);
	return NULL;
}

CASE(children_forked_beside_a_busy_thread_open_the_device, BOTH)
{
	pthread_t thread;
	CHECK(!ibv_fork_init() && !pthread_create(&thread, NULL, keep_busy, ibv_create_cq(open_device(), 64, NULL, NULL, 0)));
	for (int i = 0; i < (side == SIW ? 3 : 30); i++) {
		pid_t child = fork();
		if (child == 0)
			_exit(!ibv_alloc_pd(open_device()));
		EQUAL(status_of(child), 0);
	}
}

CASE(a_child_makes_a_queue_pair_in_its_parents_domain, BOTH)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_device());
	pid_t child = fork();
	if (child == 0) {
		struct ibv_qp_init_attr attr = qp_on(ibv_create_cq(pd->context, 64, NULL, NULL, 0));
		_exit(!ibv_create_qp(pd, &attr));
	}
	CHECK(status_of(child) == 0 && !said("iwarp"));
}

/* With a kernel driver, the two processes would share the connection. */
CASE(a_child_is_told_off_its_parents_connection_and_cannot_harm_it, OURS)
{
	connected();
	pid_t child = fork();
	if (child == 0) {
		CHECK(post(&client, IBV_WR_RDMA_WRITE, 0, span(&client, 8)) == EINVAL && said("do not survive fork"));
		exit(ibv_destroy_qp(client.id->qp) || ibv_destroy_cq(client.cq) || ibv_dereg_mr(client.mr));
	}
	EQUAL(status_of(child), 0);
	CHECK(!post(&client, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, span(&client, 8)) && completion(client.cq).status == IBV_WC_SUCCESS);
}

/* With a kernel driver, the child would inherit the listener. */
CASE(a_server_is_told_to_go_into_the_background_before_it_listens, OURS)
{
	pid_t server = fork();
	if (server == 0) {
		CHECK(ibv_alloc_pd(open_device()));
		begin();
		REFUSED(daemon(1, 1), EBUSY);
		_exit(fork() < 0);
	}
	EQUAL(status_of(server), 0);
	EQUAL(said("before rdma_listen"), 2);
}

CASE(a_server_in_the_background_can_listen, BOTH)
{
	int done[2];
	CHECK(!pipe(done));
	if (fork() == 0) {
		CHECK(ibv_alloc_pd(open_device()) && !daemon(1, 1));
		connected();
		_exit(write(done[1], "", 1) != 1);
	}
	CHECK(readable(done[0], PATIENCE_MS) && !said("iwarp"));
}

CASE(an_empty_poll_does_not_ask_for_the_process_id, BOTH)
{
	struct ibv_wc wc;
	connected();
	forbid(SYS_getpid, SECCOMP_RET_KILL_PROCESS);
	for (int i = 0; i < 5000; i++)
		EQUAL(ibv_poll_cq(client.cq, 1, &wc), 0);
	syscall(SYS_exit_group, 0);
}

/* A kernel driver takes no descriptor for a connection. */
CASE(the_soft_limit_of_descriptors_is_raised, OURS)
{
	struct rlimit limit = { 1024, 2048 };
	CHECK(!setrlimit(RLIMIT_NOFILE, &limit) && ibv_alloc_pd(open_device()) && !getrlimit(RLIMIT_NOFILE, &limit));
	EQUAL(limit.rlim_cur, 2048);
}
