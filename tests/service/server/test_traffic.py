import math
import time

from PIL import Image

from oodguard.server.service import POLL_SECONDS
from tests.support.pictures import encode, flat
from tests.support.processes import wait_until
from tests.support.toy import write_toy_bundle


def alarms(server):
    signals = ("scores", "class_mix")
    return {signal for signal in signals if server.metric("oodguard_drift_alarm", signal=signal)}


def test_drift_shows_in_the_metrics_until_new_images_calibrate(start_server, tmp_path):
    server = start_server(bundle=write_toy_bundle(tmp_path / "toy", class_counts=[199, 0, 0]))
    server.predict_all([flat(1 + 37 * index % 199) for index in range(199)])
    wait_until(lambda: len(server.http.get("/traffic").json()["drift"]) == 2)
    assert alarms(server) == set()
    preview = server.http.get("/threshold/preview", params={"reject_rate": 0.2}).json()
    assert preview["threshold"] == math.nextafter(160, math.inf)
    assert preview["recent_ood_rate"] == 39 / 199

    blue = [encode(Image.new("RGB", (16, 16), (level, 220, 255))) for level in range(150, 201)]
    server.predict_all(blue)
    wait_until(lambda: alarms(server) == {"scores", "class_mix"})
    traffic = server.http.get("/traffic").json()
    assert (traffic["images"], traffic["above"], traffic["ood_rate"]) == (250, 51, 60 / 250)
    assert traffic["classes"][2] == {"label": "blue", "recent": 51 / 250, "calibration": 0}

    # Moving γ hides the rejections, and must not hide the drift.
    server.admin("recalibrate", json={"threshold": 250}).raise_for_status()
    assert server.http.get("/traffic").json()["ood_rate"] == 0
    assert server.metric("oodguard_recent_ood_rate") == 0
    server.predict(flat(240))
    time.sleep(3 * POLL_SECONDS)
    assert alarms(server) == {"scores", "class_mix"}

    files = [("images", image) for image in blue]
    server.admin(
        "recalibrate", files=files, data={"reject_rate": 0.05, "force": True}
    ).raise_for_status()
    wait_until(lambda: alarms(server) == set())
    assert server.http.get("/traffic").json()["classes"][2]["calibration"] == 1
