"""The comparisons with a release catch each kind of break, and let additions pass."""

import dataclasses
from typing import NamedTuple

import pytest
from released import interface, outputs

PARAMETERS = "(a, b=1, *, c='x', **more)"


def breaks(old, new):
    """What is lost when the object `new` takes the place of `old`."""
    package = __name__.partition(".")[0]
    return interface.breaks(*({"name": interface.members_of(each, package=package)} for each in (old, new)))


@pytest.mark.parametrize(
    "new",
    [
        PARAMETERS,
        "(a, b=1, d=0, *, c='x', **more)",
        "(a, b=1, *, d=0, c='x', **more)",
        "(a, b=1, c='x', **options)",
        "(a=0, b=1, *rest, c='x', **more)",
    ],
)
def test_parameters_may_be_added_at_the_end_or_by_keyword(new):
    assert interface.accepts_the_same_calls(PARAMETERS, new)


@pytest.mark.parametrize(
    "new",
    [
        pytest.param("(a, *, c='x', **more)", id="removed"),
        pytest.param("(a, b=1, **more)", id="keyword removed"),
        pytest.param("(a, b=1, *, c='x')", id="other keywords refused"),
        pytest.param("(z, b=1, *, c='x', **more)", id="renamed"),
        pytest.param("(b=1, a=0, *, c='x', **more)", id="reordered"),
        pytest.param("(a, d=0, b=1, *, c='x', **more)", id="inserted"),
        pytest.param("(a, b=1, *, d, c='x', **more)", id="added without a default"),
        pytest.param("(a, b=2, *, c='x', **more)", id="default changed"),
        pytest.param("(a, b, *, c='x', **more)", id="default removed"),
        pytest.param("(a, *, b=1, c='x', **more)", id="made keyword-only"),
        pytest.param("(a, /, b=1, *, c='x', **more)", id="made positional-only"),
    ],
)
def test_any_other_change_to_parameters_is_a_break(new):
    assert not interface.accepts_the_same_calls(PARAMETERS, new)


def test_a_name_that_is_gone_is_a_break():
    assert interface.breaks({"old": {}}, {"new": {}}) == ["old is gone"]


def test_a_class_must_keep_its_methods_properties_attributes_and_bases():
    class Old(ValueError):
        def __init__(self, size=1):
            self.size, self._private = size, 0

        def add(self, item): ...

        def clear(self): ...

        @property
        def name(self): ...

    class Extended(Old):
        def more(self): ...

    class New(Exception):
        def __init__(self, size=1): ...

        def add(self, thing): ...

        def name(self): ...

    assert breaks(Old, Extended) == []
    assert breaks(Old, New) == [
        "name: add was (item), and is (thing)",
        "name: clear is gone",
        "name: name was an attribute, and is a method",
        "name: size is gone",
        "name: is a builtins.ValueError is gone",
    ]


def test_fields_keep_their_order():
    class Pair(NamedTuple):
        first: int
        second: int

    class Swapped(NamedTuple):
        second: int
        first: int

    @dataclasses.dataclass
    class Record:
        first: int
        second: int

    @dataclasses.dataclass
    class Shorter:
        first: int

    assert breaks(Pair, Swapped) == ["name: () was (first, second), and is (second, first)"]
    assert breaks(Record, Shorter) == ["name: () was (first, second), and is (first)", "name: second is gone"]


def test_flags_are_read_with_their_choices_and_defaults():
    text = "usage: x [--not-this]\n  --seed N  The seed. [0]\n  --kind big|small\n      Unlike --other. [big]\n"
    assert outputs.flags_in(text) == ["--seed [0]", "--kind [big]", "--kind big", "--kind small"]


def test_flags_keys_and_columns_may_be_added_but_not_lost_or_moved():
    keys = outputs.keys_in({"tables": [{"size": 1}], "error": None})
    recorded = {"train": ["--out", "--seed [0]"], "status.json": keys, "learner.csv": ["steps", "loss"]}
    added = {
        "train": ["--seed [0]", "--new", "--out [runs]"],
        "status.json": outputs.keys_in({"tables": [{"size": 1, "new": 2}], "error": {"code": 1}}),
        "learner.csv": ["steps", "loss", "new"],
    }
    changed = {
        "train": ["--output", "--seed [1]"],
        "status.json": outputs.keys_in({"tables": [{"length": 1}], "error": None}),
        "learner.csv": ["loss", "steps"],
    }
    assert outputs.breaks(recorded, added) == []
    assert outputs.breaks(recorded, changed) == [
        "train: --out is gone",
        "train: --seed [0] is gone",
        "status.json: tables/[]/size is gone",
        "learner.csv: the columns have another order",
    ]
    assert outputs.breaks({"train": []}, {}) == ["train is gone"]
