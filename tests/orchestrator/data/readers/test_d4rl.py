"""D4RL ids, downloads from loopback servers, and the cache."""

import hashlib
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest

import offsweep
from offsweep import InputError
from offsweep.data.readers import d4rl
from offsweep.planning.planner import make_plan
from tests.support import require_shared_file, tiny

FILENAME = "hopper_medium-v2.hdf5"
RNG = np.random.default_rng(0)
POLICY_LAYERS = {
    name: (RNG.normal(size=shape) / 4, RNG.normal(size=shape[0]))
    for name, shape in {
        "fc0": (8, 11),
        "fc1": (8, 8),
        "last_fc": (3, 8),
        "last_fc_log_std": (3, 8),
    }.items()
}


def write_v2_file(path, row_count=3000):
    """Write new random data, with rewards of 1, a terminal at row 99 and a timeout at row 1099."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, width in ("observations", 11), ("next_observations", 11), ("infos/qpos", 6):
            file[key] = RNG.normal(size=(row_count, width)).astype("f4")
        file["actions"] = RNG.uniform(-1, 1, (row_count, 3)).astype("f4")
        file["rewards"], file["infos/action_log_probs"] = (
            np.ones(row_count, "f4"),
            np.zeros(row_count),
        )
        file["terminals"], file["timeouts"] = (
            np.arange(row_count) == 99,
            np.arange(row_count) == 1099,
        )
        file["metadata/algorithm"] = "SAC"
        for name, (weight, bias) in POLICY_LAYERS.items():
            file.update(
                {f"metadata/policy/{name}/weight": weight, f"metadata/policy/{name}/bias": bias}
            )
        file["metadata/policy/nonlinearity"] = "relu"
        file["metadata/policy/output_distribution"] = np.bytes_("tanh_gaussian")
    return Path(path)


def get_cache_directory():
    return Path(os.environ["D4RL_DATASET_DIR"])


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        requested_offset = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1])
        server.requests.append((self.path, requested_offset))
        start = requested_offset if server.supports_range else 0
        self.send_response(server.status or (206 if start else 200))
        self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        self.wfile.write(server.body[start : server.disconnect_offset])

    def log_message(self, *args):
        pass


@contextmanager
def serve_file(body):
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.body, server.url = body, f"http://127.0.0.1:{server.server_port}"
        server.requests = []  # (path, requested byte offset)
        server.supports_range = True
        server.disconnect_offset = None  # if set, the response stops at this byte
        server.status = None  # if set, the HTTP status of every response
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(monkeypatch):
    with serve_file(write_v2_file("published.hdf5").read_bytes()) as server:
        checksums = {FILENAME: (len(server.body), hashlib.sha256(server.body).hexdigest())}
        monkeypatch.setattr(d4rl, "read_published_checksums", lambda: checksums)
        monkeypatch.setenv("OFFSWEEP_D4RL_URL", server.url)
        yield server


@pytest.fixture
def mirror(server, monkeypatch):
    """Make `server` the default host, and a second loopback server the default mirror."""
    with serve_file(server.body) as mirror:
        monkeypatch.setattr(d4rl, "HOST_URL", server.url)
        monkeypatch.setattr(d4rl, "MIRROR_URL", mirror.url)
        monkeypatch.delenv("OFFSWEEP_D4RL_URL")
        yield mirror


def test_the_mirror_is_not_contacted_while_the_host_works(server, mirror):
    d4rl.get_file("hopper-medium-v2").ensure_downloaded()
    assert (server.requests, mirror.requests) == ([(f"/gym_mujoco_v2/{FILENAME}", 0)], [])


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 503},
        {"disconnect_offset": 200_000},
        {"body": b"<html>Down for maintenance</html>"},
        {"body": b"x" * 300_000, "disconnect_offset": 200_000},
    ],
)
def test_the_download_falls_back_to_the_mirror_if_the_host_fails(server, mirror, fault, capsys):
    vars(server).update(fault)
    d4rl.get_file("hopper-medium-v2").ensure_downloaded()
    assert (get_cache_directory() / FILENAME).read_bytes() == mirror.body
    assert [path.name for path in get_cache_directory().glob("hopper*")] == [FILENAME]
    output = capsys.readouterr()
    assert (output.out, f"Trying {mirror.url}/{FILENAME}" in output.err) == ("", True)


def test_the_download_falls_back_to_the_mirror_if_the_host_is_unreachable(mirror, monkeypatch):
    monkeypatch.setattr(d4rl, "HOST_URL", "http://127.0.0.1:9")
    d4rl.get_file("hopper-medium-v2").ensure_downloaded()
    assert (get_cache_directory() / FILENAME).read_bytes() == mirror.body


def test_the_mirrors_file_is_verified_by_its_checksum(server, mirror):
    server.status, mirror.body = 503, write_v2_file("other.hdf5").read_bytes()
    with pytest.raises(InputError, match=rf"503.*{mirror.url}/{FILENAME} has the SHA-256"):
        d4rl.get_file("hopper-medium-v2").ensure_downloaded()
    assert not (get_cache_directory() / FILENAME).exists()


def test_offsweep_d4rl_url_disables_the_fallback_to_the_mirror(server, mirror, monkeypatch):
    monkeypatch.setenv("OFFSWEEP_D4RL_URL", server.url)
    server.status = 503
    with pytest.raises(InputError, match="503"):
        d4rl.get_file("hopper-medium-v2").ensure_downloaded()
    assert (server.requests, mirror.requests) == ([(f"/{FILENAME}", 0)], [])


@pytest.mark.parametrize(
    ("name", "directory", "filename"),
    [
        ("walker2d-medium-replay-v0", "gym_mujoco", "walker_mixed.hdf5"),
        ("hopper-expert-v1", "gym_mujoco_v1", "hopper_expert-v1.hdf5"),
        ("ant-medium-v2", "gym_mujoco_v2", "ant_medium-v2.hdf5"),
    ],
)
def test_each_version_has_its_own_url(name, directory, filename, monkeypatch):
    monkeypatch.delenv("OFFSWEEP_D4RL_URL")  # listing the URLs sends no request
    assert d4rl.get_file(name).list_urls() == [
        f"http://rail.eecs.berkeley.edu/datasets/offline_rl/{directory}/{filename}",
        f"https://huggingface.co/datasets/imone/D4RL/resolve/main/{filename}",
    ]


def test_a_dataset_is_downloaded_once_and_evaluated_in_d4rl_physics(server):
    info = offsweep.data.info("hopper-medium-v2")
    counts = [info[key] for key in ("transitions", "episodes", "terminals", "timeouts")]
    assert counts == [3000, 3, 1, 2]
    # The finished episodes have returns 100 and 1000. The unfinished third one is excluded.
    assert (info["mean_return"], info["notes"]) == (550, [])
    [dataset] = make_plan(tiny(datasets=["d4rl:hopper-medium-v2"])).manifest.datasets
    assert (dataset.environment, dataset.group) == ("Hopper-v4, in D4RL's physics", "medium")
    assert server.requests == [(f"/{FILENAME}", 0)]


@pytest.mark.parametrize("supports_range", [True, False])
def test_an_interrupted_download_is_not_cached_and_resumes(server, supports_range):
    server.disconnect_offset, server.supports_range = 200_000, supports_range
    with pytest.raises(InputError, match="Load the dataset again to resume"):
        offsweep.data.load("hopper-medium-v2")
    assert not (get_cache_directory() / FILENAME).exists()
    server.disconnect_offset = None
    offsweep.data.load("hopper-medium-v2")
    assert (get_cache_directory() / FILENAME).read_bytes() == server.body
    _, resume_offset = server.requests[1]
    assert resume_offset > 100_000  # below 200,000, because the last incomplete chunk may be lost


def test_a_checksum_error_explains_how_to_use_the_file_by_its_path(server):
    server.body = write_v2_file("other.hdf5").read_bytes()
    with pytest.raises(InputError, match=r"SHA-256.*use it by its path: \{path: .*\.mismatch, env"):
        offsweep.data.load("hopper-medium-v2")
    assert not (get_cache_directory() / FILENAME).exists()
    info = offsweep.data.info(
        {"path": get_cache_directory() / f"{FILENAME}.mismatch", "env": "Hopper-v4"}
    )
    assert (info["transitions"], info["environment"]) == (3000, "Hopper-v4, in D4RL's physics")


def test_an_error_page_is_not_kept(server):
    server.status = 404
    with pytest.raises(InputError, match="404"):
        offsweep.data.load("hopper-medium-v2")
    assert not list(get_cache_directory().glob("hopper*"))


def test_a_cached_file_with_another_checksum_gets_a_note_and_a_distinct_stage_key():
    def plan_new_file():
        write_v2_file(get_cache_directory() / FILENAME)
        return make_plan(tiny(datasets=["hopper-medium-v2"])).manifest.datasets[0]

    first_dataset = plan_new_file()
    assert "is not the published file" in first_dataset.notes[0]
    assert plan_new_file().key != first_dataset.key


def test_changing_the_physics_adds_only_an_evaluation_stage():
    write_v2_file(get_cache_directory() / FILENAME)
    d4rl_plan, current_plan = (
        make_plan(tiny(datasets=[{"ref": "hopper-medium-v2", "physics": physics}]))
        for physics in ("d4rl", "current")
    )
    assert [
        node.kind for key, node in current_plan.nodes.items() if key not in d4rl_plan.nodes
    ] == ["evaluate"]


def test_det_d4rl_rolls_out_the_stored_policy_without_its_noise():
    write_v2_file(get_cache_directory() / FILENAME)
    dataset = offsweep.data.load({"ref": "det:d4rl:hopper-medium-v2", "transitions": 200})
    activations = dataset.observations
    for name in "fc0", "fc1":
        activations = np.maximum(activations @ POLICY_LAYERS[name][0].T + POLICY_LAYERS[name][1], 0)
    np.testing.assert_allclose(
        dataset.actions,
        np.tanh(activations @ POLICY_LAYERS["last_fc"][0].T + POLICY_LAYERS["last_fc"][1]),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("name", "filename"),
    [
        ("halfcheetah-medium-expert-v2", "halfcheetah_medium_expert-v2.hdf5"),
        ("ant-full-replay-v1", "ant_full_replay-v1.hdf5"),
        ("walker2d-expert-v0", "walker2d_expert.hdf5"),
        ("walker2d-medium-replay-v0", "walker_mixed.hdf5"),
    ],
)
def test_ids_have_the_d4rl_packages_file_names(name, filename):
    assert d4rl.get_file(name).path == get_cache_directory() / filename


def test_an_unknown_id_is_rejected():
    with pytest.raises(InputError, match="did you mean hopper-medium-v2"):
        offsweep.data.load("hoper-medium-v2")


def test_every_id_has_a_checksum():
    assert d4rl.read_published_checksums().keys() == {
        file.path.name for file in d4rl.FILES_BY_ID.values()
    }
    assert {len(sha256) for _, sha256 in d4rl.read_published_checksums().values()} == {64}


def test_the_checksums_match_the_reference_file():
    _, *lines = require_shared_file("d4rl_v2_checksums.tsv").read_text().splitlines()
    expected = {name: (int(size), sha256) for name, size, sha256 in map(str.split, lines)}
    assert {name: d4rl.read_published_checksums()[name] for name in expected} == expected


def test_an_unflagged_boundary_between_concatenated_files_ends_an_episode():
    path = write_v2_file(get_cache_directory() / "hopper_medium_expert-v2.hdf5", row_count=200)
    with h5py.File(path, "r+") as file:
        next_observations = np.roll(file["observations"], -1, axis=0)
        next_observations[149] = 0  # differs from observations[150], as where two files join
        file["next_observations"][...] = next_observations
    dataset = offsweep.data.load("hopper-medium-expert-v2")
    assert dataset.returns.tolist() == [100, 50, 50]
