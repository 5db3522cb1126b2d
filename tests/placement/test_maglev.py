import hashlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher.placement.maglev import maglev, name_hashes, rotation, table_size

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
weight = st.floats(1e-3, 1e6) | st.sampled_from([0, 1, 1, 10])
backends = st.dictionaries(
    st.text(min_size=1, max_size=8), weight, min_size=1, max_size=150
).filter(lambda weights: any(weights.values()))


def owners(weights, size=None):
    names = list(weights)
    values = np.array(list(weights.values()), float)
    return np.array(names, object)[
        maglev(name_hashes(names), values, size or table_size(len(names)))
    ]


@seeded
@given(backends)
def test_each_share_is_right_to_a_slot(weights):
    table = owners(weights).tolist()
    for name, each in weights.items():
        assert abs(table.count(name) - each / sum(weights.values()) * len(table)) < 1 + 1e-6
        assert each or name not in table


@seeded
@given(st.lists(st.integers(1, 10), min_size=1, max_size=40), st.randoms())
def test_order_does_not_matter(weights, random):
    named = [(f"pod-{index}", each) for index, each in enumerate(weights)]
    assert (owners(dict(named)) == owners(dict(random.sample(named, len(named))))).all()


@seeded
@given(st.lists(st.integers(1, 10), min_size=3, max_size=100), st.integers(0, 20), st.integers())
def test_few_slots_move_on_a_change(weights, changed, salt):
    before = {f"{salt}-{index}": each for index, each in enumerate(weights)}
    after = before | {f"{salt}-0": changed}
    least = abs(weights[0] / sum(weights) - changed / sum(after.values()))
    assert (owners(before, 65537) != owners(after, 65537)).mean() <= 2 * least + 0.03


def test_the_table_is_the_same_in_every_release():
    table = "".join(owners({"a": 1, "b": 2, "c": 3}))
    assert hashlib.sha256(table.encode()).hexdigest()[:16] == "a47831146d6c1167"


def test_the_largest_group_fills_its_table():
    table = maglev(name_hashes([str(each) for each in range(4096)]), np.ones(4096), 65537)
    assert set(np.bincount(table)) == {16, 17}


def test_a_rotation_takes_turns():
    equal = rotation(np.array([1, 0, 1, 1.0]), 4093)
    assert equal.tolist() == [0, 2, 3] * (4093 // 3)
    weighted = rotation(np.array([1, 3.0]), 4093)
    assert set(weighted.reshape(-1, 4).sum(1)) == {3}
