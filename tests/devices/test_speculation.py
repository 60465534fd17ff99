import pytest
import torch

from lightning_robust.core.speculation import Speculation, rarely
from tests.devices.simulator import counting_waits


class Work:
    """Makes three checks, of which one finds something if `is_odd`."""

    def __init__(self, device, is_odd):
        self.flags, self.calls = torch.tensor([[False, False], [False, is_odd], [False, False]], device=device), 0

    def __call__(self):
        self.calls += 1
        return [rarely(flags) for flags in self.flags]


def test_the_flags_of_nested_work_are_read_once(gpu):
    work = Work(gpu, is_odd=False)
    with counting_waits() as waits:
        result = Speculation().run(lambda: [Speculation().run(work) for _ in range(2)])
    assert (result, work.calls, waits.total()) == ([[False] * 3] * 2, 2, 1)


def test_a_wrong_guess_is_made_good_and_not_repeated(gpu):
    speculation, odd, usual = Speculation(), Work(gpu, is_odd=True), Work(gpu, is_odd=False)
    assert [speculation.run(odd) for _ in range(3)] == [[False, True, False]] * 3
    assert odd.calls == 4
    speculation.run(usual)
    with counting_waits() as waits:
        speculation.run(usual)
    assert waits.total() == 1


@pytest.mark.parametrize(("is_odd", "expected"), [(True, ValueError), (False, ZeroDivisionError)])
def test_an_error_that_follows_a_wrong_guess_gives_way_to_its_cause(device, is_odd, expected):
    def checked():
        if any(Work(device, is_odd)()):
            raise ValueError
        return 1 / 0

    with pytest.raises(expected):
        Speculation().run(checked)
