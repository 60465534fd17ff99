"""Which of a step's losses and accuracies shows its prediction, where they do not count alike."""

from torch import Tensor, nn

from lightning_robust.core.discovery.batch_reader import Path
from lightning_robust.core.discovery.choice.prediction import feeds, logits_of
from lightning_robust.core.discovery.choice.same_classes import class_count, decide_alike
from lightning_robust.core.discovery.watch.score_uses import Use
from lightning_robust.core.discovery.watch.step_watch import ModuleCall, Watch
from lightning_robust.core.step_task import TORCH_IGNORE_INDEX


def overruling_accuracy(watch: Watch, uses: list[Use], first: Use) -> Use | None:
    """The accuracy to follow in place of the `first` use: as after a margin in the loss, or with another threshold."""
    if first.kind == "regression":
        return None
    predictions = (use for use in uses if use.kind == "prediction")
    accuracies = [use for use in predictions if class_count(use.scores) == class_count(first.scores)]
    if len({use.subset for use in accuracies}) > 1:  # those of classes or of subgroups
        accuracies = [use for use in accuracies if use.subset is None]
        if first.kind == "prediction" and first.subset is not None:
            return next((use for use in (*accuracies, *uses) if use.subset is None), None)
    main = next(iter(of_the_main_call(watch, [first, *accuracies])), first)
    if main is not first:
        return main
    if first.kind == "prediction" or any(_counts_alike(watch, accuracy, first) for accuracy in accuracies):
        return None
    return next(iter(accuracies), None)


def of_the_main_call(watch: Watch, uses: list[Use]) -> list[Use]:
    """If the same networks run on several versions of the inputs: the uses of the unchanged ones, or of the first."""
    calls = [_calls_behind(watch, use) for use in uses]
    if len(set(calls)) < 2 or any(_settings(each) != _settings(calls[0]) for each in calls):
        return []
    if len(set().union(*calls)) < sum(map(len, set(calls))):  # as with two heads on one backbone
        return []
    main = next((each for each in calls if each[0].takes_inputs_alone), calls[0])
    return [use for use, each in zip(uses, calls, strict=True) if each == main]


def measures_plain_forward(watch: Watch, module: nn.Module, label_path: Path | None) -> bool:
    """Whether a loss or accuracy takes what the module returns for the batch's inputs, and the labels as they are."""
    outputs = (logits_of(call) for call in watch.calls if call.module is module and call.takes_inputs_alone)
    points = {output.point for output in outputs if output is not None}
    plain = (use for use in watch.uses if use.kind != "regression" and use.scores.are_logits)
    return any(use.scores.point in points and use.label_origin.point == label_path for use in plain)


def _counts_alike(watch: Watch, accuracy: Use, loss: Use) -> bool:
    drops_more = accuracy.subset is not None and loss.subset is None
    if drops_more and loss.ignore_index in (None, TORCH_IGNORE_INDEX):
        return False
    if accuracy.ignore_index not in (None, loss.ignore_index):
        return False
    return _calls_behind(watch, accuracy) == _calls_behind(watch, loss) and decide_alike(accuracy.scores, loss.scores)


def _calls_behind(watch: Watch, use: Use) -> tuple[ModuleCall, ...]:
    return tuple(call for call in watch.calls if call.is_network and feeds(call, use.sources))


def _settings(calls: tuple[ModuleCall, ...]) -> list[object]:
    """All but the tensors. A number among the arguments may choose a member."""
    arguments = ((*call.arguments[0], *call.arguments[1].values()) for call in calls)
    plain = [[repr(value) for value in each if not isinstance(value, Tensor)] for each in arguments]
    return [*(call.module for call in calls), *plain]
