"""The identity of a cached function, which follows the changes that are made to it from outside.

    a variable or an attribute is assigned, a small list or dict changes    seen at the next call
    an array or a long container changes in place                           seen by `look`, before a pass
    anything else, such as a file or a value shared between processes       left to the checks of `memo`

What the function changes itself, such as a count of calls or a file that it opens on first use, keeps the
description that it first had, until something else is assigned there. Otherwise each call would change the
identity, and none would hit.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from stoker.cache.fingerprint import Fingerprint, digest_of
from stoker.state.links import Links

_MOST_WATCHED = 256  # places, at about 40 ns a call each
_Place = tuple[str, Any, Any, Any]  # see `Fingerprint.places`


class Identity:
    """One function's identity."""

    def __init__(self) -> None:
        self.digest = b""  # until the first look
        self.opaque: dict[str, str] = {}  # the parts that no other run or rank can know to be the same
        self._has_changed: Callable[[], bool] = lambda: True
        self._watched: list[_Place] = []
        self._own_places: list[_Place] = []  # as the function last left them
        self._token = os.urandom(16)
        self._parts: dict[str, bytes] = {}
        self._own: tuple[str, ...] = ()
        self._large: dict[int, Any] = {}

    def look(self, function: Any, *, is_whole: bool, is_own: bool = False) -> list[str]:
        """Describe the function anew, and return the paths that have changed.

        Args:
            function: The function.
            is_whole: Read arrays and long containers again too.
            is_own: The function itself has made the changes.
        """
        if not is_own:  # what was assigned from outside is no longer the function's own
            assigned = tuple(
                place[0] for place in self._watched + self._own_places if not _still_holds(place)
            )
            self._own = tuple(path for path in self._own if not path.startswith(assigned))
        now = Fingerprint(self._token, self._own, None if is_whole else self._large)
        now.add_call(function)
        before, parts = self._parts, now.parts
        changed = [path for path in before.keys() | parts if before.get(path) != parts.get(path)]
        changed = sorted(path for path in changed if not path.startswith(self._own))
        if changed and not (is_own and self.digest):
            self._parts, self.opaque = parts | self._own_parts(), now.opaque
            self.digest = digest_of(self._parts)
        elif changed:
            self._own += tuple(changed)
        self._own += tuple(now.shared)
        places = sorted(now.places, key=lambda place: place[0].count("/"))
        self._watched = [place for place in places if not place[0].startswith(self._own)][:_MOST_WATCHED]
        own_paths = set(self._own)
        self._own_places = [place for place in places if place[0] in own_paths][:_MOST_WATCHED]
        sized = list({id(each): each for each in now.sized}.values())[:_MOST_WATCHED]
        self._has_changed = Links(sized, [place[1:] for place in self._watched], {}).have_changed
        self._large = now.large
        return changed

    def has_changed(self, *, is_own: bool = False) -> bool:
        """In a way that can be seen at each call. With `is_own`, the function may have been running."""
        if is_own and self._own_places:
            self._own_places = [(*place[:3], _held_at(place)) for place in self._own_places]
        return self._has_changed() or not (is_own or all(map(_still_holds, self._own_places)))

    def _own_parts(self) -> dict[str, bytes]:
        return {path: part for path, part in self._parts.items() if path.startswith(self._own)}

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy looks for itself, since a spawned worker's global variables are its own."""
        return self._token, self._own, self._own_parts()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Identity.__init__(self)
        self._token, self._own, self._parts = state


def _held_at(place: _Place) -> Any:
    try:
        return place[1][place[2]]
    except LookupError:
        return None


def _still_holds(place: _Place) -> bool:
    return _held_at(place) is place[3]
