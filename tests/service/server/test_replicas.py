import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from oodguard.errors import StateError, UsageError
from oodguard.server.settings import load_settings
from oodguard.server.state import tables
from oodguard.server.state.database import Database
from tests.support.pictures import flat
from tests.support.postgres import PASSWORD
from tests.support.processes import free_port, oodguard, wait_until


def threshold_of(server):
    return server.predict(flat(9)).json().get("threshold")


def test_replicas_follow_each_other_and_order_their_changes(start_server, state):
    with ThreadPoolExecutor(8) as pool:
        # Started together, so that they race to make the tables.
        replicas = list(pool.map(lambda _: start_server(state=state), range(2)))

        def change(index, **more):
            return replicas[index % 2].admin("recalibrate", json={"threshold": index, **more})

        for index in range(4):
            change(index).raise_for_status()
            acknowledged = time.monotonic()
            wait_until(lambda index=index: {*map(threshold_of, replicas)} == {index})
            assert time.monotonic() - acknowledged < 2

        answers = [answer.json() for answer in pool.map(change, range(100, 140))]
        history = replicas[0].http.get("/threshold/history").json()["revisions"]
        assert [each["revision"] for each in history] == list(range(1, 46))
        for answer in answers:
            earlier, stored = history[answer["revision"] - 2 : answer["revision"]]
            assert answer["threshold"] == stored["threshold"]
            assert answer["previous_threshold"] == earlier["threshold"]

        racers = pool.map(lambda index: change(index, expected_revision=45), range(8))
        assert sorted(answer.status_code for answer in racers) == [200] + [409] * 7
    stale = replicas[1].admin("rollback", json={"revision": 1, "expected_revision": 45})
    assert (stale.status_code, "revision 46 is live" in stale.json()["error"]) == (409, True)


def test_an_outage_stops_changes_and_newcomers_but_not_predictions(start_server, postgres):
    state = postgres.new_database()
    veteran = start_server(state=state)
    veteran.admin("recalibrate", json={"threshold": 42}).raise_for_status()

    def assert_outage():
        refusal = veteran.admin("recalibrate", json={"threshold": 1})
        assert (refusal.status_code, refusal.json()["code"]) == (503, "state_unavailable")
        wait_until(lambda: veteran.metric("oodguard_state_up") == 0)
        assert (threshold_of(veteran), veteran.http.get("/readyz").status_code) == (42, 200)

    with postgres.frozen():
        assert_outage()
    wait_until(lambda: veteran.metric("oodguard_state_up") == 1)
    with postgres.stopped():
        assert_outage()
        newcomer = start_server(state=state)
        assert newcomer.http.get("/healthz").status_code == 200
        assert newcomer.http.get("/readyz").status_code == 503
        assert newcomer.predict(flat(9)).status_code == 503
        assert newcomer.metric("oodguard_state_up") == 0
    assert wait_until(lambda: threshold_of(newcomer)) == 42
    wait_until(lambda: veteran.metric("oodguard_state_up") == 1)
    assert veteran.admin("recalibrate", json={"threshold": 43}).json()["revision"] == 3
    assert PASSWORD not in veteran.log_path.read_text() + newcomer.log_path.read_text()


def test_a_role_that_may_not_create_tables_uses_those_that_exist(start_server, postgres):
    owner = postgres.new_database()
    limited = owner.replace("//guard:", "//limited:")
    with psycopg.connect(owner, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE limited LOGIN PASSWORD '{PASSWORD}'")
        connection.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        with pytest.raises(StateError, match="start once with the right"):
            Database(limited).rows(tables.swaps.select())
        Database(owner).rows(tables.swaps.select())
        rights = "SELECT, INSERT, UPDATE, DELETE"
        connection.execute(f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO limited")
    server = start_server(state=limited)
    assert server.admin("recalibrate", json={"threshold": 1}).json()["revision"] == 2


def test_a_failover_leaves_no_read_only_connection_behind(postgres):
    url = postgres.new_database()
    database = Database(url.replace("@", f"@127.0.0.1:{free_port()},"))  # The first host is down.
    row = tables.versions.insert().values(version=0)
    with database.transaction() as connection:  # This pooled connection's server is demoted.
        connection.exec_driver_sql("SET default_transaction_read_only = on")
    with pytest.raises(StateError, match="read-only"):
        database.insert(row)
    assert database.insert(row)

    with psycopg.connect(url, autocommit=True) as connection:
        setting = f"ALTER DATABASE {connection.info.dbname} SET default_transaction_read_only"
        connection.execute(f"{setting} = on")
        newcomer = Database(url)
        with pytest.raises(StateError, match="read-only"):
            newcomer.rows(tables.swaps.select())
        connection.execute(f"{setting} = off")
    assert newcomer.insert(row.values(version=-1))


def test_postgresql_needs_a_configured_token(toy_bundle, postgres):
    result = oodguard("serve", toy_bundle, "--port=0", "--state", postgres.new_database())
    assert (result.returncode, "OODGUARD_ADMIN_TOKEN" in result.stderr) == (2, True)
    assert PASSWORD not in result.stderr


@pytest.mark.parametrize(
    "state",
    [
        "postgresql://user:pass@hunter2@127.0.0.1/db",
        "postgresql://user:hunter2/db",
        "postgresql://user:hunter2,127.0.0.1/db",
        "postgresql:/user:hunter2@127.0.0.1/db",
        "mysql://user:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_a_mistyped_url_is_refused_without_quoting_it(state):
    with pytest.raises(UsageError, match="postgresql://USER") as refusal:
        Database(load_settings(state=state).state_place)
    assert "hunter2" not in str(refusal.value)
