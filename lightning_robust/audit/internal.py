"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.audit._audit import LoaderOfFolder, Submodule
from lightning_robust.audit._runner import warnings_into
from lightning_robust.audit._samples import EMPTY_DATA_SET
from lightning_robust.audit._settings import LabelSource
