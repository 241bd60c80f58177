"""A dataset that is split over files, compressed, or saved as a workbook equals the plain one."""

import unicodedata
from itertools import pairwise
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offsweep
from offsweep import InputError
from tests.orchestrator.data.pendulum_data import (
    EPISODE,
    EPISODE_COUNT,
    EPISODE_LENGTH,
    ROW_COUNT,
    STEP,
    simulate_pendulum,
)
from tests.support import run_cli

TIMESTAMPS = pd.Timestamp("2026-01-01") + pd.to_timedelta(EPISODE * 1000 + STEP, "min")


def make_table(**extra_columns):
    observations, actions, rewards, _ = simulate_pendulum()
    table = pd.DataFrame(observations.astype(float), columns=["obs_0", "obs_1", "obs_2"])
    return table.assign(
        action=actions[:, 0].astype(float), reward=rewards.astype(float), **extra_columns
    )


def compute_hash(ref):
    return offsweep.data.load(ref).content_hash()


@pytest.fixture(scope="module")
def expected_hash():
    return compute_hash({"data": make_table(episode=EPISODE)})


def write_parts(table, cut_rows, extension="csv", directory="logs"):
    Path(directory).mkdir(exist_ok=True)
    for old_file in Path(directory).iterdir():
        old_file.unlink()
    bounds = [0, *sorted(cut_rows), len(table)]
    for index, (start, stop) in enumerate(pairwise(bounds)):
        # The numbers 8 to 11 are not in alphabetical order.
        path = f"{directory}/day{index + 8}.{extension}"
        getattr(table[start:stop], f"to_{extension}")(path, index=False)
    return directory


EPISODE_MARKERS = [
    {"episode": EPISODE},
    {"episode": EPISODE, "step": STEP},
    {"episode": EPISODE, "time": STEP / 20},
    {"episode": EPISODE % 5, "step": STEP},  # the ids are reused, but never within a file
    {"timestamp": TIMESTAMPS},
    {"step": STEP},
]


@pytest.mark.parametrize("markers", EPISODE_MARKERS)
@settings(max_examples=10)
@given(
    cut_rows=st.lists(st.integers(0, 99), min_size=3, max_size=3),
    extension=st.sampled_from(["csv", "parquet"]),
)
def test_an_episode_continues_across_files_if_its_id_or_clock_does(
    expected_hash, markers, cut_rows, extension
):
    cut_rows = np.array(cut_rows) + np.array([300, 600, 900])
    assert compute_hash(write_parts(make_table(**markers), cut_rows, extension)) == expected_hash


@pytest.mark.parametrize(
    "markers",
    [{}, {"step": STEP}, {"episode": 0, "step": STEP}, {"timestamp": TIMESTAMPS}, {"time": STEP}],
)
def test_a_file_otherwise_ends_an_episode(expected_hash, markers):
    directory = write_parts(make_table(**markers), range(100, ROW_COUNT, EPISODE_LENGTH))
    dataset = offsweep.data.load(directory)
    assert dataset.content_hash() == expected_hash
    assert not dataset.unfinished


@pytest.mark.parametrize("clock", [{}, {"step": STEP}, {"timestamp": TIMESTAMPS}])
def test_each_file_may_number_its_episodes_from_zero(expected_hash, clock):
    directory = write_parts(make_table(episode=EPISODE % 3, **clock), [300, 600, 900])
    assert compute_hash(directory) == expected_hash


def test_rows_may_be_shuffled_over_the_files(expected_hash):
    table = make_table(episode=EPISODE, step=STEP).sample(frac=1, random_state=0)
    assert compute_hash(write_parts(table, [300, 600, 900], "parquet")) == expected_hash


@pytest.mark.parametrize("cut_rows", [[], [250, 777]])
@pytest.mark.parametrize("clock", ["time", "timestamp"])
def test_episodes_may_be_interleaved_in_time(expected_hash, cut_rows, clock):
    minutes = STEP + 7 * EPISODE
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(minutes, "min")
    table = make_table(episode=EPISODE, **{clock: minutes if clock == "time" else times})
    assert compute_hash(write_parts(table.sort_values(clock), cut_rows)) == expected_hash


def test_a_directory_a_pattern_and_a_list_select_the_same_files(expected_hash):
    write_parts(make_table(episode=EPISODE), [250, 600, 950], directory="run [2]")
    for name in "README.txt", "_SUCCESS", ".day1.csv", "~$day8.xlsx", "plot.png":
        Path("run [2]", name).write_text("not data")
    files = sorted(map(str, Path("run [2]").glob("day*.csv")))
    for path in "run [2]", "run [2]/*.csv", files, ["run [2]/day?.csv", "run [2]/day1?.csv"]:
        info = offsweep.data.info({"path": path})
        assert (info["name"], info["content_hash"]) == ("run [2]", expected_hash)
    assert f'"episodes": {EPISODE_COUNT},' in run_cli("data", "info", *files, "--json").stdout


def test_files_may_differ_in_dialect_format_and_column_order(expected_hash):
    table = make_table(episode=EPISODE)
    table[:250].to_csv("1.csv", index=False)
    table[250:500].iloc[:, ::-1].to_csv("2.csv", sep=";", decimal=",", encoding="utf-16")
    table[:0].to_csv("3.csv", index=False)
    table[500:750].rename(columns=str.upper).to_excel("4.xlsx", index=False)
    table[750:].to_parquet("5.parquet", index=False)
    assert compute_hash({"path": "[1-5].*"}) == expected_hash


