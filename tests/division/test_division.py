from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dispatcher.model.division import MAX_WEIGHT, Balance, Distribution
from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.policy import Policy
from dispatcher.placement.division import UNNAMED, divide, ladders, priority

NAMES = "abcde"
EVEN, ORDERED = Distribution(), Distribution(type="Ordered")
NONE = Balance(type="None")


def weighted(default=1, **weights):
    overrides = [{"name": name, "weight": weight} for name, weight in weights.items()]
    return Distribution(type="Weighted", default_weight=default, overrides=overrides)


def limits(low=0, high=None):
    return Balance(type="LimitRange", limit_range={"min": low, "max": high})


def classes(assured, soft, hard):
    bounds = {"assured": assured, "softLimit": soft, "hardLimit": hard}
    return Balance(type="Classful", classful=bounds)


def parts(total, held, *rules, **room):
    return list(divide(total, dict(zip(NAMES, held, strict=False)), *rules, room=room).values())


@pytest.mark.parametrize(
    ("total", "held", "distribution", "balance", "expected"),
    [
        (7, [0, 0, 0], EVEN, None, [3, 2, 2]),
        (7, [2, 2, 3], EVEN, None, [2, 2, 3]),
        (6, [3, 3, 0], EVEN, None, [2, 2, 2]),
        (6, [3, 3, 0], EVEN, NONE, [3, 3, 0]),
        (8, [3, 3, 0], EVEN, NONE, [3, 3, 2]),
        (4, [5, 1, 0], EVEN, NONE, [3, 1, 0]),
        (10, [0, 0, 0], weighted(10, b=30), None, [2, 6, 2]),
        (10, [0, 0, 0], weighted(10, b=30), limits(3), [3, 4, 3]),
        (10, [0, 0, 0], weighted(10, b=80), limits(0, 4), [3, 4, 3]),
        (6, [2, 2, 2], weighted(a=0), None, [0, 3, 3]),
        (5, [0, 0, 0], weighted(a=0), limits(1), [1, 2, 2]),
        (6, [2, 2, 2], weighted(a=0), NONE, [2, 2, 2]),
        (7, [0, 0, 0], ORDERED, None, [7, 0, 0]),
        (7, [0, 0, 0], ORDERED, limits(0, 5), [5, 2, 0]),
        (7, [0, 0, 0], Distribution(type="Ordered", order=["c"]), limits(0, 5), [2, 0, 5]),
        (2, [0, 0, 0], ORDERED, classes(1, 3, 5), [1, 1, 0]),
        (6, [0, 0, 0], ORDERED, classes(1, 3, 5), [3, 2, 1]),
        (12, [0, 0, 0], ORDERED, classes(1, 3, 5), [5, 4, 3]),
        (0, [], EVEN, None, []),
    ],
)
def test_examples(total, held, distribution, balance, expected):
    assert parts(total, held, distribution, balance) == expected


def test_what_has_no_room_goes_where_there_is_some():
    assert parts(9, [3, 3, 3], EVEN, a=1) == [1, 4, 4]
    assert parts(9, [3, 3, 3], EVEN, limits(2), a=1) == [2, 4, 3]
    assert parts(9, [3, 3, 3], EVEN, NONE, a=1) == [3, 3, 3]
    assert parts(9, [7, 2], EVEN, a=1, b=1) == [7, 2]


@pytest.mark.parametrize(
    ("total", "distribution", "balance", "complaint"),
    [
        (5, EVEN, limits(2), "a min of 2 in each of 3 needs 6, not 5"),
        (7, EVEN, limits(0, 2), "allow 6 in all, not 7"),
        (7, ORDERED, classes(0, 1, 2), "allow 6 in all, not 7"),
        (1, weighted(0), None, "allow 0 in all, not 1"),
    ],
)
def test_bounds_that_cannot_be_met_are_named(total, distribution, balance, complaint):
    with pytest.raises(InvalidError, match=complaint):
        parts(total, [1, 1, 1], distribution, balance)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"distribution": {"type": "Even"}}, "distribution.by: this key is required"),
        ({"distribution": {"by": "site", "order": ["a"]}}, "order needs type: Ordered"),
        ({"distribution": {"by": "s", "type": "Ordered", "order": ["a", "a"]}}, "listed twice"),
        ({"distribution": {"by": "s", "overrides": [{"name": "a", "weight": 2}]}}, "Weighted"),
        ({"balance": {"type": "LimitRange", "limitRange": {}}}, "expected distribution.by"),
        ({"balance": {"type": "Classful"}}, "needs classful"),
        ({"balance": {"type": "None", "limitRange": {}}}, "no other type takes it"),
        ({"balance": {"type": "LimitRange", "limitRange": {"min": 3, "max": 2}}}, "at least min"),
        ({"balance": {"type": "Classful", "classful": {"assured": 3, "hardLimit": 2}}}, "assured"),
    ],
)
def test_a_policy_that_contradicts_itself_is_refused(keys, complaint):
    with pytest.raises(InvalidError, match=complaint):
        validate(Policy, keys)


