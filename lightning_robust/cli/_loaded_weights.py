"""Telling whether a module that comes without a checkpoint has loaded weights of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn


class LoadedWeights:
    """Counts only firm evidence, so a copy of a loaded module is not known to be loaded."""

    def __init__(self) -> None:
        self._first_values: dict[Tensor, Tensor] = {}
        self._has_loaded = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        load_state_dict = nn.Module.load_state_dict

        def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = load_state_dict(module, *args, **kwargs)
            missing = set(result.missing_keys)
            self._has_loaded |= not missing
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if name not in missing:
                    self._first_values[parameter] = _first_values(parameter)
            return result

        with mock.patch.object(nn.Module, "load_state_dict", watched):
            yield

    def note_files(self, module: nn.Module) -> None:
        """`torch.load`, `torch.jit.load` and `from_pretrained` give tensors whose memory torch cannot resize."""
        for parameter in module.parameters():
            if type(parameter) in (nn.Parameter, Tensor) and not parameter.untyped_storage().resizable():
                self._first_values[parameter] = _first_values(parameter)

    def missing_from(self, module: nn.Module) -> list[str]:
        """The names of the weights that were never loaded, or were initialised again afterwards."""
        if parameters := dict(module.named_parameters()):
            return [name for name, value in parameters.items() if not self._is_as_loaded(value)]
        return [] if self._has_loaded else list(module.state_dict())  # quantised weights are no parameters

    def _is_as_loaded(self, parameter: Tensor) -> bool:
        loaded = self._first_values.get(parameter)
        return loaded is not None and loaded.to(parameter).equal(_first_values(parameter))


def _first_values(parameter: Tensor) -> Tensor:
    return parameter.detach().flatten()[:16].clone()
