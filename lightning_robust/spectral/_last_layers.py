"""Finding the heads of a network, of which a detector or a multi-task model has several."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.torch_calls import Function, is_metadata, name_of, tensors_in


class LastLayers(TorchFunctionMode):
    """Follows, for the tensors made inside its `with` block, the latest layers that they came through."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._hidden: set[nn.Module] = set()
        self._detached: set[nn.Module] = set()

    def note_call(self, layer: nn.Module, x: Tensor, output: Any) -> None:
        self._hidden |= self._sources_of(x)
        for tensor in tensors_in(output):
            self._sources[tensor] = {layer}

    def behind(self, output: Any) -> set[nn.Module]:
        """Those that feed no other layer, and lead to `output` or to a `detach`, as a detector's proposals do."""
        return (self._sources_of(output) | self._detached) - self._hidden

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_metadata(func) or not (sources := self._sources_of((args, kwargs))):
            return result
        if name_of(func) == "detach":
            self._detached |= sources
            return result
        for tensor in tensors_in(args[0] if func is Tensor.__setitem__ else result):
            self._sources[tensor] = sources
        return result

    def _sources_of(self, value: Any) -> set[nn.Module]:
        return set().union(*(self._sources.get(tensor, ()) for tensor in tensors_in(value)))
