import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from oodguard import Guard
from tests.support.pictures import encode, flat, scene

PHOTO = encode(scene(0), "JPEG")
BASE64 = base64.b64encode(PHOTO).decode()


@pytest.mark.parametrize(
    "sent",
    [
        {"files": {"image": ("photo.jpg", PHOTO, "image/jpeg")}},
        {"files": {"anything": ("notes.txt", PHOTO, "text/plain")}, "data": {"note": "x"}},
        {"content": PHOTO},
        {"content": PHOTO, "headers": {"content-type": "application/json"}},
        {"content": PHOTO, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": [PHOTO[:100], PHOTO[100:]]},
        {"json": {"image": BASE64}},
        {"json": {"image": f"data:image/png;base64,{BASE64}"}},
        {"json": {"image": base64.encodebytes(PHOTO).decode()}},
        {"json": {"image": base64.urlsafe_b64encode(PHOTO).decode().rstrip("=")}},
        {"content": b"\xef\xbb\xbf\r\n" + json.dumps({"image": BASE64}).encode()},
    ],
)
def test_every_way_of_sending_gives_the_python_verdict(server, toy_bundle, sent):
    expected = Guard.load(toy_bundle).predict(PHOTO).model_dump()
    assert server.http.post("/predict", **sent).json() == expected


def test_rejection_holds_on_the_numbers_in_the_json(server):
    for level, rejected in [(190, False), (191, True)]:
        response = server.predict(flat(level))
        verdict = response.json()
        assert (response.status_code, len(verdict["predictions"])) == (200, 3)
        assert verdict["rejected"] == (verdict["ood_score"] >= verdict["threshold"]) == rejected


CUT_FORM = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + PHOTO


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"content": b""}, 400, "empty"),
        ({"content": PHOTO[:-200]}, 400, "cut short"),
        ({"content": b"plain words"}, 415, "not an image"),
        ({"content": b'{"image": '}, 400, "not valid JSON"),
        ({"content": b'{"a":' * 100_000}, 400, "not valid JSON"),
        ({"json": {"photo": BASE64}}, 422, '"image"'),
        ({"json": {"image": "é!"}}, 400, "base64"),
        ({"json": {"image": "http://127.0.0.1:1/a.jpg"}}, 422, "never fetches"),
        ({"files": [("a", PHOTO), ("b", PHOTO)]}, 400, "/predict/batch"),
        ({"files": {"image": (None, b"photo.jpg")}}, 400, "no file"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        (
            {"content": CUT_FORM, "headers": {"content-type": "multipart/form-data; boundary=x"}},
            400,
            "cut short",
        ),
        ({"content": encode(scene(0, (1, 66_000)))}, 413, "limit"),
        ({"content": PHOTO, "params": {"top_k": 0}}, 422, "top_k"),
        ({"content": flat(0)}, 500, "not finite"),
    ],
)
def test_each_failure_is_counted_json_that_names_the_cause(server, sent, status, cause):
    errors = server.metric("oodguard_errors_total")
    predictions = server.metric("oodguard_predictions_total")
    response = server.http.post("/predict", **sent)
    assert (response.status_code, set(response.json())) == (status, {"error", "code"})
    assert cause in response.json()["error"]
    assert server.metric("oodguard_errors_total") == errors + 1
    assert server.metric("oodguard_predictions_total") == predictions


def test_unknown_routes_and_methods_answer_in_json(server):
    assert server.http.get("/nowhere").json()["code"] == "not_found"
    assert server.http.get("/predict").json()["code"] == "method_not_allowed"


def test_a_batch_answers_in_order_with_errors_in_place(server):
    files = [("images", data) for data in (flat(9), b"junk", flat(0), flat(250))]
    first, junk, black, last = server.http.post("/predict/batch", files=files).json()["results"]
    assert (first["ood_score"], last["ood_score"], last["rejected"]) == (9, 250, True)
    assert (junk["code"], black["code"]) == ("unsupported_image", "non_finite_score")


def test_a_batch_past_the_stated_limit_is_refused(server):
    limit = server.http.get("/model").json()["limits"]["batch_files"]
    for count, status in [(limit, 200), (limit + 1, 413)]:
        response = server.http.post("/predict/batch", files=[("images", flat(9))] * count)
        assert response.status_code == status


def test_concurrent_requests_each_get_their_own_answer(server):
    def score(level):
        return server.predict(flat(level) if level % 5 else b"junk").json().get("ood_score")

    with ThreadPoolExecutor(16) as pool:
        scores = list(pool.map(score, range(1, 161)))
    assert scores == [level if level % 5 else None for level in range(1, 161)]


def test_metrics_follow_the_traffic(start_server):
    fresh = start_server()
    for level in (10, 20, 30, 250):
        fresh.predict(flat(level))
    assert fresh.metric("oodguard_predictions_total", verdict="accepted") == 3
    assert fresh.metric("oodguard_predictions_total", verdict="rejected") == 1
    assert fresh.metric("oodguard_recent_ood_rate") == 0.25
    assert fresh.metric("oodguard_target_reject_rate") == 0.05
    assert fresh.metric("oodguard_threshold") == pytest.approx(190)
    assert fresh.metric("oodguard_request_duration_seconds_count", route="/predict") == 4
    assert fresh.metric("oodguard_stage_duration_seconds_count", stage="decode") == 4
    assert fresh.metric("oodguard_p_value_bucket", le="0.05") == 1
    assert fresh.metric("oodguard_batch_size_sum") == 4
    assert fresh.metric("oodguard_queue_depth") == fresh.metric("oodguard_upload_bytes") == 0


def test_a_request_id_ties_the_answer_to_its_log_line(server):
    server.http.post("/predict", content=PHOTO, headers={"X-Request-ID": "order-17"})
    replaced = server.http.get('/%0A{"a"', headers={"X-Request-ID": 'a "b"'})
    lines = {line.get("request_id"): line for line in server.logs()}
    assert (lines["order-17"]["path"], lines["order-17"]["status"]) == ("/predict", 200)
    assert lines[replaced.headers["X-Request-ID"]]["path"] == '/\n{"a"'
    assert 'a "b"' not in lines
    assert server.token not in server.log_path.read_text()
