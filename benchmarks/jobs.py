"""Studies made of many training runs: their options, their kept results and their tables."""

import argparse
import dataclasses
import hashlib
import json
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

Settings = TypeVar("Settings")


def parser_for(description: str | None, *kinds: type, **choices: Iterable[str]) -> argparse.ArgumentParser:
    """With an option for each field of these dataclasses."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in (field for kind in kinds for field in dataclasses.fields(kind)):
        how = {"type": field.type, "choices": choices.get(field.name)}
        how = {"action": "store_true"} if field.type is bool else how
        parser.add_argument(f"--{field.name.replace('_', '-')}", default=field.default, help="%(default)s", **how)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2, help="processes with one thread each")
    return parser


def settings_from(options: argparse.Namespace, kind: type[Settings]) -> Settings:
    return kind(**{field.name: getattr(options, field.name) for field in dataclasses.fields(kind)})


def folder_for(settings: object, parent: Path) -> Path:
    """Other settings get another folder, so that a resumed study never mixes them."""
    text = json.dumps(dataclasses.asdict(settings), indent=1)
    folder = parent / hashlib.sha256(text.encode()).hexdigest()[:10]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "settings.json").write_text(text)
    return folder


def kept(path: Path, compute: Callable[[], dict]) -> dict:
    if not path.exists():
        (unfinished := path.with_suffix(".part")).write_text(json.dumps(compute()))
        unfinished.replace(path)
        print(f"Finished {path.stem}", flush=True)
    return json.loads(path.read_text())


def in_parallel(function: Callable, jobs: Sequence, workers: int) -> list:
    if workers == 1:
        return list(map(function, jobs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return list(pool.map(function, jobs))


def by_row(names: Iterable[str], results: Iterable[dict]) -> dict[str, dict[str, list]]:
    """For each name and key, the values of all results of that name."""
    rows: dict[str, dict[str, list]] = {}
    for name, result in zip(names, results, strict=True):
        for key, value in result.items():
            rows.setdefault(name, {}).setdefault(key, []).append(value)
    return rows


def spread(values: Sequence[float], scale: float, decimals: int) -> str:
    scaled = scale * torch.tensor(values, dtype=torch.float64)
    return f"{scaled.mean():.{decimals}f}" + (f" ± {scaled.std():.{decimals}f}" if len(values) > 1 else "")


def print_table(rows: Mapping[str, Mapping[str, list]], columns: Mapping[str, tuple[str, float, int]]) -> None:
    """`columns` has the heading, scale and decimals of each key."""
    print(f"\n| Method | {' | '.join(heading for heading, *_ in columns.values())} |\n|{'---|' * (len(columns) + 1)}")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(spread(values[key], *style) for key, (_, *style) in columns.items())} |")
