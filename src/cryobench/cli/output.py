"""What the commands print on standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from cryobench.core.text import count, few

if TYPE_CHECKING:
    from cryobench.runtime.cleaning import Usage
    from cryobench.stages import Summary

# In a log there is no edge to wrap at.
LOG_WIDTH = 400


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1
) -> None:
    """The first `labels` columns are text, and the rest are aligned as numbers."""
    width = None if sys.stdout.isatty() else LOG_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        table.add_column(name, justify="left" if position < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(f"\n{title}", style="bold")
    console.print(table)


def print_summary(summary: "Summary") -> None:
    from cryobench.report.text.summary import best_rows, summary_lines, summary_table

    analysis = summary.analysis
    rows, among = best_rows(analysis, summary.answers)
    if rows:
        table = summary_table(analysis, rows, among)
        print_table(table.title, table.columns, table.texts)
    print("", *summary_lines(analysis, rows, [*summary.answers, *summary.point_answers]), sep="\n")
    print(f"Report: {summary.report}")
    if summary.report != str(summary.local_report):
        print(f"A copy: {summary.local_report}")


def print_status(status: dict[str, Any]) -> None:
    cells = status["cells"]
    tally = ", ".join(f"{number:,} {state}" for state, number in cells.items() if number)
    rows = [[shard["shard"], *(str(shard[state]) for state in cells)] for shard in status["shards"]]
    print_table(f"{count(sum(cells.values()), 'cell')}: {tally}", ["shard", *cells], rows)
    print()
    for one in status["running"]:
        print(
            f"Running: {one['process']} has {few(one['shards'], 3)}. Last heard {one['last_heard']}"
        )
    alike: dict[tuple[str, str], list[str]] = {}
    for problem in status["problems"]:
        alike.setdefault((problem["state"], problem["reason"]), []).append(problem["cell"])
    for (state, reason), names in alike.items():
        print(f"{count(len(names), 'cell')} {state} ({few(names, 3, '; ')}): {reason}")


def _amount(value: float | None, unit: float, form: str) -> str:
    return "?" if value is None else format(value / unit, form)


def _print_choices(choices: Sequence[dict[str, Any]]) -> None:
    def row(choice: dict[str, Any]) -> list[str]:
        only = f"for {choice['only_for']}: " if choice["only_for"] else ""
        return [choice["setting"], json.dumps(choice["value"]).strip('"'), only + choice["reason"]]

    for dataset, own in groupby(choices, itemgetter("dataset")):
        title = f"The recipe's choices for {dataset or 'the whole study'}"
        print_table(title, ["setting", "value", "why"], map(row, own), labels=3)


def print_plan(plan: dict[str, Any]) -> None:
    def row(name: str, part: dict[str, Any]) -> list[str]:
        costs = [
            _amount(part["steps_left"], 1, ",.0f"),
            _amount(part["flop_left"], 1e12, ",.1f"),
            _amount(part["model_bytes_left"], 1e9, ",.2f"),
            _amount(part["hours_left"], 1, ",.2f"),
        ]
        return [name, str(part["cells"]["total"]), *map(str, part["trainings"].values()), *costs]

    _print_choices(plan["choices"])
    cells, (_, *states) = plan["cells"], plan["trainings"]
    print_table(
        f"{count(cells['total'], 'model')} ({cells['done']} done, {cells['failed']} failed, "
        f"{cells['left']} left) from {count(plan['trainings']['total'], 'distinct training')}",
        ["dataset/encoder", "models", "trainings", *states, "steps", "TFLOP", "GB", "hours"],
        [*(row(shard["shard"], shard) for shard in plan["shards"]), row("all", plan)],
    )
    timing = (
        f"as timed on {plan['timed_on']}"
        if plan["timed_on"]
        else "known once one of these trainings has finished"
    )
    print(f"\nThe last four columns estimate what is left. Hours are {timing}.")
    print(f"Patches take {_amount(plan['patch_bytes'], 1e9, ',.2f')} GB in all.")
    for reason in dict.fromkeys(failure["reason"] for failure in plan["failures"]):
        names = [failure["cell"] for failure in plan["failures"] if failure["reason"] == reason]
        print(f"{count(len(names), 'model')} failed, such as {names[0]}: {reason}")
    for note in plan["notes"]:
        print(f"note: {note}")


def print_usage(store: str, usage: "Usage", was_removed: bool) -> None:
    from cryobench.storage.folder import FolderStore, cache_folder

    def row(kind: str, total: int, prefix: str) -> list[str]:
        unused = {name: size for name, size in usage.unused.items() if name.startswith(prefix)}
        folders = {name.rpartition("/")[0] for name in unused}
        return [kind, decimal(total), decimal(sum(unused.values())), f"{len(folders):,}"]

    rows = [row(kind, total, f"{kind}/") for kind, total in usage.total.items() if total]
    header = ["", "size", "removed" if was_removed else "unused", "in folders"]
    print_table(store, header, [*rows, row("all", sum(usage.total.values()), "")])
    cached = sum(FolderStore(cache_folder()).sizes("").values())
    print(f"The cache takes {decimal(cached)} more, and is safe to delete: {cache_folder()}")
    if usage.others:
        print("\nKept for other studies. --forget ID frees the work of one that is abandoned:")
        for owner, size in sorted(usage.others.items()):
            print(f"  {owner.id}  {decimal(size):>9}  {owner.title}")
    if usage.unclaimed:
        print(
            f"\nKept {decimal(usage.unclaimed)} that these settings do not use, because the store "
            "does not say which studies do. Name any that you know of with --keep; --force then "
            "takes the rest."
        )
    for obstacle in dict.fromkeys(usage.obstacles):
        print(f"note: {obstacle}")
    if usage.unused and not was_removed:
        print("\nNothing was removed. --delete removes what is unused.")
