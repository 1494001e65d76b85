import pytest

from omni_serve.entrypoints.python_pictures import make_image_request, make_video_request
from omni_serve.errors import InvalidRequestError
from omni_serve.tasks.image.request import ImageEditRequest


def test_a_mask_is_a_path_or_bytes_and_makes_the_request_of_the_route(tmp_path):
    (path := tmp_path / "mask.png").write_bytes(b"mask")
    expected = ImageEditRequest(prompt="A hat", image=[b"cat"], mask=b"mask")
    for mask in (path, str(path), b"mask"):
        assert make_image_request("A hat", [b"cat"], {}, mask) == expected
    assert make_image_request("A hat", [b"cat"], {}).mask is None


@pytest.mark.parametrize(
    ("images", "mask", "cause"),
    [([], b"mask", "in `images`"), ([b"cat"], "missing.png", "Cannot read missing.png"), ([b"cat"], b"", "empty")],
)
def test_a_mask_that_cannot_be_used_is_refused_by_name(images, mask, cause):
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        make_image_request("A hat", images, {}, mask)
    assert raised.value.param == "mask"


def test_the_routes_other_spelling_of_size_and_their_extras_are_taken():
    options = {"width": 96, "height": 64, "extra_params": {"raw": True}}
    for request in (make_image_request("A", [], options), make_video_request("A", None, options)):
        assert (request.dimensions, request.raw) == ((96, 64), True)
