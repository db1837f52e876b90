import pytest

from gazeops.errors import InputError
from gazeops.train.settings import Config

BASE = {"model": "cta", "data": "generated"}


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("lr", ".5", 0.5),
        ("lr", 1, 1.0),
        ("epochs", "3", 3),
        ("mirror", "False", False),
        ("fold", 2, "2"),
        ("vit_width", "192", 192),
        ("seed", 2**63 - 1, 2**63 - 1),
    ],
)
def test_values_become_their_fields_type(key, typed, meant):
    found = Config.of(BASE | {key: typed}).flat()[key]
    assert (found, type(found)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("lr", 0, "a number above 0"),
        ("lr", float("nan"), "a number above 0"),
        ("lr", float("inf"), "a number above 0"),
        ("epochs", 2.5, "a whole number of at least 1"),
        ("epochs", True, "a whole number of at least 1"),
        ("image_size", 4096, "a whole number of at least 16 and at most 2048"),
        ("mirror", "maybe", "one of true, false"),
        ("schedule", "linear", "one of cosine, constant, step"),
        ("data", ["a"], "text"),
    ],
)
def test_a_wrong_value_is_refused_by_name(key, value, wanted):
    with pytest.raises(InputError, match=rf"^{key}=.*: it must be {wanted}"):
        Config.of(BASE | {key: value})
