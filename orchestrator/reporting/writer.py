"""Writing a report's files to its output directory."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TypeVar

from offsweep.core.atomic_files import make_slug
from offsweep.core.errors import InputError
from offsweep.reporting import table_formats
from offsweep.reporting.content import ReportContent
from offsweep.reporting.figures.rendering import RenderedFigure
from offsweep.reporting.tables import ReportTable
from offsweep.storage.directory import StorageDirectory

HTML_FILENAME = "report.html"
INDEX_FILENAME = ".offsweep-report"
"""Lists the files that the last report wrote, and marks the directory as a report directory."""

NamedItem = TypeVar("NamedItem", ReportTable, RenderedFigure)


def open_output_directory(out: str | Path) -> StorageDirectory:
    """Open `out`. Raise InputError unless it is new, empty, or the directory of a report."""
    directory = StorageDirectory.from_uri(out)
    filenames = directory.list_names()
    if filenames and INDEX_FILENAME not in filenames:
        raise InputError(
            f"{out} is not a report directory, and contains other files, such as {filenames[0]}; "
            "give a new or empty directory"
        )
    return directory


def assign_filenames(items: Sequence[NamedItem]) -> dict[str, NamedItem]:
    """Map a unique filename, without an extension, to each of `items`."""
    items_by_filename: dict[str, NamedItem] = {}
    for item in items:
        # LaTeX treats everything after the first dot as the extension.
        filename = make_slug(item.name).replace(".", "_")
        while filename in items_by_filename:
            filename = f"{filename}_{len(items_by_filename)}"
        items_by_filename[filename] = item
    return items_by_filename


def write_report(
    directory: StorageDirectory,
    report: ReportContent,
    figures: Mapping[str, RenderedFigure],
    input_paths: Sequence[Path],
) -> None:
    """Write `report` to `directory`, and delete the files that only the previous report had.

    A section's `retained_paths` are not deleted. `input_paths` are the user's files that the report
    was built from. Raises InputError, before any write, if one would be overwritten or deleted.
    """
    files = _serialise_report(report, figures)
    retained_paths = {
        path for section in report.sections.values() for path in section.retained_paths
    }
    existing_paths = set(directory.list_names(recursive=True))
    previous_paths = existing_paths.intersection(_read_index(directory))
    stale_paths = previous_paths - files.keys() - retained_paths
    _check_inputs_preserved(directory, [INDEX_FILENAME, *files, *stale_paths], input_paths)
    for path in stale_paths:
        directory.delete(path)
    _write_files(directory, files, indexed_paths=files)


def add_files(directory: StorageDirectory, files: Mapping[str, bytes]) -> None:
    """Write `files` but leave them out of the index, so that no later report deletes them.

    Nothing is deleted, so several `offsweep study` commands can share `directory`.
    """
    _write_files(directory, files, indexed_paths=_read_index(directory))


def _serialise_report(
    report: ReportContent, figures: Mapping[str, RenderedFigure]
) -> dict[str, bytes]:
    """Return the content of each output file, by relative path."""
    text_files = {
        "summary.csv": table_formats.to_csv(report.summary),
        "profiles.csv": table_formats.to_csv(report.profiles),
        "datasets.csv": table_formats.to_csv(report.datasets),
    }
    for filename, table in assign_filenames(report.tables).items():
        text_files[f"tables/{filename}.csv"] = table_formats.to_csv(table.data)
        text_files[f"tables/{filename}.md"] = table_formats.to_markdown(table.text, table.layout)
        text_files[f"tables/{filename}.tex"] = table_formats.to_latex(table.text, table.layout)
    text_files[HTML_FILENAME] = report.page_html
    files = {path: text.encode() for path, text in text_files.items()}
    files["runs.parquet"] = table_formats.to_parquet(report.runs)
    files["curves.parquet"] = table_formats.to_parquet(report.curves)
    for filename, figure in figures.items():
        files[f"figures/{filename}.png"] = figure.png
        files[f"figures/{filename}.pdf"] = figure.pdf
    for section in report.sections.values():
        files |= section.files
    return files


def _check_inputs_preserved(
    directory: StorageDirectory, modified_paths: Sequence[str], input_paths: Sequence[Path]
) -> None:
    """Raise InputError if one of `modified_paths` is one of `input_paths`.

    Inodes are compared, which covers symlinks, `..` and case-insensitive file systems.
    """
    if not directory.is_local:
        return
    for relative_path, input_path in product(modified_paths, input_paths):
        output_path = Path(directory.path, relative_path)
        if output_path.exists() and output_path.samefile(input_path):
            raise InputError(
                f"the input {input_path} is {relative_path} in the output directory "
                f"{directory.uri}, which this report would overwrite or delete; "
                "give another --out, or move the input"
            )


def _read_index(directory: StorageDirectory) -> list[str]:
    if not directory.exists(INDEX_FILENAME):
        return []
    return directory.read(INDEX_FILENAME).decode().splitlines()


def _write_files(
    directory: StorageDirectory, files: Mapping[str, bytes], indexed_paths: Iterable[str]
) -> None:
    directory.write_atomically(INDEX_FILENAME, "\n".join(sorted(indexed_paths)).encode())
    for path, data in files.items():
        directory.write_atomically(path, data)
