"""Drop-in beyond classification, on one device and on two gloo ranks."""

from contextlib import closing

import pytest
import torch

from tests.contracts import two_ranks
from tests.contracts.matrix import matrix
from tests.contracts.rank_pair import RankPair
from tests.contracts.tasks_by_hand import CASES, fitted_weights, on_two_ranks
from tests.contracts.test_distributed import skip_without_fsdp2
from tests.contracts.test_drop_in import IN_16_BITS, SETTINGS
from tests.support import assert_same, largest_gap

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")

# The others change the module's class or its layers in ways that are made for the classifier.
OTHERS = ("LBFGS", "bf16-mixed, bf16 layers")
IN_PLAIN_TORCH = [name for name in CASES if "plain torch" in name]


def assert_as_by_hand(with_callback, by_hand, without, atol):
    assert_same(with_callback, by_hand, atol)
    assert largest_gap(*({k: v for k, v in w.items() if "weight" in k} for w in (by_hand, without))) > 1e-3


@pytest.mark.filterwarnings("ignore:eps is close to the rounding step")
@matrix(
    name=(CASES, []),
    setting=([name for name in SETTINGS if name not in OTHERS], ["plain"]),
    without=[(name, setting) for name in IN_PLAIN_TORCH for setting in IN_16_BITS],
)
def test_same_weights_as_by_hand(name, setting):
    torch.compiler.reset()
    setting = SETTINGS[setting]
    results = [
        fitted_weights(name, way, setting.step, setting.package, setting.prepare, setting.others(), **setting.trainer())
        for way in ("callback", "by hand", "without")
    ]
    assert_as_by_hand(*results, atol=1e-5 if name in IN_PLAIN_TORCH else setting.atol)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with closing(RankPair(tmp_path_factory.mktemp("ranks"))) as pair:
        yield pair


@matrix(
    name=(CASES, []),
    setting=(two_ranks.SETTINGS, []),
    without=[(name, "ddp, accumulation, bf16") for name in IN_PLAIN_TORCH],
)
def test_and_on_both_ranks(ranks, name, setting):
    if setting.startswith("fsdp2"):
        skip_without_fsdp2()
    results = [ranks(on_two_ranks, name, way, setting) for way in ("callback", "by hand", "without")]
    for of_rank in zip(*results, strict=True):
        assert_as_by_hand(*of_rank, atol=1e-5 if name in IN_PLAIN_TORCH else 0)
    assert_same(*({k: v for k, v in w.items() if k.endswith(("weight", "bias"))} for w in results[0]))
