"""The recipes of docs/optimizing.md, in frameworks that rebuild or rewrap a model."""

import copy

import pytest
import torch
from torch import nn

import torchnorm
from benchmarks import third_party  # noqa: F401  (it keeps the frameworks offline)
from tests.training import randomised, small_network
from torchnorm.optimization import fusion_notes


def fused(model):
    return sum(note.startswith("fused with") for note in fusion_notes(model).values())


def test_ultralytics(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    ultralytics = pytest.importorskip("ultralytics")
    from PIL import Image

    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda name: None)  # a download
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for index in range(4):
        pixels = torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    data = tmp_path / "data.yaml"
    data.write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [thing]")

    yolo, seen = ultralytics.YOLO("yolov8n.yaml"), []
    yolo.add_callback("on_pretrain_routine_end", lambda trainer: torchnorm.optimize(trainer.model))

    yolo.add_callback("on_train_epoch_end", lambda trainer: seen.append(fused(trainer.model)))
    quick = {"epochs": 1, "imgsz": 64, "batch": 2, "workers": 0, "amp": False, "plots": False}
    yolo.train(data=str(data), project=str(tmp_path), pretrained=False, device="cpu", **quick)
    assert seen == [57]
    assert b"torchnorm" not in yolo.trainer.last.read_bytes()


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Stock(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def training_step(self, batch, index):
            loss = self.network(batch).sub(1).pow(4).mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class Ours(Stock):
        def on_fit_start(self):
            torchnorm.optimize(torchnorm.convert(self, sync=True))

    network = randomised(small_network())
    models = [kind(copy.deepcopy(network)) for kind in (Ours, Stock)]
    data = torch.utils.data.DataLoader(torch.randn(12, 3, 9, 9).double(), batch_size=4)
    for model in models:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision="64-true", **quiet)
        trainer.fit(model, data)
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert fused(models[0]) == 3 and isinstance(models[0].network[1], torchnorm.SyncBatchNorm)


def test_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, mixed_precision="bf16")
    stock, x, losses = small_network(), torch.randn(16, 3, 9, 9), []
    for model in (stock, torchnorm.optimize(copy.deepcopy(stock))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model, optimizer = accelerator.prepare(model, optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            losses.append(nn.functional.mse_loss(model(x), x[:, 0, 0, :6]))
            accelerator.backward(losses[-1])
            optimizer.step()
    torch.testing.assert_close(losses[2:], losses[:2], atol=0, rtol=0.02)
    assert fused(model) == 3 and losses[-1].dtype == torch.float32
