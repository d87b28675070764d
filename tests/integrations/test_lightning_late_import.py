"""`stoker.DataLoader` is imported on first use, which may be after Lightning has patched torch's loaders."""

import subprocess
import sys

SCRIPT = """
import lightning, torch, stoker

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def train_dataloader(self):
        return stoker.DataLoader(range(8), 4, shuffle=True, seed=3, batch_transform=torch.neg)

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
late, early = Model(), Model()
for model in (late, early):
    lightning.Trainer(accelerator="cpu", strategy="ddp", max_epochs=2, **quiet).fit(model)
assert late.seen == early.seen and sorted(late.seen[:8]) == list(range(-7, 1)), late.seen
"""


def test_lightning_adds_its_sampler_to_a_loader_whose_class_is_new(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
