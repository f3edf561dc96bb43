/* What the C tests share. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#define ALL_RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
#define CHECK(holds) \
	((holds) ? (void)0 : (fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #holds, strerror(errno)), exit(1)))

static inline int readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static inline struct ibv_async_event next_event(struct ibv_context *context)
{
	struct ibv_async_event event;
	CHECK(readable(context->async_fd, 30000) && !ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	return event;
}
