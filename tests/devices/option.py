"""pytest's `--device`, which says where the tests in this folder run."""

from pathlib import Path

import pytest
import torch

from tests.devices import simulator

FOLDER = Path(__file__).parent
NO_GPU = "No GPU was found: these tests use the CPU at a tiny size, and show nothing about a GPU."

_verdict = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "sim", "cuda", "auto"],
        default="cpu",
        help="where the tests in tests/devices run; auto is CUDA if there is a GPU, and otherwise the CPU",
    )


def pytest_configure(config):
    kind = config.option.device
    if kind == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device=cuda needs a GPU, and torch finds none. Use --device=sim or --device=cpu.")
    if kind == "auto":
        config.option.device = "cuda" if torch.cuda.is_available() else "cpu"
        config.stash[_verdict] = f"GPU: {torch.cuda.get_device_name()}" if torch.cuda.is_available() else NO_GPU
    if kind == "sim":
        _refuse_other_folders(config)
        if reason := simulator.missing_support():
            config.stash[_verdict] = f"Skipped: {reason}."
        else:
            simulator.install()


def _refuse_other_folders(config):
    for argument in config.args:
        if not (config.invocation_params.dir / argument.partition("::")[0]).resolve().is_relative_to(FOLDER.resolve()):
            raise pytest.UsageError(
                f"--device=sim changes torch for the whole process, so it cannot run {argument}. "
                "Run `pytest tests/devices --device=sim`, and the other tests without it."
            )


def pytest_collection_modifyitems(config, items):
    """A test that uses no device has nothing to gain from the simulated one."""
    if config.option.device == "sim":
        config.hook.pytest_deselected(items=[item for item in items if not _uses_device(item)])
        items[:] = filter(_uses_device, items)


def _uses_device(item):
    return "device" in getattr(item, "fixturenames", ())


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    _say_where(session.config)


def pytest_unconfigure(config):
    _say_where(config)


def _say_where(config):
    if _verdict in config.stash and not hasattr(config, "workerinput"):
        print(config.stash[_verdict], flush=True)
