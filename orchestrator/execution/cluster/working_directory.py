"""Collects the user's code and files into the `working_dir` that Ray uploads to a cluster."""

import shutil
from pathlib import Path

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.core.errors import InputError
from offsweep.planning.fingerprint import SourceFingerprinter
from offsweep.planning.module_index import LIBRARY_DIRECTORIES, DataFile, ModuleIndex
from offsweep.planning.planner import ClusterInputs
from offsweep.storage.artifact_names import get_uploaded_file_path
from offsweep.storage.store import FORMAT_FILENAME

MAX_JOB_UPLOAD_BYTES = 100 * 2**20  # Ray's DASHBOARD_CLIENT_MAX_SIZE
MAX_DRIVER_UPLOAD_BYTES = 200 * 2**20  # for a driver on a cluster node, which uploads over gRPC
MAX_DATA_FILE_BYTES = 10 * 2**20  # a larger file in a package is probably a dataset


def build_working_directory(
    inputs: ClusterInputs, output_directory: Path, max_bytes: int = MAX_JOB_UPLOAD_BYTES
) -> None:
    """Create `output_directory`, and copy into it the user's code and files that `inputs` needs.

    A module is copied with its whole top-level package. Installed libraries are not copied.
    Raises `InputError` if the total size exceeds `max_bytes`.
    """
    # Relative path in `output_directory` → the file to copy there.
    sources = {
        get_uploaded_file_path(path, compute_file_sha256(path)): path
        for path in map(Path, inputs.environment_files)
    }
    fingerprinter = SourceFingerprinter()
    modules = fingerprinter.find_user_modules(inputs.import_paths)
    top_level_modules = [
        module for module in modules if "." not in module.name and not module.is_installed
    ]
    for module in top_level_modules:
        for location in module.locations:
            files = _list_package_files(location) if location.is_dir() else [location]
            sources |= {file.relative_to(location.parent): file for file in files}
    for data_file in inputs.data_files:
        if _should_upload(data_file, fingerprinter.index):
            sources.setdefault(Path(data_file.path), data_file.resolve_path(fingerprinter.index))

    total_bytes = sum(source.stat().st_size for source in sources.values())
    if total_bytes > max_bytes:
        top_level_names = ", ".join(sorted({relative_path.parts[0] for relative_path in sources}))
        raise InputError(
            f"your code and files ({top_level_names}) are {total_bytes / 2**20:,.0f} MiB, and at "
            f"most {max_bytes // 2**20} MiB can be uploaded to a cluster; install them on its nodes"
        )
    output_directory.mkdir()
    for relative_path, source in sources.items():
        destination = output_directory / relative_path
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)


def _should_upload(data_file: DataFile, index: ModuleIndex) -> bool:
    """Return whether `data_file` is a small project file, and not hidden (a possible secret)."""
    declared_path = Path(data_file.path)
    resolved_path = data_file.resolve_path(index)
    has_dot_component = any(part.startswith(".") for part in declared_path.parts)  # includes ".."
    is_in_project = not declared_path.is_absolute() and not has_dot_component
    is_installed = not LIBRARY_DIRECTORIES.isdisjoint(resolved_path.parts)
    is_small_file = resolved_path.is_file() and resolved_path.stat().st_size <= MAX_DATA_FILE_BYTES
    return is_in_project and is_small_file and not is_installed


def _list_package_files(directory: Path) -> list[Path]:
    """List the files to upload under `directory`, recursively.

    Skips hidden files (they may contain secrets), large data files, caches, stores and venvs.
    """
    is_store = (directory / FORMAT_FILENAME).exists()
    if is_store or (directory / "pyvenv.cfg").exists():
        return []
    files = []
    for path in directory.iterdir():
        if path.name.startswith((".", "__pycache__")):
            continue
        if path.is_dir():
            files += _list_package_files(path)
        elif path.is_file():
            is_code = path.suffix in (".py", ".so")
            if is_code or path.stat().st_size <= MAX_DATA_FILE_BYTES:
                files.append(path)
    return files
