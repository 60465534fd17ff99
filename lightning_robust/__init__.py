"""Robust training, and robustness results you can trust, as plug-ins for PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = ["Ensemble", "InputSpace", "RobustnessWarning", "evaluation_guard"]

if TYPE_CHECKING:
    from lightning_robust.core.ensemble import Ensemble
    from lightning_robust.core.errors import RobustnessWarning
    from lightning_robust.core.guard import evaluation_guard
    from lightning_robust.core.threat.space import InputSpace
else:
    # Imported on first use, so that the command's help does not wait for torch and its compiler.
    _MODULES = {
        "Ensemble": "ensemble",
        "InputSpace": "threat.space",
        "RobustnessWarning": "errors",
        "evaluation_guard": "guard",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.core.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
