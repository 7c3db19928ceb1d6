"""The docs' commands, before the checks of vLLM's engine that its render server leaves out."""

import os
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import qwen_vl_safe as safe
from tests.frameworks.real.serving import VARIABLES, example, write_model, write_plain
from tests.support import omni, sounds

os.environ.update(VARIABLES)
README = (Path(__file__).parents[3] / "README.md").read_text()
COMMAND = example("sh", README.partition("## Serve what you trained on")[2])
FORMER_FLAGS = """
    --media-io-kwargs '{"video": {"video_backend": "safe_as_trained", "image_patch_size": 16}}'
    --mm-processor-kwargs '{"videos_kwargs": {"do_resize": false}}'
"""


class Engine:
    """What a ``vllm serve`` command runs before its scheduler."""

    def __init__(self, model, command=COMMAND):
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser
        from vllm.v1.engine.input_processor import InputProcessor

        flags = shlex.split(command.partition('"$MODEL"')[2])
        flags += ["--model", str(model), "--dtype", "float32"]
        flags += ["--allowed-local-media-path", str(model.parent)]
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        self.config = EngineArgs.from_cli_args(parser.parse_args(flags)).create_engine_config()
        self.inputs = InputProcessor(self.config)

    def admit(self, prompt):
        from vllm import SamplingParams

        return self.inputs.process_inputs("0", prompt, SamplingParams(max_tokens=1), ("generate",))

    def chat(self, *clips, **processing):
        from vllm.renderers import ChatParams

        parts = [{"type": "video_url", "video_url": {"url": clip.as_uri()}} for clip in clips]
        parameters = ChatParams(
            chat_template_kwargs={"add_generation_prompt": True},
            media_io_kwargs=self.config.model_config.multimodal_config.media_io_kwargs,
            mm_processor_kwargs=processing,
        )
        _, (prompt,) = self.inputs.renderer.render_chat(
            [[{"role": "user", "content": parts}]],
            parameters,
            prompt_extras={"mm_processor_kwargs": processing},
        )
        return self.admit(prompt)

    def generate(self, requests):
        return [self.admit(prompt) for prompt in self.inputs.renderer.render_cmpl(requests)]

    def schedules(self):
        """The most tokens of one item that the scheduler would hand to the encoder."""
        from vllm.multimodal import MULTIMODAL_REGISTRY
        from vllm.multimodal.encoder_budget import MultiModalBudget

        return MultiModalBudget(self.config, MULTIMODAL_REGISTRY).get_encoder_budget()


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    processor = write_model(folder / "model", "Qwen3VL")
    write_plain(clip := folder / "minute.mp4", 1500, 720, 1280)
    ids = trained(processor, clip, compact=True)["input_ids"][0].tolist()
    return SimpleNamespace(model=folder / "model", processor=processor, clip=clip, ids=ids)


def asking_about(*clips):
    return [{"role": "user", "content": [{"type": "video", "video": str(c)} for c in clips]}]


def trained(processor, *clips, **keywords):
    messages = asking_about(*clips)
    return safe.prepare_inputs(processor, messages, add_generation_prompt=True, **keywords)


@pytest.mark.parametrize("command", [COMMAND, f'"$MODEL" {FORMER_FLAGS}'], ids=["now", "former"])
def test_the_readmes_command_admits_a_minute_of_720p(qwen3, command):
    engine = Engine(qwen3.model, command)
    assert engine.chat(qwen3.clip).prompt_token_ids == qwen3.ids
    assert qwen3.ids.count(qwen3.processor.video_token_id) == 43_200
    assert engine.schedules() == 58_254


def test_the_docs_have_the_readmes_command():
    assert example("sh") == COMMAND


def test_the_offline_recipe_takes_a_minute_of_720p(qwen3):
    given = {"messages": asking_about(qwen3.clip), "processor": qwen3.processor}
    given["llm"] = Engine(qwen3.model)
    exec(example("python"), given)
    assert given["outputs"][0].prompt_token_ids == qwen3.ids


