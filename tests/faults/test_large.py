import socket
from contextlib import suppress

import pytest

from tests.faults.large import send_misshapen_bodies, send_uploads_then_huge_images
from tests.faults.wire import resident_mb


def test_misshapen_bodies_are_refused_promptly_on_every_route(start_server):
    server = start_server("--review")
    before = resident_mb(server)
    strain = send_misshapen_bodies(server, size=5_000_000)
    assert strain.slowest_answer < 10
    assert strain.slowest_probe < 2
    assert strain.peak_mb < before + 100


def test_large_uploads_and_huge_images_give_their_memory_back(start_server):
    server = start_server()
    before = resident_mb(server)
    assert send_uploads_then_huge_images(server, rounds=1).peak_mb < before + 750
    assert resident_mb(server) < before + 150


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nName: "])
def test_an_endless_url_or_header_is_cut_off(server, start):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        with suppress(ConnectionError):
            client.sendall(start + b"a" * 1_000_000)
        assert client.recv(12) == b"HTTP/1.1 400"
