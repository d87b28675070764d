"""`uneven=` under each framework, for `two_ranks.py`: the ranks have three and five batches."""

from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate_runs import accelerate_loop, make_accelerator
from framework_data import BATCH, Case, Net, Samples, StatefulStream, Stream, check_resumes, mark
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import CombinedLoader
from lightning_runs import Marking, fabric_loop, fit, make_trainer
from transformers_runs import StokerTrainer, trainer_run

import stoker
from stoker.integrations.accelerate import prepare

BATCHES = (3, 5)


@dataclass(frozen=True)
class UnevenCase(Case):
    def dataset(self, **_):
        return {"stream": Stream, "stateful": StatefulStream}[self.data](own_samples())


class OwnShare:
    """A sampler that shows its rank."""

    def __init__(self):
        self.rank, self.num_replicas = dist.get_rank(), 2

    def __len__(self):
        return own_samples()

    def __iter__(self):
        return iter(range(self.rank, 2 * len(self), 2))


def own_samples():
    return BATCH * BATCHES[dist.get_rank()]


def flags(uneven):
    own = BATCHES[dist.get_rank()]
    return [False] * 3 if uneven == "drop" else [False] * own + [True] * (5 - own)


def flags_are_the_steps(train, case, is_sized, folder):
    """The model asks the loader that the user made, which the framework may have copied."""
    uneven, seen, made, forward = case.options["uneven"], [], [], Net.forward

    def make_loader():
        sized = stoker.DataLoader(Samples(20), BATCH, sampler=OwnShare(), batch_transform=mark, uneven=uneven)
        made.append(sized if is_sized else case.loader())
        return made[0]

    class Showing(StokerTrainer):
        def training_step(self, *args, **kwargs):
            made[:] = [self.stoker_loader]
            return super().training_step(*args, **kwargs)

    def noting(net, x, index):
        seen.append(made[0].is_padding)
        return forward(net, x, index)

    with mock.patch.object(Net, "forward", noting):
        run = train(case, folder, None, Showing if train is trainer_run else make_loader)
    steps = len(flags(uneven))
    # Before 5.27, transformers makes no optimizer step of an epoch's odd batch, and so needs more epochs.
    assert len(seen) >= 3 * steps and seen == (flags(uneven) * 6)[: len(seen)]
    real = [
        index
        for (indices, _), flag in zip(run.net.seen[:steps], seen, strict=False)
        for index in indices
        if not flag
    ]
    assert len(set(real)) == len(real) == BATCH * min(steps, BATCHES[dist.get_rank()])
    assert not is_sized or len(run.loader) == steps


def lightning_combines_and_validates(folder):
    """The first loader gives one batch more than is used, and the validation's are read in turn."""

    def make(size):
        return stoker.DataLoader(Stream(size), BATCH, batch_transform=mark, uneven="pad")

    first, second, validation = make(own_samples()), make(3 * BATCH), [make(own_samples()) for _ in range(2)]
    trained, validated = [], []
    callback = LambdaCallback(
        on_train_batch_start=lambda *_: trained.append(first.is_padding),
        on_validation_batch_start=lambda *args: validated.append(validation[args[-1]].is_padding),
    )
    module = Marking()
    module.validation_step = lambda *_: None
    trainer = make_trainer(callback, max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(module, CombinedLoader([first, second], "min_size"), validation)
    assert (trained, validated) == ([False] * 3, flags("pad") * 2)


def dispatching_is_refused(folder):
    with pytest.raises(ValueError, match="dispatch_batches"):
        prepare(make_accelerator(dispatch_batches=True), stoker.DataLoader(Stream(4), uneven="pad"))


def scenarios():
    trains = {
        "lightning": fit,
        "fabric": fabric_loop,
        "accelerate": accelerate_loop,
        "transformers": trainer_run,
    }
    for name, train in trains.items():
        for uneven, data in (("pad", "stream"), ("drop", "stateful")):
            case = UnevenCase(data, options={"uneven": uneven})
            if train is trainer_run:
                case = replace(case, accumulation=2, settings={"max_steps": 9 if uneven == "pad" else 6})
            yield f"uneven, {name}: {uneven}", partial(flags_are_the_steps, train, case, False)
            if train is not trainer_run:
                yield f"uneven, {name}: {uneven}, sized", partial(flags_are_the_steps, train, case, True)
            yield f"uneven, {name}: {uneven}, resumed", partial(check_resumes, train, case)
    yield "uneven, lightning: several loaders", lightning_combines_and_validates
    yield "uneven, accelerate: dispatching", dispatching_is_refused
