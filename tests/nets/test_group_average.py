"""GroupAverage, against the mean written out, and on models as other libraries make them."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lightning_robust.attacks import PGD
from lightning_robust.metrics import AdversarialAccuracy
from lightning_robust.nets import GroupAverage
from lightning_robust.symmetry import Group, as_group
from lightning_robust.symmetry.internal import Action, Element
from tests.nets.image_models import FOREIGN, MOVES, any_size_cnn, each_turned
from tests.support import Function, fitted, samples, small_cnn


@pytest.mark.parametrize("group", MOVES)
@pytest.mark.parametrize("shape", [(6, 6), (5, 5), (4, 7)])
def test_it_is_invariant_bit_for_bit(group, shape):
    net, x = GroupAverage(any_size_cnn(), group).eval(), torch.rand(3, 2, *shape)
    expected = net(x)
    assert not torch.allclose(net.model(MOVES[group][0](x)), net.model(x))
    assert all(torch.equal(net(move(x)), expected) for move in MOVES[group])


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_it_is_the_mean_written_out_with_its_gradient(mode):
    model, x = any_size_cnn(norm=nn.Identity), torch.rand(3, 2, 4, 7, requires_grad=True)
    found = GroupAverage(model, "D4").train(mode == "train")(x)
    expected = sum(model(side.rot90(turns, (2, 3))) for side in (x, x.flip(2)) for turns in range(4)) / 8
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (found, expected)))


@pytest.mark.parametrize("name", ["C8", "C3", "D6"])
def test_other_rotations_are_those_that_the_metrics_apply(name):
    group, model, x = as_group(name), any_size_cnn().eval(), torch.rand(2, 2, 7, 7)
    copies = [Action(group, "image")(Element((), word), x) for word in group.words]
    torch.testing.assert_close(GroupAverage(model, name).eval()(x), torch.stack(list(map(model, copies))).mean(dim=0))


def test_batch_norm_in_training_does_not_see_how_each_image_lies():
    net, x = GroupAverage(any_size_cnn(), "C4"), torch.rand(4, 2, 5, 5)
    twin = copy.deepcopy(net)
    torch.testing.assert_close(twin(each_turned(x)), net(x))
    torch.testing.assert_close(twin.state_dict(), net.state_dict())
    assert net.model[1].num_batches_tracked == 1


def test_it_stays_exact_in_bfloat16_and_in_channels_last():
    net, x = GroupAverage(any_size_cnn(), "D4").eval(), torch.rand(8, 2, 6, 6)
    turned = each_turned(x).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(net(turned), net(x))
    found = pickle.loads(pickle.dumps(net)).bfloat16()(turned.bfloat16())
    assert found.dtype == torch.bfloat16
    assert torch.equal(found, net.bfloat16()(x.bfloat16()))


def test_attacks_find_the_logits_behind_saturated_probabilities():
    model, (x, y) = fitted(small_cnn()).eval(), samples(24, seed=1)
    net = GroupAverage(Function(model, lambda net, x: (1000 * net(x)).softmax(dim=1)), "C2").eval()
    torch.testing.assert_close(net(x).sum(dim=1), torch.ones(24))
    y = net(x).argmax(dim=1)
    assert AdversarialAccuracy(PGD(0.3))(net, x, y) == 0


def test_one_logit_and_a_squeezed_output_keep_their_shapes():
    binary = Function(any_size_cnn(), lambda net, x: net(x)[:, 0])
    assert GroupAverage(binary, "C4")(torch.rand(3, 2, 4, 4)).shape == (3,)
    squeezing = Function(any_size_cnn(), lambda net, x: net(x).squeeze())
    assert GroupAverage(squeezing, "C4").eval()(torch.rand(1, 2, 4, 4)).shape == (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOREIGN)
def test_it_takes_timm_and_hugging_face_models(name):
    net, x = GroupAverage(FOREIGN[name](), "D4"), torch.rand(4, 3, 16, 16)
    net(x).sum().backward()
    assert torch.equal(net.eval()(each_turned(x).flip(3)), net(x))
    assert net(x).shape == (4, 4)


@pytest.mark.parametrize("group", ["SO(2)", "shifts(2)", "C90", Group(finite_generators=[[[1, 1], [0, -1]]])])
def test_it_refuses_a_group_that_it_cannot_average_over(group):
    with pytest.raises(ValueError, match="rotations and mirrors of the plane"):
        GroupAverage(small_cnn(), group)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (nn.Conv2d(1, 2, 1), torch.rand(2, 1, 4, 4), "maps, tokens or labels"),
        (Function(nn.Flatten(), lambda net, x: net(x).argmax(dim=1)), torch.rand(2, 1, 4, 4), "or labels"),
        (nn.Flatten(), torch.rand(2, 16), "batch, channels, height, width"),
        (nn.Flatten(), torch.rand(2, 8, 8, 3), "batch, channels, height, width"),
        (nn.Flatten(), torch.ones(2, 1, 4, 4, dtype=torch.uint8), "floating-point images"),
        (nn.Sequential(nn.Linear(6, 1), nn.Flatten()), torch.rand(2, 1, 4, 6), "makes these 4x6 images 6x4"),
    ],
)
def test_it_refuses_what_it_cannot_average(model, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GroupAverage(model, "C4")(x)
