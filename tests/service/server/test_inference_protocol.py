import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.pictures import encode, flat, scene

IMAGES = [encode(scene(0, tint=(40, 200, 40)), "JPEG"), flat(190), flat(191)]
OUTPUTS = ["label", "confidence", "ood_score", "rejected", "p_value", "uncertain"]
PIXEL = {"datatype": "UINT8", "shape": [1, 1, 1, 3]}
INFER = "/v2/models/toy/infer"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensor(images, binary=True, shape=(-1,)):
    elements = images if binary else [base64.b64encode(image) for image in images]
    array = np.array(elements, object).reshape(shape)
    return triton.InferInput("image", list(array.shape), "BYTES").set_data_from_numpy(array, binary)


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    ready = [("toy", ""), ("oodguard", "1"), ("toy", "2"), ("other", "")]
    assert [client.is_model_ready(*each) for each in ready] == [True, True, False, False]
    metadata = client.get_model_metadata("toy", "1")
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    assert [output["name"] for output in metadata["outputs"]] == OUTPUTS


@pytest.mark.parametrize(("binary", "shape"), [(True, (-1,)), (False, (-1,)), (True, (-1, 1))])
@pytest.mark.parametrize("binary_outputs", [None, [], ["label", "rejected"]])
def test_infer_gives_the_numbers_of_predict(server, client, binary, shape, binary_outputs):
    outputs = None
    if binary_outputs is not None:
        outputs = [triton.InferRequestedOutput(n, n in binary_outputs) for n in reversed(OUTPUTS)]
    result = client.infer("toy", [tensor(IMAGES, binary, shape)], outputs=outputs, request_id="r1")
    verdicts = [server.predict(image).json() for image in IMAGES]
    for name in OUTPUTS:
        values = [v.decode() if isinstance(v, bytes) else v for v in result.as_numpy(name).tolist()]
        assert values == [verdict[name] for verdict in verdicts]
    assert result.get_response()["id"] == "r1"


@pytest.mark.parametrize("encoding", ["binary", "flat", "nested"])
def test_pixels_get_the_verdicts_of_their_files(server, client, encoding):
    pixels = np.stack([scene(seed, (224, 160), (40, 200, 90 * seed)) for seed in range(3)])
    if encoding == "nested":
        given = {"name": "image", "data": pixels.tolist(), "datatype": "UINT8"}
        body = json.dumps({"inputs": [{**given, "shape": pixels.shape}]}, indent=1)
        scores = server.http.post(INFER, content=body).json()["outputs"][2]["data"]
    else:
        given = triton.InferInput("image", list(pixels.shape), "UINT8")
        given.set_data_from_numpy(pixels, encoding == "binary")
        scores = client.infer("toy", [given]).as_numpy("ood_score").tolist()
    assert scores == [server.predict(encode(each)).json()["ood_score"] for each in pixels]


def test_a_bad_image_is_named_by_its_place(client):
    with pytest.raises(InferenceServerException, match=r"415.*image\[1\]: .*not an image"):
        client.infer("toy", [tensor([flat(9), b"junk"])])


@pytest.mark.parametrize(
    ("changes", "binary", "status", "cause"),
    [
        ({"name": "pixels"}, b"", 422, "'image'"),
        ({"datatype": "FP32"}, b"", 422, "'BYTES'"),
        ({"shape": [2], "data": ["AAAA"]}, b"", 422, "that many images"),
        ({"shape": [0], "data": []}, b"", 422, "at least one"),
        ({"shape": [1], "data": [7]}, b"", 422, "pixels as UINT8"),
        ({**PIXEL, "shape": [1, 3, 1, 1], "data": [1, 2, 3]}, b"", 422, "[N, H, W, 3]"),
        ({**PIXEL, "data": [1, 2]}, b"", 422, "exactly 3 values"),
        ({**PIXEL, "parameters": {"binary_data_size": 2}}, b"ab", 422, "exactly 3 values"),
        *(({**PIXEL, "data": [1, 2, v]}, b"", 422, "0 to 255") for v in (256, -1, 0.5, True, [])),
        ({**PIXEL, "shape": [65, 1, 1, 3]}, b"", 413, "limit of 64"),
        ({"shape": [65]}, b"", 413, "limit of 64"),
        ({"parameters": {"binary_data_size": 9}}, b"abc", 400, "3 bytes follow"),
        ({"parameters": {"binary_data_size": 6}}, b"\xff\0\0\0ab", 400, "4-byte length"),
    ],
)
def test_a_malformed_tensor_is_refused(server, changes, binary, status, cause):
    given = {"name": "image", "datatype": "BYTES", "shape": [1], **changes}
    document = json.dumps({"inputs": [given]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(document))}
    answer = server.http.post(INFER, content=document + binary, headers=headers)
    assert (answer.status_code, cause in answer.json()["error"]) == (status, True)


def test_an_api_key_guards_every_prediction_route_and_nothing_else(start_server):
    server = start_server(OODGUARD_API_KEY="key")
    image = {"name": "image", "datatype": "BYTES", "shape": [1, 1]}
    infer = {"json": {"inputs": [{**image, "data": [[base64.b64encode(flat(9)).decode()]]}]}}
    routes = {
        "/predict": {"content": flat(9)},
        "/predict/batch": {"files": {"images": flat(9)}},
        INFER: infer,
        "/v2/models/toy/versions/1/infer": infer,
    }
    for route, sent in routes.items():
        for headers, status in [
            ({}, 401),
            ({"X-API-Key": b"k\xe9y"}, 401),
            ({"Authorization": "Basic key"}, 401),
            ({"X-API-Key": "key"}, 200),
            ({"Authorization": "Bearer key"}, 200),
            ({"Authorization": f"Bearer {server.token}"}, 200),
        ]:
            assert server.http.post(route, headers=headers, **sent).status_code == status
    assert server.http.get("/readyz").status_code == 200
    with_key = {"json": {"threshold": 1}, "headers": {"Authorization": "Bearer key"}}
    assert server.http.post("/threshold/recalibrate", **with_key).status_code == 401
