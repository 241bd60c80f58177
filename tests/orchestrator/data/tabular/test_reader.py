"""Reading CSV files and DataFrames: dialects, column names, timestamps and errors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offsweep
from offsweep import InputError

VALID_CSV = """episode,obs_0,obs_1,action,reward,terminal
1,0.5,1200.25,-0.25,1,0
1,0.75,1300,0.5,2,0
1,1,1400,1e-05,3,1
2,-2,1500,0,4,0
2,-3,1600,0,5,0
"""


def load_csv(text, **entry):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return offsweep.data.load({"path": "log.csv"} | entry)


def load_kept_rows(times, episode=None, **entry):
    """Load a table whose row i has observation i, and return the indices of the kept rows."""
    rows = np.arange(len(times))
    data = {"time": times, "obs": rows, "action": rows, "reward": rows}
    data |= {"episode": episode} if episode else {}
    return offsweep.data.load({"data": pd.DataFrame(data)} | entry).observations[:, 0].tolist()


def test_a_valid_csv_file_is_read():
    # The last row is dropped: it is a timeout with no next observation. The return includes it.
    dataset = load_csv(VALID_CSV)
    assert dataset.observations.tolist() == [[0.5, 1200.25], [0.75, 1300], [1, 1400], [-2, 1500]]
    assert (dataset.terminals.tolist(), dataset.timeouts.tolist()) == ([0, 0, 1, 0], [0, 0, 0, 1])
    assert dataset.returns.tolist() == [6, 9]


EUROPEAN_CSV = VALID_CSV.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "semicolons": VALID_CSV.replace(",", ";"),
    "tabs": VALID_CSV.replace(",", "\t"),
    "decimal commas": EUROPEAN_CSV,
    "decimal commas and thousands separators": EUROPEAN_CSV.replace("1200,", "1.200,").replace(
        "1300", "1.300"
    ),
    "thousands separators": VALID_CSV.replace("1200.25", '"1,200.25"').replace("1300", '"1,300"'),
    "byte-order mark and CRLF": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "upper case": VALID_CSV.upper().replace("OBS_", "Obs "),
    "spaces": VALID_CSV.replace(",", " , "),
    "empty rows": "\n" + VALID_CSV.replace("\n1,1,", "\n\n,,,,,\n  \n1,1,") + "\n\n",
    "a title": "Rig 3, reward study,,,,\n\n" + VALID_CSV,
    "a commented header": "# " + VALID_CSV,
    "an empty last column": VALID_CSV.replace("\n", ",\n"),
    "words for flags": VALID_CSV.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
    "a Unicode minus": VALID_CSV.replace(",-", ",−"),
    "no final newline": VALID_CSV.strip(),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_every_csv_variant_gives_the_same_dataset(text):
    assert load_csv(text).content_hash() == load_csv(VALID_CSV).content_hash()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("\n2,-2", "\n\n \n2,n/a"), "obs_0 is 'n/a' in line 7"),
        (VALID_CSV.replace("0.75", ""), "obs_0 is empty in line 3"),
        (VALID_CSV.replace("0.75", "NaN"), "obs_0 is nan in line 3"),
        (VALID_CSV[:-5], r"line 6 has 4 cell\(s\), but the header in line 1 has 6"),
        (VALID_CSV + VALID_CSV, "obs_0 is 'obs_0' in line 7"),
        (VALID_CSV + "1,0,0,0,0,0\n", "episode returns to an earlier episode in line 7"),
        (VALID_CSV.replace("obs_1", "obs_0"), "the column obs_0 appears twice"),
        (VALID_CSV.replace("reward", "cost"), "no column was recognised as the reward.*cost"),
        (VALID_CSV.replace("terminal", "done"), "done could mean a failure or a time limit"),
        (EUROPEAN_CSV.replace("0,75", "0.75"), "obs_0 is '0.75' in line 3"),
        (
            "obs;action;reward\n1,234;1;1\n2,345;1;1\n",
            "1,234 could have a decimal mark or a thousands",
        ),
        (f"Température\n{VALID_CSV}".encode("cp1252"), "save it as UTF-8, or set its encoding"),
        (VALID_CSV.splitlines()[0] + "\n", "no rows"),
        ("", "the file is empty"),
    ],
)
def test_the_error_for_an_invalid_or_ambiguous_file_names_the_cause(text, message):
    with pytest.raises(InputError, match=f"^log.csv: .*{message}"):
        load_csv(text)


def test_entry_options_resolve_ambiguous_files():
    text = "obs;action;reward\n1,234;1;1\n2,345;1;1\n"
    assert [load_csv(text, decimal=mark).observations[0, 0] for mark in ",."] == pytest.approx(
        [1.234, 1234]
    )
    assert (
        load_csv(VALID_CSV.encode("utf-16"), encoding="utf-16").content_hash()
        == load_csv(VALID_CSV).content_hash()
    )
    done_csv = VALID_CSV.replace("terminal", "done")
    assert load_csv(done_csv, columns={"terminal": "done"}).terminals.sum() == 1
    assert load_csv(done_csv, columns={"timeout": "done"}).terminals.sum() == 0


def test_columns_are_mapped_by_name_or_pattern_in_the_listed_order():
    text = "Run,x[1],x[0],Speed (m/s),u,gain,note\na,1,2,3,4,5,hi\na,6,7,8,9,10,\n"
    columns = {
        "observation": ["speed (m/s)", "x[*]"],
        "action": "u",
        "reward": "gain",
        "episode": "run",
    }
    dataset = load_csv(text, columns=columns)
    assert dataset.observations.tolist() == [[3, 2, 1]]
    assert dataset.observation_names == ["Speed (m/s)", "x[0]", "x[1]"]
    assert "Did not use the column(s) note." in dataset.notes
    with pytest.raises(InputError, match=r"no column gian \(columns.reward\); did you mean gain"):
        load_csv(text, columns=columns | {"reward": "gian"})


def test_the_column_order_in_the_table_does_not_change_the_dataset():
    names = [
        "obs_z",
        "obs_y",
        "obs_x",
        "next_obs_x",
        "next_obs_y",
        "next_obs_z",
        "action",
        "reward",
    ]
    table = pd.DataFrame([[3, 2, 1, 4, 5, 6, 0, 0]], columns=names)
    for data in table, table[names[::-1]]:
        dataset = offsweep.data.load({"data": data})
        assert (dataset.observations.tolist(), dataset.next_observations.tolist()) == (
            [[1, 2, 3]],
            [[4, 5, 6]],
        )
        entry = {"data": data, "env": "Pendulum-v1"}
        with pytest.raises(InputError, match="the order of the observation columns matters"):
            offsweep.data.load(entry)
        dataset = offsweep.data.load(
            entry | {"columns": {"observation": ["obs_y", "obs_z", "obs_x"]}}
        )
        assert (dataset.observations.tolist(), dataset.next_observations.tolist()) == (
            [[2, 3, 1]],
            [[5, 6, 4]],
        )


def test_an_episode_end_is_a_timeout_unless_it_is_marked_terminal():
    dataset = load_csv(VALID_CSV, columns={"terminal": None})
    assert (dataset.terminals.sum(), dataset.timeouts.sum(), len(dataset)) == (0, 2, 3)


SECONDS = [0, 1, 2, 3.1, 5, 6, 7]  # 3.1 is jitter, and the sample at 4 is missing
TIMESTAMPS = pd.Timestamp("2026-03-01 23:59:57") + pd.to_timedelta([0, 1, 2, 3, 5, 6, 7], "s")


@pytest.mark.parametrize(
    "times",
    [
        SECONDS,
        [1_700_000_000 + seconds / 100 for seconds in SECONDS],
        [0, 1, 2, 3, 0, 1, 2],
        TIMESTAMPS,
        TIMESTAMPS.tz_localize("Europe/Paris"),
        TIMESTAMPS.astype(str),
        (TIMESTAMPS + pd.Timedelta(days=20)).strftime("%d/%m/%Y %H:%M:%S"),
        (TIMESTAMPS - pd.Timedelta(hours=1)).strftime("%d.%m.%Y %H:%M:%S"),
        (TIMESTAMPS - pd.Timedelta(hours=1)).strftime("%H:%M:%S"),
    ],
)
def test_a_gap_or_restart_in_time_ends_an_episode(times):
    # Rows 3 and 6 end their episodes, and are dropped because they have no next observation.
    assert load_kept_rows(times) == [0, 1, 2, 4, 5]


def test_max_gap_sets_the_gap_threshold():
    # The longest intervals are 1.1 s, after row 2, and 1.9 s, after row 3.
    assert load_kept_rows(SECONDS, max_gap=2) == [0, 1, 2, 3, 4, 5]
    assert load_kept_rows(SECONDS, episode=[0] * 7, max_gap=1.05) == [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("times", "episode", "message"),
    [
        ([0, 1, 1, 2], None, "time does not advance in row 2"),
        ([0, 2, 1, 3], [0] * 4, "time does not advance in row 2"),
        ([3, 2, 1, 0], None, "mostly runs backwards"),
        (TIMESTAMPS.strftime("%d/%m/%Y %H:%M:%S"), None, "could have its day or its month first"),
        (["noon", "one"], None, "time is 'noon' in row 0"),
    ],
)
def test_invalid_times_are_rejected(times, episode, message):
    with pytest.raises(InputError, match=message):
        load_kept_rows(times, episode)
