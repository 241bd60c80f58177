"""Assigning each column of a table to at most one role.

A role is a key of a dataset entry's `columns`, such as `observation`, `reward` or `terminal`. A
role is listed if the entry sets it, and is otherwise inferred from the column names. A component is
a column of the observation or of the action.
"""

import re
from collections.abc import Mapping, Sequence

from offsweep.core.errors import InputError, format_suggestion
from offsweep.data.tabular.column_names import (
    ROLE_PATTERNS,
    VECTOR_PATTERNS,
    find_step_rank,
    fold_name,
    is_ambiguous_component,
    is_numbered,
    is_policy_output,
    match_pattern,
    normalize_name,
    parse_integers,
    strip_next_marker,
    strip_previous_marker,
)
from offsweep.spec.datasets import ColumnRoles

REQUIRED_ROLES = ("observation", "action")
SINGLE_COLUMN_ROLES = ("reward", "time", "step", "discount", "log_prob")

RoleIndices = dict[str, list[int]]
"""Role → the indices of its columns. `ignore` counts as a role."""


def is_known_name(name: str, columns: ColumnRoles) -> bool:
    """Whether `name` is listed in `columns`, or is a conventional name of some role."""
    listed_patterns = [pattern for _, patterns in columns for pattern in patterns or []]
    return (
        any(match_pattern([name], pattern) for pattern in listed_patterns)
        or any(re.fullmatch(pattern, fold_name(name)) for pattern in VECTOR_PATTERNS.values())
        or any(re.fullmatch(pattern, normalize_name(name)) for pattern in ROLE_PATTERNS.values())
    )


def assign_roles(
    names: Sequence[str], columns: ColumnRoles, is_order_required: bool, layout: Mapping[str, str]
) -> RoleIndices:
    """Assign the roles in `columns`, then those in `layout`, then the rest by conventional names.

    `is_order_required` means that an environment or a list of action bounds fixes the order of the
    components. `layout` maps a role to the file format's own name for it, such as D4RL's `rewards`.
    """
    roles = _assign_listed_roles(names, columns)
    resolved_roles = set(columns.model_fields_set)
    if "timeout" in resolved_roles and not columns.timeout:
        # `timeout: null` also disables the inference of the other flags that imply a timeout.
        resolved_roles |= {"done", "last"}
    used_indices = {index for indices in roles.values() for index in indices}
    unassigned = {index: name for index, name in enumerate(names) if index not in used_indices}

    def assign_columns(role: str, indices: list[int]) -> None:
        if indices and role not in resolved_roles:
            roles[role] = indices
            resolved_roles.add(role)
            for index in indices:
                del unassigned[index]

    for role, layout_name in layout.items():
        assign_columns(role, [index for index, name in unassigned.items() if name == layout_name])
    # If `layout` names a log_prob column, no other name is inferred as one.
    resolved_roles |= {"log_prob"} & layout.keys()
    for role, pattern in ROLE_PATTERNS.items():
        indices = [
            index
            for index, name in unassigned.items()
            if re.fullmatch(pattern, normalize_name(name))
        ]
        assign_columns(role, indices)
    assign_columns("step", _find_step_column(unassigned))
    for role in VECTOR_PATTERNS:
        if role not in resolved_roles:
            assign_columns(role, _find_components(unassigned, role, is_order_required))
    for role in REQUIRED_ROLES:
        check_has_role(names, roles, role)
    if "next_observation" not in resolved_roles:
        observation_names = [names[index] for index in roles["observation"]]
        assign_columns("next_observation", _find_next_observation(unassigned, observation_names))
    if "next_observation" not in roles and "observation" not in columns.model_fields_set:
        _check_previous_observation(unassigned, [names[index] for index in roles["observation"]])
    _check_column_counts(names, roles)
    return roles


def check_numbered_vectors(role: str, widths: Mapping[str, int]) -> None:
    """Reject numbered vector columns: `obs1` and `obs2` often hold two time steps or episodes."""
    if len(widths) > 1 and max(widths.values()) > 1 and is_numbered(list(widths)):
        raise InputError(
            f"{', '.join(list(widths)[:20])} each hold a vector; name those that make up the "
            f"{role} under columns.{role}"
        )


def _assign_listed_roles(names: Sequence[str], columns: ColumnRoles) -> RoleIndices:
    roles: RoleIndices = {}
    role_by_index: dict[int, str] = {}
    matches = [
        (role, pattern, match_pattern(names, pattern))
        for role, patterns in columns
        for pattern in patterns or []
    ]
    for role, pattern, indices in matches:
        if not indices:
            raise InputError(
                f"the table has no column {pattern} (columns.{role}); "
                f"{format_suggestion(pattern, names)}"
            )
        if role in VECTOR_PATTERNS and len(indices) > 1:
            # A wildcard excludes the columns that a narrower pattern assigns to another role.
            reserved_indices = {
                index
                for other_role, _, other_indices in matches
                if other_role != role and len(other_indices) < len(indices)
                for index in other_indices
            }
            indices = [index for index in indices if index not in reserved_indices] or indices
            _check_wildcard([names[index] for index in indices], role, pattern)
        for index in indices:
            if role_by_index.setdefault(index, role) != role:
                raise InputError(
                    f"the column {names[index]} has two roles, columns.{role_by_index[index]} "
                    f"and columns.{role}; remove it from one"
                )
        roles.setdefault(role, []).extend(indices)
    return roles


def _find_ambiguous_components(names: Sequence[str]) -> list[str]:
    siblings = set(map(normalize_name, names))
    return [name for name in names if is_ambiguous_component(name, siblings)]


