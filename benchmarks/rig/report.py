"""Figures, as tables and as JSON, with the machine that gave them."""

from __future__ import annotations

import json
import os
import platform
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import psutil
from rich import box
from rich.console import Console
from rich.table import Column, Table

Row = dict[str, str | float]


class Report:
    def __init__(self) -> None:
        self.tables: defaultdict[str, list[Row]] = defaultdict(list)
        self.error: str | None = None

    def add(self, table: str, **row: str | float) -> None:
        self.tables[table].append(row)

    def show(self) -> None:
        console = Console(markup=False, highlight=False, width=130)  # So that no figure is cut short.
        console.print(machine())
        for title, rows in self.tables.items():
            columns = [
                Column(_heading(key), justify="left" if isinstance(value, str) else "right")
                for key, value in rows[0].items()
            ]
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=0)
            for row in rows:
                table.add_row(*map(_cell, row.values()))
            console.print(f"\n{title}", style="bold")
            console.print(table)

    def save(self, path: Path, settings: Mapping[str, object]) -> None:
        whole = {"machine": machine(), "settings": settings, "tables": self.tables, "error": self.error}
        path.write_text(json.dumps(whole, indent=2, default=str) + "\n")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def _heading(key: str) -> str:
    return key.replace("_mib", "_MiB").replace("_kib", "_KiB").replace("_", "\n")


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    decimals = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}"
