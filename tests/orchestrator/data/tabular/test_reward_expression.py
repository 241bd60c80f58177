"""`reward_expression` is arithmetic over a row's columns, and runs no other code."""

from pathlib import Path

import numpy as np
import pytest

import offsweep
from offsweep import InputError

LOG = """step;level;Target (m);valve;µ;terminal
2;4,0;1,0;0,5;1;1
0;1,0;2,0;0,0;1;0
1;2,5;2,0;1,0;1;0
"""


def compute_rewards(expression, **entry):
    Path("log.csv").write_text(LOG)
    columns = {"observation": "level", "action": "valve"}
    entry = {"path": "log.csv", "columns": columns, "reward_expression": expression} | entry
    return offsweep.data.load(entry).rewards.tolist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-(level - `Target (m)`) ** 2", [-1, -0.25, -9]),
        ("−abs(LEVEL - 2) - 0.5 * valve\n + µ", [0, 0, -1.25]),
        ("-(level > 2) - (level > 3)", [0, -1, -2]),
        ("1 < level <= 2.5 or not valve", [1, 1, 0]),
        ("10 if terminal else min(level, 2)", [1, 2, 10]),
        ("where(valve == 0, cos(pi), clip(sqrt(level), 0, 1.5))", [-1, 1.5, 1.5]),
        ("2 ** -1 + level // 2 + level % 2", [1.5, 2, 2.5]),
        (1, [1, 1, 1]),
    ],
)
def test_an_expression_gives_each_rows_reward(expression, expected):
    assert compute_rewards(expression) == expected


def test_an_expression_can_use_a_vectors_components_and_the_logged_reward():
    data = {"obs": np.array([[1.0, 2], [3, 4]]), "action": [0.5, 0], "reward": [10, 20]}
    entry = {"data": data | {"terminal": [0, 1]}, "reward_expression": "reward - obs[1]"}
    assert offsweep.data.load(entry).rewards.tolist() == [8, 16]
    with pytest.raises(InputError, match=r"obs has 2 number\(s\) in each row; select one"):
        offsweep.data.load(entry | {"reward_expression": "obs"})


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("levle * 2", "no column levle; did you mean level"),
        ("1 / valve", "the reward is inf in line 3"),
        ("log(2 - level)", "the reward is nan in line 2"),
        ("9 ** 9 ** 9 ** 9", "the reward is inf"),
        ("level ^ 2", r"write a power as x \*\* 2"),
        ("level - Target (m)", "Target is not a function"),
        ("level -", "not an expression"),
        ("", "not an expression"),
        ("max(level)", "max takes 2"),
        ("-" * 300 + "1", "nests more than"),
        ("1+" * 6000 + "1", "longer than the limit"),
        ("open('executed', 'w')", "open is not a function"),
        ("__import__('os').mkdir('executed')", "is not arithmetic"),
        ("level.__class__", "is not arithmetic"),
        ("[x for x in level]", "is not arithmetic"),
        ("(lambda: 1)()", "is not arithmetic"),
        ("'a' * 10", "is not arithmetic"),
    ],
)
def test_an_invalid_expression_is_rejected(expression, message):
    with pytest.raises(InputError, match=f"reward_expression: .*{message}"):
        compute_rewards(expression)
    assert not Path("executed").exists()


def test_a_table_needs_exactly_one_source_of_rewards():
    with pytest.raises(InputError, match=r"columns\.reward, or give a reward_expression"):
        compute_rewards(None)
    with pytest.raises(InputError, match="not both"):
        compute_rewards("level", columns={"reward": "level"})
