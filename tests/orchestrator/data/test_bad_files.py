"""Invalid dataset files and entries raise an InputError that names the cause."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import offsweep
from offsweep import InputError
from offsweep.planning.planner import make_plan
from tests.support import record_pendulum_table, run_cli, tiny


class PickleSentinel:
    """Creates the file `unpickled` if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def make_arrays(**overrides):
    """Return a valid dataset of 9 rows, with `overrides` applied. None removes an array."""
    valid_arrays = {
        "observations": np.ones((9, 3)),
        "actions": np.zeros((9, 1)),
        "rewards": np.ones(9),
        "terminals": np.zeros(9),
    }
    return {key: value for key, value in (valid_arrays | overrides).items() if value is not None}


def make_zeros_with_value(shape, index, value):
    array = np.zeros(shape)
    array[index] = value
    return array


def write_arrays(file_format, arrays):
    if file_format == "npz":
        np.savez("log.npz", **arrays)
    elif file_format == "parquet":
        pd.DataFrame({key: list(value) for key, value in arrays.items()}).to_parquet("log.parquet")
    else:
        with h5py.File("log.hdf5", "w") as file:
            file.update(arrays)
    return f"log.{file_format}"


@pytest.mark.parametrize("file_format", ["hdf5", "npz"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"observations": make_zeros_with_value((9, 3), (4, 2), np.nan)},
            r"observations\[2\] is nan in row 4",
        ),
        ({"rewards": make_zeros_with_value(9, slice(7, 9), -np.inf)}, "rewards is -inf in row 7"),
        ({"rewards": make_zeros_with_value(9, 3, 1e300)}, r"rewards is 1e\+300 in row 3"),
        ({"terminals": make_zeros_with_value(9, 5, 0.5)}, "terminals is 0.5 in row 5"),
        ({"actions": np.zeros((8, 1))}, "actions has 8 rows, but observations has 9, so row 8"),
        ({"rewards": None}, "reward"),
        ({"rewards": np.float64(1)}, "rewards has 0 rows"),
        ({"rewards": np.ones((9, 2))}, "rewards has 2 numbers in each row"),
        ({"observations": np.zeros((9, 8, 8, 3))}, "images are not supported"),
        ({"next_observations": np.ones((9, 2))}, "next observations have 2 dimensions"),
        # Every row ends an episode, so none has a next observation.
        ({"timeouts": np.ones(9)}, "no transition to learn from"),
    ],
)
def test_an_invalid_array_error_names_the_file_and_the_first_invalid_row(
    file_format, overrides, message
):
    with pytest.raises(InputError, match=rf"^log\.{file_format}: .*{message}"):
        offsweep.data.load(write_arrays(file_format, make_arrays(**overrides)))


def test_a_large_but_finite_number_is_not_mistaken_for_infinity():
    dataset = offsweep.data.load({"data": make_arrays(rewards=np.full(9, 1e30))})
    assert dataset.rewards[0] == np.float32(1e30)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rewards": make_zeros_with_value(9, 2, np.nan)}, "rewards is nan in row 2"),
        ({"actions": [[0.0]] * 8 + [[0.0, 1.0]]}, "actions has 2 numbers in row 8"),
    ],
)
def test_missing_values_and_ragged_rows_in_parquet_are_reported(overrides, message):
    with pytest.raises(InputError, match=message):
        offsweep.data.load(write_arrays("parquet", make_arrays(**overrides)))


@pytest.mark.parametrize("file_format", ["hdf5", "npz", "parquet"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_a_truncated_file_is_rejected(file_format, kept_fraction):
    path = Path(write_arrays(file_format, make_arrays()))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        offsweep.data.load(path)


def test_no_pickle_is_loaded_from_an_npz():
    objects = np.array([PickleSentinel()] * 9)
    # The unused array `infos` is not read. The last of the 9 rows has no next observation.
    assert len(offsweep.data.load(write_arrays("npz", make_arrays(infos=objects)))) == 8
    with pytest.raises(InputError, match="pickles are never loaded"):
        offsweep.data.load(write_arrays("npz", make_arrays(rewards=objects)))
    assert not Path("unpickled").exists()


def test_a_file_over_the_size_limit_is_rejected_before_it_is_read():
    # Both files declare 10**12 observations, but store none.
    with h5py.File(write_arrays("hdf5", make_arrays(observations=None)), "a") as file:
        file.create_dataset("observations", (10**12, 3), "f4", chunks=(1, 3))
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
    header_buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(header_buffer, header)
    with zipfile.ZipFile(write_arrays("npz", make_arrays(observations=None)), "a") as archive:
        archive.writestr("observations.npy", header_buffer.getvalue())
    for name in "log.hdf5", "log.npz":
        with pytest.raises(InputError, match="the limit for a dataset is 32 GiB"):
            offsweep.data.load(name)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"env": "Hopper-v4"},
            "the dataset has 3 observation and 1 action dimensions, but Hopper-v4 has 11 and 3",
        ),
        ({}, "give its env or, without one, action_bounds"),
        ({"action_bounds": [-1, 1]}, "actions lie outside the bounds"),
        ({"action_bounds": [2, -2]}, "every low below its high"),
        ({"action_bounds": [[-2, -2], 2]}, "each one number or a list of 1"),
        (
            {"env": "Pendulum-v1", "action_bounds": [-3, 3]},
            "differs from the bounds of Pendulum-v1",
        ),
    ],
)
def test_a_sweep_rejects_data_that_does_not_match_its_environment_or_bounds(entry, message):
    with pytest.raises(InputError, match=message):
        make_plan(tiny(datasets=[{"data": record_pendulum_table(1)} | entry]))


def test_clip_actions_clips_the_actions_to_the_bounds():
    entry = {"data": record_pendulum_table(1), "action_bounds": [-1, 1], "clip_actions": True}
    assert abs(offsweep.data.load(entry).actions).max() == 1


def test_data_info_exits_with_code_2_and_no_traceback_for_an_invalid_file():
    result = run_cli(
        "data",
        "info",
        write_arrays("hdf5", make_arrays(rewards=make_zeros_with_value(9, 1, np.nan))),
    )
    assert (result.returncode, result.stderr) == (
        2,
        "Error: log.hdf5: rewards is nan in row 1 (counted from 0); it should be a finite number\n",
    )
