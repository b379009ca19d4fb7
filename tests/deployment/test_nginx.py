import signal

import httpx

from tests.support.pictures import flat
from tests.support.processes import ROOT, background, free_port, get_json, repeating, wait_until

MAIN = """
daemon off; master_process off; pid nginx.pid; error_log error.log warn;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include oodguard.conf;
}
"""


def nginx_command(program, folder, front, ports):
    shipped = (ROOT / "docker" / "nginx.conf").read_text()
    for example, port in zip((8000, 8001, 8002), (front, *ports), strict=True):
        shipped = shipped.replace(f"127.0.0.1:{example}", f"127.0.0.1:{port}")
    (folder / "oodguard.conf").write_text(shipped)
    (folder / "nginx.conf").write_text(MAIN)
    return [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]


def test_no_upload_touches_the_disk_and_the_host_is_checked(program, server, tmp_path):
    front = free_port()
    nginx = nginx_command(program, tmp_path, front, [server.port, free_port()])
    url, admin = f"http://127.0.0.1:{front}", {"Authorization": f"Bearer {server.token}"}
    with background(*nginx), httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        wait_until(lambda: get_json(f"{url}/readyz"))
        for size in (100_000, 9_999_999, 12_000_000):
            image = flat(100).ljust(size, b"\0")
            for content in (image, [image]):  # with a length, and chunked
                assert client.post("/predict", content=content).json()["ood_score"] == 100
            refusal = client.post("/threshold/recalibrate", files={"images": image}, headers=admin)
            assert refusal.json()["code"] == "cannot_calibrate"
        assert client.get("/model", headers={"Host": "rebound.example"}).status_code == 403
    assert "temporary file" not in (tmp_path / "error.log").read_text()


def test_a_rolling_restart_fails_no_request(program, postgres, start_server, tmp_path):
    front, *ports = (free_port() for _ in range(3))
    state, url, image = postgres.new_database(), f"http://127.0.0.1:{front}", flat(100)
    replicas = [start_server(f"--port={port}", state=state) for port in ports]
    replicas[0].admin("recalibrate", json={"threshold": 99}).raise_for_status()
    wait_until(lambda: replicas[1].predict(image).json()["rejected"])

    nginx = nginx_command(program, tmp_path, front, ports)
    with background(*nginx), httpx.Client(trust_env=False, timeout=60) as client:
        wait_until(lambda: get_json(f"{url}/readyz"))
        with repeating(lambda: client.post(f"{url}/predict", content=image), threads=4) as answers:
            for replica, port in zip(replicas, ports, strict=True):
                wait_until(
                    lambda replica=replica: replica.metric("oodguard_predictions_total") > 20
                )
                replica.process.send_signal(signal.SIGTERM)
                assert replica.process.wait(60) == 0
                renewed = start_server(f"--port={port}", state=state)
            wait_until(lambda: renewed.metric("oodguard_predictions_total") > 20)
    assert {answer.status_code for answer in answers} == {200}
    assert {answer.json()["threshold"] for answer in answers} == {99}
