"""Several workers act as one service. TEST_WORKERS=2 also runs the other server tests on them."""

import base64
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.faults.wire import begin, request
from tests.support.pictures import encode, flat, scene
from tests.support.processes import Server, repeating, wait_until
from tests.support.review import exported, kept, label
from tests.support.teachable import pixels, uploads, write_teachable_bundle
from tests.support.toy import GRAPH, write_toy_bundle
from tests.support.workers import through_each_worker

KEY = {"X-API-Key": "key"}
PHOTO = encode(scene(1, (300, 200)), "JPEG")
TEXT = base64.b64encode(PHOTO).decode()
TENSOR = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [TEXT]}]}
MIXED = [("images", each) for each in (PHOTO, b"junk", flat(0), flat(250), PHOTO[:200])]
REQUESTS = [
    *(("POST", "/predict", {"content": each}) for each in (flat(9), flat(250), PHOTO)),
    *(("POST", "/predict", {"content": each}) for each in (flat(0), flat(9)[:50], b"", b"junk")),
    ("POST", "/predict", {"content": flat(9), "headers": {}}),
    ("POST", "/predict", {"content": flat(9), "headers": {**KEY, "Host": "other.example"}}),
    ("POST", "/predict", {"content": flat(9), "headers": {**KEY, "X-Request-Id": "mine"}}),
    ("POST", "/predict?top_k=1", {"content": flat(9)}),
    ("POST", "/predict?top_k=0", {"content": flat(9)}),
    ("POST", "/guard/predict", {"files": {"image": PHOTO}}),
    ("POST", "/predict", {"json": {"image": TEXT}}),
    (
        "POST",
        "/predict",
        {"content": gzip.compress(flat(9)), "headers": {**KEY, "Content-Encoding": "gzip"}},
    ),
    ("POST", "/predict/", {"content": flat(9)}),
    ("POST", "/predict/batch", {"files": MIXED}),
    *(("POST", f"/v2/models/{name}/infer", {"json": TENSOR}) for name in ("toy", "oodguard", "no")),
    ("POST", "/threshold/recalibrate", {"json": {"threshold": 1}}),
    *(("GET", path, {}) for path in ("/predict", "/model", "/", "/readyz", "/v2", "/nowhere")),
    ("HEAD", "/static/index.html", {}),
]


def exchange(server, *requests):
    """Send in one piece, as the path for thumbnails needs, and read until the server closes."""
    *first, last = requests
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"".join(first) + last.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        return client.makefile("rb").read()


def comparable(answer):
    head, _, body = answer.partition(b"\r\n\r\n")
    varying = (b"date:", b"x-request-id:")
    lines = [
        line for line in head.split(b"\r\n") if b"mine" in line or not line.startswith(varying)
    ]
    return lines, body


def series_of(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *sorted(each.labels.items())): each.value for each in samples}


