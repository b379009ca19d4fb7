import json
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.faults.wire import begin, is_listening
from tests.support.pictures import encode, flat, scene
from tests.support.processes import wait_until


def test_the_token_is_checked_before_the_body_is_read(server):
    with begin(server, "/threshold/recalibrate", 50_000_000) as connection:
        assert connection.getresponse().status == 401


def test_a_declared_length_past_the_limit_is_refused_before_the_body_is_read(server):
    limit = server.http.get("/model").json()["limits"]["image_bytes"]
    with begin(server, "/predict", 2 * limit) as connection:
        response = connection.getresponse()
        assert (response.status, json.load(response)["code"]) == (413, "too_large")


def test_waiting_uploads_are_budgeted_in_bytes(start_server):
    server = start_server("--upload-budget-mb=1")
    assert server.predict([bytes(300_000)] * 4).status_code == 413  # chunked: no length given
    with begin(server, "/predict", 900_000, bytes(800_000)):
        wait_until(lambda: server.metric("oodguard_upload_bytes") == 800_000)
        refused = server.predict(bytes(300_000))
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert server.predict(flat(5)).status_code == 200
    wait_until(lambda: server.metric("oodguard_upload_bytes") == 0)


def test_a_full_queue_sheds_load_and_recovers(start_server):
    server = start_server(OODGUARD_MAX_QUEUE="2")
    slow = encode(scene(0, (2000, 2000)), compress_level=1)
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(server.predict, [slow] * 32))
    assert {response.status_code for response in responses} == {200, 503}
    assert all(r.headers["Retry-After"] for r in responses if r.status_code == 503)
    assert server.predict(slow).status_code == 200


def test_sigterm_finishes_the_requests_under_way(start_server):
    server, image = start_server(), flat(77)
    with begin(server, "/predict", len(image), image[:10]) as connection:
        wait_until(lambda: server.metric("oodguard_upload_bytes") == 10)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(server))
        connection.send(image[10:])
        assert json.load(connection.getresponse())["ood_score"] == 77
    assert server.process.wait(60) == 0
