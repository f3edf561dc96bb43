/* What rdma-core has added since release 44. */
#include "../common.h"

#include <dlfcn.h>

int main(void)
{
	struct ibv_buf *buf;
	uint64_t speed;
	CHECK(dlopen("libmlx5.so.1", RTLD_NOW) && dlopen("libefa.so.1", RTLD_NOW) && dlopen("libmana.so.1", RTLD_NOW));
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	CHECK(context && !ibv_query_port_speed(context, 1, &speed) && speed == 100);
	CHECK(!strcmp(ibv_wr_opcode_str(IBV_WR_ATOMIC_WRITE), "atomic-write") && !strcmp(ibv_wr_opcode_str(IBV_WR_FLUSH), "flush"));

	struct ibv_pd *pd = ibv_alloc_pd(context);
	char *bytes = ibv_alloc_buf(pd, 100, &buf);
	struct ibv_mr *mr = ibv_reg_buf_mr(pd, buf, bytes + 10, 90, ALL_RIGHTS);
	CHECK(mr && mr->addr == bytes + 10 && !ibv_dereg_mr(mr));
	CHECK(!ibv_reg_buf_mr(pd, buf, bytes + 10, 91, ALL_RIGHTS) && errno == EINVAL);
	CHECK(!ibv_reg_buf_mr(ibv_alloc_pd(context), buf, bytes, 1, ALL_RIGHTS) && errno == EINVAL);
	CHECK(ibv_export_buf_dmabuf_fd(buf) == -1 && errno == ENODATA);

	struct ibv_mr_init_attr attr = { .length = 100, .addr = bytes, .buf = buf, .comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF };
	CHECK((mr = ibv_reg_mr_ex(pd, &attr)) && mr->length == 100 && !ibv_dereg_mr(mr));
	attr.length++;
	CHECK(!ibv_reg_mr_ex(pd, &attr) && errno == EINVAL);
	attr.comp_mask = IBV_REG_MR_MASK_FD;
	CHECK(!ibv_reg_mr_ex(pd, &attr) && errno == EOPNOTSUPP);
	ibv_free_buf(buf);
}
