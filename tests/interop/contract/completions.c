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
