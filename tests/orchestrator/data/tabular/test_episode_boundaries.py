"""Episode ends, terminals and row order, in every format."""

import numpy as np
import pandas as pd
import pytest

import offsweep
from offsweep import InputError
from tests.orchestrator.data.pendulum_data import (
    EPISODE,
    EPISODE_COUNT,
    FORMATS,
    IS_FIRST,
    IS_LAST,
    ROW_COUNT,
    STEP,
    make_pendulum_columns,
    select_rows,
    simulate_pendulum,
    write_columns,
)

ALL_FALSE = np.zeros(ROW_COUNT, bool)
IS_TERMINAL = IS_LAST & (EPISODE % 3 == 0)


def load_columns(arrays, file_format="npz", **entry):
    return offsweep.data.load({"path": write_columns(arrays, file_format)} | entry)


def assert_matches_pendulum_dataset(dataset, terminals=ALL_FALSE, has_next=False):
    observations, actions, rewards, next_observations = simulate_pendulum()
    # A timeout row is dropped unless its next observation is stored.
    is_kept = ~IS_LAST | terminals | has_next
    np.testing.assert_array_equal(dataset.observations, observations[is_kept])
    np.testing.assert_array_equal(dataset.actions, actions[is_kept])
    np.testing.assert_array_equal(dataset.terminals, terminals[is_kept])
    np.testing.assert_array_equal(
        dataset.next_observations[~dataset.terminals], next_observations[is_kept & ~terminals]
    )
    assert len(dataset.returns) == dataset.ends.sum() == EPISODE_COUNT
    assert dataset.mean_return == pytest.approx(rewards.sum(dtype="f8") / EPISODE_COUNT)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    "markers",
    [
        *({name: EPISODE} for name in ("episode_index", "traj_id", "eps_id", "EpisodeID")),
        *({name: IS_FIRST} for name in ("episode_starts", "is_first")),
        *({name: IS_LAST} for name in ("is_last", "truncations", "TimeLimit.truncated")),
        {"terminals": 0.0 * IS_LAST, "episode_terminals": 1.0 * IS_LAST},
        {"step": STEP},
        {"global_step": np.arange(ROW_COUNT), "timestep": STEP + 1},
        {
            "episode": EPISODE,
            "action_log_prob": np.full(ROW_COUNT, -0.2),
            "state_value": 1.0 * STEP,
        },
    ],
    ids=",".join,
)
def test_episodes_are_found_under_common_names(markers, file_format):
    assert_matches_pendulum_dataset(load_columns(make_pendulum_columns(**markers), file_format))


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    "markers",
    [
        {"episode": EPISODE, "is_terminal": IS_TERMINAL},
        {"terminals": IS_TERMINAL, "episode_terminals": IS_LAST},
        {"terminated": IS_TERMINAL, "dones": IS_LAST},
        {"dones": IS_LAST, "truncations": IS_LAST & ~IS_TERMINAL},
    ],
    ids=",".join,
)
def test_terminals_are_found_under_common_names(markers, file_format):
    assert_matches_pendulum_dataset(
        load_columns(make_pendulum_columns(**markers), file_format), IS_TERMINAL
    )


def test_a_terminal_flag_that_includes_every_timeout_is_rejected():
    columns = make_pendulum_columns(terminals=IS_LAST, timeouts=IS_LAST & ~IS_TERMINAL)
    with pytest.raises(InputError, match=r"terminals is set wherever timeouts.*columns\.done"):
        load_columns(columns)
    assert_matches_pendulum_dataset(
        load_columns(columns, columns={"done": "terminals"}), IS_TERMINAL
    )


ROW_ORDERS = {
    "newest first": np.arange(ROW_COUNT)[::-1],
    "interleaved": np.lexsort((EPISODE, STEP)),
    "shuffled": np.random.default_rng(0).permutation(ROW_COUNT),
}


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("order", ROW_ORDERS.values(), ids=ROW_ORDERS)
def test_rows_are_sorted_by_episode_and_step(order, file_format):
    columns = make_pendulum_columns(episode=EPISODE, step=STEP)
    assert_matches_pendulum_dataset(load_columns(select_rows(columns, order), file_format))


def test_episodes_with_sorted_steps_keep_their_file_order_despite_decreasing_ids():
    assert_matches_pendulum_dataset(
        load_columns(make_pendulum_columns(episode=99 - EPISODE, step=STEP))
    )


def test_a_step_counter_alone_sorts_reversed_rows_but_not_shuffled_rows():
    columns = make_pendulum_columns(step=STEP)
    assert_matches_pendulum_dataset(load_columns(select_rows(columns, ROW_ORDERS["newest first"])))
    for order in "interleaved", "shuffled":
        with pytest.raises(InputError, match=r"step.*columns\."):
            load_columns(select_rows(columns, ROW_ORDERS[order]))


def test_an_irregular_column_named_t_is_rejected_until_step_is_null():
    columns = make_pendulum_columns(episode=EPISODE, T=np.random.default_rng(0).random(ROW_COUNT))
    with pytest.raises(InputError, match=r"T does not count in equal steps.*columns\.step: null"):
        load_columns(columns)
    assert_matches_pendulum_dataset(load_columns(columns, columns={"step": None}))


