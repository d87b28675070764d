"""A `stoker.Stream` of packed rows under each framework: checks for any number of ranks."""

import json
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate_runs import accelerate_loop, make_accelerator
from framework_data import BATCH, Case, Net, check_resumes, mark, no_stoker_warnings, sample
from lightning_runs import Module, fabric_loop, fit, make_fabric, make_trainer, shard
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback
from transformers_runs import StockTrainer, StokerTrainer, arguments, trainer_run

import stoker
from stoker.integrations.accelerate import prepare

TRAINS = {"lightning": fit, "fabric": fabric_loop, "accelerate": accelerate_loop, "transformers": trainer_run}
ROW, EPOCHS = 4, 3
LIMIT = 3  # batches in an epoch of the endless stream
NUM_SAMPLES = 16


def packed(records):
    return stoker.pack(records, ROW, separator=0)


def as_sample(row):
    return sample(int(row["input_ids"][0]))


def make_stream(data="finite", size=19, transform=as_sample, **options):
    """Each row is one document, and begins with a token of its own."""
    documents = [[number + 1, 1, number % 5 + 1] for number in range(size)]
    kinds = {"finite": {}, "endless": {"weights": {"data": 1}}, "epochs": {"num_samples": NUM_SAMPLES}}
    return stoker.Stream(
        documents, packed, transform=transform, **{"partitions": 4, **kinds[data], **options}
    )


@dataclass(frozen=True)
class StreamCase(Case):
    data: str = "finite"  # or "endless", or "epochs" of `num_samples`
    randomness: str = "global"
    size: int = 19
    batch_size: int = BATCH

    def dataset(self, **_):
        return make_stream(self.data, self.size)

    def stoker_options(self):
        return ({"uneven": "drop"} if self.data == "finite" else {}) | super().stoker_options()

    def loader(self, **_):
        options = self.stoker_options()
        return stoker.DataLoader(self.dataset(), self.batch_size, num_workers=self.workers, **options)

    def batches(self, loader):
        if self.data != "endless":
            yield from loader
            return
        epoch = loader.epoch
        yield from islice(loader, LIMIT - loader.batches_done)
        loader.set_epoch(epoch + 1)