def test_a_decimal_comma_in_a_later_file_is_not_read_as_a_thousands_separator():
    Path("1.csv").write_text("obs,action,reward\n" + "0.5,0.25,1.5\n" * 2)
    Path("2.csv").write_text("obs;action;reward\n" + "1,250;2,500;0,125\n" * 2)
    assert offsweep.data.load("*.csv").observations.tolist() == [[0.5], [1.25]]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip", "zst"])
def test_a_compressed_file_is_read_and_a_truncated_one_is_rejected(expected_hash, suffix):
    path, table = Path(f"log.csv.{suffix}"), make_table(episode=EPISODE)
    if suffix == "zst":
        with pa.output_stream(path) as file:
            file.write(table.to_csv().encode())
    else:
        table.to_csv(path)
    info = offsweep.data.info(path)
    assert (info["name"], info["content_hash"]) == ("log", expected_hash)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=f"{path}: the file is truncated"):
        offsweep.data.load(path)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-8"])
def test_a_byte_order_mark_states_the_encoding(expected_hash, encoding):
    text = make_table(episode=EPISODE).to_csv(sep="\t", index=False, lineterminator="\r\n")
    Path("log.txt").write_bytes(f"\ufeff{text}".encode(encoding))
    assert compute_hash("log.txt") == expected_hash


def test_names_that_differ_only_in_unicode_normalisation_are_one_name(expected_hash):
    def decompose_text(text):
        return unicodedata.normalize("NFD", text)

    table = make_table(episode=[f"été {index}" for index in EPISODE])
    table = table.rename(columns={"action": "débit", "reward": "coût"})
    Path(decompose_text("données")).mkdir()
    table[:650].to_csv(decompose_text("données/1.csv"), index=False)
    Path(decompose_text("données/2.csv")).write_text(
        decompose_text(table[650:].to_csv(index=False))
    )
    entry = {
        "columns": {"action": decompose_text("débit")},
        "reward_expression": decompose_text("coût"),
    }
    assert compute_hash({"path": "données", **entry}) == expected_hash


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda table: table.rename(columns={"obs_2": "obs_3"}),
            "day9.csv has different columns from day8.csv: it lacks obs_2, and has obs_3",
        ),
        (
            lambda table: table.assign(reward=table["reward"].mask(table.index == 5)),
            "reward is empty in line 7 of day9.csv",
        ),
    ],
)
def test_an_error_names_the_file(edit, message):
    write_parts(make_table(episode=EPISODE), [300, 600])
    edit(pd.read_csv("logs/day9.csv")).to_csv("logs/day9.csv", index=False)
    with pytest.raises(InputError, match=message):
        offsweep.data.load("logs")


def test_a_selection_that_is_empty_or_would_count_rows_twice_is_rejected():
    table = make_table(episode=EPISODE)
    write_parts(table, [])
    with pytest.raises(InputError, match="no file matches"):
        offsweep.data.load("logs/*.parquet")
    table.to_csv("logs/day8.csv.gz", index=False)
    with pytest.raises(InputError, match="would count twice"):
        offsweep.data.load("logs")
    table.to_parquet("logs/all.parquet")
    with pytest.raises(InputError, match="several formats"):
        offsweep.data.load("logs")


@pytest.mark.parametrize(
    "markers",
    [
        {"timestamp": TIMESTAMPS},  # includes midnight, which is read as a date
        {"episode": EPISODE, "time": TIMESTAMPS.time[STEP]},
        {"episode": [f"run {index}" for index in EPISODE], "terminal": False},
    ],
)
def test_a_workbook_has_a_sheet_per_day_beside_notes(expected_hash, markers):
    table = make_table(**markers)
    with pd.ExcelWriter("log.xlsx") as writer:
        pd.DataFrame({"reward": ["is minus the cost"]}).to_excel(writer, sheet_name="Notes")
        table[:450].to_excel(writer, sheet_name="Monday", startrow=3, startcol=1, index=False)
        table[450:].to_excel(writer, sheet_name="Friday", index=False)
        writer.sheets["Monday"]["A1"] = "Rig 4"
        table.to_excel(writer, sheet_name="Backup", index=False)
        writer.sheets["Backup"].sheet_state = "hidden"
    dataset = offsweep.data.load("log.xlsx")
    assert dataset.content_hash() == expected_hash
    assert "Did not use the sheet(s) Notes." in dataset.notes
    assert compute_hash({"path": "log.xlsx", "sheet": "Backup"}) == expected_hash


def test_a_workbook_may_have_merged_cells_and_numbers_stored_as_text(expected_hash):
    table = make_table(episode=EPISODE, step=STEP).astype({"action": object})
    table.loc[::2, "action"] = [str(value).replace(".", ",") for value in table["action"][::2]]
    table.set_index(["episode", "step"]).to_excel("log.xlsx")
    assert compute_hash("log.xlsx") == expected_hash


def test_an_invalid_workbook_is_rejected_with_the_row_that_excel_shows():
    make_table(episode=EPISODE).to_excel("log.xlsx", index=False, startrow=2)
    workbook = openpyxl.load_workbook("log.xlsx")
    workbook.active["E10"] = "#DIV/0!"
    workbook.save("log.xlsx")
    with pytest.raises(InputError, match="reward is empty in row 10"):
        offsweep.data.load("log.xlsx")
    with pytest.raises(InputError, match="no sheet Shet1; did you mean Sheet1"):
        offsweep.data.load({"path": "log.xlsx", "sheet": "Shet1"})
    Path("log.xlsx").write_bytes(Path("log.xlsx").read_bytes()[:2000])
    with pytest.raises(InputError, match="truncated, corrupt"):
        offsweep.data.load("log.xlsx")
