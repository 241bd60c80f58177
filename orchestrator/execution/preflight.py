"""The check that a cluster node runs before its first stage: same software, and same store."""

import hashlib
import json
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from offsweep.core.errors import InputError, StorageError
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.retry import SWEEP_RETRY_CAUSES, ErrorCause, RetryPolicy
from offsweep.storage.store import Store

FILE_VISIBILITY_TIMEOUT_SECONDS = 10  # a network file system may show a new file late
FAIL_FAST_TIMEOUT_SECONDS = 20
HASHED_PACKAGES = "offsweep", "offsweep.algorithms", "offsweep.search_spaces"
"""The keys of package-dir in pyproject.toml.

The subpackages are listed too, because an editable install keeps them outside offsweep's directory.
"""


@cache
def get_software_versions() -> dict[str, str]:
    """Return name → version of the software that stage keys assume to be equal on all nodes.

    Other libraries, such as torch, are omitted: they affect only floating-point rounding.
    """
    return {
        "offsweep": f"{version('offsweep')} (source {_hash_source()})",
        # Objects are sent with cloudpickle, which needs the same minor version on both sides.
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "gymnasium": version("gymnasium"),
        "mujoco": version("mujoco"),
    }


def _hash_source() -> str:
    """Hash offsweep's source by module name, since file paths depend on the kind of install."""
    sources = {}
    for package in HASHED_PACKAGES:
        [directory] = import_module(package).__path__
        for file in Path(directory).rglob("*.py"):
            parts = file.relative_to(directory).with_suffix("").parts
            if all(part.isidentifier() for part in parts):  # skip editor lock and backup files
                sources[".".join([package, *parts])] = file.read_text("utf-8")
    return hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class PreflightCheck:
    """Verifies that a cluster node has the expected software versions and can use the store."""

    store_uri: str
    sentinel_path: str
    """A newly written file, relative to the store's root. A node that finds it shares the store."""
    expected_versions: Mapping[str, str]
    """The result of `get_software_versions` on the planning machine. Empty to skip that check."""

    def run(self, fail_fast: bool) -> Store:
        """Run the checks on this node, and return the opened store.

        `fail_fast` shortens the retries of storage errors. Use it while no node has passed yet,
        when an error is more likely a misconfiguration than an outage.

        Raises `InputError` if a version differs, or this node cannot find or access the store, and
        `StorageError` if the storage keeps failing.
        """
        node_label = f"the node {socket.gethostname()}"
        for name, expected in self.expected_versions.items():
            actual = get_software_versions()[name]
            if actual != expected:
                raise InputError(
                    f"{node_label} has {name} {actual}, but the sweep was planned with {expected}; "
                    "install the same version on every node, for example by rerunning `ray up`"
                )
        sweep_retry_policy = check_retry_policy = RetryPolicy.from_environment(SWEEP_RETRY_CAUSES)
        if fail_fast:
            check_retry_policy = RetryPolicy.from_environment(
                SWEEP_RETRY_CAUSES - {ErrorCause.ACCESS}
            )
            check_retry_policy = check_retry_policy.with_timeout(FAIL_FAST_TIMEOUT_SECONDS)
        try:
            root = StorageDirectory.from_uri(self.store_uri, check_retry_policy)
            _wait_for_file(root, self.sentinel_path)
            Store(root).check_writable()
        except FileNotFoundError:
            raise InputError(
                f"{node_label} cannot find the store {self.store_uri}; "
                "use a directory that all nodes share, or an s3:// URI"
            ) from None
        except (PermissionError, InputError) as error:
            raise InputError(f"{node_label} cannot use the store: {error}") from None
        except StorageError as error:
            raise StorageError(f"{node_label} cannot use the store: {error}") from None
        return Store(root.with_retry_policy(sweep_retry_policy))


def _wait_for_file(root: StorageDirectory, path: str) -> None:
    deadline = time.monotonic() + FILE_VISIBILITY_TIMEOUT_SECONDS
    while not root.exists(path):
        if time.monotonic() > deadline:
            raise FileNotFoundError(path)
        time.sleep(0.5)
