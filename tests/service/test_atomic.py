import subprocess
import sys

from oodguard.atomic import replacing, write_whole

KILLED = """
import os, sys
from pathlib import Path
from oodguard.atomic import replacing
with replacing(Path(sys.argv[1])) as draft:
    draft.mkdir()
    (draft / "half").write_bytes(b"written")
    os._exit(9)
"""


def test_a_killed_write_changes_nothing_and_the_next_one_clears_it_away(tmp_path):
    target = tmp_path / "shop[1]"
    target.mkdir()
    (target / "old").touch()
    assert subprocess.run([sys.executable, "-c", KILLED, target]).returncode == 9
    assert ([path.name for path in target.iterdir()], len(list(tmp_path.iterdir()))) == (["old"], 3)
    with replacing(target) as draft:
        draft.mkdir()
    assert list(tmp_path.rglob("*")) == [target]


def test_a_write_in_progress_is_not_taken_for_a_killed_one(tmp_path):
    with replacing(tmp_path / "file") as draft:
        draft.write_bytes(b"slow")
        write_whole(tmp_path / "file", b"quick")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"slow"]
