"""The job that a DataLoader gives the engine."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.fetch.indexed import IndexedRunner
from stoker.fetch.job import Runner, Seat
from stoker.fetch.recipe import Recipe
from stoker.fetch.streams import StreamRunner


@dataclass(frozen=True)
class LoaderJob:
    recipe: Recipe

    def open(self, seat: Seat) -> Runner:
        return (StreamRunner if self.recipe.is_stream else IndexedRunner)(self.recipe, seat)
