"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.geometric._peak_memory import peak_bytes
from lightning_robust.geometric._plot import picture_of
from lightning_robust.geometric._validate import Validator
