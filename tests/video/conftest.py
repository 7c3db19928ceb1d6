import pytest

from qwen_vl_safe._video.pyav.counting import FrameCounter
from qwen_vl_safe._video.pyav.decode import RunDecoder
from tests.support.calls import count_calls


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each packet that a decoder is given."""
    return count_calls(monkeypatch, (RunDecoder, "send"), (FrameCounter, "_decode_packet"))
