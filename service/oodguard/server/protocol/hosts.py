"""Which names the server answers to.

A web page can point its own domain at 127.0.0.1 (DNS rebinding) and then read a local server.
Its requests carry that domain in the Host header, which is how they are told apart.
"""

import re
from functools import lru_cache

from oodguard.errors import ForbiddenHostError
from oodguard.server.settings import Settings, is_loopback

HOST = re.compile(r"\[(.+)\](?::\d*)?|([^:]+?)\.?(?::\d*)?")
LONGEST_HOST = 260


class AllowedHosts:
    def __init__(self, settings: Settings, bound_address: str) -> None:
        listed = {_name(each) for each in settings.allowed_hosts.replace(",", " ").split()}
        self._any = "*" in listed or not (listed or is_loopback(bound_address))
        self._names = {*listed, settings.host.lower()}
        self._allows = lru_cache(64)(self._is_listed)

    def check(self, header: str | None) -> None:
        """A request with no Host passes: no browser sends one."""
        if not (self._any or header is None or self._allows(header[:LONGEST_HOST])):
            raise ForbiddenHostError(
                f"This server does not answer to the host name {_name(header[:LONGEST_HOST])!r}. "
                "If that name is yours, add it to --allowed-hosts."
            )

    def _is_listed(self, header: str) -> bool:
        name = _name(header)
        return name in self._names or is_loopback(name) or name.endswith(".localhost")


def _name(host: str) -> str:
    """Drop the port, an IPv6 address's brackets and a final dot."""
    match = HOST.fullmatch(host)
    return (match[1] or match[2] if match else host).lower()
