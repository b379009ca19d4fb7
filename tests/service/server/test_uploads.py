"""Requests as real clients, browsers and proxies send them."""

import base64
import binascii
import gzip
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest
import requests
import tritonclient.http as triton

from oodguard.errors import UsageError
from oodguard.server.settings import load_settings
from tests.support.nginx import nginx_before
from tests.support.pictures import encode, flat
from tests.support.processes import ROOT, Server

# Larger than a form's field and than an inflated piece. Its toy score is 77.
IMAGE = encode(np.full((400, 400, 3), 77, np.uint8), "BMP")
FILE = 'Content-Disposition: form-data; name="image"; filename="a.bmp"'
FIELD = 'Content-Disposition: form-data; name="image"'
FORM = {"Content-Type": 'multipart/form-data; charset=utf-8; boundary="=b="'}
PAGE = "http://shop.localhost"


def form(*parts):
    written = (f"--=b=\r\n{headers}\r\n\r\n".encode() + body + b"\r\n" for headers, body in parts)
    return b"".join(written) + b"--=b=--"


def score(response):
    assert response.status_code == 200, response.text
    return response.json()["ood_score"]


@pytest.fixture(scope="module")
def exposed(toy_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exposed")
    options = ["--root-path=kept/", f"--cors-origins={PAGE.upper()}:80/", "--upload-budget-mb=2"]
    yield (running := Server(toy_bundle, folder / "state", folder / "log", *options))
    running.kill()


@pytest.mark.parametrize(
    ("headers", "content"),
    [
        (FIELD, IMAGE),
        (FIELD, flat(77)),
        (FIELD, base64.b64encode(flat(77))),
        (FIELD, b"data:image/bmp;base64," + base64.b64encode(IMAGE)),
        ("content-disposition: form-data; name=image; filename*=utf-8''%C3%A9.bmp", IMAGE),
        ("Content-Type: image/bmp", IMAGE),
        (FILE + "".join(f"\r\nX-Note-{n}: {n}" for n in range(12)), IMAGE),
        (FILE + "\r\nContent-Transfer-Encoding: BASE64", base64.encodebytes(IMAGE)),
        (FILE + "\r\nContent-Transfer-Encoding: base64", IMAGE),
        (FILE + "\r\nContent-Transfer-Encoding: binary", IMAGE),
        (
            FILE + "\r\nContent-Transfer-Encoding: quoted-printable",
            binascii.b2a_qp(flat(77), istext=False),
        ),
        (FILE + "\r\nContent-Encoding: gzip", gzip.compress(IMAGE)),
    ],
    ids=range(12),
)
def test_a_part_is_an_image_whatever_its_headers(server, headers, content):
    blank_input = ('Content-Disposition: form-data; name="more"; filename=""', b"")
    note = ('Content-Disposition: form-data; name="note"', b"a" * 60)
    body = b"A preamble.\r\n" + form(note, (headers, content), blank_input)
    assert score(server.http.post("/predict", content=body, headers=FORM)) == 77


def test_a_bad_part_with_no_filename_keeps_its_place_in_a_batch(server):
    body = form((FIELD, b"\xff\xfe"), (FIELD, IMAGE))
    bad, good = server.http.post("/predict/batch", content=body, headers=FORM).json()["results"]
    assert (bad["code"], good["ood_score"]) == ("unsupported_image", 77)


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("gzip", gzip.compress),
        ("X-GZIP", lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("deflate, gzip", lambda data: gzip.compress(zlib.compress(data))),
        ("identity", bytes),
        ("UTF-8", bytes),
    ],
)
def test_a_compressed_body_is_inflated(server, coding, compress):
    for body, headers in ((IMAGE, {}), (form((FILE, IMAGE)), FORM)):
        packed, headers = compress(body), headers | {"Content-Encoding": coding}
        for content in (packed, iter([packed[:1], packed[1:40], packed[40:]])):
            assert score(server.http.post("/predict", content=content, headers=headers)) == 77


@pytest.mark.parametrize(
    ("headers", "body", "status", "cause"),
    [
        ({"Content-Encoding": "gzip"}, gzip.compress(bytes(3_000_000)), 413, "limit"),
        (
            FORM,
            form((FILE + "\r\nContent-Encoding: gzip", gzip.compress(bytes(3_000_000)))),
            413,
            "limit",
        ),
        ({"Content-Encoding": "gzip"}, gzip.compress(IMAGE)[:-4], 400, "cut short"),
        ({"Content-Encoding": "gzip"}, IMAGE, 400, "marked as gzip"),
        ({"Content-Encoding": "zstd"}, IMAGE, 415, "gzip or deflate"),
        ({"Content-Type": "multipart/form-data"}, form((FILE, IMAGE)), 400, "no boundary"),
        (FORM, form((FIELD, b"photo.jpg")), 400, "no file"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_is_refused_with_its_cause(exposed, headers, body, status, cause):
    response = exposed.http.post("/predict", content=body, headers=headers)
    assert (response.status_code, cause in response.text) == (status, True), response.text
    assert exposed.metric("oodguard_upload_bytes") == 0


def test_real_clients(server, program, tmp_path):
    (photo := tmp_path / "shirt.jpg").write_bytes(IMAGE)
    url = f"{server.url}/predict"
    with requests.Session() as session:
        session.trust_env = False
        assert score(session.post(url, files={"image": (None, IMAGE)})) == 77
    for field in (f"image=<{photo}", f"image=@{photo};encoder=base64"):
        answer = subprocess.check_output(
            [program("curl"), "-s", "--noproxy", "*", "-F", field, url]
        )
        assert b'"ood_score":77.0' in answer
    tensor = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([IMAGE], object))
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    for coding in ("gzip", "deflate"):
        result = client.infer("oodguard", [tensor], request_compression_algorithm=coding)
        assert result.as_numpy("ood_score").tolist() == [77]
    example = re.search(
        r"```python\n(import httpx.*?)```", (ROOT / "docs/api.md").read_text(), re.S
    )
    script = example[1].replace("http://127.0.0.1:8000", server.url)
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["red", "False", "False"]


def test_only_listed_origins_may_read_answers(server, exposed):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    for target, origin, allowed in (
        (exposed, PAGE, PAGE),
        (exposed, "http://other.localhost", None),
        (server, PAGE, None),
    ):
        answers = [target.http.options("/predict", headers={"Origin": origin} | asking)]
        for body in (IMAGE, b""):
            answers.append(target.http.post("/predict", content=body, headers={"Origin": origin}))
        assert [each.headers.get("access-control-allow-origin") for each in answers] == [
            allowed
        ] * 3
    with pytest.raises(UsageError, match="scheme and host"):
        load_settings(cors_origins="shop.example")


def test_the_docs_work_behind_nginx_with_a_prefix(exposed, program, open_console, tmp_path):
    locations = """
        location /stripped/ { proxy_pass http://oodguard/; }
        location /kept/ { proxy_pass http://oodguard; }
    """
    with nginx_before([exposed.port] * 2, program("nginx"), tmp_path, locations) as url:
        for base in (f"{url}/kept", f"{url}/stripped"):
            assert (
                score(exposed.http.post(f"{base}/predict/", content=IMAGE, follow_redirects=True))
                == 77
            )
        page = open_console(f"{base}/")
        page.goto(f"{base}/docs/")
        assert page.url == f"{base}/docs"
        page.get_by_text("/healthz", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(f"{base}/healthz") as answered:
            page.get_by_role("button", name="Execute").click()
        assert answered.value.json() == {"status": "ok"}
