"""The optimizers inside Lightning and accelerate. ZeRO and FSDP are checked in ranks/."""

import pytest
import torch

import rabbet
from optim_runs import assert_identical, snapshot

OPTIONS = {"lr": 0.1, "max_grad_norm": 1.0, "ema_decay": 0.5}
BATCHES = [torch.full((1, 4), value) for value in (1.0, -2.0, 3.0)]


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)


@pytest.fixture(scope="module")
def expected():
    """A plain loop's optimizer at the end, and its norm and averaged weight after each step."""
    model = make_model()
    optimizer = rabbet.optim.AdamW(model.parameters(), **OPTIONS)
    seen = []
    for batch in BATCHES:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        seen.append((optimizer.grad_norm, optimizer.state[model.weight]["ema"].clone()))
    return optimizer, seen


def test_lightning_shows_the_extras_and_resumes(expected, tmp_path):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def configure_optimizers(self):
            return rabbet.optim.AdamW(self.parameters(), **OPTIONS)

        def training_step(self, batch):
            return self.model(batch).sum()

        def on_train_batch_end(self, *_):
            wrapper = self.optimizers()
            with wrapper.ema_weights():
                seen.append((wrapper.grad_norm, self.model.weight.detach().clone()))
                with pytest.raises(RuntimeError, match="inside ema_weights"):
                    wrapper.optimizer.step()

    def fit(batches, epochs, checkpoint=None):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, barebones=True)
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        trainer.fit(Module(), loader, ckpt_path=checkpoint)
        return trainer

    fit(BATCHES[:2], 1).save_checkpoint(tmp_path / "last.ckpt")
    trainer = fit(BATCHES[2:], 2, tmp_path / "last.ckpt")
    assert_identical(seen, expected[1])
    assert_identical(snapshot(trainer.optimizers[0]), snapshot(expected[0]))

    trainer.optimizers[0].state.clear()
    trainer.lightning_module.optimizers().load_state_dict(expected[0].state_dict())
    assert_identical(snapshot(trainer.optimizers[0]), snapshot(expected[0]))


def test_what_is_set_on_fabrics_wrapper_reaches_the_optimizer(expected):
    lightning = pytest.importorskip("lightning")
    model = make_model()
    optimizer = rabbet.optim.AdamW(model.parameters(), **OPTIONS | {"max_grad_norm": None})
    model, wrapper = lightning.Fabric(accelerator="cpu").setup(model, optimizer)
    wrapper.max_grad_norm = OPTIONS["max_grad_norm"]
    # GradScaler sets the scale as an attribute of whatever it is given.
    scaler = torch.amp.GradScaler("cpu")
    for batch in BATCHES:
        wrapper.zero_grad()
        scaler.scale(model(batch).sum()).backward()
        scaler.step(wrapper)
        scaler.update()
    assert_identical(wrapper.grad_norm, expected[0].grad_norm)
    assert_identical(snapshot(optimizer), snapshot(expected[0]))
    assert not hasattr(optimizer, "grad_scale")


def test_accelerate_steps_and_resumes(expected, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    for batches in (BATCHES[:2], BATCHES[2:]):
        accelerator = accelerate.Accelerator(cpu=True)
        model = make_model()
        optimizer = rabbet.optim.AdamW(model.parameters(), **OPTIONS)
        model, wrapper = accelerator.prepare(model, optimizer)
        if any(tmp_path.iterdir()):
            accelerator.load_state(tmp_path)
        for batch in batches:
            wrapper.zero_grad()
            accelerator.backward(model(batch).sum())
            wrapper.step()
        accelerator.save_state(tmp_path)
        # Its settings are global, and a later Trainer may want a GPU.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert_identical(wrapper.optimizer.grad_norm, expected[0].grad_norm)
    assert_identical(snapshot(optimizer), snapshot(expected[0]))
