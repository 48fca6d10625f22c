from hypothesis import given
from hypothesis import strategies as st

from anvil.catalog.agent import describe


def test_short_descriptions_stay_whole_and_long_ones_share_the_rest():
    listing = describe([("a", "x" * 99), ("b", "Is\nshort"), ("c", "y" * 50)], 62)
    assert listing == f"- a: {'x' * 15}...\n- b: Is short\n- c: {'y' * 15}..."


@given(st.lists(st.text("a \né\U0001f600", max_size=80), max_size=20), st.integers(0, 1000))
def test_every_name_stays_and_the_budget_holds(descriptions, budget):
    items = [(f"n{number}", text) for number, text in enumerate(descriptions)]
    names = [f"- {name}" for name, _ in items]
    listing = describe(items, budget)
    assert [line.partition(":")[0] for line in listing.splitlines()] == names
    assert len(listing.encode()) <= max(budget, len("\n".join(names)))
