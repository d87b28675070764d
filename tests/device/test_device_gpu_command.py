"""The command that runs the CUDA tests and the device benchmark."""

import pytest
import run_on_gpu
import torch


@pytest.fixture
def commands(monkeypatch):
    """What it would run. The tests fail."""
    commands = []
    monkeypatch.setattr(run_on_gpu, "passes", lambda *command: commands.append(command) or "bench" in command)
    return commands


def test_without_a_gpu_it_says_so_and_runs_nothing(monkeypatch, commands):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_on_gpu.main().startswith("No GPU")
    assert commands == []


def test_with_a_gpu_it_runs_the_tests_of_every_folder_and_then_the_benchmark(monkeypatch, commands):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert run_on_gpu.main() == "Failed: the CUDA tests."
    tests, benchmark = commands
    files = {part.name for part in tests if not isinstance(part, str)}
    assert files >= {"test_device_cuda.py", "test_device_moving.py", "test_loader_pinning.py"}
    assert "test_loader_order.py" not in files
    assert benchmark == ("bench", "device")
