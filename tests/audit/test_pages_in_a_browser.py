"""Both pages as headless Chromium lays them out, on a desktop and on a phone."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from lightning_robust.attacks import PGD
from lightning_robust.audit import Report, compare
from tests.audit.reports import content, with_attacks
from tests.support import ROOT

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="There is no Chromium on the PATH.")]

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
    *["--no-sandbox"] * (os.geteuid() == 0),  # it does not start as root
]
SCREENS = {"desktop": (1280, 650), "phone": (375, 600)}  # what the browser's own bars leave
HOSTILE = "</td><script>alert(1)</script><img src=x> $x_$ {{ 7 * 7 }} &amp; " + "W" * 80
NAMES = {
    "hostile": ("Model", "Class", "File", "Attack", "Metric", "Key", "Doubt", "Detail"),
    "hostile comparison": ("Model", "Class", "File", "Attack", "Doubt", "Detail"),
}
PAGES = [*NAMES, "plain", "stability", "stability comparison", "0.1.0", "0.4.0/segmenter", "0.4.0/table"]
# A frame has any width, and a window has a least one. With srcdoc, the outer page may look inside.
MEASURE = """
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, root = page.documentElement, all = (css) => [...page.querySelectorAll(css)];
    found[frame.name] = {
      overflow: Math.max(...[root, ...all(".card, .pictures div")].map((box) => box.scrollWidth - box.clientWidth)),
      first: all("#alert, .card").filter((box) => box.getBoundingClientRect().bottom <= frame.height)
        .map((box) => box.innerText),
      pictures: all("img").map((picture) => picture.naturalWidth),
      injected: all("script, img:not([src^='data:'])").length,
      text: page.body.innerText,
    };
  }
  document.body.innerHTML = "<pre></pre>";
  document.querySelector("pre").textContent = JSON.stringify(found);
};
"""


def hostile(outcomes, **changes):
    doubts, names = [f"Doubt {HOSTILE}"] * 3, [f"Class {HOSTILE} {label}" for label in range(4)]
    made = content(outcomes, name=f"Model {HOSTILE}", class_names=names, doubts=doubts, warnings=doubts, **changes)
    made["details"] = {f"Detail {HOSTILE}": HOSTILE}
    made["extra_metrics"] = [{"name": f"Metric {HOSTILE}", "settings": HOSTILE, "values": {f"Key {HOSTILE}": 1}}]
    for entry in (*made["samples"], *made["examples"]["attacks"], *made["examples"]["geometric"]):
        entry["name"] = f"File {HOSTILE}"
    attacks = {f"Attack {HOSTILE} {number}": PGD(0.1 * number) for number in range(1, 6)}
    return Report(with_attacks(made, own=attacks, own_threat=True))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    unlabelled = [hostile(outcomes, labels="predicted") for outcomes in ("RFRF", "FRFF")]
    results = {
        "hostile": hostile(None),
        "hostile comparison": compare(hostile("RFWRRR"), hostile("WRRFFF")),
        "plain": Report(content()),
        "stability": unlabelled[0],
        "stability comparison": compare(*unlabelled),
    }
    frames = []
    for number, name in enumerate(PAGES):
        (results.get(name) or Report.load(ROOT / "tests/released" / name)).save(folder / str(number))
        page = html.escape(next((folder / str(number)).glob("*.html")).read_text("utf-8"))
        for screen, (width, height) in SCREENS.items():
            frames.append(f'<iframe name="{name} {screen}" width={width} height={height} srcdoc="{page}"></iframe>')
    (folder / "all.html").write_text(f"<meta charset=utf-8><script>{MEASURE}</script>{''.join(frames)}", "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder}/profile", "--dump-dom", (folder / "all.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
    return json.loads(html.unescape(re.search(r"<body><pre>(.*)</pre>", dumped, re.DOTALL)[1]))


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("name", PAGES)
def test_the_page_fits_and_its_first_screen_has_the_answers(measured, name, screen):
    page = measured[f"{name} {screen}"]
    first_screen = "\n".join(page["first"])
    assert page["overflow"] == 0
    assert all(question in first_screen for question in ("accurate?", "robust?", "Against what?", "How sure?"))
    assert ("In doubt" in first_screen) == (name not in ("plain", "0.4.0/segmenter", "0.4.0/table"))
    assert min(page["pictures"]) > 0


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text(measured, name):
    page = measured[f"{name} phone"]
    assert page["injected"] == 0
    assert [kind for kind in NAMES[name] if f"{kind} {HOSTILE}" not in page["text"]] == []
