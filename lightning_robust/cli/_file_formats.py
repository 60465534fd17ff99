"""Telling a file's format by its content, and naming those that are not loaded."""

import re
import zipfile
from pathlib import Path

_SAVE = "torch.save(model.state_dict(), path)"
_FROM_PYTORCH = f"An audit needs the PyTorch model. Save that with {_SAVE}."
_UNPACK = "Unpack it, and name the weights inside."
_HEAD_BYTES = 4096

# By a pattern for the first bytes of the file.
_BY_START = {
    rb"\Z": "damaged: it is empty. Copy or save it again.",
    rb"version https://git-lfs": "a Git LFS pointer, and not the weights. Fetch them with: git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|\?xml)": "an HTML or XML page. Download the raw file instead.",
    rb'\s*\{.*"weight_map"': f"the index of sharded weights. Load the model from their folder, and save it: {_SAVE}.",
    rb'\s*\{\s*"': "a JSON file. Name the file of weights instead.",
    rb"\x89HDF": f"an HDF5 file, as Keras writes. {_FROM_PYTORCH}",
    rb"\x93NUMPY": f"a NumPy array (npy). Put the weights into the model, and save it with {_SAVE}.",
    rb"GGUF": f"a GGUF file. {_FROM_PYTORCH}",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": f"an ONNX model. {_FROM_PYTORCH}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": f"a compressed archive, such as tar.gz. {_UNPACK}",
    # torch.save's format before 1.6 is a pickle too, which starts with a long integer.
    rb"\x80[\x02-\x05](?!\x8a\x0a)": f"a plain pickle, and loading that could run code. Save it with {_SAVE}.",
}
# By a pattern for the name of any member of a zip archive. The first that fits counts.
_BY_MEMBER = {
    r"[^/]*/constants\.pkl": "TorchScript. Save its weights: torch.save(torch.jit.load(path).state_dict(), new).",
    r"([^/]*/)?(archive_format|serialized_exported_program\.json)": (
        "a program from torch.export. Save its weights: torch.save(torch.export.load(path).state_dict, new)."
    ),
    r"[^/]*/data\.pkl": None,  # torch.save's own
    r"model\.weights\.h5": f"a Keras model. {_FROM_PYTORCH}",
    r"[^/]*\.npy": f"an archive of NumPy arrays (npz). Put the weights into the model, and save it with {_SAVE}.",
    r".*": f"a zip archive. {_UNPACK}",
}


def is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of its header in 8 bytes, and the header is JSON."""
    return _head(path)[4:9] == b"\0\0\0\0{"


def refuse_other_formats(path: Path) -> None:
    """Lets through what `torch.save` may have written."""
    head = _head(path)
    if head.startswith(b"PK"):
        verdict = _verdict_on_archive(path)
    else:
        verdict = next((text for start, text in _BY_START.items() if re.match(start, head, re.DOTALL)), None)
    if verdict is not None:
        raise ValueError(f"{path} is {verdict}")


def _verdict_on_archive(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return "damaged: its end is missing, as after an interrupted download. Copy or save it again."
    return next((text for member, text in _BY_MEMBER.items() if any(re.fullmatch(member, n) for n in names)), None)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
