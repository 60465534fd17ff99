"""The claims of the segmentation benchmark, on a shorter training."""

from pathlib import Path

import pytest

from benchmarks.segmentation import Segmenter, scenes, scores, train


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist")
@pytest.mark.filterwarnings("ignore:Predictions have collapsed")
def test_the_default_attack_beats_the_cross_entropy_and_training_withstands_it():
    scene, robust_iou = scenes("test", 32), {}
    for method in ("plain", "AdversarialTraining"):
        model = train(Segmenter(), method, count=3200, epochs=2, seed=0)
        accuracy, robust_iou[method] = scores(model, "PGD-20", *scene)
        assert accuracy <= scores(model, "PGD-20 by hand", *scene)[0] < scores(model, "clean", *scene)[0]
    assert robust_iou["AdversarialTraining"] > robust_iou["plain"] + 0.05
