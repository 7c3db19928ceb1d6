"""Real shapes of loop. As a program, it runs each in a fork of its own and prints what came of it.

The rule looks at the whole process, so no loop may meet another's models.
"""

import functools
import gc
import itertools
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import qwen_vl_safe as safe
from examples import tiny_qwen

COUNT, BATCH = 8, 2
SHAPES = {}  # by name: the function, and whether it should reach its end


def shape(finishes):
    def register(function):
        SHAPES[function.__name__] = (function, finishes)
        return function

    return register


finishes, is_refused = shape(True), shape(False)


class Data:
    """One way to load eight records, of which one may be missing."""

    def __init__(self, way, workers, bad, folder):
        self.way, self.workers, self.bad, self.folder = way, workers, bad, folder
        self.kept = []  # the record that each result was really computed from

    def dataset(self, is_good=False, **keywords):
        names = ["gone.png" if n == self.bad and not is_good else "a.png" for n in range(COUNT)]
        records = [{"n": n, "images": [str(self.folder / name)]} for n, name in enumerate(names)]
        if self.way == "--skip":
            return Images(records)
        for record in records:
            turns = [("user", "<image>"), ("assistant", str(record["n"]))]
            record["messages"] = [{"role": role, "content": text} for role, text in turns]
        return safe.ChatDataset(records, PROCESSOR, **keywords)

    def loader(self, dataset=None, is_good=False, **settings):
        if settings.pop("persistent", False):
            settings["persistent_workers"] = self.workers > 0
        dataset = self.dataset(is_good) if dataset is None else dataset
        return DataLoader(dataset, BATCH, collate_fn=collate, num_workers=self.workers, **settings)

    def keep(self, model, batch):
        self.kept += model(**batch)["logits"].flatten().round().int().tolist()


class Images:
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        safe.fetch_image({"image": self.records[index]["images"][0]})
        return {"n": self.records[index]["n"]}


def number_of(sample):
    if "n" in sample:
        return sample["n"]
    text = PROCESSOR.decode(sample["input_ids"][0])
    return int(text.partition("assistant\n")[2][0])


def collate(samples):
    numbers = torch.tensor([[float(number_of(sample))] for sample in samples])
    return {"x": numbers, "labels": numbers}


