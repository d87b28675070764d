"""Pack documents into rows of equal length with `apply`, and resume in mid-stream.

    python examples/pack_tokens.py [TEXT_FILE]

Each line of the file is a document, and its bytes are its tokens. Without a file, documents are made up.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import torch

import stoker

END, PAD = 256, 257


class Packer:
    def __init__(self, length):
        self.length, self.tokens = length, []

    def push(self, tokens):
        self.tokens += tokens
        whole = len(self.tokens) - len(self.tokens) % self.length
        rows = [self.tokens[start : start + self.length] for start in range(0, whole, self.length)]
        del self.tokens[:whole]
        return rows

    def flush(self):
        rest, self.tokens = self.tokens, []
        return [rest + [PAD] * (self.length - len(rest))] if rest else []

    def state_dict(self):
        return {"tokens": self.tokens}

    def load_state_dict(self, state):
        self.tokens = state["tokens"]


def tokenize(document):
    return [*document, END]


def build(documents, length, device):
    rows = stoker.Pipeline(documents).filter(bytes.strip).map(tokenize, num_workers=2).apply(Packer(length))
    return rows.batch(4, collate_fn=torch.tensor).to(device)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.length < 1:
        parser.error("--length must be at least 1")
    try:
        made_up = [b"Document %d. " % number * (number % 23) for number in range(100)]
        documents = options.text.read_bytes().splitlines() if options.text else made_up
    except OSError as error:
        parser.error(str(error))
    settings = (documents, options.length, options.device)

    unbroken = [batch.tolist() for batch in build(*settings)]
    with build(*settings) as pipeline:
        before = [batch.tolist() for batch in islice(pipeline, len(unbroken) // 2)]
        checkpoint = json.dumps(pipeline.state_dict())
    with build(*settings) as pipeline:
        pipeline.load_state_dict(json.loads(checkpoint))
        after = [batch.tolist() for batch in pipeline]

    if before + after != unbroken:
        raise SystemExit("The resumed run differs from the unbroken one.")
    print(f"{len(before)} batches, a checkpoint of {len(checkpoint)} bytes, then {len(after)} more.")
    print("Equal to the unbroken run.")


if __name__ == "__main__":
    main()
