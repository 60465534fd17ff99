"""Keeping adversarial inputs: on disk as they are found, and at the end in files ordered by sample."""

import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_robust.audit._digests import digest
from lightning_robust.audit._ranks import Ranks
from lightning_robust.audit._report.files import attachment_name
from lightning_robust.audit._sections.base import Row

KEPT = "kept"
"""The key of a `Kept` in a section's row, while the audit runs."""
_FILE_BYTES = 64 * 2**20


class Kept(NamedTuple):
    """Where one sample's tensors wait, among the progress of the rank that found them."""

    file: str
    row: int
    size: int
    layout: str
    """Only samples with the same can be stacked."""


def keep(folder: Path, tensors: Mapping[str, Tensor]) -> list[Kept]:
    """`tensors` have a row for each sample."""
    folder.mkdir(parents=True, exist_ok=True)
    file, on_cpu = f"{uuid.uuid4().hex}.safetensors", {name: rows.cpu().contiguous() for name, rows in tensors.items()}
    save_file(on_cpu, folder / file)
    size = sum(rows[0].nbytes for rows in on_cpu.values())
    layout = str([(rows.dtype, *rows.shape[1:]) for rows in on_cpu.values()])
    return [Kept(file, row, size, layout) for row in range(len(on_cpu["inputs"]))]


def assemble(folder: Path, own: Mapping[int, Kept], ranks: Ranks, facts: Row) -> Row:
    """Write the files into the first rank's `folder`. They are the same for any batch size and number of ranks.

    `own` is by the samples' indices. The ranks need not share a disk, and all of them have to call this.
    """
    everyones = {index: kept for share in ranks.gather(own) for index, kept in share.items()}
    files = []
    for number, indices in enumerate(_groups(everyones)):
        shares = ranks.gather({index: _read(folder, own[index]) for index in indices if index in own})
        samples = {index: sample for share in shares for index, sample in share.items()}
        tensors = {name: torch.stack([samples[index][name] for index in indices]) for name in samples[indices[0]]}
        tensors["index"] = torch.tensor(indices, device="cpu")
        files.append(attachment_name(number, digest(sorted(tensors.items()), json.dumps(facts))))
        if ranks.rank == 0:
            (folder / files[-1]).parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / files[-1], {"settings": json.dumps(facts)})
    return {"count": len(everyones), "files": files}


def _groups(kept: Mapping[int, Kept]) -> Iterator[list[int]]:
    by_layout: dict[str, list[int]] = {}
    for index in sorted(kept):
        by_layout.setdefault(kept[index].layout, []).append(index)
    for indices in by_layout.values():
        count = max(1, _FILE_BYTES // kept[indices[0]].size)
        yield from (indices[start : start + count] for start in range(0, len(indices), count))


def _read(folder: Path, kept: Kept) -> dict[str, Tensor]:
    with safe_open(folder / kept.file, "pt") as file:
        return {name: file.get_slice(name)[kept.row : kept.row + 1][0].clone() for name in file.keys()}  # noqa: SIM118