class Model(nn.Module):
    """Its answer is the number of the record that it was given."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, x, labels=None):
        guess = self.layer(x)
        return {"loss": guess.square().mean(), "logits": x + 0 * guess}


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def train(model, optimizer, batches):
    for batch in batches:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(data):
    model = Model()
    optimizer = optimizer_of(model)
    train(model, optimizer, data.loader(is_good=True))
    return model, optimizer


@finishes
def training(data):
    model, loader = Model(), data.loader()
    optimizer = optimizer_of(model)
    for _ in range(2):
        train(model, optimizer, loader)


@finishes
def training_in_eval_mode(data):
    model, loader = Model().eval(), data.loader()
    optimizer = optimizer_of(model)
    for _ in range(2):
        train(model, optimizer, loader)


@finishes
def iter_before_the_optimizer(data):
    model, batches = Model(), iter(data.loader())
    train(model, optimizer_of(model), batches)


@finishes
def a_peek_at_a_persistent_loader(data):
    model, loader = Model(), data.loader(persistent=True)
    next(iter(loader))
    train(model, optimizer_of(model), loader)


@finishes
def a_frozen_teacher(data):
    model, teacher, batches = Model(), Model().eval(), iter(data.loader())
    optimizer = optimizer_of(model)
    for _ in range(COUNT // BATCH):
        with torch.no_grad():
            batch = next(batches)
            teacher(**batch)
        train(model, optimizer, [batch])


@finishes
def rollouts_and_then_a_step(data):
    model, loader = Model(), data.loader()
    optimizer = optimizer_of(model)
    for _ in range(2):
        for batch in loader:
            with torch.no_grad():
                model(**batch)
            train(model, optimizer, [batch])


@finishes
def descent_without_an_optimizer(data):
    model = Model()
    for batch in data.loader():
        model(**batch)["loss"].backward()


@finishes
def steps_without_a_backward_pass(data):
    model = Model()
    optimizer = optimizer_of(model)
    for batch in data.loader():
        model.layer.bias.grad = model(**batch)["loss"].detach().reshape(1)
        optimizer.step()


@finishes
def training_under_accelerate(data):
    model = Model()
    parts = accelerate.Accelerator(cpu=True).prepare(model, optimizer_of(model), data.loader())
    train(*parts)


@finishes
def a_prefetcher(data):
    model, batches = Model(), iter(data.loader())
    optimizer, ahead = optimizer_of(model), next(batches)
    while ahead is not None:
        batch, ahead = ahead, next(batches, None)
        train(model, optimizer, [batch])


@finishes
def a_prefetcher_on_a_thread(data):
    model = Model()
    optimizer = optimizer_of(model)
    with ThreadPoolExecutor(1) as thread:
        batches = iter(data.loader())
        ahead = [thread.submit(next, batches) for _ in range(3)]
        ahead[-1].exception()
        train(model, optimizer, (each.result() for each in ahead))


@finishes
def all_the_batches_of_a_step_at_once(data):
    model, batches = Model(), iter(data.loader())
    optimizer = optimizer_of(model)
    for _ in range(2):
        for batch in list(itertools.islice(batches, 2)):
            model(**batch)["loss"].backward()
        optimizer.step()


@finishes
def a_resume_that_passes_over_batches(data):
    model = Model()
    optimizer = optimizer_of(model)
    train(model, optimizer, itertools.islice(data.loader(), 3, None))


@finishes
def accumulation_in_eval_mode(data):
    model, loader = Model().eval(), data.loader()
    optimizer = optimizer_of(model)
    for _ in range(2):
        for batch in loader:
            model(**batch)["loss"].backward()
        optimizer.step()


@finishes
def a_peek_and_then_a_baseline_on_good_data(data):
    model, loader = Model(), data.loader()
    optimizer = optimizer_of(model)
    next(iter(loader))
    with torch.no_grad():
        for batch in data.loader(is_good=True):
            model.eval()(**batch)
    train(model.train(), optimizer, loader)


@finishes
def a_model_that_is_made_at_the_first_batch(data):
    make = functools.cache(lambda: (model := Model(), optimizer_of(model)))
    for batch in data.loader():
        train(*make(), [batch])


@finishes
def a_dry_run_and_then_training(data):
    list(data.loader())
    model = Model()
    train(model, optimizer_of(model), data.loader())


@finishes
def a_dry_run(data):
    assert len(list(data.loader())) == COUNT // BATCH


@finishes
def validation_on_a_safe_dataset(data):
    model, _optimizer = trained(data)
    with torch.no_grad():
        for batch in data.loader(safe.SafeDataset(data.dataset())):
            model.eval()(**batch)


@finishes
def validation_with_skip_always(data):
    os.environ["QWEN_VL_SAFE_SKIP"] = "always"
    model = Model().eval()
    with torch.no_grad():
        for batch in data.loader():
            model(**batch)


@is_refused
def generation_after_training(data):
    model, _optimizer = trained(data)
    model.eval()
    for batch in data.loader():
        data.kept += batch["x"].flatten().int().tolist()
        torch.no_grad()(model)(**batch)


@is_refused
def no_grad_inside_the_loop(data):
    model, _optimizer = trained(data)
    for batch in data.loader():
        with torch.no_grad():
            data.keep(model, batch)


@is_refused
def validation_inside_training(data):
    model = Model()
    optimizer = optimizer_of(model)
    for batch in data.loader(is_good=True):
        train(model, optimizer, [batch])
        with torch.no_grad():
            for held_out in data.loader():
                data.keep(model, held_out)


@is_refused
def a_baseline_before_training(data):
    model = Model().eval()
    _optimizer = optimizer_of(model)
    for batch in data.loader():
        with torch.no_grad():
            data.keep(model, batch)


@is_refused
def embeddings(data):
    model = Model().eval()
    for batch in data.loader():
        data.keep(model, batch)


@is_refused
def embeddings_without_eval(data):
    model = Model()
    for batch in data.loader():
        with torch.inference_mode():
            data.keep(model, batch)


@is_refused
def embeddings_from_a_frozen_encoder(data):
    _model, _optimizer = trained(data)
    encoder = Model().requires_grad_(False)
    for batch in data.loader():
        encoder(**batch)
        assert 2 not in batch["x"] or 3 not in batch["x"], "the loop has had its second batch"


@is_refused
def an_iterator_made_before_training(data):
    batches = iter(data.loader())
    model, _optimizer = trained(data)
    with torch.no_grad():
        for batch in batches:
            data.keep(model, batch)


@is_refused
def a_persistent_loader_that_has_trained(data):
    model, loader = Model(), data.loader(persistent=True)
    optimizer = optimizer_of(model)
    train(model, optimizer, loader)
    model.eval()
    for batch in loader:
        with torch.no_grad():
            data.keep(model, batch)


@is_refused
def inference_under_accelerate(data):
    model, loader = accelerate.Accelerator(cpu=True).prepare(Model(), data.loader())
    for batch in loader:
        with torch.no_grad():
            data.keep(model, batch)


@is_refused
def a_harness_with_a_served_model(data):
    sys.modules["lmms_eval"] = os
    for batch in data.loader():
        data.kept += batch["x"].flatten().int().tolist()


@is_refused
def a_baseline_without_eval(data):
    model = Model()
    _optimizer = optimizer_of(model)
    with torch.no_grad():
        for batch in data.loader():
            data.keep(model, batch)


@is_refused
def a_gradient_for_each_record(data):
    model = Model().eval()
    for batch in data.loader():
        model(**batch)["loss"].backward()
        data.keep(model, batch)


@is_refused
def saliency_after_training(data):
    model, _optimizer = trained(data)
    model.eval()
    for batch in data.loader():
        torch.autograd.grad(model(batch["x"].requires_grad_())["loss"], batch["x"])
        data.keep(model, batch)


@is_refused
def validation_of_a_moving_average(data):
    model, _optimizer = trained(data)
    average = torch.optim.swa_utils.AveragedModel(model).eval()
    with torch.no_grad():
        for _name, batch in zip("ab", data.loader(), strict=False):
            data.keep(average, batch)


@is_refused
def features_for_a_head_that_has_no_optimizer_yet(data):
    _head, encoder = Model(), Model().eval().requires_grad_(False)
    for batch in data.loader():
        data.keep(encoder, batch)


@is_refused
def inference_behind_a_prefetcher(data):
    model, batches = Model(), iter(data.loader())
    _optimizer, ahead = optimizer_of(model), [next(batches), next(batches)]
    with torch.no_grad():
        for batch in ahead:
            data.keep(model.eval(), batch)


@is_refused
def two_loaders_side_by_side(data):
    model, _optimizer = trained(data)
    for batch, _ in zip(data.loader(), data.loader(is_good=True), strict=True):
        with torch.no_grad():
            data.keep(model, batch)


@is_refused
def a_single_batch_under_accelerate(data):
    _model, _optimizer = trained(data)
    encoder = Model().requires_grad_(False)
    loader = DataLoader(data.dataset(), COUNT, collate_fn=collate, num_workers=data.workers)
    for batch in accelerate.Accelerator(cpu=True).prepare(loader):
        data.keep(encoder, batch)


@is_refused
def a_model_behind_an_api(data):
    sys.modules["openai"] = os
    for batch in data.loader():
        data.kept += batch["x"].flatten().int().tolist()


@is_refused
def a_model_that_is_loaded_at_its_first_use(data):
    load = functools.cache(lambda: Model().eval())
    for batch in data.loader():
        with torch.no_grad():
            data.keep(load(), batch)


def trainer_of(data, arguments=(), **keywords):
    settings = transformers.Seq2SeqTrainingArguments(
        str(data.folder / "out"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        dataloader_num_workers=data.workers,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **dict(arguments),
    )
    return transformers.Trainer(Model(), settings, collate, **keywords)


@finishes
def trainer_train(data):
    arguments = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "eval_on_start": True}
    trainer = trainer_of(data, arguments, train_dataset=data.dataset(), eval_dataset=data.dataset())
    assert trainer.train().global_step == 2


@finishes
def a_trainer_that_takes_batches_in_its_own_way(data):
    def get_batch_samples(self, batches, count, *_):
        return list(itertools.islice(batches, count)), None

    transformers.Trainer.get_batch_samples = get_batch_samples
    arguments = {"gradient_accumulation_steps": 4}
    data.bad += 4
    assert trainer_of(data, arguments, train_dataset=data.dataset()).train().global_step == 1


@finishes
def trainer_evaluate_for_a_loss(data):
    assert trainer_of(data).evaluate(data.dataset())["eval_loss"] > 0


@is_refused
def trainer_evaluate_with_metrics(data):
    def metrics(predictions):
        data.kept += predictions.predictions.flatten().round().tolist()
        return {}

    trainer_of(data, compute_metrics=metrics).evaluate(data.dataset())


@is_refused
def trainer_evaluate_by_generation(data):
    trainer_of(data, {"predict_with_generate": True}).evaluate(data.dataset())


@is_refused
def trainer_predict(data):
    trainer = trainer_of(data, train_dataset=data.dataset())
    trainer.train()
    data.kept += trainer.predict(data.dataset()).predictions.flatten().tolist()


@is_refused
def trainer_predict_whatever_was_asked(data):
    os.environ["QWEN_VL_SAFE_SKIP"] = "always"
    dataset = safe.SafeDataset(data.dataset())
    data.kept += trainer_of(data).predict(dataset).predictions.flatten().tolist()


@is_refused
def generation_in_a_trainers_callback(data):
    class Generates(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            with torch.no_grad():
                for batch in data.loader():
                    data.keep(model, batch)

    trainer_of(data, train_dataset=data.dataset(is_good=True), callbacks=[Generates()]).train()


class Lit(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.model, self.data = Model(), data

    def configure_optimizers(self):
        return optimizer_of(self)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def test_step(self, batch):
        self.data.keep(self.model, batch)

    predict_step = validation_step = test_step


def fitted(data, loader):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, enable_checkpointing=False, **quiet
    )
    trainer.fit(module := Lit(data), loader)
    return trainer, module


@finishes
def lightning_fit(data):
    assert fitted(data, data.loader())[0].global_step == 2 * COUNT // BATCH


@finishes
def lightning_fit_on_a_stream(data):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(dataset.__getitem__, range(COUNT))

    dataset = data.dataset()
    assert fitted(data, data.loader(Stream()))[0].global_step == 2 * COUNT // BATCH


@is_refused
def lightning_validate(data):
    trainer, module = fitted(data, data.loader(is_good=True))
    trainer.validate(module, data.loader(), verbose=False)


@is_refused
def lightning_test(data):
    trainer, module = fitted(data, data.loader(is_good=True))
    trainer.test(module, data.loader(), verbose=False)


@is_refused
def lightning_predict_on_the_loader_that_trained(data):
    trainer, module = fitted(data, loader := data.loader(persistent=True))
    trainer.predict(module, loader)


def outcome_of(name, way, workers, bad, folder):
    if way == "--skip":
        safe.install(skip=True)
    data = Data(way, workers, bad, folder)
    try:
        SHAPES[name][0](data)
    except Exception as error:
        failure = {
            "type": type(error).__name__,
            "text": str(error),
            "trace": traceback.format_exc(),
        }
        return {"kept": data.kept, "error": failure}
    return {"kept": data.kept, "error": None}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    PROCESSOR = tiny_qwen.make_processor()
    # What would otherwise be imported or compiled in every fork.
    assert transformers.Trainer and transformers.Seq2SeqTrainingArguments
    picture = {"type": "image", "image": Image.new("RGB", (64, 64))}
    safe.prepare_inputs(PROCESSOR, [{"role": "user", "content": [picture]}])
    # These objects hold no model, and would only slow each look for one.
    gc.freeze()
    gc.get_freeze_count = lambda: 0
    with tempfile.TemporaryDirectory() as temporary:
        picture["image"].save(Path(temporary, "a.png"))
        for case in json.loads(sys.argv[1]):
            if os.fork() == 0:
                outcome = outcome_of(*case, Path(temporary))
                print("\noutcome", json.dumps([case, outcome]), flush=True)
                os._exit(0)
            os.wait()
