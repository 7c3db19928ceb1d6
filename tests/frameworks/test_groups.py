"""GRPO's groups, with mocks of the trainers. The real ones are in real/."""

from types import SimpleNamespace

import pytest

from qwen_vl_safe._frameworks import groups, trl

accelerate = pytest.importorskip("accelerate")


def trainer(rank=0, ranks=1):
    accelerator = SimpleNamespace(process_index=rank, num_processes=ranks)
    model = SimpleNamespace(training=True)
    return SimpleNamespace(accelerator=accelerator, model=model, num_generations=4)


def rows(ids):
    return [{"id": each, "prompt": "What is this?"} for each in ids]


def test_a_group_takes_its_first_prompt():
    assert groups.unmixed(trainer(), rows("aaaabcbd")) == rows("aaaabbbb")


def test_a_group_that_lies_across_ranks_does_too(monkeypatch):
    first = rows("aaaabb")

    def gather(own):
        return [*(first if isinstance(own[0], dict) else map(groups._digest, first)), *own]

    monkeypatch.setattr(accelerate.utils, "gather_object", gather)
    assert groups.local_groups(trainer(1, 2), rows("xxcccc")) == [rows("xx"), rows("cccc")]
    assert groups.unmixed(trainer(1, 2), rows("xxcccc")) == rows("bbcccc")


@pytest.mark.parametrize(
    ("row", "has_video"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "video", "video": "a"}]}]}, True),
        ({"prompt": "What is this?", "videos": ["a.MP4"]}, True),
        ({"prompt": "What is this?", "video": "a.mp4", "images": ["0.jpg"]}, False),
        ({"prompt": "What is this?", "video": "dQw4", "videos": None}, False),
    ],
)
def test_which_prompts_have_a_video(row, has_video):
    assert trl._has_video(row) == has_video