def test_the_users_own_limits_hold(qwen3, monkeypatch):
    assert Engine(qwen3.model, f"{COMMAND} --encoder-cache-size 20000").schedules() == 20_000
    assert Engine(qwen3.model, f"{COMMAND} --max-model-len 30000").schedules() == 30_000
    monkeypatch.setenv("VLLM_MAX_MEDIA_PREPROCESSING_BYTES", "1500000000")
    assert Engine(qwen3.model).schedules() >= 115_200


def test_a_server_that_names_no_loader_is_left_alone(qwen3):
    engine = Engine(qwen3.model, '"$MODEL"')
    media = engine.config.model_config.multimodal_config
    assert engine.schedules() == 16_384 and not media.media_io_kwargs
    assert "videos_kwargs" not in (media.mm_processor_kwargs or {})


@pytest.mark.parametrize("key", ['"image_patch_size": 14', '"num_frames": 32'])
def test_a_wrong_key_stops_the_server_from_starting(qwen3, key):
    with pytest.raises(ValueError, match=key.split('"')[1]):
        Engine(qwen3.model, COMMAND.replace('"video_backend"', f'{key}, "video_backend"'))


def test_limits_that_a_trainer_saved_in_the_checkpoint_play_no_part(tmp_path):
    processor = write_model(model := tmp_path / "model", "Qwen2_5_VL")
    for part in (processor.image_processor, processor.video_processor):
        part.size["longest_edge"] = 64 * 28 * 28
    processor.video_processor.max_frames = 8
    processor.save_pretrained(model)
    write_plain(clip := tmp_path / "clip.mp4", 500, 720, 1280)
    expected = trained(processor, clip, compact=True)["input_ids"][0].tolist()
    assert Engine(model).chat(clip).prompt_token_ids == expected


@pytest.fixture(scope="module", params=omni.FAMILIES)
def omni_model(request, tmp_path_factory):
    family, model = request.param, tmp_path_factory.mktemp("served") / "model"
    processor = omni.make_processor(family)
    processor.save_pretrained(model)
    settings = omni.thinker_settings(processor, family)
    settings["text_config"] |= {"hidden_size": 64, "head_dim": 32}
    settings["text_config"]["rope_scaling"]["mrope_section"] = [6, 5, 5]
    if family == "Qwen3OmniMoe":
        settings["position_id_per_seconds"] = 13  # as released, and as its processor assumes
    config = getattr(transformers, f"{family}Config")(thinker_config=settings)
    config.architectures = [f"{family}ForConditionalGeneration"]
    config.save_pretrained(model)
    return model, processor


def seconds_per_step(request):
    videos = (each for each in request.mm_features if each.modality == "video")
    return [float(each.data["second_per_grid_ts"].data) for each in videos]


@pytest.mark.parametrize("loader", ["safe_as_trained", "safe_qwen2_vl"])
def test_omni_models_get_each_videos_rate(omni_model, loader):
    model, processor = omni_model
    clips = [model.parent / "short.mp4", model.parent / "long.mp4"]
    for clip, frames in zip(clips, (20, 125), strict=True):
        write_plain(clip, frames, 240, 320)
    request = Engine(model, COMMAND.replace("safe_as_trained", loader)).chat(*clips)
    assert seconds_per_step(request) == pytest.approx([0.4, 1.0])
    if loader == "safe_as_trained":
        expected = trained(processor, *clips)
        assert request.prompt_token_ids == expected["input_ids"][0].tolist()
        assert expected["video_second_per_grid"].tolist() == pytest.approx([0.4, 1.0])


def test_omni_models_weave_in_the_sound_at_that_rate(omni_model):
    pytest.importorskip("soxr")
    model, processor = omni_model
    sounds.write(clip := model.parent / "aac.mp4", "aac", 16_000, "mono", picture_from=0)
    command = COMMAND.replace('"video_backend"', '"fps": 4, "video_backend"')
    request = Engine(model, command).chat(clip, use_audio_in_video=True)
    expected = trained(processor, clip, fps=4, use_audio_in_video=True)
    assert request.prompt_token_ids == expected["input_ids"][0].tolist()
    with pytest.raises(ValueError, match="sound of the whole video"):
        Engine(model, command.replace('"fps": 4', '"video_start": 1')).chat(
            clip, use_audio_in_video=True
        )
