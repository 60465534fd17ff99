"""What a run that goes back to earlier weights needs from `ModelCheckpoint`, which has no public means for it."""

import time
from typing import Any

from lightning.pytorch import Trainer

from lightning_robust.callbacks._base import lightning_callbacks


def is_about_to_save(trainer: Trainer) -> bool:
    """Whether one saves at the end of this batch. Lightning calls them after all other callbacks."""

    def is_due(saver: Any) -> bool:
        if saver._train_time_interval is None:
            return saver._every_n_train_steps > 0 and trainer.global_step % saver._every_n_train_steps == 0
        waited = 0 if saver._last_time_checked is None else time.monotonic() - saver._last_time_checked
        return trainer.strategy.broadcast(waited >= saver._train_time_interval.total_seconds())

    return any(map(is_due, _savers(trainer)))


def ranked_files(trainer: Trainer) -> dict[str, float]:
    """The best so far, with their scores, which tell a file from a later one of the same name."""
    return {path: float(score) for saver in _savers(trainer) for path, score in saver.best_k_models.items()}


def set_aside_ranked_files(trainer: Trainer, but: dict[str, float]) -> None:
    """They lose their rank, and their name unless all files are to be kept. The user may still want their weights."""
    for saver in _savers(trainer):
        scores = saver.best_k_models
        if not (dropped := [path for path, score in scores.items() if but.get(path) != float(score)]):
            continue
        for path in dropped:
            del scores[path]
            is_replaceable = saver.save_top_k != -1 and saver._should_remove_checkpoint(trainer, path, "")
            if is_replaceable and trainer.is_global_zero and saver._fs.exists(path):
                saver._fs.mv(path, f"{path}.collapsed", recursive=True)
        trainer.strategy.barrier()  # the next file's name depends on which exist
        paths = sorted(scores, key=scores.get, reverse=saver.mode == "max") or [""]
        saver.best_model_path, saver.best_model_score = paths[0], scores.get(paths[0])
        saver.kth_best_model_path, saver.kth_value = paths[-1], scores.get(paths[-1], saver.kth_value)


def save_as_latest(trainer: Trainer) -> None:
    """For those that were not due at the last step: renew the files that stand for the run's end."""
    for saver in _savers(trainer):
        if not saver._should_skip_saving_checkpoint(trainer):
            metrics = saver._monitor_candidates(trainer)
            if saver.monitor is None or (saver.monitor in metrics and not saver.best_k_models):
                saver._save_topk_checkpoint(trainer, metrics)
            saver._save_last_checkpoint(trainer, metrics)


def _savers(trainer: Trainer) -> list[Any]:
    return lightning_callbacks(trainer, "ModelCheckpoint")
