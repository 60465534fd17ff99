"""Writes docs/api.md from the docstrings. Run: make docs"""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import docstring_parser

import lightning_robust

INTRODUCTION = "# API reference\n\nEvery public name. `make docs` writes this page from the docstrings.\n"
INTERNAL = {"core"}


def signature(name: str, function: object) -> str:
    """From the source and without annotations, so that it reads the same under any Python."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for argument in ast.walk(arguments):
        argument.annotation = None
    return f"{name}({ast.unparse(arguments)})"


def is_ours(value: object) -> bool:
    return getattr(value, "__module__", "").startswith(lightning_robust.__name__)


def described(value: object) -> list[str]:
    text = re.split(r"\n\s*Example:\n", inspect.cleandoc(value.__doc__ or ""))[0]
    parsed = docstring_parser.parse(text, docstring_parser.Style.GOOGLE)
    entries = [
        f"- {'`.' if entry.args[0] == 'attribute' else '`'}{entry.arg_name}`: {' '.join(entry.description.split())}"
        for entry in parsed.params
    ]
    returns = parsed.returns and f"Returns: {parsed.returns.description}"
    return list(filter(None, [parsed.short_description, parsed.long_description, "\n".join(entries), returns]))


def members(kind: type) -> str:
    lines = []
    for name in sorted(name for name in dir(kind) if not name.startswith("_")):
        member = inspect.getattr_static(kind, name)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if inspect.isfunction(function) and is_ours(function) and function.__doc__:
            call = name if isinstance(member, property) else signature(name, function)
            lines.append(f"- `.{call}`: {described(function)[0]}")
    return "\n".join(lines)


def entry(name: str, value: object) -> str:
    function = value.__init__ if inspect.isclass(value) else value
    has_source = inspect.isfunction(function) and inspect.unwrap(function).__code__.co_filename.endswith(".py")
    call = f"`{signature(name, function)}`" if has_source and is_ours(function) else ""
    fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None)
    if fields and not call:
        parameters = [part.replace(annotation=part.empty) for part in inspect.signature(value).parameters.values()]
        call = f"`{name}{inspect.Signature(parameters)}`"
    blocks = [f"### {name}", call, *described(value), members(value) if inspect.isclass(value) else ""]
    return "\n\n".join(filter(None, blocks)) + "\n"


def reference() -> str:
    packages = (found.name for found in pkgutil.iter_modules(lightning_robust.__path__) if found.ispkg)
    inner = [name for name in packages if name not in INTERNAL]
    names = [lightning_robust.__name__, *(f"{lightning_robust.__name__}.{name}" for name in inner)]
    blocks = [INTRODUCTION, " · ".join(f"[{name.split('.')[-1]}](#{name.replace('.', '')})" for name in names) + "\n"]
    for package in map(importlib.import_module, names):
        blocks.append(f"## {package.__name__}\n\n{inspect.cleandoc(package.__doc__)}\n")
        for name in package.__all__:
            value = getattr(package, name)
            blocks.append(entry(name, value) if callable(value) else f"### {name}\n\n`{value!r}`\n")
    return "\n".join(blocks)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
