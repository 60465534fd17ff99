"""Resume: a resumed run ends like an unbroken one, and its checkpoint is an ordinary one."""

import pickle
import pickletools
import zipfile

import pytest
import torch

from lightning_robust.callbacks import LOTOS, SpectralClip
from tests.contracts.matrix import matrix
from tests.contracts.rows import CALLBACKS
from tests.support import Plain, assert_same, loader, make_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")


def version(callback):
    return 2 if isinstance(callback, LOTOS | SpectralClip) else 1


def train(name, epochs, checkpoint=None):
    module, trainer = Plain(), make_trainer(*CALLBACKS[name].build(), max_epochs=epochs, accumulate_grad_batches=2)
    torch.manual_seed(epochs + (checkpoint is None))  # the global random state is not in a checkpoint
    trainer.fit(module, loader(), loader(10, seed=1), ckpt_path=checkpoint)
    return module, trainer


@matrix(name=(CALLBACKS, ["AdversarialTraining", "LOTOS", "SoftEquivariance", "DVERGE"]))
def test_resumed_run_ends_with_the_weights_of_an_unbroken_one(name):
    train(name, 1)[1].save_checkpoint("stopped.ckpt")
    (resumed, trainer), (unbroken, reference) = train(name, 3, "stopped.ckpt"), train(name, 3)
    assert_same(weights(resumed), weights(unbroken))
    assert_same([c.state_dict() for c in trainer.callbacks], [c.state_dict() for c in reference.callbacks])


@matrix(name=(CALLBACKS, [name for name in CALLBACKS if name != "stacked" and "functions" not in name]))
def test_checkpoint_needs_nothing_of_this_library(name):
    module, trainer = train(name, 1)
    trainer.save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=True)
    assert_same(checkpoint["state_dict"], weights(module))
    assert checkpoint["state_dict"].keys() == Plain().state_dict().keys()
    assert [state["version"] for state in checkpoint["callbacks"].values()] == list(map(version, trainer.callbacks))
    with zipfile.ZipFile("run.ckpt") as archive:
        (content,) = (archive.read(entry) for entry in archive.namelist() if entry.endswith("data.pkl"))
    assert not any("lightning_robust" in str(argument) for _, argument, _ in pickletools.genops(content))


@pytest.mark.parametrize("name", CALLBACKS)
def test_state_from_a_later_release_is_refused(name):
    for callback in CALLBACKS[name].build():
        with pytest.raises(ValueError, match=rf"version {version(callback) + 1}.*Upgrade"):
            callback.load_state_dict(callback.state_dict() | {"version": version(callback) + 1})


@matrix(name=(CALLBACKS, ["stacked"]))
def test_callbacks_pickle_after_a_run_without_the_model(name):
    for callback in train(name, 1)[1].callbacks:
        del callback.log, callback.log_dict  # Lightning binds these to the module
        assert b"BatchNorm" not in pickle.dumps(callback)
        assert_same(pickle.loads(pickle.dumps(callback)).state_dict(), callback.state_dict())
