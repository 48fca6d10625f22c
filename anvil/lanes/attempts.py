"""Several attempts at one job, each in its own copy, and the one result that comes of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.core.results import clip
from anvil.core.tool import MAX_RESULT_BYTES
from anvil.core.values import Outcome
from anvil.engine.prompt_config import Attempts, Delegation, Landing

if TYPE_CHECKING:
    from anvil.lanes.worktrees.worktree import Worktree


def attempts_at(
    count: int, start: Callable[[], tuple[Delegation, Worktree | None]], *, notes: bool
) -> Attempts:
    """Without ``notes``, a success holds the winner's answer and nothing else."""
    worktrees: dict[int, Worktree | None] = {}

    def begin(number: int) -> Delegation:
        lane, worktrees[number] = start()
        return replace(lane, description=f"{lane.description} (attempt {number} of {count})")

    def conclude(results: Mapping[int, Outcome | Landing], winner: int | None) -> Outcome | Landing:
        if winner is None:
            return _all_failed({n: each for n, each in results.items() if isinstance(each, Outcome)}, count)
        for number, worktree in worktrees.items():
            if worktree and number != winner:
                worktree.discard_patch()

        def named(outcome: Outcome) -> Outcome:
            note = f"\n[Attempt {winner} of {count} was the first to pass its check.]"
            return replace(outcome, text=outcome.text + note) if notes or outcome.failed else outcome

        if isinstance(won := results[winner], Outcome):
            return named(won)
        return replace(won, conclude=lambda edit: named(won.conclude(edit)))

    return Attempts(count, begin, conclude)


def _all_failed(outcomes: Mapping[int, Outcome], count: int) -> Outcome:
    ordered = sorted(outcomes.items())
    told = [f"Attempt {n}: {clip(each.text, MAX_RESULT_BYTES // (count + 1))}" for n, each in ordered]
    checks = (each.check for _, each in ordered if each.check and each.check.status == "failed")
    text = "\n\n".join([f"None of the {count} attempts passed.", *told])
    return Outcome(text, failed=True, check=next(checks, None))