def case_for(framework, data, **fields):
    case, settings = StreamCase(data, **fields), {}
    if framework == "lightning" and data == "endless" and "max_steps" not in case.settings:
        settings = {"limit_train_batches": LIMIT}
    elif framework == "transformers":
        settings = {"per_device_train_batch_size": case.batch_size}
        steps = 12 if data == "finite" else EPOCHS * LIMIT
        settings |= {} if data == "epochs" else {"max_steps": steps // case.accumulation}
    return replace(case, settings=settings | case.settings)


def from_all_ranks(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def global_batches(run):
    """Each as its sorted samples, with their random augmentation."""
    return [
        sorted(x for _, xs in step for x in xs) for step in zip(*from_all_ranks(run.net.seen), strict=True)
    ]


def without_framework(case):
    """The batches that a plain loop gets on this rank."""
    options = case.options | ({"uneven": "drop"} if dist.is_initialized() and case.data == "finite" else {})
    loader = stoker.DataLoader(case.dataset(), case.batch_size, batch_transform=mark, **options)
    epochs = [islice(loader, 100)] if case.data == "endless" else [loader] * EPOCHS
    return [(batch["index"].tolist(), batch["x"].tolist()) for epoch in epochs for batch in epoch]


def check_training(framework, case, folder, stride=None):
    """It has the batches of a plain loop, and each resume is exact."""
    plain = without_framework(case)
    run = check_resumes(TRAINS[framework], case, folder, stride)
    batches = global_batches(run)
    (folder / f"batches{shard()[0]}.json").write_text(json.dumps(batches))
    is_cut = case.data == "endless" or "max_steps" in case.settings
    assert len(batches) > LIMIT and run.net.seen == (plain[: len(batches)] if is_cut else plain)


def check_goes_on(framework, data, saved, folder):
    """From step 2 of a `check_training` that had another number of ranks, and the same global batch size."""
    name = {"accelerate": "2-batch", "transformers": "checkpoint-2"}.get(framework, "2-batch.ckpt")
    case = case_for(framework, data, batch_size=2 * BATCH // shard()[1])
    with no_stoker_warnings():
        batches = global_batches(TRAINS[framework](case, folder, saved / "unbroken" / name))
    owed = json.loads((saved / "batches0.json").read_text())[2:]
    if data == "finite":  # the ranks' last batches differ, where partitions have run out
        batches, owed = batches[:2], owed[:2]
    assert batches == owed


def check_next_pass_is_whole(framework, saved, folder):
    """On one rank, from the end of the first epoch of a finite `check_training` on two."""
    case, plain = case_for(framework, "finite"), without_framework(StreamCase())
    steps = 5  # the ranks have nine and ten samples
    name = {"accelerate": f"{steps}-epoch", "transformers": f"checkpoint-{steps}"}.get(
        framework, f"{steps}-epoch.ckpt"
    )
    with no_stoker_warnings():
        seen = TRAINS[framework](case, folder, saved / "unbroken" / name).net.seen
    assert seen and seen == plain[len(plain) // EPOCHS :][: len(seen)]


def save_on_one_rank(folder):
    for framework in TRAINS:
        for data in ("endless", "epochs"):
            case = case_for(framework, data, batch_size=2 * BATCH)
            check_training(framework, case, folder / f"one, {framework}: {data}", stride=6)


def goes_on_from_one_rank(framework, data, folder):
    check_goes_on(framework, data, folder.parent / f"one, {framework}: {data}", folder)


def evaluation_loader():
    """On two ranks, one has a short batch and then a padding batch."""
    return stoker.DataLoader(make_stream(size=11, shuffle=False, partitions=2), 5, uneven="pad")


def gathered_indices(accelerator, loader):
    """Sorted. They are the same as tensors and as objects."""
    tensors, objects = [], []
    for batch in prepare(accelerator, loader):
        tensors += accelerator.gather_for_metrics(batch)["index"].tolist()
        objects += accelerator.gather_for_metrics(list(map(str, batch["index"].tolist())))
    assert sorted(tensors) == sorted(map(int, objects))
    return sorted(tensors)


def accelerate_gathers_each_sample_once(folder):
    accelerator = make_accelerator()
    assert gathered_indices(accelerator, evaluation_loader()) == list(range(1, 12))
    loader = prepare(accelerator, stoker.DataLoader(make_stream("epochs"), 3))
    sized = [index for batch in loader for index in accelerator.gather_for_metrics(batch["index"]).tolist()]
    assert len(sized) == len(set(sized)) == NUM_SAMPLES


def lightning_validates_each_sample_once(folder):
    class Validating(Module):
        def validation_step(self, batch, batch_idx):
            if not self.trainer.val_dataloaders.is_padding:
                self.log("total", batch["index"].float().sum(), reduce_fx="sum", sync_dist=True)

        def on_validation_end(self):
            self.validated.append(self.trainer.callback_metrics["total"].item())

    case, trainer = StreamCase("epochs"), make_trainer(val_check_interval=3, num_sanity_val_steps=0)
    trainer.fit(module := Validating(), case.loader(), evaluation_loader())
    assert module.net.seen == without_framework(case)
    assert module.validated == [sum(range(12))] * EPOCHS * (len(module.net.seen) // EPOCHS // 3)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, attention_dropout=0.2, **sizes))


def language_trainer(folder, settings=(), **options):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_eval_batch_size": 5, **dict(settings)}
    trainer = StokerTrainer(language_model(), arguments(folder, **settings), **options)
    trainer.remove_callback(PrinterCallback)
    return trainer


def transformers_evaluates_each_sample_once(folder):
    stream, seen = make_stream(size=11, transform=None, shuffle=False, partitions=2), []

    def metrics(prediction):
        seen.append(sorted(prediction.inputs[:, 0].tolist()))
        return {}

    settings = {"include_for_metrics": ["inputs"], "max_steps": 1}
    trainer = language_trainer(folder, settings, eval_dataset={"one": stream}, compute_metrics=metrics)
    loss, predicted = trainer.evaluate()["eval_one_loss"], trainer.predict(stream)
    rows = next(iter(stoker.DataLoader(make_stream(size=11, transform=None, num_replicas=1, rank=0), 11)))
    assert seen == [list(range(1, 12))] * 2 and len(predicted.predictions) == 11
    assert loss == pytest.approx(trainer.model.eval()(**rows).loss.item(), rel=1e-5)


def language_model_resumes(folder, workers=0, **settings):
    def train(checkpoint=None):
        trainer = language_trainer(
            folder,
            {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
            | settings
            | ({"save_strategy": "no"} if checkpoint else {}),
            train_dataset=make_stream("endless", transform=None),
            eval_dataset=make_stream(size=11, transform=None),
            stoker_options={"num_workers": workers},
        )
        trainer.train(checkpoint)
        from_all_ranks(None)  # the first rank has written its files
        return trainer.model.state_dict().values()

    assert all(map(torch.equal, train(), train(str(folder / "checkpoint-2"))))


def wrong_sharding_is_refused(folder):
    with pytest.raises(ValueError, match="leave out dispatch_batches"):
        prepare(make_accelerator(dispatch_batches=True), StreamCase().loader())
    with pytest.raises(ValueError, match='stoker_options={"uneven": "drop"}'):
        StokerTrainer(Net(), arguments(folder, max_steps=1), train_dataset=make_stream()).train()
    with pytest.raises(stoker.StokerError, match="share that out again"):
        StockTrainer(Net(), arguments(folder, max_steps=1), train_dataset=make_stream()).train()
    with pytest.raises(stoker.StokerError, match="share that out again"):
        list(make_accelerator(dispatch_batches=False).prepare(torch.utils.data.DataLoader(make_stream())))


def batches_are_split(folder):
    accelerator = make_accelerator(split_batches=True)
    loader = prepare(accelerator, stoker.DataLoader(make_stream("epochs"), 4))
    assert [len(batch["index"]) for batch in loader] == [2] * 4
    assert (len(loader), loader.total_batch_size) == (4, 4)


def ranks_are_the_frameworks(folder):
    """As under tensor parallelism, where the ranks of one replica need the same batches."""
    fabric, one_replica = make_fabric(), {"num_replicas": 1, "rank": 0}
    with mock.patch.object(type(fabric.strategy), "distributed_sampler_kwargs", one_replica):
        loader = fabric.setup_dataloaders(StreamCase().loader())
    first, second = from_all_ranks([index for batch in loader for index in batch["index"].tolist()])
    assert first == second and sorted(first) == list(range(1, 20))


def scenarios():
    for name in TRAINS:
        yield f"stream, {name}: epochs", partial(check_training, name, case_for(name, "epochs"), stride=6)
    for check in (
        accelerate_gathers_each_sample_once,
        lightning_validates_each_sample_once,
        transformers_evaluates_each_sample_once,
        wrong_sharding_is_refused,
        batches_are_split,
        ranks_are_the_frameworks,
    ):
        yield f"stream: {check.__name__.replace('_', ' ')}", check


def full_scenarios():
    for name in TRAINS:
        for data in ("finite", "endless"):
            yield f"stream, {name}: {data}", partial(check_training, name, case_for(name, data), stride=2)
        case = case_for(name, "finite", workers="auto", accumulation=2)
        yield f"stream, {name}: auto, accumulated", partial(check_training, name, case, stride=5)
        for data in ("endless", "epochs"):
            yield f"stream, {name}: {data}, from one rank", partial(goes_on_from_one_rank, name, data)
    yield "stream: a language model", language_model_resumes
    persistent = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    yield "stream: a language model with workers", partial(language_model_resumes, workers=1, **persistent)
