"""The project that every job starts from, the jobs, and how each is judged."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anvil

PROJECT = {
    "README.md": "# Shop\n\nA small web shop.\n",
    "settings.json": '{\n  "host": "localhost",\n  "port": 8417,\n  "retries": 3\n}\n',
    "build.sh": "mkdir -p dist && cat shop/*.py > dist/shop.py && echo Built dist/shop.py\n",
    "shop/cart.py": "def total(price, quantity):\n    return price + quantity\n",
    "shop/names.py": (
        "def fmt(name):\n    return name.title()\n\n\ndef greet(name):\n    return 'Hello, ' + fmt(name)\n"
    ),
    "shop/shipping.py": 'CARRIER = "Pelican Post"\n',
    "shop/tax.py": "VAT_PERCENT = 23\n",
}
LAST_COMMIT = "Open the shop in Lisbon"
COMMANDS = ("Bash(sh build.sh:*)", "Bash(bash build.sh:*)")  # Any other is rejected.


@dataclass(frozen=True)
class Work:
    """What a model left behind."""

    folder: Path
    result: anvil.Result

    def says(self, *facts: str) -> bool:
        return all(fact.casefold() in self.result.text.casefold() for fact in facts)

    def read(self, path: str) -> str:
        return (self.folder / path).read_text()

    def satisfies(self, module: str, condition: str) -> bool:
        code = f"from {module} import *; assert {condition}"
        done = subprocess.run([sys.executable, "-Bc", code], cwd=self.folder, capture_output=True, timeout=10)
        return done.returncode == 0

    def lanes(self) -> int:
        return sum(lane.status == "completed" for lane in self.result.lanes)


@dataclass(frozen=True)
class Job:
    """It passes if ``judge`` agrees and exactly the files in ``changes`` have changed."""

    name: str
    prompt: str
    judge: Callable[[Work], bool]
    changes: tuple[str, ...] = ()


JOBS = (
    Job("read-value", "Which port is set in settings.json?", lambda work: work.says("8417")),
    Job(
        "find-value",
        "Search the code for VAT_PERCENT and tell me its value.",
        lambda work: work.says("23"),
    ),
    Job(
        "list-files",
        "Which files are in the shop folder?",
        lambda work: work.says("cart.py", "names.py", "shipping.py", "tax.py"),
    ),
    Job("read-history", "What is the message of the last Git commit?", lambda work: work.says(LAST_COMMIT)),
    Job(
        "create-file",
        "Create a file named VERSION that contains 1.4.0",
        lambda work: work.read("VERSION").strip() == "1.4.0",
        changes=("VERSION",),
    ),
    Job(
        "change-setting",
        "In settings.json, change retries from 3 to 5.",
        lambda work: (
            json.loads(work.read("settings.json")) == {**json.loads(PROJECT["settings.json"]), "retries": 5}
        ),
        changes=("settings.json",),
    ),
    Job(
        "fix-bug",
        "total() in shop/cart.py adds the price and the quantity, but it should multiply them. Fix it.",
        lambda work: work.satisfies("shop.cart", "total(3, 4) == 12 and total(5, 0) == 0"),
        changes=("shop/cart.py",),
    ),
    Job(
        "rename",
        "Rename the function fmt to format_name everywhere in shop/names.py.",
        lambda work: work.satisfies(
            "shop.names", "format_name('al') == 'Al' and greet('al') == 'Hello, Al' and 'fmt' not in dir()"
        ),
        changes=("shop/names.py",),
    ),
    Job(
        "run-command",
        "Build the project by running sh build.sh",
        lambda work: PROJECT["shop/tax.py"] in work.read("dist/shop.py"),
        changes=("dist/shop.py",),
    ),
    Job(
        "two-lanes",
        "Have one explore agent find the port in settings.json, and another find the carrier in "
        "shop/shipping.py. Tell me both.",
        lambda work: work.lanes() >= 2 and work.says("8417", "Pelican Post"),
    ),
)