def test_interleaved_environments_are_separated():
    columns = make_pendulum_columns(env_id=EPISODE // 4, truncated=IS_LAST)
    # The 12 episodes are from 3 environments, whose rows now alternate.
    order = np.arange(ROW_COUNT).reshape(3, -1).T.ravel()
    assert_matches_pendulum_dataset(load_columns(select_rows(columns, order)))


@pytest.mark.parametrize("order", ROW_ORDERS.values(), ids=ROW_ORDERS)
def test_next_observations_restore_the_episodes_of_unordered_rows(order):
    dataset = load_columns(
        select_rows(make_pendulum_columns(has_next=True, timeouts=IS_LAST), order)
    )
    expected_returns = simulate_pendulum()[2].reshape(EPISODE_COUNT, -1).sum(axis=1, dtype="f8")
    assert sorted(dataset.returns) == pytest.approx(sorted(expected_returns))
    np.testing.assert_array_equal(dataset.ends, IS_LAST)


def test_an_episode_end_separates_every_two_unrelated_transitions():
    rows = np.random.default_rng(0).permutation(np.arange(1, ROW_COUNT, 2))
    dataset = load_columns(
        select_rows(make_pendulum_columns(has_next=True, timeouts=IS_LAST), rows)
    )
    is_break = (abs(dataset.next_observations[:-1] - dataset.observations[1:]) > 1e-3).any(axis=1)
    assert len(dataset) == ROW_COUNT / 2
    assert dataset.ends[:-1][is_break].all()


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_break_in_next_observations_ends_an_episode(file_format):
    columns = select_rows(make_pendulum_columns(has_next=True, terminals=ALL_FALSE), ~IS_LAST)
    dataset = load_columns(columns, file_format)
    assert (len(dataset.returns), dataset.unfinished) == (EPISODE_COUNT, False)
    is_second_to_last = np.roll(IS_LAST, -1)  # each episode's last row was removed above
    np.testing.assert_array_equal(dataset.timeouts, is_second_to_last[~IS_LAST])


def test_sensor_noise_in_next_observations_does_not_end_an_episode():
    columns = make_pendulum_columns(has_next=True, timeouts=IS_LAST)
    noise = np.random.default_rng(0).normal(0, 0.01, (ROW_COUNT, 3))
    dataset = load_columns(columns | {"next_observations": columns["next_observations"] + noise})
    np.testing.assert_array_equal(dataset.timeouts, IS_LAST)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("trial", EPISODE, "episode"),
        ("epsiode", EPISODE, "episode"),
        ("was_reset", IS_FIRST, "first"),
        ("end_flag", IS_LAST, "last"),
    ],
)
def test_an_unused_episode_marker_is_rejected_until_it_is_listed(name, values, role, file_format):
    columns = make_pendulum_columns(**{name: values})
    with pytest.raises(InputError, match=rf"column {name} .*columns\.{role}.*columns\.ignore"):
        load_columns(columns, file_format)
    assert_matches_pendulum_dataset(load_columns(columns, file_format, columns={role: name}))


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    ("name", "values", "role"),
    [("crashed", IS_TERMINAL, "terminal"), ("masks", 1.0 - IS_TERMINAL, "discount")],
)
def test_an_unused_terminal_marker_can_be_listed_or_ignored(name, values, role, file_format):
    columns = make_pendulum_columns(episode=EPISODE, **{name: values})
    with pytest.raises(InputError, match=rf"column {name} .*columns\.{role}"):
        load_columns(columns, file_format)
    assert_matches_pendulum_dataset(
        load_columns(columns, file_format, columns={role: name}), IS_TERMINAL
    )
    assert_matches_pendulum_dataset(load_columns(columns, file_format, columns={"ignore": name}))


def test_an_unused_row_number_that_contradicts_the_order_is_rejected():
    columns = select_rows(
        make_pendulum_columns(episode=EPISODE, tick=STEP), ROW_ORDERS["newest first"]
    )
    with pytest.raises(InputError, match=r"column tick .*columns\.step"):
        load_columns(columns)
    assert_matches_pendulum_dataset(load_columns(columns, columns={"step": "tick"}))


@pytest.mark.parametrize("file_format", ["npz", "hdf5"])
def test_an_array_of_episode_lengths_is_rejected_only_if_nothing_else_marks_episodes(file_format):
    columns = make_pendulum_columns(episode_lengths=np.full(EPISODE_COUNT, 100), steps=ROW_COUNT)
    with pytest.raises(InputError, match="column episode_lengths"):
        load_columns(columns, file_format)
    assert_matches_pendulum_dataset(load_columns(columns | {"timeouts": IS_LAST}, file_format))


def test_unused_columns_that_agree_with_the_episodes_are_accepted():
    columns = make_pendulum_columns(
        episode=EPISODE,
        terminal=IS_TERMINAL,
        run_id=EPISODE // 4,
        crashed=IS_TERMINAL,
        reset=IS_FIRST,
        index=np.arange(ROW_COUNT),
        episode_return=np.cumsum(simulate_pendulum()[2]),
    )
    assert_matches_pendulum_dataset(load_columns(columns, "csv"), IS_TERMINAL)


def test_a_dataframes_named_index_counts_as_columns():
    path = write_columns(make_pendulum_columns(episode=EPISODE, step=STEP), "parquet")
    frame = pd.read_parquet(path).set_index(["episode", "step"])[::-1]
    assert_matches_pendulum_dataset(offsweep.data.load({"data": frame}))


def test_a_measurement_named_trajectory_is_rejected_until_it_is_ignored():
    columns = make_pendulum_columns(
        has_next=True, timeouts=IS_LAST, trajectory=np.linspace(0, 1, ROW_COUNT)
    )
    with pytest.raises(InputError, match=r"trajectory changes in most rows.*columns\.ignore"):
        load_columns(columns)
    assert_matches_pendulum_dataset(
        load_columns(columns, columns={"ignore": "trajectory"}), has_next=True
    )
