"""pyverbs_copy.py server|client PORT: the client Sends a text, and the server Sends it back reversed."""

import sys

from pyverbs import cm_enums
from pyverbs.cmid import CMID, AddrInfo
from pyverbs.qp import QPCap, QPInitAttr

TEXT = b"moved by pyverbs" * 1000
role, port = sys.argv[1:]
attributes = QPInitAttr(cap=QPCap(max_send_wr=1, max_recv_wr=1))
if role == "server":
    address = AddrInfo(src="127.0.0.1", src_service=port, port_space=cm_enums.RDMA_PS_TCP, flags=cm_enums.RAI_PASSIVE)
    listener = CMID(creator=address, qp_init_attr=attributes)
    listener.listen()
    end = listener.get_request()
else:
    address = AddrInfo(dst="127.0.0.1", dst_service=port, port_space=cm_enums.RDMA_PS_TCP)
    end = CMID(creator=address, qp_init_attr=attributes)

inbox, outbox = end.reg_msgs(len(TEXT)), end.reg_msgs(len(TEXT))
end.post_recv(inbox)


def send(data):
    outbox.write(data, len(data))
    end.post_send(outbox, flags=2)
    assert end.get_send_comp().status == 0


def receive():
    return inbox.read(end.get_recv_comp().byte_len, 0)


if role == "server":
    end.accept()
    send(receive()[::-1])
else:
    end.connect()
    send(TEXT)
    assert receive() == TEXT[::-1]
end.disconnect()
print("passed")
