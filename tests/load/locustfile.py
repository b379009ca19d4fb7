"""Mixed traffic for a clothing server: its own kind, foreign and bad images, and recalibrations.

`make load` runs it against a server of its own. It changes γ, so keep it off live servers.
With REAL_PHOTOS it sends real clothes and flowers; without, drawn shirts and coloured blotches.
"""

import os
import random
from collections import Counter
from pathlib import Path

from locust import FastHttpUser, constant_pacing, events, task
from PIL import Image, ImageDraw

from tests.support.pictures import encode, scene

SHIRT = [(70, 40), (130, 40), (185, 75), (165, 105), (140, 92), (140, 200), (60, 200), (60, 92)]
SHIRT += [(35, 105), (15, 75)]
REAL_PHOTOS = os.environ.get("REAL_PHOTOS")
MOST_ID_REJECTED, MOST_OOD_ACCEPTED = 0.2, 0.05

verdicts = Counter()
threshold_by_revision = {}


def drawn_shirt(seed):
    image = Image.new("RGB", (200, 240), "linen")
    ImageDraw.Draw(image).polygon(SHIRT, tuple(random.Random(seed).randbytes(3)))
    return image


def photos(folder, draw):
    if REAL_PHOTOS:
        return [path.read_bytes() for path in Path(REAL_PHOTOS, folder).rglob("*.jpg")]
    return [encode(draw(seed), "JPEG") for seed in range(50)]


IMAGES = {"id": photos("clothing/test", drawn_shirt), "ood": photos("flowers", scene)}
BAD_IMAGES = [b"", b"not an image", IMAGES["id"][0][:1000]]


def fault_in(verdict):
    if verdict["rejected"] != (verdict["ood_score"] >= verdict["threshold"]):
        return "rejected disagrees with the score"
    if (
        threshold_by_revision.setdefault(verdict["revision"], verdict["threshold"])
        != verdict["threshold"]
    ):
        return "one revision has two thresholds"
    return None


class Client(FastHttpUser):
    revision = 0

    def judge(self, kind):
        image = random.choice(IMAGES[kind])
        with self.client.post("/predict", image, name=kind, catch_response=True) as response:
            if response.status_code != 200:
                return  # locust counts it as a failure
            verdict = response.json()
            verdicts[kind, verdict["rejected"]] += 1
            if fault := fault_in(verdict):
                response.failure(fault)
            elif verdict["revision"] < self.revision:
                response.failure("the revision went back")
            self.revision = verdict["revision"]

    @task(16)
    def in_distribution(self):
        self.judge("id")

    @task(3)
    def out_of_distribution(self):
        self.judge("ood")

    @task(1)
    def bad_image(self):
        image = random.choice(BAD_IMAGES)
        with self.client.post("/predict", image, name="bad", catch_response=True) as response:
            if response.status_code in (400, 415) and response.json()["error"]:
                response.success()
            else:
                response.failure(f"a bad image got {response.status_code}")


class Operator(FastHttpUser):
    fixed_count = 1
    wait_time = constant_pacing(1)

    @task
    def recalibrate(self):
        headers = {"Authorization": f"Bearer {os.environ['OODGUARD_ADMIN_TOKEN']}"}
        body = {"reject_rate": random.choice([0.02, 0.05, 0.1])}
        changed = self.client.post("/threshold/recalibrate", json=body, headers=headers).json()
        with self.client.get("/threshold", catch_response=True) as response:
            if response.json()["revision"] != changed["revision"]:
                response.failure("an acknowledged change is not live")


@events.quitting.add_listener
def check_rates(environment, **_):
    def share(kind, rejected):
        return verdicts[kind, rejected] / max(1, verdicts[kind, True] + verdicts[kind, False])

    print(f"ID rejected {share('id', True):.1%}, OOD accepted {share('ood', False):.1%}")
    # Drawn shirts are not the model's distribution, so only real photos are held to a rate.
    too_strict = REAL_PHOTOS and share("id", True) > MOST_ID_REJECTED
    if not verdicts or too_strict or share("ood", False) > MOST_OOD_ACCEPTED:
        environment.process_exit_code = 1