def test_workers_give_the_answers_and_metrics_of_one_process(start_server):
    one, several = (
        start_server(f"--workers={count}", "--root-path=/guard", OODGUARD_API_KEY="key")
        for count in (1, 2)
    )
    assert (one.ready["workers"], len(one.workers())) == (1, 0)
    assert (several.ready["workers"], len(several.workers())) == (2, 2)
    statuses = set()
    for method, path, options in REQUESTS:
        sent = request(method, path, **{"headers": KEY} | options)
        for _ in several.workers():  # Connections are dealt out in turn.
            lines, body = comparable(exchange(one, sent))
            assert comparable(exchange(several, sent)) == (lines, body), (method, path)
            statuses.add(int(lines[0].split()[1]))
    assert statuses == {200, 307, 400, 401, 403, 404, 405, 415, 422, 500}

    expected, found = series_of(one), series_of(several)
    assert found.keys() == expected.keys()
    counts = ("predictions_total", "requests_total", "errors_total", "p_value_bucket", "_size_sum")
    for key, value in expected.items():
        if key[0].endswith((*counts, "queue_capacity", "threshold", "ood_rate", "model_info")):
            assert found[key] == value, key
    assert found["oodguard_workers",] == 2
    assert (
        several.http.get("/traffic").json()["scores"] == one.http.get("/traffic").json()["scores"]
    )
    lines = [sum(line["message"] == "request" for line in each.logs()) for each in (one, several)]
    assert lines[0] == lines[1] > len(REQUESTS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    bundle = write_teachable_bundle(folder / "toy")
    write_wide_bundle(folder / "wide")
    options = ["--workers=2", "--review", f"--models={folder}", "--upload-budget-mb=1"]
    running = Server(bundle, folder / "state", folder / "server.log", *options)
    yield running
    running.kill()


def write_wide_bundle(path):
    graph = GRAPH.replace("16, 16", "512, 256")
    write_toy_bundle(path, classes=["x", "y", "z"], graph=graph)
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["input"] |= {"height": 512, "width": 256}
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def both(server):
    yield (found := through_each_worker(server))
    for each in found:
        each.http.close()


def swap(server, bundle):
    answer = server.as_admin("POST", "/model/swap", json={"bundle": bundle, "force": True})
    answer.raise_for_status()


def test_rejects_of_all_workers_are_reviewed_through_any(both):
    first, second = both
    for through, level in zip(both, (240, 250), strict=True):
        through.http.post("/predict", files={"image": (f"{level}.png", flat(level))})
    wait_until(lambda: {240, 250} <= {each["ood_score"] for each in kept(first)[0]})
    rejects = [each for each in kept(second)[0] if each["ood_score"] in (240, 250)]
    label(first, rejects, "glare").raise_for_status()
    assert exported(second) == {"glare": 2}


def test_a_change_through_one_worker_holds_at_once_on_the_other(both):
    first, second = both
    socks = pixels("sock", 5, 10)
    sock = encode(socks[0])
    assert not second.predict(sock).json()["rejected"]
    taught = first.as_admin("POST", "/teach", files=uploads(socks)).json()
    assert second.predict(sock).json()["taught_example"]
    for threshold, (changing, asked) in enumerate([both, both[::-1]] * 3, 150):
        change = changing.admin("recalibrate", json={"threshold": threshold}).json()
        verdict = asked.predict(sock).json()
        assert (verdict["threshold"], verdict["revision"]) == (threshold, change["revision"])
    second.as_admin("DELETE", f"/teach/{taught['lesson']['id']}").raise_for_status()
    assert first.predict(sock).json()["taught_example"] is None


def test_each_answer_is_its_own_images_across_swaps_to_another_size(server, both):
    def ask():
        sent = [request("POST", "/predict", content=flat(level)) for level in range(1, 6)]
        bodies = [
            each.partition(b"\r\n\r\n")[2] for each in exchange(server, *sent).split(b"HTTP/")
        ]
        files = [("images", flat(level, (99, 99))) for level in range(6, 11)]
        found = server.http.post("/predict/batch", files=files).json()["results"]
        assert len({each["model"] for each in found}) == 1
        found = [*map(json.loads, bodies[1:]), *found]
        assert [each["ood_score"] for each in found] == pytest.approx(range(1, 11), abs=0.01)
        return {(each["model"], each["label"]) for each in found}

    with repeating(ask, threads=4) as seen:
        for bundle in ("wide", None, "wide", None):
            swap(both[0], bundle)
            assert both[1].predict(flat(9)).json()["model"] == (bundle or "toy")
            asked = len(seen)
            wait_until(lambda asked=asked: len(seen) > asked + 4, seconds=30)
    assert set().union(*seen) == {("toy", "red"), ("wide", "x")}


def test_the_memory_of_a_burst_is_given_back(both):
    through = both[0]
    swap(through, "wide")
    for _ in range(2):
        files = [("images", flat(level)) for level in range(1, 65)]
        found = through.http.post("/predict/batch", files=files).json()["results"]
        assert [each["ood_score"] for each in found] == pytest.approx(range(1, 65), abs=0.1)
        descriptors = Path(f"/proc/{through.worker.pid}/fd").iterdir()
        shared = [each for each in descriptors if "memfd:" in str(each.resolve())]
        assert 0 < sum(each.stat().st_size for each in shared) < 1000
    swap(through, None)


def test_one_upload_budget_covers_all_workers(server, both):
    with begin(server, "/predict", 900_000, bytes(800_000)):
        wait_until(lambda: server.metric("oodguard_upload_bytes") == 800_000)
        for through in both:
            assert through.predict(flat(5)).status_code == 200
            assert through.predict(bytes(300_000)).status_code == 503
            assert through.admin("recalibrate", files={"a": bytes(300_000)}).status_code == 503
    wait_until(lambda: server.metric("oodguard_upload_bytes") == 0)


def test_concurrent_thumbnails_keep_their_own_answers_and_errors(server):
    def ask(level):
        image = flat(level) if level % 5 else flat(level)[:50]
        head, _, body = exchange(server, request("POST", "/predict", content=image)).partition(
            b"\r\n\r\n"
        )
        return json.loads(body).get("ood_score", int(head.split()[1]))

    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(ask, levels := range(1, 100)))
    assert found == pytest.approx([level if level % 5 else 400 for level in levels], abs=0.01)
