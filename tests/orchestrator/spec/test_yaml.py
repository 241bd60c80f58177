"""YAML anchors, aliases and merge keys, in a spec file and in a `--set` override."""

from pathlib import Path

import pytest

from offsweep import InputError
from offsweep.spec import loader


def build_nested_anchors(template):
    """Return YAML with nine levels of anchors, which expands to over 10**9 values.

    Each level is `template`, with ALIASES replaced by ten aliases of the previous level.
    """
    levels = ["a0: &a0 {k: 1}"]
    for level in range(1, 10):
        aliases = ", ".join([f"*a{level - 1}"] * 10)
        levels.append(f"a{level}: &a{level} " + template.replace("ALIASES", aliases))
    return "{" + ", ".join(levels) + "}"


def parse_spec(document):
    Path("spec.yaml").write_text(document)
    return loader.read_spec("spec.yaml", {}).content


def parse_override(document):
    return loader.parse_overrides([f"key={document}"])["key"]


@pytest.mark.parametrize("parse", [parse_spec, parse_override])
@pytest.mark.parametrize(
    "document",
    [
        pytest.param(build_nested_anchors("{<<: [ALIASES]}"), id="aliases in merge keys"),
        pytest.param(build_nested_anchors("{? [ALIASES] : 1}"), id="aliases in complex keys"),
        pytest.param("&a {<<: *a}", id="cycle"),
        # 2,500 aliases × 50,000 characters / CHARACTERS_PER_VALUE count as 1,250,000 values.
        pytest.param(f"{{a: &a {'x' * 50_000}, b: [{'*a, ' * 2500}]}}", id="long string"),
    ],
)
def test_an_oversized_expansion_is_rejected(parse, document):
    with pytest.raises(InputError, match="expand to more than 1,000,000 values"):
        parse(document)


@pytest.mark.parametrize("parse", [parse_spec, parse_override])
def test_explicit_keys_override_merged_keys_and_earlier_merges_override_later_ones(parse):
    content = parse("{a: &a {x: 1, y: 1}, b: &b {<<: *a, y: 2}, c: {<<: [*b, *a], z: 3}, d: *a}")
    assert content["c"] == {"x": 1, "y": 2, "z": 3}
    assert content["d"] == {"x": 1, "y": 1}


def test_a_duplicate_key_beside_a_merge_key_is_rejected():
    with pytest.raises(InputError, match='line 2: found duplicate key "alpha"'):
        parse_spec("a: &a {steps: 1}\nb: {<<: *a, alpha: 1, alpha: 2}")


def test_an_empty_override_is_null():
    assert parse_override("") is None
