import signal

import httpx

from tests.support.nginx import nginx_before
from tests.support.pictures import flat
from tests.support.processes import free_port, repeating, wait_until


def test_no_upload_touches_the_disk_and_the_host_is_checked(program, server, tmp_path):
    admin = {"Authorization": f"Bearer {server.token}"}
    with (
        nginx_before([server.port, free_port()], program("nginx"), tmp_path) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        for size in (100_000, 9_999_999, 12_000_000):
            image = flat(100).ljust(size, b"\0")
            for content in (image, [image]):  # with a length, and chunked
                assert client.post("/predict", content=content).json()["ood_score"] == 100
            refusal = client.post("/threshold/recalibrate", files={"images": image}, headers=admin)
            assert refusal.json()["code"] == "cannot_calibrate"
        assert client.get("/model", headers={"Host": "rebound.example"}).status_code == 403
    assert "temporary file" not in (tmp_path / "error.log").read_text()


def test_a_rolling_restart_fails_no_request(program, postgres, start_server, tmp_path):
    ports, state, image = [free_port(), free_port()], postgres.new_database(), flat(100)
    replicas = [start_server(f"--port={port}", state=state) for port in ports]
    replicas[0].admin("recalibrate", json={"threshold": 99}).raise_for_status()
    wait_until(lambda: replicas[1].predict(image).json()["rejected"])

    with (
        nginx_before(ports, program("nginx"), tmp_path) as url,
        httpx.Client(trust_env=False, timeout=60) as client,
        repeating(lambda: client.post(f"{url}/predict", content=image), threads=4) as answers,
    ):
        for replica, port in zip(replicas, ports, strict=True):
            wait_until(lambda replica=replica: replica.metric("oodguard_predictions_total") > 20)
            replica.process.send_signal(signal.SIGTERM)
            assert replica.process.wait(60) == 0
            renewed = start_server(f"--port={port}", state=state)
        wait_until(lambda: renewed.metric("oodguard_predictions_total") > 20)
    assert {answer.status_code for answer in answers} == {200}
    assert {answer.json()["threshold"] for answer in answers} == {99}
