"""No command overwrites or deletes one of its inputs."""

import shutil
from pathlib import Path

import pytest

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep import InputError
from tests.support import run_in_process, tiny

SCORES_CSV = "algorithm,dataset,seed,score\nA,x,0,10\nA,x,1,20\n"


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def previous_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    (directory / "scores.csv").write_text(SCORES_CSV.replace(",x,", ",old,"))
    offsweep.report(directory / "scores.csv", directory / "out", reps=100)
    return directory / "out"


@pytest.mark.parametrize(
    ("filename", "input_path", "output_directory"),
    [
        ("summary.csv", "out/summary.csv", "out"),
        ("summary.csv", "out/tables/../summary.csv", "directory_link"),
        ("summary.csv", "file_link.csv", "file://{cwd}/out"),
        ("summary.csv", "~/out/summary.csv", "out"),
        # The new report has no dataset named `old`, so it would delete this table as stale.
        ("tables/dataset_old.csv", "directory_link/tables/dataset_old.csv", "out"),
    ],
)
def test_a_report_that_would_replace_its_input_is_rejected_before_any_write(
    previous_report, monkeypatch, filename, input_path, output_directory
):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    shutil.copytree(previous_report, "out")
    Path("out", filename).write_text(SCORES_CSV)
    Path("directory_link").symlink_to("out")
    Path("file_link.csv").symlink_to(Path("out", filename))
    files_before = read_files("out")
    with pytest.raises(InputError, match=f"is {filename} in the output directory"):
        offsweep.report(input_path, output_directory.format(cwd=Path.cwd()), reps=100)
    assert read_files("out") == files_before


def test_an_input_in_the_output_directory_is_accepted_if_no_output_has_its_name(previous_report):
    shutil.copytree(previous_report, "out")
    Path("out/user_scores.csv").write_text(SCORES_CSV)
    assert list(offsweep.report("out/user_scores.csv", "out", reps=100).runs["score"]) == [10, 20]
    assert Path("out/user_scores.csv").read_text() == SCORES_CSV


def test_a_report_keeps_the_best_yaml_of_an_earlier_search_with_the_same_name():
    # The user may have run the sweep from that file.
    create_synthetic_store("store", tiny(), lambda run: 10)
    report_directory = Path("store/reports/sweep")
    report_directory.mkdir(parents=True)
    (report_directory / "best.yaml").write_text("seeds: 1\n")
    (report_directory / ".offsweep-report").write_text("best.yaml")  # lists the last outputs
    offsweep.report("store", reps=100)
    assert (report_directory / "best.yaml").read_text() == "seeds: 1\n"


def test_export_does_not_overwrite_a_file_of_its_store():
    _, plan = run_in_process(tiny())
    [policy_path] = Path("store").rglob("policy.safetensors")
    Path("link.safetensors").symlink_to(policy_path)
    files_before = read_files("store")
    for output_path in policy_path, "link.safetensors":
        with pytest.raises(InputError, match="already exists"):
            offsweep.export("store", plan.manifest.runs[0].id, output_path)
    assert read_files("store") == files_before
