import pytest

from oodguard.errors import ForbiddenHostError
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.settings import load_settings
from tests.support.pictures import flat


def test_a_loopback_server_answers_only_to_loopback_names_and_listed_ones(start_server):
    server = start_server("--allowed-hosts=Shop.example, other.example:443")
    ours = ["localhost:1", "LOCALHOST.", "a.localhost", "127.0.0.2", "[::1]:80", "shop.example:8"]
    foreign = ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80", "localhost:x"]
    routes = ["POST /predict", "POST /predict?top_k=1", "GET /traffic", "GET /static/page.css"]
    for host in [*ours, "other.example", *foreign]:
        for route in routes:
            answer = server.http.request(*route.split(), content=flat(9), headers={"Host": host})
            assert answer.status_code == (403 if host in foreign else 200), (host, route)
    assert "--allowed-hosts" in answer.json()["error"]


def test_another_address_answers_to_any_name_until_some_are_listed():
    AllowedHosts(load_settings(), "0.0.0.0").check("any.example")
    AllowedHosts(load_settings(allowed_hosts="*"), "127.0.0.1").check("any.example")
    as_in_compose = AllowedHosts(load_settings(allowed_hosts="oodguard,"), "0.0.0.0")
    as_in_compose.check("oodguard:8000"), as_in_compose.check("127.0.0.1:8000")
    for hosts in (as_in_compose, AllowedHosts(load_settings(), "::1")):
        with pytest.raises(ForbiddenHostError):
            hosts.check("any.example")
