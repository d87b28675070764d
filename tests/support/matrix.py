"""Parametrize a test over a product of options, of which only a covering sample runs by default."""

import itertools
import random

import pytest


def sampled(*, where=None, pairs=False, **axes):
    """Like `pytest.mark.parametrize` over the product of `axes`, with most cases marked `full`.

    The unmarked cases are a fixed sample that holds every value of every axis, or with `pairs=True` every
    pair of values. `where` leaves out the cases for which it is false. It is called with every axis as a
    keyword argument: `where=lambda workers, persistent, **_: workers or not persistent`.
    """
    axes = {name: list(values) for name, values in axes.items()}
    # A case is a tuple of (axis, position), because the values need not be hashable or comparable.
    product = itertools.product(*([(name, i) for i in range(len(values))] for name, values in axes.items()))
    options = {case: {name: axes[name][i] for name, i in case} for case in product}
    cases = [case for case in options if where is None or where(**options[case])]
    if not cases:
        raise ValueError(f"no combination of {', '.join(axes)} is left to test")
    sample = covering_sample(cases, strength=min(2 if pairs else 1, len(axes)))
    return pytest.mark.parametrize(
        list(axes),
        [
            pytest.param(
                *options[case].values(),
                marks=() if case in sample else pytest.mark.full,
                id="-".join(f"{name}={_label(axes[name][i], i)}" for name, i in case),
            )
            for case in cases
        ],
    )


def covering_sample(cases, strength):
    """Few of `cases` that between them hold every combination of `strength` values found in any."""
    covers = {case: set(itertools.combinations(case, strength)) for case in cases}
    missing = set().union(*covers.values())
    # Ties go to a seeded order: in product order, each axis's first value would only meet the others' first.
    draws = random.Random(0)
    candidates = sorted(cases, key=lambda _: draws.random())
    sample = set()
    while missing:
        best = max(candidates, key=lambda case: len(covers[case] & missing))
        sample.add(best)
        missing -= covers[best]
    return sample


def _label(value, position):
    """A name that is the same in every process, which a repr with an address in it is not."""
    if value is None or isinstance(value, str | int | float):
        return str(value)
    name = getattr(value, "__name__", "")
    return name if name.isidentifier() else str(position)
