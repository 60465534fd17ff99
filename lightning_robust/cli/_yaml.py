"""Reading YAML files as people write and save them."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lightning_robust.cli._text_settings import full_path, may_take_text, takes_only_text

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
FRACTION = re.compile(rf"({_NUMBER}) */ *({_NUMBER})$")
_EXPONENT = re.compile(rf"[-+]?{_NUMBER}[eE][-+]?\d+$")
_PADDED = re.compile(r"0\d+$")
_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


def read_number(text: str) -> float:
    """`8/255` or `0.03`."""
    fraction = FRACTION.match(text.strip())
    if fraction and not float(fraction[2]):
        raise ValueError(f"{text} divides by zero.")
    return float(fraction[1]) / float(fraction[2]) if fraction else float(text)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _problem(key, f"the key {key.value!r} is there twice, and one value would be lost")
            seen.add(key.value)
        for key, value in node.value:
            if key.value == "class_path" and value.tag == _NULL:
                raise _problem(key, "class_path is empty, and has to name a class")
        return super().construct_mapping(node, deep)

    def construct_number(self, node: Any) -> float:
        try:
            return read_number(node.value)
        except ValueError as error:
            raise _problem(node, str(error).rstrip(".")) from error

    def construct_whole_number(self, node: Any) -> int:
        return int(node.value) if _PADDED.match(node.value) else self.construct_yaml_int(node)  # 010 is not 8


for _pattern in (FRACTION, _EXPONENT):
    _Loader.add_implicit_resolver("!number", _pattern, list("-+.0123456789"))
_Loader.add_constructor("!number", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def _retag(node: Any, keys: list[str], class_path: str | None, seen: set[Any]) -> None:
    """YAML types a value by its looks. Here the setting decides: `"8/255"` may be a number, and `007` a name."""
    if node in seen:  # an alias
        return
    seen.add(node)
    key = keys[-1] if keys else ""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(item, keys, class_path, seen)
    elif isinstance(node, yaml.MappingNode):
        named = next((value.value for name, value in node.value if name.value == "class_path"), None)
        class_path = class_path if key == "init_args" else named and str(full_path(key, named))
        for name, value in node.value:
            _retag(value, [*keys, str(name.value)], class_path, seen)
    elif node.tag != _NULL and (node.tag != _TEXT or FRACTION.match(node.value.strip())):
        if takes_only_text(key, class_path, is_top_level=len(keys) == 1):
            node.tag = _TEXT
        elif node.tag == _TEXT and not may_take_text(key):
            node.tag = "!number"


def _problem(node: Any, text: str) -> Exception:
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(f"There is no config file {path}. Check the path.")
    settings = parse_yaml(path.read_bytes(), str(path))  # from bytes, PyYAML reads a byte-order mark and UTF-16
    if not isinstance(settings, dict) or not settings:
        raise ValueError(f"{path} holds no settings. Expected lines such as 'trainer:' or 'model:'.")
    return settings


def read_class_map(path: Path) -> dict[str, str]:
    """Both sides are text as it was written, so that `no` and `007` stay names."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path} for --class-map. Check the path.")
    content, classes = path.read_bytes(), {}
    with _naming_the_line(content, str(path)):
        root = yaml.compose(content, yaml.BaseLoader)
        if not isinstance(root, yaml.MappingNode) or not root.value:
            raise ValueError(f"{path} is no class map. Write a line such as 'my_cats: tabby' for each folder.")
        for folder, name in root.value:
            if not all(isinstance(node, yaml.ScalarNode) and node.value.strip() for node in (folder, name)):
                raise _problem(folder, "a folder needs one class, as in 'my_cats: tabby'")
            if (key := folder.value.strip().rstrip("/")) in classes:
                raise _problem(folder, f"the folder {key!r} is there twice")
            classes[key] = name.value.strip()
    return classes


def parse_yaml(content: bytes | str, source: str, key: str = "") -> Any:
    """`key` is the setting that the content is the value of."""
    with _naming_the_line(content, source):
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return None
        _retag(root, [key] if key else [], None, set())
        return loader.construct_document(root)


@contextmanager
def _naming_the_line(content: bytes | str, source: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        line = (error.problem_mark or error.context_mark).line + 1
        raise ValueError(f"{source}, line {line}: {error.problem}.{hint}") from error
    except yaml.reader.ReaderError as error:
        line = len(content[: error.position + 1].splitlines())
        raise ValueError(f"{source}, line {line}: {error.reason}. Save the file as UTF-8 text.") from error


def as_argument(settings: dict[str, Any] | list[Any]) -> str:
    """Plain YAML, in which no text can be taken for a number."""
    return yaml.dump(settings, Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> Any:
        return self.represent_scalar(_TEXT, data, style='"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_multi_representer(dict, _Dumper.represent_dict)  # for its subclasses too