def _check_wildcard(names: Sequence[str], role: str, pattern: str) -> None:
    ambiguous_names = _find_ambiguous_components(names)
    if 0 < len(ambiguous_names) < len(names):
        raise InputError(
            f"the pattern {pattern} also matches {', '.join(ambiguous_names[:20])}, which may not "
            f"be part of the {role}; list the columns by name under columns.{role}, or exclude "
            "some under columns.ignore"
        )


def _find_step_column(unassigned: Mapping[int, str]) -> list[int]:
    ranks = [(find_step_rank(name), index) for index, name in unassigned.items()]
    matches = sorted((rank, index) for rank, index in ranks if rank is not None)
    return [index for _, index in matches[:1]]


def _find_components(
    unassigned: Mapping[int, str], role: str, is_order_required: bool
) -> list[int]:
    """Find the observation's or action's columns, sorted by number or else by name."""
    matches = {
        index: match
        for index, name in unassigned.items()
        if (match := re.fullmatch(VECTOR_PATTERNS[role], fold_name(name)))
    }
    normalized_names = {normalize_name(unassigned[index]) for index in matches}
    # Group the columns by prefix and by kind of suffix: `obs`, `obs_0` or `obs_angle`. Leave out
    # a next-step column, such as `obs_next`, or `obs_0_next` beside `obs_0`.
    group_keys = {
        index: (match["prefix"], _classify_suffix(match["suffix"] or ""))
        for index, match in matches.items()
        if strip_next_marker(unassigned[index]) not in normalized_names
        and strip_next_marker(unassigned[index]) != match["prefix"]
    }
    # Leave out a group that has only policy outputs, such as `state_value` beside `obs_0`.
    component_groups = {
        group for index, group in group_keys.items() if not is_policy_output(unassigned[index])
    }
    indices = [
        index
        for index, group in group_keys.items()
        if group in component_groups or not component_groups
    ]
    names = [unassigned[index] for index in indices]
    ambiguous_names = _find_ambiguous_components(names)
    if len(component_groups) > 1 and not ambiguous_names:
        column_groups = [group_keys[index] for index in indices]
        largest_group = max(column_groups, key=column_groups.count)
        ambiguous_names = [
            unassigned[index] for index in indices if group_keys[index] != largest_group
        ]
    if ambiguous_names:
        raise InputError(
            f"the column(s) {', '.join(ambiguous_names[:20])} may or may not be part of "
            f"the {role}; list its columns under columns.{role}, or exclude some under "
            "columns.ignore"
        )
    if is_numbered(names):
        return sorted(indices, key=lambda index: parse_integers(unassigned[index]))
    if is_order_required and indices:
        raise InputError(
            f"the order of the {role} columns matters, and their names do not determine it; "
            f"list them in order, as in columns.{role}: [{', '.join(names)}]"
        )
    return sorted(indices, key=lambda index: fold_name(unassigned[index]))


def _classify_suffix(suffix: str) -> str:
    if not suffix:
        return "bare"
    return "numbered" if re.fullmatch(r"[_\d]+", suffix) else "named"


def _find_next_observation(
    unassigned: Mapping[int, str], observation_names: Sequence[str]
) -> list[int]:
    """Return the next observation's column indices, in the order of `observation_names`."""
    base_names = {
        index: base_name
        for index, name in unassigned.items()
        if (base_name := strip_next_marker(name)) and not is_policy_output(name)
    }
    successors = [
        [index for index, base_name in base_names.items() if base_name == normalize_name(name)]
        for name in observation_names
    ]
    indices = [index for matches in successors for index in matches]
    if all(len(matches) == 1 for matches in successors) and len(set(indices)) == len(indices):
        return indices
    # Pairing by name failed. Accept only one column with a bare name, such as `next_state`.
    candidates = [
        index
        for index, base_name in base_names.items()
        if re.fullmatch(VECTOR_PATTERNS["observation"], base_name)
    ]
    if len(candidates) > 1 or (candidates and "_" in base_names[candidates[0]]):
        raise InputError(
            f"{', '.join(unassigned[index] for index in candidates[:20])} cannot be paired with "
            "the observation's columns by name; list the next observation's columns in the same "
            "order under columns.next_observation, or set it to null"
        )
    return candidates


def _check_previous_observation(
    unassigned: Mapping[int, str], observation_names: Sequence[str]
) -> None:
    """Reject the columns `prev_obs, action, obs`: the action may belong to either observation."""
    for name in unassigned.values():
        if strip_previous_marker(name) == normalize_name(observation_names[0]):
            raise InputError(
                f"the action may have been taken on {name} or on {observation_names[0]}; name the "
                "correct one under columns.observation, and any later one under "
                "columns.next_observation"
            )


def check_has_role(names: Sequence[str], roles: RoleIndices, role: str) -> None:
    if role not in roles:
        alternative = ", or give a reward_expression" if role == "reward" else ""
        raise InputError(
            f"no column was recognised as the {role}; name it under columns.{role}{alternative}. "
            f"The columns are: {', '.join(names[:50])}"
        )


def _check_column_counts(names: Sequence[str], roles: RoleIndices) -> None:
    for role, indices in roles.items():
        role_names = [names[index] for index in indices]
        if len(set(role_names)) < len(role_names) and role != "ignore":
            repeated_name = max(role_names, key=role_names.count)
            raise InputError(f"the column {repeated_name} appears twice as the {role}")
        if len(role_names) > 1 and role in SINGLE_COLUMN_ROLES:
            raise InputError(
                f"the {role} could be {' or '.join(role_names)}; name one under columns.{role}"
            )
