"""Assignment of columns to roles, such as observation or reward, by their names.

A component is one dimension of the observation or of the action.
"""

import numpy as np
import pytest

import offsweep
from offsweep import InputError


def load_with_column_names(names, **columns):
    """Load one transition, in which each of the space-separated `names` holds its own index."""
    data = {name: np.array([float(index)]) for index, name in enumerate(names.split())}
    data |= {"reward": np.ones(1), "terminal": np.ones(1)}
    return offsweep.data.load({"data": data, "columns": columns})


@pytest.mark.parametrize(
    "extra_name",
    [
        *("state_value", "action_log_prob", "action_logp", "action_prob", "action_mean_0"),
        *("action_dist_inputs", "action_next", "next_action", "next_state_value", "state_in_0"),
    ],
)
def test_a_policy_output_is_not_a_component_despite_its_prefix(extra_name):
    dataset = load_with_column_names(f"obs_0 obs_1 action {extra_name}")
    assert (dataset.observation_names, dataset.action_names) == (["obs_0", "obs_1"], ["action"])


@pytest.mark.parametrize("template", ["next_obs_{}", "obs_next_{}", "obs_{}_next", "new_obs_{}"])
@pytest.mark.parametrize("suffixes", ["01", "xy"])
def test_next_observations_are_paired_by_name(template, suffixes):
    first, second = suffixes
    names = f"obs_{first} obs_{second} {template.format(second)} {template.format(first)} action"
    dataset = load_with_column_names(names)
    assert dataset.observations.tolist() == [[0, 1]]
    assert dataset.next_observations.tolist() == [[3, 2]]  # `names` has them in reverse order


def test_obs_next_is_the_next_observation():
    dataset = load_with_column_names("obs obs_next action")
    assert (dataset.observations.tolist(), dataset.next_observations.tolist()) == ([[0]], [[1]])


def test_components_can_have_words_instead_of_numbers_as_suffixes():
    dataset = load_with_column_names(
        "obs_angle obs_angle_rate obs_target action_torque action_log_prob"
    )
    assert dataset.observation_names == ["obs_angle", "obs_angle_rate", "obs_target"]
    assert (dataset.action_names, dataset.log_probs.tolist()) == (["action_torque"], [4])


@pytest.mark.parametrize(
    ("names", "ambiguous_name", "role"),
    [
        ("obs_0 obs_1 action", "obs_quality", "observation"),
        ("obs_0 obs_1 action", "state_0", "observation"),
        ("obs action", "obs2", "observation"),
        ("obs_angle obs_speed action", "obs_timestamp", "observation"),
        ("obs_angle obs_speed action", "obs_angle_pred", "observation"),
        ("state_angle state_speed action", "state_value", "observation"),
        ("obs action", "prev_obs", "observation"),
        ("obs_angle obs_speed action", "obs_next_angle", "next_observation"),
        ("obs action", "action_source", "action"),
        ("obs action_torque", "action_torque_raw", "action"),
        ("obs action_torque", "action_torque_log_prob", "action"),
    ],
)
def test_an_ambiguous_component_is_rejected_until_it_is_ignored(names, ambiguous_name, role):
    with pytest.raises(InputError, match=rf"{ambiguous_name}.*columns\.{role}"):
        load_with_column_names(f"{names} {ambiguous_name}")
    dataset = load_with_column_names(f"{names} {ambiguous_name}", ignore=ambiguous_name)
    assert [*dataset.observation_names, *dataset.action_names] == names.split()


def test_a_wildcard_excludes_the_columns_of_another_role():
    names = "obs u_0 u_1 u_log_prob"
    with pytest.raises(InputError, match=r"u_\* also matches u_log_prob.*columns\.action"):
        load_with_column_names(names, action="u_*")
    assert load_with_column_names(names, action="u_*", log_prob="u_log_prob").action_names == [
        "u_0",
        "u_1",
    ]


def test_a_column_listed_under_two_roles_is_rejected():
    with pytest.raises(InputError, match=r"x has two roles, columns.observation and columns.time"):
        load_with_column_names("x action", observation="x", time="x")


def test_numbered_vector_columns_are_rejected():
    data = {
        "obs1": np.ones((5, 3)),
        "obs2": np.ones((5, 3)),
        "act": np.ones(5),
        "reward": np.ones(5),
    }
    with pytest.raises(InputError, match=r"obs1, obs2 each hold a vector.*columns\.observation"):
        offsweep.data.load({"data": data})
