"""How many samples an audit works on at once, so that any batch fits the memory."""

import torch
from torch import Tensor

from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import first_rows
from lightning_robust.core.slabs import equal_slices, slabs_of
from lightning_robust.geometric.internal import peak_bytes

_PROBE_SIZE = 2
_CPU_BYTES, _BYTES_OF_OTHER_DEVICES = 2**30, 4 * 2**30
_SHARE_OF_FREE_MEMORY = 0.5  # the backward pass and the kernels need room too
_ROWS_OF_A_SAMPLE = 8  # Triage tries this many wrong classes in one pass
_INPUTS_IN_A_SEARCH = 30


class BatchSplitter:
    """Call it inside the guard. It measures the model once for each shape of input.

    Args:
        has_foreign_attacks: Other people's attacks get a batch as it came, as long as that fits.
        has_foreign_metrics: Like those, they pass all that they get through the model at once.
    """

    def __init__(self, has_foreign_attacks: bool, has_foreign_metrics: bool) -> None:
        self._takes_slabs, self._is_all_ours = not has_foreign_attacks, not (has_foreign_attacks or has_foreign_metrics)
        self._sizes: dict[torch.Size, int] = {}

    def __call__(self, probed: ProbedModel, x: Tensor) -> list[slice]:
        slabs = slabs_of(x, probed.divisible and self._takes_slabs)
        if not probed.divisible or (x.is_cpu and self._is_all_ours):  # there our passes go in chunks
            return slabs
        if x.shape[1:] not in self._sizes:
            self._sizes[x.shape[1:]] = max(1, _usable_bytes(x.device) // _bytes_of_a_sample(probed, x))
        return max(slabs, equal_slices(len(x), self._sizes[x.shape[1:]]), key=len)


def _bytes_of_a_sample(probed: ProbedModel, x: Tensor) -> int:
    with first_rows(x, _PROBE_SIZE) as first, probed.passing_gradients():
        inputs = first.clone().requires_grad_()
        activations = peak_bytes(lambda: probed.forward(inputs)) // len(first)
    return (
        activations + x[0].nbytes if x.is_cpu else _ROWS_OF_A_SAMPLE * activations + _INPUTS_IN_A_SEARCH * x[0].nbytes
    )


def _usable_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_BYTES if device.type == "cpu" else _BYTES_OF_OTHER_DEVICES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_SHARE_OF_FREE_MEMORY * (torch.cuda.mem_get_info(device)[0] + cached))
