"""SoftEquivariance has no default strength, so this shows the one that its card and its error give for a group."""

import functools

import pytest

from lightning_robust.callbacks import SoftEquivariance
from lightning_robust.metrics import TransformedAccuracy
from lightning_robust.nets import standard_cnn
from tests.contracts.defaults.ordinary import OneNet, digits, shows_default, trained


@shows_default(SoftEquivariance)
def test_the_advised_setting_keeps_accuracy_under_quarter_turns():
    with pytest.raises(ValueError, match="Start from softness=0,"):
        SoftEquivariance("C4")
    build = functools.partial(standard_cnn, in_channels=1, depth=4, width=8)
    plain, soft = (
        TransformedAccuracy("C4")(trained(OneNet, *callbacks, build=build, epochs=3), *digits()[1])
        for callbacks in ([], [SoftEquivariance("C4", softness=0)])
    )
    assert plain["clean"] > 0.8  # stale batch-norm statistics would make it an easy baseline
    assert soft["mean"] > plain["mean"] + 0.5
