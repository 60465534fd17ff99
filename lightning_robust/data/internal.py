"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.data._audited_folder import AuditedFolder
from lightning_robust.data._base import ImageDataModule
from lightning_robust.data._class_matching import ModelClasses, check_new_names
from lightning_robust.data._imagenet import ID as WORDNET_ID
from lightning_robust.data._imagenet import imagenet_classes
from lightning_robust.data._images import Size, centre_crop
from lightning_robust.data._record import (
    DataRecord,
    as_entry,
    class_names_of,
    read_entry,
    read_record,
    record_of_classes,
)
