"""The review routes, as a script would call them."""

import io
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

from oodguard_training.data.sources import read_layout


def review_of(server):
    return server.as_admin("GET", "/review").json()


def kept(server):
    review = review_of(server)
    return [image for group in review["rejects"] for image in group], review["sample"]


def scores(images):
    return sorted(image["ood_score"] for image in images)


def label(server, images, name, **more):
    body = {"ids": [image["id"] for image in images], "label": name, **more}
    return server.as_admin("POST", "/review/labels", json=body)


def classes_in(archive):
    """Count the images of each class that `fit` finds once the zip is unpacked."""
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(archive).extractall(folder)
        entries, strays = read_layout(Path(folder))
    assert strays == []
    return Counter(entry.class_name for entry in entries)


def exported(server, **query):
    answer = server.as_admin("GET", "/review/export", params=query).raise_for_status()
    return classes_in(io.BytesIO(answer.content))
