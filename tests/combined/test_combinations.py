"""Features together, drawn from a seed. The oracle is a seeded loader with no workers and no extras."""

import json
import random

import pytest
import torch

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
SIZE, EPOCHS = 29, 2


class Samples(torch.utils.data.Dataset):
    def __init__(self, bad, width):
        self.bad, self.width = bad, width

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"sample {index} is corrupt")
        return {"index": index, "noise": torch.from_numpy(stoker.context().rng.random(self.width))}


def shifted(batch):
    return {**batch, "noise": batch["noise"] + stoker.context().rng.random()}


def plain(batch):
    return batch["index"].tolist(), batch["noise"].sum(1).tolist()


def draw_meaning(draws):
    """The options that decide what the batches are."""
    on_error = draws.choice(["raise", "skip", "replace"])
    bad = set() if on_error == "raise" else set(draws.sample(range(SIZE), 4))
    options = {
        "dataset": Samples(bad, draws.choice([1, 700, 9000])),
        "batch_size": draws.choice([1, 3, 8]),
        "drop_last": draws.random() < 0.3,
        "shuffle": draws.random() < 0.8,
        "seed": draws.randrange(100),
        "on_error": on_error,
        "batch_transform": draws.choice([None, shifted]),
    }
    return options | draws.choice([{}, {"device": "cpu"}, {"device": "cpu", "device_transform": shifted}])


def draw_means(draws, folder):
    """The options that must not show in the batches."""
    options = {"concurrency": draws.choice([1, 1, 4]), "monitor": draws.choice([None, folder])}
    if workers := draws.choice([0, 1, 2, 3]):
        executor = draws.choice(["process", "process", "thread"])
        options |= {
            "num_workers": workers,
            "executor": executor,
            "persistent_workers": draws.random() < 0.5,
            "prefetch_factor": draws.choice([None, 1, 5]),
            "max_buffer_bytes": draws.choice([None, 1, 200_000]),
            "sample_timeout": draws.choice([None, 100]) if executor == "process" else None,
        }
    return options


WRAPPERS = {
    "nothing": lambda loader: loader,
    "prefetch": stoker.prefetch,
    "pipeline": lambda loader: stoker.Pipeline(loader).map(dict, num_workers=2).prefetch(),
}


@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=pytest.mark.full if n >= 30 else ()) for n in range(150)]
)
def test_any_options_give_the_same_batches_across_a_resume(case, tmp_path):
    draws = random.Random(case)
    meaning, in_order = draw_meaning(draws), draws.random() < 0.7
    wrap = WRAPPERS[draws.choice(list(WRAPPERS))]
    with stoker.DataLoader(**meaning) as oracle:
        expected = [list(map(plain, oracle)) for _ in range(EPOCHS)]
    stop = draws.randint(0, len(expected[0]))

    def build():
        return stoker.DataLoader(**meaning, **draw_means(draws, tmp_path), in_order=in_order)

    # The second loader runs beside the first, as a validation loader does.
    with wrap(build()) as first, build() as bystander:
        batches, beside = iter(first), iter(bystander)
        pairs = [(plain(next(batches)), plain(next(beside))) for _ in range(stop)]
        state = json.dumps(first.state_dict())
        seen_beside = [other for _, other in pairs] + list(map(plain, beside))
    with wrap(build()) as second:
        second.load_state_dict(json.loads(state))
        seen = [[own for own, _ in pairs] + list(map(plain, second)), list(map(plain, second))]

    arrange = list if in_order else sorted
    assert list(map(arrange, seen)) == list(map(arrange, expected))
    assert arrange(seen_beside) == arrange(expected[0])
