"""Files written by earlier releases. Fix the code, never the fixtures."""

import math
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sql

from oodguard import Guard
from oodguard.errors import StateError
from oodguard.server.state import tables
from oodguard.server.state.database import Database
from tests.support.pictures import flat
from tests.support.processes import ROOT

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"


def test_a_format_1_bundle_gives_the_same_verdicts():
    verdict = Guard.load(FORMAT_1 / "models" / "first").predict(flat(191))
    assert (verdict.label, verdict.ood_score, verdict.p_value) == ("red", 191, 0.05)
    assert (verdict.threshold, verdict.rejected) == (math.nextafter(190, math.inf), True)


@pytest.fixture(params=["sqlite", "postgresql"])
def format_1_state(request, tmp_path):
    """The fixture as the default state folder, or its tables and rows in PostgreSQL."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "oodguard")
    if request.param == "sqlite":
        return folder
    url, stored = request.getfixturevalue("postgres").new_database(), sql.MetaData()
    source = sql.create_engine(f"sqlite:///{folder}/state.sqlite3", poolclass=sql.NullPool)
    target = sql.create_engine(url.replace(":", "+psycopg:", 1), poolclass=sql.NullPool)
    stored.reflect(source)
    with source.connect() as old, target.begin() as new:
        for table in stored.sorted_tables:
            for column in table.columns:
                column.type = column.type.as_generic()
            table.create(new)
            new.execute(table.insert(), old.execute(table.select()).mappings().all())
    return url


def test_replicas_that_start_together_migrate_a_format_1_state(format_1_state):
    def count_rows(_):
        database = Database(format_1_state)
        return {name: len(database.rows(t.select())) for name, t in tables.schema.tables.items()}

    with ThreadPoolExecutor(4) as pool:
        for counts in pool.map(count_rows, range(4)):
            assert (counts["oodguard_revisions"], counts["oodguard_version"]) == (6, 2)


def test_a_format_1_state_keeps_its_swap_history_and_images(start_server, format_1_state, tmp_path):
    server = start_server(
        *("--review", f"--models={FORMAT_1 / 'models'}"),
        bundle=FORMAT_1 / "models/first",
        state=format_1_state if isinstance(format_1_state, str) else None,
        XDG_STATE_HOME=str(tmp_path),
    )
    verdict = server.predict(flat(9)).json()
    assert (verdict["model"], verdict["revision"], verdict["threshold"]) == ("second", 2, 123.5)
    assert server.http.get("/traffic").json()["classes"][0]["calibration"] == 100 / 199

    kept = server.as_admin("GET", "/review").json()["sample"][:3]
    labels = [(image["labelled"], image["label"]) for image in kept]
    assert labels == [(True, "red"), (True, None), (False, None)]
    png = server.as_admin("GET", f"/review/images/{kept[1]['id']}").content
    assert server.predict(png).json()["ood_score"] == kept[1]["ood_score"] == 250

    server.as_admin("POST", "/model/swap", json={"bundle": None}).raise_for_status()
    history = server.http.get("/threshold/history").json()["revisions"]
    assert [(each["source"], each["n"], each["confidence"]) for each in history] == [
        ("bundle", 199, None),
        ("reject rate", 199, 0.9),
        ("images", 39, None),
        ("rollback to 2", 199, 0.9),
    ]
    restored = server.admin("rollback", json={"revision": 3}).json()
    assert (restored["revision"], restored["threshold"]) == (5, math.nextafter(36, math.inf))


def test_a_state_from_a_later_release_is_refused(tmp_path):
    path = shutil.copy(FORMAT_1 / "state.sqlite3", tmp_path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE oodguard_version SET version = 99")
    with pytest.raises(StateError, match="upgrade oodguard"), Database(tmp_path).transaction():
        pass
