import pytest

from qwen_vl_safe._video.pyav.counting import FrameCounter
from qwen_vl_safe._video.pyav.decode import RunDecoder


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each packet that a decoder is given."""
    packets = []

    def count_calls(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: packets.append(name) or original(*given))

    count_calls(RunDecoder, "send")
    count_calls(FrameCounter, "_decode_packet")
    return packets
