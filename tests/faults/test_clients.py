import signal
import socket
import struct
from contextlib import ExitStack, suppress

from tests.faults.wire import request
from tests.support.pictures import flat
from tests.support.processes import wait_until

WHOLE = request("POST", "/predict", content=flat(9))


def connect(server, sent):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    client.sendall(sent)
    return client


def read_to_end(client):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := client.recv(65_536):
            received += chunk
    return received


def test_stalled_clients_hold_nothing_up_and_are_dropped(start_server):
    server = start_server("--idle-seconds=2", "--max-queue=4")
    with ExitStack() as stack:
        stalls = [b"", WHOLE[:20], WHOLE[:-10]] * 100
        clients = [stack.enter_context(connect(server, sent)) for sent in stalls]
        assert server.predict(flat(9)).status_code == 200
        endings = [read_to_end(client)[:12] for client in clients]
    assert endings == [b"", b"", b"HTTP/1.1 408"] * 100
    assert server.metric("oodguard_upload_bytes") == 0


def test_vanished_clients_give_back_all_they_held(server):
    for sent in [WHOLE, WHOLE[:-10]] * 100:
        with connect(server, sent) as client:  # closes with a reset, as a killed process does
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert server.predict(flat(9)).status_code == 200
    wait_until(lambda: server.metric("oodguard_upload_bytes") == 0)
    assert server.metric("oodguard_queue_depth") == 0
    assert server.metric("oodguard_errors_total", code="internal_error") == 0


def test_a_lingering_server_is_not_ready_but_still_predicts(start_server):
    server = start_server("--linger-seconds=3")
    server.http.get("/readyz").raise_for_status()
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.http.get("/readyz").status_code == 503)
    assert server.predict(flat(9)).status_code == 200
    assert server.process.wait(60) == 0
