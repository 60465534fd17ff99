"""What the test of two ranks in test_audit_tasks.py runs."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_robust.audit import audit
from lightning_robust.tasks import Segmentation
from tests.audit.test_audit_own_threat import LINE, some_metrics
from tests.audit.test_audit_samples import threshold
from tests.core.test_following_steps import batches
from tests.tasks.test_task_of_the_step import LABELS, VALUES, WITH_VOID, X, maps, vectors


def reports():
    torch.manual_seed(0)
    labeller = vectors()
    labels = torch.cat([LABELS[:, :1].bool(), labeller(X)[:, 1:] > 0], dim=1).long()
    cases = [(maps(), WITH_VOID, Segmentation(255)), (vectors(), VALUES, None), (labeller, labels, None)]
    return [
        audit(model, batches(X[:11], y[:11], size=4), 0.02, task=task, examples=3, progress=False).to_dict()
        for model, y, task in cases
    ]


def with_evidence(folder):
    """The second rank has a folder of its own, as on another machine."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    settings = {"metrics": some_metrics(), "keep_adversarial": True, "progress": False}
    return audit(threshold, LINE, 0.1, folder=folder / str(rank), **settings).to_dict()


def alone():
    return audit(threshold, LINE, 0.1, metrics=some_metrics(), distributed=False, progress=False).extra_metrics


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    results = reports(), with_evidence(folder), alone() if dist.get_rank() else None
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
