"""D4RL's locomotion dataset ids, and the cache directory shared with the `d4rl` package."""

import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.core.errors import InputError, format_suggestion
from offsweep.data.d4rl_ant import zero_contact_forces
from offsweep.simulation.environment import Environment
from offsweep.spec.minari_ids import MINARI_IDS_BY_D4RL_NAME

HOST_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
MIRROR_URL = "https://huggingface.co/datasets/imone/D4RL/resolve/main"  # a third-party mirror

ENVIRONMENTS = {
    "hopper": Environment("Hopper-v4", physics="d4rl"),
    "walker2d": Environment("Walker2d-v4", physics="d4rl"),
    "halfcheetah": Environment("HalfCheetah-v4", physics="d4rl"),
    "ant": zero_contact_forces(Environment("Ant-v4", physics="d4rl")),
}
QUALITY_LEVELS = ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")


@dataclass(frozen=True)
class D4RLFile:
    task: str
    """A key of ENVIRONMENTS."""
    quality: str
    version: int

    @property
    def id(self) -> str:
        return f"{self.task}-{self.quality}-v{self.version}"

    @property
    def environment(self) -> Environment:
        return ENVIRONMENTS[self.task]

    @property
    def path(self) -> Path:
        name = f"{self.task}_{self.quality.replace('-', '_')}"
        if self.version:
            name += f"-v{self.version}"
        elif self.quality == "medium-replay":  # in v0, these files are named like walker_mixed
            name = f"{self.task.removesuffix('2d')}_mixed"
        cache_directory = os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets"
        return Path(cache_directory, f"{name}.hdf5").expanduser()

    def list_urls(self) -> list[str]:
        """Return the URLs to try, in order. `OFFSWEEP_D4RL_URL` replaces the host and mirror."""
        if base_url := os.environ.get("OFFSWEEP_D4RL_URL"):
            return [f"{base_url.rstrip('/')}/{self.path.name}"]
        directory = f"gym_mujoco_v{self.version}" if self.version else "gym_mujoco"
        return [f"{HOST_URL}/{directory}/{self.path.name}", f"{MIRROR_URL}/{self.path.name}"]

    def ensure_downloaded(self) -> list[str]:
        """Download the file unless it is cached.

        Return messages for `Dataset.notes`: one if a cached file has the wrong SHA-256, else none.
        """
        size, sha256 = read_published_checksums()[self.path.name]
        if self.path.exists():
            if compute_file_sha256(self.path) == sha256:
                return []
            return [f"{self.path.name} is not the published file: its checksum differs."]
        # Imported here because `requests` is slow to import.
        from offsweep.data.readers.download import ChecksumMismatchError, download_file

        try:
            download_file(self.list_urls(), self.path, size, sha256)
        except ChecksumMismatchError as error:
            raise InputError(
                f"{error}. If you trust it, use it by its path: "
                f"{{path: {self.path}.mismatch, env: {self.environment.id}, physics: d4rl}}"
            ) from None
        return []


FILES_BY_ID = {
    file.id: file
    for version in (2, 1, 0)
    for task in ENVIRONMENTS
    for quality in QUALITY_LEVELS
    if version or quality != "full-replay"  # v0 has no full-replay datasets
    for file in [D4RLFile(task, quality, version)]
}


def get_file(name: str) -> D4RLFile:
    if name not in FILES_BY_ID:
        ids = [*FILES_BY_ID, *(f"{other}-v0" for other in MINARI_IDS_BY_D4RL_NAME)]
        raise InputError(f"the id is not a supported D4RL dataset; {format_suggestion(name, ids)}")
    return FILES_BY_ID[name]


def is_d4rl_task(environment: Environment) -> bool:
    """Whether `environment` is any version of one of D4RL's four locomotion tasks."""
    return environment.id.rpartition("-v")[0].lower() in ENVIRONMENTS


def is_dataset_name(stem: str) -> bool:
    """Whether a file's stem is one of D4RL's ids or file names."""
    return any(stem in (file.id, file.path.stem) for file in FILES_BY_ID.values())


def is_published_file(path: Path) -> bool:
    """Whether `path` has a published file's size and SHA-256, under any name."""
    file_size = path.stat().st_size
    checksums = {
        sha256 for size, sha256 in read_published_checksums().values() if size == file_size
    }
    return bool(checksums) and compute_file_sha256(path) in checksums


def read_published_checksums() -> dict[str, tuple[int, str]]:
    """Return the size in bytes and the SHA-256 of each published file, by file name."""
    text = resources.files(__package__).joinpath("d4rl_files.txt").read_text()
    _header, *lines = text.splitlines()
    return {name: (int(size), sha256) for name, size, sha256 in map(str.split, lines)}
