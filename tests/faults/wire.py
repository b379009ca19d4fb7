"""A bare HTTP client on loopback, cheap enough to send far more than a server can take."""

import asyncio
import http.client
import re
import socket
from contextlib import closing

import httpx
import psutil

HANG_SECONDS = 60


def request(method, path, **options):
    """Encode a request once, to be sent many times."""
    built = httpx.Request(method, f"http://127.0.0.1{path}", **options)
    headers = b"".join(b"%s: %s\r\n" % header for header in built.headers.raw)
    return f"{method} {path} HTTP/1.1\r\n".encode() + headers + b"\r\n" + built.read()


def begin(server, path, length, sent=b"", headers=None):
    """Send a request's headers and only the start of its body."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=HANG_SECONDS)
    connection.putrequest("POST", path)
    for header in {"Content-Length": length, **(headers or {})}.items():
        connection.putheader(*header)
    connection.endheaders(sent)
    return closing(connection)


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def resident_mb(server):
    processes = [psutil.Process(server.process.pid), *server.workers()]
    return sum(process.memory_info().rss for process in processes) / 1e6


class Client:
    """Opens a connection whenever none is free, so no request waits for another."""

    def __init__(self, port):
        self._port, self._free = port, []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for _, writer in self._free:
            writer.close()

    async def send(self, encoded):
        """Return the status. A hang raises TimeoutError."""
        async with asyncio.timeout(HANG_SECONDS):
            link = self._free.pop() if self._free else None
            reader, writer = link or await asyncio.open_connection("127.0.0.1", self._port)
            writer.write(encoded)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        self._free.append((reader, writer))
        return int(head.split()[1])

    async def send_all(self, requests, connections=8):
        """Send each request as soon as one of a few connections is free. Return the statuses."""
        remaining, statuses = iter(requests), []

        async def work():
            for encoded in remaining:
                statuses.append(await self.send(encoded))

        await asyncio.gather(*(work() for _ in range(connections)))
        return statuses


def send_all(server, requests):
    async def main():
        async with Client(server.port) as client:
            return await client.send_all(requests)

    return asyncio.run(main())
