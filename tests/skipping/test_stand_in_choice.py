"""Which record may stand in, and when none may."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Sampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

import qwen_vl_safe as safe
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._skipping import evidence
from tests.frameworks import media
from tests.support.calls import forbid

COUNT, BAD = 24, (1, 6, 11, 16, 21)


def number(index):
    if index in BAD:
        raise FileNotFoundError(2, "No such file", f"{index}.jpg")
    return index


class Numbers:
    def __init__(self, load=number):
        self.load = load

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(index)


@pytest.fixture
def chats(tmp_path, jpeg, monkeypatch):
    """Makes a ChatDataset, whose loaders give stand-ins whatever models this process holds."""
    pytest.importorskip("transformers")
    from tests.inputs.real_templates import shared_processor

    monkeypatch.setenv("QWEN_VL_SAFE_SKIP", "always")
    (tmp_path / "a.jpg").write_bytes(jpeg(size=(64, 64)))

    def make(kind=safe.ChatDataset, **keywords):
        records = [
            {
                "id": f"r{n}",
                "images": ["gone.jpg" if n in BAD else "a.jpg"],
                "messages": [
                    {"role": "user", "content": "<image>" + "?" * (n % 5)},
                    {"role": "assistant", "content": f"#{n}#"},
                ],
            }
            for n in range(COUNT)
        ]
        return kind(records, shared_processor("3"), root=tmp_path, **keywords)

    return make


def numbers_in(samples):
    from tests.inputs.real_templates import shared_processor

    if isinstance(samples, list):
        return [each for sample in samples for each in numbers_in(sample)]
    return [int(shared_processor("3").decode(samples["input_ids"][0]).split("#")[1])]


def drawn(dataset, collate=list, **settings):
    batches = DataLoader(dataset, 3, collate_fn=collate, **settings)
    return [each for batch in batches for each in batch]


class Own:
    """A split that the user wrote."""

    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.dataset[self.indices[index]]


class Shuffles(Sampler):
    """Each pass changes its state, and that of the global generator."""

    def __init__(self, indices):
        self.indices, self.passes = list(indices), 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.indices)
        yield from self.indices


TRAINING = list(range(8))
SPLITS = {
    "Subset": lambda whole: (Subset(whole, TRAINING), {}),
    "nested": lambda whole: (ConcatDataset([Subset(Subset(whole, range(9)), TRAINING)]), {}),
    "in a SafeDataset": lambda whole: (Subset(safe.SafeDataset(whole), TRAINING), {}),
    "a class of one's own": lambda whole: (Own(whole, TRAINING), {}),
    "a sampler of one's own": lambda whole: (whole, {"sampler": Shuffles(TRAINING)}),
    "an array": lambda whole: (whole, {"sampler": np.array(TRAINING)}),
    "a tensor": lambda whole: (whole, {"sampler": torch.tensor(TRAINING)}),
    "a Subset of indices": lambda whole: (whole, {"sampler": Subset(range(COUNT), TRAINING)}),
    "a generator": lambda whole: (whole, {"sampler": iter(TRAINING)}),
    "weights": lambda whole: (whole, {"sampler": WeightedRandomSampler([1] * 8, 8, False)}),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("way", ["ChatDataset", "SafeDataset", "--skip"])
def test_a_stand_in_is_one_that_the_loader_may_draw(request, tmp_path, way, split):
    collate, folder = list, tmp_path / "ledger"
    if way == "ChatDataset":
        whole, collate = request.getfixturevalue("chats")(ledger=folder), numbers_in
    elif way == "SafeDataset":
        whole = safe.SafeDataset(Numbers(), ledger=folder)
    else:
        whole, folder = Numbers(), request.getfixturevalue("ledger")
    if (way, split) == ("--skip", "in a SafeDataset"):
        whole = safe.SafeDataset(whole)
    dataset, settings = SPLITS[split](whole)
    seen = drawn(dataset, collate, **settings)
    assert len(seen) == len(TRAINING) and set(map(int, seen)) == set(TRAINING) - set(BAD)
    assert sorted(line["record"] for line in media.ledger_lines(folder, "skip")) == [1, 6]


def test_a_split_of_packs(chats, tmp_path):
    (tmp_path / "gone.jpg").write_bytes((tmp_path / "a.jpg").read_bytes())
    packs = chats(pack_to=150)
    splits = random_split(packs, [0.5, 0.5], torch.Generator().manual_seed(0))
    before = [set(drawn(split, numbers_in)) for split in splits]
    (tmp_path / "gone.jpg").unlink()
    for split, own in zip(splits, before, strict=True):
        assert set(drawn(split, numbers_in, num_workers=1)) == own - set(BAD)


def test_a_look_at_a_sampler_does_not_move_it(ledger):
    def two_passes(dataset):
        random.seed(1)
        sampler = Shuffles(TRAINING)
        return drawn(dataset, sampler=sampler) + drawn(dataset, sampler=sampler), sampler.passes

    (seen, passes), (wanted, _) = two_passes(Numbers()), two_passes(range(COUNT))
    pairs = set(zip(wanted, seen, strict=True))
    assert passes == 2 and len(pairs) == len(TRAINING)  # a record has one stand-in
    assert all(each == got for each, got in pairs if each not in BAD)


@pytest.mark.slow
def test_a_spawned_worker_keeps_to_the_samplers_records():
    sampler = Shuffles(TRAINING)
    sampler.unpicklable = lambda: None
    settings = {"sampler": sampler, "num_workers": 1, "multiprocessing_context": "spawn"}
    assert set(drawn(safe.SafeDataset(Numbers()), **settings)) == set(TRAINING) - set(BAD)


def test_a_repeated_record_has_one_stand_in(ledger):
    batch = next(iter(DataLoader(Numbers(), batch_sampler=[[1, 1, 1, 2, 2, 2], range(COUNT)])))
    assert batch.tolist() == [safe.SafeDataset(Numbers())[1]] * 3 + [2] * 3


@pytest.mark.parametrize("form", [torch.tensor, np.array])
def test_a_sampler_of_index_arrays(ledger, form):
    def load(indices):
        assert type(indices) is type(form([0]))
        return torch.tensor([number(int(each)) for each in indices])

    chunks = [form([0, 1, 2]), form([3]), form([6])]
    batches = list(DataLoader(Numbers(load), None, sampler=chunks))
    assert [tuple(batch.shape) for batch in batches] == [(3,), (1,), (1,)]
    assert set(torch.cat(batches).tolist()) == {0, 2, 3}


def test_a_rate_of_0_replaces_nothing(ledger, chats, monkeypatch):
    strict = safe.SafeDataset(Numbers(), max_failure_rate=0)
    for attempt in (
        lambda: strict[1],
        lambda: drawn(strict),  # though --skip is on
        lambda: list(safe.safe_map(number, range(3), max_failure_rate=0)),
        lambda: chats(max_failure_rate=0)[1],
    ):
        with pytest.raises(FileNotFoundError, match="max_failure_rate is 0"):
            attempt()
    monkeypatch.setenv("QWEN_VL_SAFE_MAX_FAILURE_RATE", "0")
    with pytest.raises(FileNotFoundError, match="max_failure_rate is 0"):
        drawn(Numbers())
    assert not media.ledger_lines(ledger, "skip") and media.ledger_lines(ledger, "refusal")


def test_a_prompt_has_a_stand_in_only_if_asked(chats, monkeypatch):
    monkeypatch.delenv("QWEN_VL_SAFE_SKIP")
    prompts = chats(add_generation_prompt=True)
    for attempt in (lambda: prompts[1], lambda: drawn(Subset(prompts, [0, 2, 3, 1]))):
        with pytest.raises(safe.MediaNotFoundError, match="SafeDataset"):
            attempt()
    (other,) = numbers_in(chats()[1])
    assert torch.equal(safe.SafeDataset(prompts)[1]["input_ids"], prompts[other]["input_ids"])
    assert len(drawn(safe.SafeDataset(prompts))) == COUNT


def test_a_stand_in_that_a_thread_found_is_refused_like_any_other():
    class Threaded(Own):
        def __getitems__(self, indices):
            with ThreadPoolExecutor(2) as threads:
                return list(threads.map(self.__getitem__, indices))

    dataset = Threaded(safe.SafeDataset(Numbers()), TRAINING)
    assert len(drawn(dataset)) == len(TRAINING)
    with evidence.stating("prediction"), pytest.raises(FileNotFoundError, match="predict"):
        drawn(dataset)


def test_other_loaders_are_left_alone(chats):
    chats()
    with pytest.raises(FileNotFoundError) as raised:
        drawn(Numbers())
    assert str(raised.value) == "[Errno 2] No such file: '1.jpg'"


class Subclass(safe.ChatDataset):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "weight": 1}


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_the_trainer_gets_lengths_through_any_wrapper(chats, tmp_path, monkeypatch, strategy):
    pytest.importorskip("accelerate")
    import transformers

    from tests.inputs.real_templates import shared_processor

    grouping = {"train_sampling_strategy": strategy}
    if not hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        grouping = {"group_by_length": True}
    elif strategy != "group_by_length" and not hasattr(
        transformers.trainer, "BatchRebalanceSampler"
    ):
        pytest.skip("this transformers lacks that strategy")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **grouping)
    model = torch.nn.Linear(1, 1)
    trainer = transformers.Trainer(model, arguments, processing_class=shared_processor("3"))
    dataset, subclass = chats(), chats(Subclass)
    lengths = dataset.lengths
    forbid(monkeypatch, Loader, "load")
    for wrapped, expected in [
        (dataset, lengths),
        (subclass, lengths),
        (safe.SafeDataset(dataset), lengths),
        (Subset(safe.SafeDataset(dataset), [4, 2]), [lengths[4], lengths[2]]),
        (safe.SafeDataset(ConcatDataset([dataset, Subset(dataset, [3])])), [*lengths, lengths[3]]),
        (pickle.loads(pickle.dumps(dataset)), lengths),
    ]:
        assert list(trainer._get_train_sampler(wrapped).lengths) == expected
    assert len(set(lengths)) > 3
