"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.metrics._accuracy import survivors_among
from lightning_robust.metrics._found_errors import listening_for_errors
from lightning_robust.metrics._results import computed, flattened, fresh_copy, update_takes
from lightning_robust.metrics._transfer import PAIRS_LEFT_OUT, draw_rates
