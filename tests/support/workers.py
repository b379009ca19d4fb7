"""Reaching each worker of a server."""

import copy

import psutil

from tests.support.processes import wait_until


def holds(process, client_address):
    return any(tuple(each.raddr) == client_address for each in process.net_connections())


def through_each_worker(server):
    """Copies of `server`, each with one open connection, to its own `worker`."""
    workers, found = server.workers(), {}

    def try_a_connection():
        through = copy.copy(server)
        through.http = server.new_client()
        stream = through.http.get("/healthz").extensions["network_stream"]
        address = stream.get_extra_info("client_addr")
        through.worker = next((each for each in workers if holds(each, address)), None)
        if through.worker is None or found.setdefault(through.worker, through) is not through:
            through.http.close()
        return len(found) == len(workers)

    wait_until(try_a_connection)
    return list(found.values())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
