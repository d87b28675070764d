"""Train a tiny language model with transformers' Trainer. The same command goes on from the last checkpoint.

    python examples/transformers_training.py FOLDER [--steps N]

It reads a shuffled Hugging Face stream of the standard library's source files, so it needs `datasets` too.
"""

import argparse
import json
from pathlib import Path

import datasets
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from stoker.integrations.transformers import StokerTrainerMixin

LENGTH = 32


class StokerTrainer(StokerTrainerMixin, Trainer):
    # A shuffled stream's own state leaves out its buffer, so a resume replays the stream instead.
    stoker_options = {"seed": 0, "snapshot_every_n_steps": None}  # noqa: RUF012


def read_lines(files):
    for file in files:
        yield from ({"text": line} for line in file.read_text("utf-8").splitlines() if line.strip())


def tokenise(row):
    ids = list(row["text"].strip().encode()[:LENGTH].ljust(LENGTH))
    return {"input_ids": ids, "labels": ids}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args(argv)

    files = sorted(Path(json.__file__).parents[1].glob("*.py"))
    lines = datasets.IterableDataset.from_generator(read_lines, gen_kwargs={"files": files})
    stream = lines.shuffle(seed=0, buffer_size=200).map(tokenise, remove_columns="text")

    set_seed(0)
    shape = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **shape))
    settings = TrainingArguments(
        str(arguments.folder),
        max_steps=arguments.steps,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        logging_steps=50,
        save_steps=10,
        save_total_limit=2,
        dataloader_num_workers=2,
    )
    # The Trainer writes trainer_state.json last, so a checkpoint that has it is whole.
    whole = [path.parent for path in arguments.folder.glob("checkpoint-*/trainer_state.json")]
    latest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    StokerTrainer(model, settings, train_dataset=stream).train(latest and str(latest))

    print(f"Sum of the weights: {sum(weight.sum().item() for weight in model.parameters())}")


if __name__ == "__main__":
    main()