names, small = st.sampled_from(NAMES), st.integers(0, 20)
totals = st.integers(0, 60)
holdings = st.dictionaries(names, small, min_size=1)
rooms = st.dictionaries(names, small)
weights = st.dictionaries(names, st.integers(1, 9) | st.integers(1, MAX_WEIGHT))
distributions = st.one_of(
    st.just(EVEN),
    weights.map(lambda each: weighted(**each)),
    st.dictionaries(names, st.integers(0, 3)).map(lambda each: weighted(**each)),
    st.lists(names, unique=True).map(lambda each: Distribution(type="Ordered", order=each)),
)
bounded = st.one_of(
    st.none(),
    st.tuples(st.integers(0, 4), small).map(lambda each: limits(*sorted(each))),
    st.tuples(small, small, small).map(lambda each: classes(*sorted(each))),
)
balances = bounded | st.just(NONE)


def feasible(*arguments, **options):
    try:
        return divide(*arguments, **options)
    except InvalidError:
        return assume(False)


@given(totals, holdings, distributions, balances, rooms)
def test_the_parts_add_up_and_the_bounds_hold(total, held, distribution, balance, room):
    result = feasible(total, held, distribution, balance, room=room)
    assert sum(result.values()) == total
    if balance and (bounds := balance.limit_range):
        assert all(bounds.min <= each <= bounds.max for each in result.values())
    if balance and (bounds := balance.classful):
        assert max(result.values()) <= bounds.hard_limit


@given(totals, holdings, distributions, balances, rooms)
def test_one_more_takes_none_from_another(total, held, distribution, balance, room):
    before = feasible(total, held, distribution, balance, room=room)
    for start in (held, before):
        after = feasible(total + 1, start, distribution, balance, room=room)
        assert all(after[name] >= before[name] for name in held)


@given(totals, holdings, distributions, balances, rooms)
def test_dividing_again_moves_nothing(total, held, distribution, balance, room):
    result = feasible(total, held, distribution, balance, room=room)
    assert divide(total, result, distribution, balance, room=room) == result


@given(totals, holdings, distributions, bounded)
def test_joining_only_takes_and_leaving_only_gives(total, held, distribution, balance):
    rules = distribution, balance
    few = feasible(total, held, *rules)
    many = feasible(total, few | {"new": 0}, *rules)
    rest = divide(total, {name: many[name] for name in held}, *rules)
    assert all(few[name] >= many[name] <= rest[name] for name in held)


@given(totals, holdings)
def test_even_is_fair_and_moves_the_least(total, held):
    result = divide(total, held, EVEN)
    assert max(result.values()) - min(result.values()) <= 1
    fairest = zip(sorted(held.values()), sorted(result.values()), strict=True)
    assert sum(abs(result[name] - held[name]) for name in held) == sum(
        abs(old - new) for old, new in fairest
    )


@given(st.integers(0, 2000), weights.filter(bool))
def test_weighted_parts_follow_the_weights(total, weights):
    result = divide(total, dict.fromkeys(weights, 0), weighted(**weights))
    for name, weight in weights.items():
        assert abs(result[name] - total * weight / sum(weights.values())) <= len(weights) / 2


@given(totals, holdings, distributions, rooms)
def test_none_either_adds_or_removes(total, held, distribution, room):
    result = feasible(total, held, distribution, NONE, room=room)
    assert sum(abs(result[name] - held[name]) for name in held) == abs(total - sum(held.values()))


@given(totals, holdings, st.tuples(small, small, small).map(sorted), weights)
def test_classful_fills_each_class_before_the_next(total, held, bounds, weights):
    result = feasible(total, held, weighted(**weights), classes(*bounds)).values()
    assert all(min(result) >= bound or max(result) <= bound for bound in bounds)


@given(totals, distributions, bounded)
def test_sessions_one_by_one_are_divided_as_replicas_are(total, distribution, balance):
    rules = distribution, balance
    expected = feasible(total, dict.fromkeys(NAMES, 0), *rules)
    by_group, held = ladders(list(NAMES), *rules), Counter()
    for _ in range(total):
        held[min(NAMES, key=lambda name: priority(by_group[name], held[name]))] += 1
    assert held == Counter(expected)


@given(distributions, balances)
def test_ladders_fit_the_kernel(distribution, balance):
    for ladder in ladders([*NAMES, UNNAMED], distribution, balance).values():
        assert 1 <= len(ladder) <= 4
        assert all(each.base + each.step * 2**24 < 2**46 for each in ladder)
