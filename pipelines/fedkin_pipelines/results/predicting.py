"""`fedkin predict`: a row for each input row, in the format that the output's name asks for."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fedkin.core.errors import InputError
from fedkin.exports.export import load_export
from fedkin.storage import files
from fedkin_pipelines.results.tables import inert

EXCEL_ROWS = (1 << 20) - 1


def predict(
    folder: Path, source: Path, to: Path | None, keep: Sequence[str] = (), **spelling: Any
) -> int:
    """Write to `to`, or to stdout, and return how many rows. Warnings go to stderr."""
    suffix = to.suffix.lower() if to and to.suffix else ".csv"
    if suffix not in WRITERS:
        raise InputError(f"--to must end in one of {', '.join(WRITERS)}, not in {suffix}.")
    if to and to.is_file() and source.exists() and to.samefile(source):
        raise InputError("--to is the input file, which would be lost. Choose another.")
    if to and (to.is_dir() or (to.is_file() and to.stat().st_size and not _is_ours(to, suffix))):
        raise InputError(
            f"{to} is not a file of predictions, and would be lost. Remove it, or choose another --to."
        )
    model = load_export(folder)
    try:
        prepared = model.prepare(source, keep, **spelling)
    except InputError as error:
        raise InputError(_with_flags(str(error))) from error
    for notice in prepared.notices:
        print(f"Note: {_with_flags(notice)}", file=sys.stderr)
    values, task = model.compute(prepared.stored), model.task
    rows: dict[str, Any] = {"row": np.arange(len(values))}
    if suffix == ".npz":
        kept = {
            name: np.array(pa.array(cells).to_pylist(), str)
            for name, cells in prepared.beside.items()
        }
        own: dict[str, Any] = {
            "prediction": values.argmax(1) if task.has_classes else task.decided(values)
        }
        own |= {"labels": model.labels} | (
            {"probabilities": values} if task.has_probabilities else {}
        )
        np.savez_compressed(
            archive := io.BytesIO(), **{"files": kept.pop("file", []), **kept, **own, **rows}
        )
        content = archive.getvalue()
    elif values.ndim > 2:
        raise InputError("This predictor gives masks; let --to end in .npz.")
    else:
        own = task.outputs(values, "probability_") | rows
        beside = {
            f"input_{name}" if name in own else name: cells
            for name, cells in prepared.beside.items()
        }
        content = WRITERS[suffix](pa.table(beside | own))
    _deliver(content, to)
    return len(values)


def _with_flags(message: str) -> str:
    """What a config sets for training, a flag sets here."""
    return re.sub(r"\bdata\.(decimal|dates|encoding|sheet)\b", r"--\1", message)


def _deliver(content: bytes, to: Path | None) -> None:
    """A link, a pipe or a device is written through, and stays what it is."""
    if to is None:
        sys.stdout.write(content.decode())
    elif to.exists() and (not to.is_file() or to.parent.parts[1:2] == ("dev",)):
        try:
            with to.open("ab") as stream:
                stream.write(content)
        except OSError as error:
            raise InputError(f"Cannot write to {to}: {error.strerror}.") from error
    else:
        files.write(to.resolve(), content)


def _rows(table: pa.Table) -> Iterator[Sequence[Any]]:
    yield table.column_names
    for batch in table.to_batches(10_000):
        yield from zip(*(_values(column) for column in batch.columns))


def _values(column: pa.Array) -> list[Any]:
    values = column.to_pylist()
    return (
        [value and float(f"{value:.6g}") for value in values]
        if column.type == pa.float32()
        else values
    )


def _text(table: pa.Table, mark: str = ",") -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=mark, lineterminator="\n").writerows(
        map(inert, row) for row in _rows(table)
    )
    return text.getvalue().encode()


def _parquet(table: pa.Table) -> bytes:
    pyarrow.parquet.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


def _excel(table: pa.Table) -> bytes:
    try:
        import openpyxl
    except ImportError as error:
        raise InputError("Writing Excel needs the `excel` extra: pip install openpyxl") from error
    if len(table) > EXCEL_ROWS:
        raise InputError(
            f"A sheet holds {EXCEL_ROWS:,} rows, and there are {len(table):,}. Write .csv or .parquet."
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell_of(value: Any) -> Any:
        exact = (
            value is None
            or isinstance(value, float)
            or (isinstance(value, int) and abs(value) < 1e15)
        )
        if exact or getattr(value, "tzinfo", True) is None:
            return value
        cell = openpyxl.cell.WriteOnlyCell(
            sheet, openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.sub(" ", str(value))
        )
        cell.data_type = "s"  # never a formula
        return cell

    for row in _rows(table):
        sheet.append(list(map(cell_of, row)))
    book.save(sink := io.BytesIO())
    return sink.getvalue()


WRITERS: dict[str, Any] = {
    ".csv": _text,
    ".txt": _text,
    ".tsv": lambda table: _text(table, "\t"),
    ".parquet": _parquet,
    ".xlsx": _excel,
    ".npz": None,
}


def _is_ours(path: Path, suffix: str) -> bool:
    """Whether its columns end as those of predictions do. One that a user has added to is theirs."""
    try:
        if suffix == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return {"prediction", "labels", "files"} <= set(archive)
        if suffix == ".parquet":
            names = pyarrow.parquet.read_schema(path).names
        elif suffix == ".xlsx":
            import openpyxl

            (sheet,) = openpyxl.load_workbook(
                io.BytesIO(path.read_bytes()), read_only=True
            ).worksheets
            names = list(map(str, next(sheet.iter_rows(values_only=True))))
        else:
            with path.open(encoding="utf-8", newline="") as file:
                names = next(csv.reader(file, delimiter="\t" if suffix == ".tsv" else ","))
        after = names[names.index("prediction") + 1 :]
    except Exception:  # whatever cannot be read as one
        return False
    return bool(after) and all(
        name.startswith("probability_") or name in ("flagged", "row") for name in after
    )
