import gc
import os

import pytest
import torch
from hypothesis import settings
from torch.utils.data import BatchSampler, DataLoader

from tests.support import fitted, small_cnn

pytest_plugins = ["tests.devices.option"]

settings.register_profile("full", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("quick", settings.get_profile("full"), max_examples=20)
settings.load_profile("full")

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")

# As each of two ranks has, so that both round alike. Tiny models gain nothing from more.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Workers take whole files, in order. A long one that came last would leave the other worker idle.
LONG_FILES = ("test_distributed.py", "test_drop_in.py", "test_docs.py", "test_examples.py", "test_one_answer.py")
# These rows of the contract matrix repeat callbacks of other rows, so `make test` only checks their weights.
REPEATED_ROWS = ("TRADES, LOTOS", "AWP, TRADES", "AWP, AdversarialTraining", "AWP, AdvEOAP", "LOTOS, default functions")


def pytest_collection():
    gc.disable()  # imports leave little garbage, and looking for it would take a third of their time


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)
    for item in items:
        if item.name.partition("[")[2].startswith(REPEATED_ROWS) and "same_weights_as_by_hand" not in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full garbage collection would walk through all that was imported
    gc.enable()


@pytest.fixture(scope="module")
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return fitted(small_cnn()).eval()


@pytest.fixture
def torchattacks():
    return pytest.importorskip("torchattacks")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test starts from one seed, and what it writes lands in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def _unpatched_loaders(monkeypatch):
    """Lightning patches these methods around a `*_dataloader` hook, and leaves them so if the hook raises."""
    for kind in (DataLoader, BatchSampler):
        for name in ("__init__", "__setattr__", "__delattr__"):
            monkeypatch.setattr(kind, name, getattr(kind, name))
