import pytest
from cached_things import Calls

import stoker


@pytest.fixture(params=["memory", "folder"])
def make_cache(request, tmp_path):
    made = []

    def make(**options):
        folder = tmp_path / "cache" if request.param == "folder" else None
        made.append(stoker.Cache(folder, **{"version": 1, **options}))
        return made[-1]

    yield make
    for cache in made:
        cache.close()


@pytest.fixture
def cache():
    with stoker.Cache() as cache:
        yield cache


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path)
