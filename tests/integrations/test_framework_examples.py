import runpy
from pathlib import Path

import pytest
from framework_data import no_stoker_warnings

pytestmark = pytest.mark.foreign_resources


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_a_stopped_run_ends_as_an_unbroken_one(framework, tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{framework}_training.py"))["main"]

    def weights(folder, steps):
        with no_stoker_warnings():
            main([str(tmp_path / folder), "--steps", str(steps)])
        return capsys.readouterr().out.rpartition("Sum of the weights: ")[2]

    stopped, resumed, unbroken = weights("stopped", 10), weights("stopped", 20), weights("unbroken", 20)
    assert float(stopped) != float(resumed) == float(unbroken)
