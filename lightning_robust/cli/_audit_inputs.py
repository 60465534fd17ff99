"""The module, the data and the weights of an audit, and how they may differ from what was trained."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import seed_everything
from torch import nn

from lightning_robust.audit.internal import LabelSource
from lightning_robust.cli._arguments import IMAGE_FOLDER, Section
from lightning_robust.cli._audit_folder import classes_of, training_paths
from lightning_robust.cli._audit_preprocessing import OwnPreprocessing, check_bounds, choose_size
from lightning_robust.cli._audit_trial import fit_channels_and_count_outputs
from lightning_robust.cli._changed_settings import changed_settings
from lightning_robust.cli._checkpoints import load_weights, note_on_float_type, read_checkpoint
from lightning_robust.cli._loaded_weights import LoadedWeights
from lightning_robust.cli._pretrained.loading import load_pretrained
from lightning_robust.cli._pretrained.location import Location, locate, refuse_file_of_pretrained
from lightning_robust.cli._pretrained.model import Pretrained
from lightning_robust.cli._rebuilding import (
    build,
    saved_data_settings,
    saved_settings,
    with_saved_class,
    with_saved_data,
)
from lightning_robust.cli._yaml import read_class_map
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.transfer_hooks import own_hook
from lightning_robust.core.random_state import RandomState
from lightning_robust.core.shadowing import shadowed
from lightning_robust.data.internal import (
    AuditedFolder,
    DataRecord,
    ImageDataModule,
    ModelClasses,
    check_new_names,
    class_names_of,
    read_entry,
    read_record,
    record_of_classes,
)

_AUDITED_FOLDER = "lightning_robust.data.internal.AuditedFolder"


class AuditInputs:
    """Building it reads the checkpoint, so that a bad one fails before the data is set up.

    Attributes:
        name: That of the checkpoint or of the pretrained model.
        labels: Where they come from.
        details: What was audited, and the differences from training that do no harm, for the report.
        caveats: Reasons why the result may not be that of the trained model on unseen samples.
    """

    def __init__(self, options: Namespace, model: Section, data: Section) -> None:
        self._options, self._data, given = options, data, options.checkpoint
        self._location = None if given is None else locate(given, model.class_path is not None)
        if self._location is not None:
            _check_pretrained(self._location, options, model, data)
        self._path = path = None if given is None or self._location else Path(given).expanduser()
        self._checkpoint = {} if path is None else read_checkpoint(path)
        self._record = read_record(self._checkpoint)
        if path is not None and model.class_path is None and read_entry(self._checkpoint)["module"] is None:
            refuse_file_of_pretrained(path)
        self._model = model if self._location else with_saved_class(model, self._checkpoint)
        self._saved = {} if self._location else saved_settings(self._model, self._checkpoint)
        self._class_map = {} if options.class_map is None else read_class_map(Path(options.class_map).expanduser())
        self._pretrained: Pretrained | None = None
        self._preprocessing: OwnPreprocessing | None = None
        self._saved_data: dict[str, Any] = {}
        self._loaded = LoadedWeights()
        self.name = self._location.title if self._location else None if path is None else path.name
        self.details = {"Checkpoint": self.name or "None"}
        self.labels: LabelSource = "given"
        self.caveats: list[str] = []
        self.class_names: list[str] | None = None
        self._has_training_seed = self._data_drew = False

    def build(self) -> tuple[nn.Module, Any]:
        """The module, and whatever has the data loader: a data module, or the module again."""
        split, seed = self._options.split, self._options.seed_everything
        self._data = with_saved_data(self._data, self._checkpoint, self._model, split)
        if self._data.class_path is None and "root" in self._data.keys:
            self._data = self._data._replace(class_path=IMAGE_FOLDER)
        if self._data.class_path is None and self._data.keys:
            raise ValueError(f"The data's settings {sorted(self._data.keys)} have no class. Name one with --data.")
        self._saved_data = saved_data_settings(self._data, self._checkpoint)
        seed = None if isinstance(seed, bool) else seed
        recorded_seed = None if self._record is None else self._record.global_seed
        self._has_training_seed = seed is not None and recorded_seed in (None, seed)
        seed_everything(seed or 0, workers=True, verbose=False)  # the ranks have to split alike
        if self._data.class_path == IMAGE_FOLDER:
            return self._build_with_folder()
        if self._class_map or self._options.class_order:
            option = "--class-map" if self._class_map else "--class-order"
            raise ValueError(f"{option} matches class folders to the model's classes. Give --data a folder.")
        module = self._build_module()
        before = RandomState(())
        source = module if self._data.class_path is None else build("data", self._data, self._saved_data)
        self._data_drew = before.has_advanced()
        if own_hook(source, f"{split}_dataloader") is None:
            raise ValueError(
                f"{type(source).__name__} has no {split}_dataloader(). Give --data a LightningDataModule that has "
                "one, such as DigitsDataModule, or choose another --split."
            )
        if isinstance(source, ImageDataModule):
            source._restored = self._record
        return module, source

    def _build_with_folder(self) -> tuple[nn.Module, AuditedFolder]:
        """The folder comes first, so that a mistake in it does not wait for a download."""
        folder = build("data", self._data._replace(class_path=_AUDITED_FOLDER), self._saved_data)
        folder._restored = self._record
        folder.choose_split(self._options.split, may_split_training_set=self._location is None)
        self.labels = "given" if folder.has_labels else "predicted"
        if self._class_map and not folder.has_labels:
            raise ValueError(f"--class-map matches class folders, and {folder.root} has only images. Leave it out.")
        module = self._build_module(folder.image_size if "image_size" in self._data.keys else None)
        if self._pretrained is not None:
            shape = self._pretrained.preprocessing.shape
            folder.read_as(folder.image_size, self._pretrained.preprocessing)
        else:
            size = choose_size(folder, module, self._model, self._data, self._saved_data, self._checkpoint)
            self._preprocessing = OwnPreprocessing(folder, module, self._options, *size)
            shape = self._preprocessing.shape
        if "batch_size" not in self._data.keys:
            folder.limit_batch_size(shape)
        return module, folder

    def _build_module(self, image_size: int | None = None) -> nn.Module:
        if self._location is not None:
            self._pretrained = load_pretrained(self._location, image_size)
            return self._pretrained.module
        before = RandomState(())
        with self._watching_weights():
            module = build("model", self._model, self._saved)
        if not isinstance(module, nn.Module):
            raise TypeError(f"--model has to give an nn.Module, and {self._model.class_path} gave {module!r}.")
        if self._path is None and not before.has_advanced():
            self._loaded.note_files(module)
        return module

    def _watching_weights(self) -> AbstractContextManager[None]:
        return self._loaded.watching() if self._options.checkpoint is None else nullcontext()

    @contextmanager
    def watching_setup(self, source: Any) -> Iterator[None]:
        """Notes whether the data's own hooks draw global random numbers, and which weights any hook loads."""

        def watched(hook: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(hook)
            def run(*args: Any, **kwargs: Any) -> None:
                before = RandomState(())
                hook(*args, **kwargs)
                self._data_drew |= before.has_advanced()

            return run

        with ExitStack() as stack:
            stack.enter_context(self._watching_weights())
            for name in ("prepare_data", "setup") if hasattr(source, "prepare_data") else ():
                if (hook := own_hook(source, name)) is not None:
                    stack.enter_context(shadowed(source, name, watched(hook)))
            yield

    def load(self, module: nn.Module, source: Any) -> None:
        """After the Trainer has set both up, since a module may make its layers only then."""
        split = self._options.split
        checkpoint, self._checkpoint = self._checkpoint, {}  # it may hold an optimiser's state too
        if self._record is not None and not isinstance(source, ImageDataModule):
            self._record.check_classes(record_of_classes(source, None))
        weights = "" if self._path is None else load_weights(module, checkpoint, self._path)
        cast = "" if self._path is None else note_on_float_type(module, checkpoint)
        changes = [changed_settings(module, checkpoint.get("hyper_parameters", {}))]
        if source is not module:
            changes.append(changed_settings(source, checkpoint.get("datamodule_hyper_parameters", {})))
        doubts = [self._doubt_about_weights(module), self._doubt_about_samples(source, split)]
        self.caveats += filter(None, [*doubts, *(change.of_result for change in changes)])
        data = "the module" if source is module else _written(self._data, self._saved_data)
        self.details |= {"Module": _written(self._model, self._saved), "Data": f"The {split} set of {data}"}
        if weights:
            self.details["Weights"] = weights
        if harmless := " ".join(filter(None, [cast, *(change.harmless for change in changes)])):
            self.details["Changed since training"] = harmless
        if self._pretrained is not None:
            self._note_pretrained(self._pretrained, source)
        if isinstance(source, AuditedFolder):
            hparams = [checkpoint.get(key) for key in ("hyper_parameters", "datamodule_hyper_parameters")]
            self._label_folder(module, source, training_paths(*hparams, *self._options.training_data))
        else:
            self.class_names = self.class_names if self._pretrained else self._class_names(module, source)
            check_new_names(ModelClasses(names=self.class_names), self._options.class_names or ())

    def _note_pretrained(self, pretrained: Pretrained, source: Any) -> None:
        shape, names = pretrained.preprocessing.shape, pretrained.classes.names
        self.details["Module"] = f"{pretrained.description}, on images of {shape[1]} by {shape[2]} pixels"
        self.caveats += pretrained.doubts
        self.class_names = list(names) if names else class_names_of(source)
        if not isinstance(source, AuditedFolder):
            DataRecord("", list(names) if names else None).check_classes(record_of_classes(source, None))
            batch = next(iter(getattr(source, f"{self._options.split}_dataloader")()))
            found = BatchReader(self._options.input_key, self._options.target_key).inputs(batch).shape[1:]
            if found != shape:
                raise ValueError(
                    f"The model takes images of shape {shape}, and the data gives {tuple(found)}. Resize them, or give "
                    "--data a folder of images, which gets the model's own preprocessing."
                )

    def _label_folder(self, module: nn.Module, folder: AuditedFolder, trained_on: list[Path]) -> None:
        options, outputs = self._options, None
        if self._preprocessing is not None:
            outputs = fit_channels_and_count_outputs(module, folder, self._preprocessing, options)
            self.details["Preprocessing"] = self._preprocessing.describe()
        elif self._pretrained is not None:
            self.details["Preprocessing"] = self._pretrained.describe_preprocessing()
        classes = classes_of(outputs, self._pretrained, self._record, options.class_names)
        classes = classes._replace(order=options.class_order)
        self.class_names = list(classes.names) if classes.names else None
        if folder.has_labels:
            self.class_names, self.details["Labels"] = folder.match_classes(classes, self._class_map)
            self.labels = "named" if folder.names_its_classes else "given"
        self.caveats += folder.leave_out_trained(self._record, trained_on) + folder.doubts_about_files()
        self.details["Images"] = folder.describe()
        if self._path is not None and folder.is_flat and not (self._record and self._record.probes):
            self.details["Images"] += " The checkpoint does not say whether it was trained on them."
        if folder.trainer is None or folder.trainer.is_global_zero:  # now, and not after hours of work
            print(*filter(None, map(self.details.get, ("Images", "Labels", "Preprocessing"))), flush=True)

    def _doubt_about_weights(self, module: nn.Module) -> str | None:
        if self._options.checkpoint is not None or not (missing := self._loaded.missing_from(module)):
            return None
        return (
            f"No checkpoint was given, and {len(missing)} of the module's weights, such as {missing[0]}, were not "
            "seen to be loaded. Give a checkpoint, or have --model call load_state_dict."
        )

    def _doubt_about_samples(self, source: Any, split: str) -> str | None:
        """What our data modules can prove about their own split, they have refused by now."""
        record = self._record
        if self._data_drew and not self._has_training_seed:
            return (
                "Setting up the data drew global random numbers. If they split it, training samples are among those "
                "audited. Give the split a generator of its own, or give the training run's --seed_everything."
            )
        if not isinstance(source, ImageDataModule) or self._path is None:
            return None
        if split == "test" or source._has_val_set:
            if record is None or isinstance(source, AuditedFolder):  # which checks its images once they have labels
                return None
            return next(iter(record.doubts_about(source._set(split))), None)
        if "seed" in self._data.keys or (record is not None and record.probes):
            return None
        return (
            "The checkpoint does not record its validation split, so training samples may be among those audited. "
            "Give the training run's --data.seed and --data.val_fraction, or audit the test set."
        )

    def _class_names(self, module: nn.Module, source: Any) -> list[str] | None:
        """Those of training, unless the data spells them otherwise, or the model may have outputs to spare."""
        own, recorded = class_names_of(source), self._record and self._record.classes
        if not recorded:
            return own
        if own is None:
            return recorded if getattr(module, "hparams", {}).get("num_classes") == len(recorded) else None
        return recorded if own == recorded[: len(own)] else own


def _check_pretrained(location: Location, options: Namespace, model: Section, data: Section) -> None:
    """Before anything is downloaded."""
    if model.class_path is not None or model.keys:
        raise ValueError(
            f"{location.name} names its own class and settings. Leave --model out, or name its file of weights."
        )
    if options.mean is not None or options.std is not None:
        raise ValueError(f"{location.name} gives its own normalisation, and takes pixels. Leave --mean and --std out.")
    check_bounds(options.bounds)
    if data.class_path is None and "root" not in data.keys:
        raise ValueError(f"{location.name} needs images to be audited on. Give their folder, as in --data photos/.")


def _written(section: Section, saved: dict[str, Any]) -> str:
    flags = {name.partition(".")[2]: value for name, value in section.flags}
    return f"{section.class_path}({', '.join(f'{k}={v}' for k, v in (saved | section.settings | flags).items())})"
