"""Checks of the audited data: labels that are not the model's, a biased choice of samples, and training samples."""

import bisect
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from torch.utils import data
from torch.utils._pytree import tree_leaves

from lightning_robust.audit._loaders import stated_indices
from lightning_robust.audit._ranks import Ranks
from lightning_robust.audit._samples import Samples
from lightning_robust.audit._sections.base import Row

_FEWEST_TO_JUDGE = 20
_NEARLY_ALL = 0.9
# How much more often two samples of one label share a prediction than two of different labels do.
_CLEAR_ASSOCIATION = 0.25


def check_data(records: list[Row], samples: Samples, trainer: Any, ranks: Ranks) -> list[str]:
    """The report's doubts about the samples, in any task. All ranks have to call it."""
    doubts = list(samples.doubts)
    indices = [record["index"] for record in records]
    own = 0 if samples.dataset is None else _count_trained_on(trainer, samples.dataset, indices)
    if count := max(ranks.gather(own)):
        doubts.append(
            f"{count:,} of the {len(records):,} samples are in the training data of the module's Trainer, so the "
            "results may be too good. Audit samples that were held out."
        )
    return doubts


def check_labels(records: list[Row], may_be_misnumbered: bool) -> list[str]:
    """Refuses labels that number the classes otherwise than the model does. Returns a doubt if they may."""
    labels = Counter(record["label"] for record in records)
    seen_once = sum(count == 1 for count in labels.values())
    # While many labels came only once, a class that none names may just not have been drawn.
    if len(records) < _FEWEST_TO_JUDGE or seen_once > (1 - _NEARLY_ALL) * len(records):
        return []
    unnamed = sum(record["prediction"] not in labels for record in records)
    if unnamed < _NEARLY_ALL * len(records):
        return []
    found = f"{unnamed:,} of {len(records):,} predictions are classes that no label names"
    fix = "Map the labels to the model's class numbers, or keep only the outputs of the data's classes."
    if not may_be_misnumbered:
        return [f"{found}. Either the model is untrained, or it has other classes for these images than their folders."]
    if _association(records) >= _CLEAR_ASSOCIATION:
        (label, prediction), _ = Counter((r["label"], r["prediction"]) for r in records).most_common(1)[0]
        raise ValueError(
            f"The labels cannot be this model's: {found}, though it tells the labels apart. It takes the label {label} "
            f"for class {prediction}, for example. {fix}"
        )
    return [f"{found}. Either the model is untrained, or the labels are not its own. {fix}"]


def _association(records: list[Row]) -> float:
    """Near 0 for a model that guesses or always gives one answer."""
    same_label, same_prediction = (_pairs(record[key] for record in records) for key in ("label", "prediction"))
    both = _pairs((record["label"], record["prediction"]) for record in records)
    other_label = math.comb(len(records), 2) - same_label
    return both / same_label - (same_prediction - both) / other_label if other_label else 0.0


def _pairs(values: Iterable[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in Counter(values).values())


def check_first_samples(records: list[Row]) -> list[str]:
    """A doubt if the start of a stream is clearly not representative of the rest."""
    labels = [record["label"] for record in records]
    if len(labels) < _FEWEST_TO_JUDGE or labels not in (sorted(labels), sorted(labels, reverse=True)):
        return []
    return [
        "max_samples took the start of a stream that is sorted by class, so later classes are missing. Pass a list or "
        "a DataLoader with a length, which it draws from at random, or leave max_samples out."
    ]


def _count_trained_on(trainer: Any, dataset: data.Dataset, indices: Iterable[int]) -> int:
    """Only the very same items count, and not equal ones: honest splits hold duplicates too."""
    trained: set[Hashable] = set()
    for loader in tree_leaves(trainer.train_dataloader) if getattr(trainer, "global_step", 0) else ():
        # A sampler of the user's own is not run, since that could change the training that is under way.
        drawn = stated_indices(loader) or ()
        if drawn and isinstance(loader.sampler, data.WeightedRandomSampler):
            drawn = loader.sampler.weights.nonzero().flatten().tolist()
        trained.update(_place_in_memory(loader.dataset, index) for index in drawn)
    return sum(_place_in_memory(dataset, index) in trained for index in indices) if trained else 0


def origin_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The data set that holds an item, and its index there. Subclasses may look theirs up in another way."""
    if type(dataset) is data.Subset:
        return origin_of(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is data.ConcatDataset:
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return origin_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _place_in_memory(dataset: Any, index: int) -> Hashable:
    dataset, index = origin_of(dataset, index)
    if type(dataset) is data.TensorDataset:
        return tuple(tensor.data_ptr() + index * tensor.stride(0) * tensor.element_size() for tensor in dataset.tensors)
    return id(dataset), index
