"""Matching the samples of two audits, and refusing those that are not the same."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from lightning_robust.audit._examples import decode
from lightning_robust.audit._report.formatting import counted
from lightning_robust.audit._sections.base import Row

Pair = tuple[Row, Row]
_SAME_DATA = "Audit both models on the same data, with the same split, max_samples and seed."
_ROUNDING = 1  # of a picture's 8 bits


class Pairing(NamedTuple):
    pairs: list[Pair]
    """In the order of A's samples."""
    key: str
    """What matched them: `file_hash`, `input_hash` or `index`."""


def pair_samples(a: Row, b: Row) -> Pairing:
    if len(a["samples"]) != len(b["samples"]):
        raise ValueError(f"A has {counted(len(a['samples']), 'sample')}, and B has {len(b['samples']):,}. {_SAME_DATA}")
    everyone = a["samples"] + b["samples"]
    key = next(key for key in ("file_hash", "input_hash", "index") if all(key in sample for sample in everyone))
    _require_the_same(a["samples"], b["samples"], key)
    # Copies of one input are told apart by their names and labels, and then by their order.
    ordered = (sorted(report["samples"], key=lambda s: (s[key], s.get("name", ""), s["label"])) for report in (a, b))
    pairs = sorted(zip(*ordered, strict=True), key=lambda pair: pair[0]["index"])
    if key == "index":
        _require_the_same_pictures(a, b)
    if a["labels"] == "given":
        _require_the_same_labels(pairs, a["class_names"], b["class_names"], are_known=key != "index")
    return Pairing(pairs, key)


def _require_the_same(of_a: list[Row], of_b: list[Row], key: str) -> None:
    if not (only_in_a := Counter(sample[key] for sample in of_a) - Counter(sample[key] for sample in of_b)):
        return
    first = next(sample for sample in of_a if sample[key] in only_in_a)
    what = {"file_hash": "a file", "input_hash": "an input", "index": "an index"}[key]
    preparation = " Prepare the inputs in the same way, without random augmentation." * (key == "input_hash")
    raise ValueError(
        f"A and B have other samples: {only_in_a.total():,} of A's {len(of_a):,} have {what} that B lacks, such as "
        f"{_named(first)}. {_SAME_DATA}{preparation}"
    )


def _require_the_same_pictures(a: Row, b: Row) -> None:
    """The galleries hold the only inputs that a report without hashes has."""
    of_a, of_b = (
        {example["index"]: decode(example["before"]) for gallery in report["examples"].values() for example in gallery}
        for report in (a, b)
    )
    for index in sorted(of_a.keys() & of_b.keys()):
        one, other = of_a[index].astype(int), of_b[index].astype(int)
        if one.shape != other.shape or np.abs(one - other).max() > _ROUNDING:
            raise ValueError(f"A and B have other samples: their pictures of sample {index} differ. {_SAME_DATA}")


def _require_the_same_labels(
    pairs: list[Pair], names_a: list[str] | None, names_b: list[str] | None, are_known: bool
) -> None:
    """Two models may number one class differently, or spell it differently where the inputs `are_known` to match."""
    in_a, in_b = set(names_a or ()), set(names_b or ())
    for one, other in pairs:
        first, second = one["label"], other["label"]
        agree = first == second
        if names_a and names_b:
            first, second = names_a[first], names_b[second]
            agree = first == second or (agree and are_known and first not in in_b and second not in in_a)
        if not agree:
            raise ValueError(
                f"A and B have other labels: {_named(one)} is {first!r} in A and {second!r} in B. Audit both models "
                "on the same data, with the same class numbers or the same class names."
            )


def _named(sample: Row) -> str:
    return f"sample {sample['index']}" + (f" ({sample['name']})" if "name" in sample else "")
