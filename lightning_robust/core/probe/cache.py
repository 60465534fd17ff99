"""Probing a model once for a whole evaluation pass."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_robust.core.logits import Model
from lightning_robust.core.probe.output_kind import OutputForm
from lightning_robust.core.probe.traits import ModelTraits, probe_model
from lightning_robust.core.random_state import forked_random_state, generators_of
from lightning_robust.core.rows import PROBE_SIZE, runs_whole_batch
from lightning_robust.core.shadowing import set_inside
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.speculation import outside_speculation

_Entries = dict[Hashable, tuple[ModelTraits, Tensor]]  # with the samples on which they were last confirmed

_current: "ContextVar[ProbeCache | None]" = ContextVar("probe_cache", default=None)


class ProbeCache:
    """The traits of the models of one pass. It keeps no model alive, and a copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._by_model: WeakKeyDictionary[Any, _Entries] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProbeCache, ()

    def in_use(self) -> AbstractContextManager[None]:
        """Inside, `traits_of` uses this cache, unless one for a longer pass is in use already."""
        return set_inside(_current, _current.get() or self)

    def entries_of(self, model: Model) -> _Entries:
        try:
            return self._by_model.setdefault(getattr(model, "__self__", model), {})
        except TypeError:  # it has no hash or no weak reference, and is probed for each batch
            return {}


def traits_of(model: Model, x: Tensor, form: OutputForm, forward_only: bool) -> ModelTraits:
    """With a cache in use, each later batch costs one pass on a few samples, to see that the traits still hold."""
    if (cache := _current.get()) is None:
        return probe_model(model, x, form, forward_only)
    passes = (form, forward_only, runs_whole_batch(), torch.is_autocast_enabled(x.device.type))
    key = (getattr(model, "__func__", None), x.shape[1:], x.dtype, x.device, *passes)
    entries, samples = cache.entries_of(model), x[:PROBE_SIZE].detach()
    known, seen = entries.get(key, (None, samples))
    # Under FSDP2 the ranks have to make the same passes, whatever their samples.
    if known is None or is_sharded(model) or not torch.equal(samples, seen):
        # A batch gets the same draws however many passes this takes.
        with forked_random_state({x.device}, generators_of(model)), outside_speculation():
            known = probe_model(model, x, form, forward_only, known)
        entries[key] = known, samples.clone()
    return known
