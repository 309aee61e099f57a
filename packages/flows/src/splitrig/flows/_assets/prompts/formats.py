"""The rows of each file format, each with its place in the file."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from splitrig.flows._assets.prompts.labels import has_decimal_commas, with_decimal_point
from splitrig.flows._assets.prompts.rows import (
    LABEL_KEYS,
    QUESTION_KEYS,
    BadData,
    column,
    names_both,
)

Rows = Iterator[tuple[str, object]]

MAX_BYTES = 32 * 2**20
MAX_VALUES = 2_000_000  # bounds the memory that parsing takes, which the size alone does not
MAX_DEPTH = 32
HEADER_WITHIN = 30  # rows

_GAP = re.compile(r"(?:[\s,\ufeff\x1e]|(?:#|//).*+)*+")
_WANTED = (*QUESTION_KEYS, *LABEL_KEYS)


def json_rows(text: str) -> Rows:
    """Objects one after another, as in JSONL, or inside arrays."""
    _limit_values(text, ",[{")
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_object)
    position, line, counted, in_array = 0, 1, 0, False
    while (position := _after_gap(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted, where = position, f"line {line}"
        if text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = decoder.raw_decode(text, position)
            _limit_depth(value, MAX_DEPTH)
        except json.JSONDecodeError as error:
            at = f"column {error.colno}" + (f" of line {error.lineno}" * (error.lineno != line))
            problem = error.msg.removesuffix(" at")
            raise BadData(f"not valid JSON: {problem} at {at}", where) from None
        except RecursionError:
            raise BadData(f"nested over the limit of {MAX_DEPTH} levels", where) from None
        except (ValueError, BadData) as error:
            raise BadData(str(error).partition(";")[0], where) from None
        table = None if in_array else _table_inside(value, where)
        if table is None:
            yield where, value
        else:
            yield from ((f"{where}, row {n}", row) for n, row in enumerate(table, 1))
    if in_array:
        raise BadData("the array is never closed; the file is cut off", f"line {line}")


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    value = dict(pairs)
    if len(value) < len(pairs):
        _refuse_repeats([name for name, _ in pairs], "")
    return value


def _refuse_repeats(names: list[str], where: str) -> None:
    columns = [column(name) for name in names]
    for name in _WANTED:
        if columns.count(name) > 1:
            raise BadData(f"{name} is given twice", where)


def _limit_values(text: str, marks: str) -> None:
    if sum(map(text.count, marks)) > MAX_VALUES:
        raise BadData(f"it is over the limit of {MAX_VALUES:,} values; use a part of it")


def _limit_depth(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _limit_depth(item, levels - 1)


def _table_inside(value: Any, where: str) -> Iterator[object] | None:
    """The rows of an object that is a whole table, as pandas and many exports write one."""
    if not isinstance(value, dict):
        return None
    if names_both(value):
        columns = {name: cells for name, cells in value.items() if column(name) in _WANTED}
        if all(isinstance(cells, dict) for cells in columns.values()):
            keys = dict.fromkeys(key for cells in columns.values() for key in cells)
            return ({name: cells.get(key) for name, cells in columns.items()} for key in keys)
        lists = all(isinstance(cells, list) and cells for cells in columns.values())
        if not lists or any(isinstance(cells[0], dict) for cells in columns.values()):
            return None
        if len({len(cells) for cells in columns.values()}) > 1:
            raise BadData("its columns differ in length", where)
        across = zip(*columns.values(), strict=True)
        return (dict(zip(columns, row, strict=True)) for row in across)
    match value:
        case {"columns": list(names), "data": list(rows)} if rows and isinstance(rows[0], list):
            if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
                raise BadData("its rows differ in length", where)
            return (dict(zip(map(str, names), row, strict=True)) for row in rows)
    tables = {
        name: rows
        for name, rows in value.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and names_both(rows[0])
    }
    if len(tables) > 1:
        raise BadData(f"it holds several tables ({', '.join(tables)[:200]}); keep one", where)
    if tables:
        return iter(*tables.values())
    if value and all(isinstance(row, dict) and names_both(row) for row in value.values()):
        return iter(value.values())
    return None


def csv_rows(text: str) -> Rows:
    """The rows below the header, which also tells the delimiter. Titles above it are skipped."""
    if not text.strip():
        return
    delimiter, header_line, header = _find_header(text)
    _limit_values(text, delimiter + "\n")
    _refuse_repeats(header, f"line {header_line}")
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    european = [
        index
        for index, name in enumerate(header)
        if delimiter != "," and column(name) in LABEL_KEYS
        if has_decimal_commas(
            [cells[index] for _, cells in _records(text, delimiter, header_line) if cells[index:]]
        )
    ]
    for line, cells in _records(text, delimiter, header_line):
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if column(cells[0]) in ("total", "sum"):  # a spreadsheet's own last row
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise BadData(
                f"{len(cells)} cells under a header of {width}; "
                f"put quotes around a cell that holds {delimiter!r}",
                f"line {line}",
            )
        cells += [""] * (width - len(cells))
        for index in european:
            cells[index] = with_decimal_point(cells[index])
        yield f"line {line}", dict(zip(header, cells, strict=False))


def _find_header(text: str) -> tuple[str, int, list[str]]:
    for number, line in enumerate(islice(io.StringIO(text[: 2**17]), HEADER_WITHIN), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if names_both(cells):
                return delimiter, number, cells
    first = text.lstrip()[:80].partition("\n")[0]
    raise BadData(
        "expected JSON, or a CSV header with question and answer (or messages and label); "
        f"found {first!r}",
        "line 1",
    )


def _records(text: str, delimiter: str, after: int) -> Iterator[tuple[int, list[str]]]:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(
        islice(lines, after, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = after + 1
    try:
        for cells in reader:
            yield line, cells
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise BadData(
            f"not valid CSV ({error}); close each quote, and double a quote inside a cell",
            f"line {line}",
        ) from None


def parquet_rows(data: bytes) -> Rows:
    import pyarrow
    import pyarrow.parquet

    too_large = BadData(f"it unpacks to over the limit of {MAX_BYTES >> 20} MiB; use a part of it")
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), pre_buffer=False)
        names = file.schema_arrow.names
        if not names_both(names):
            raise BadData(
                "expected the columns question and answer, or messages and label; "
                f"found {', '.join(names)[:200]}"
            )
        _refuse_repeats(names, "")
        names = [name for name in names if column(name) in _WANTED]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [each.column(i) for each in groups for i in range(each.num_columns)]
        chunks = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in names]
        stored = sum(chunk.total_uncompressed_size for chunk in chunks)
        if stored > MAX_BYTES or sum(chunk.num_values for chunk in chunks) > MAX_VALUES:
            raise too_large
        # A text that is stored once may be repeated without end: measure before spelling it out.
        paths = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
        paths -= {chunk.path_in_schema for chunk in chunks if "DELTA" in str(chunk.encodings)}
        file = pyarrow.parquet.ParquetFile(
            pyarrow.BufferReader(data), read_dictionary=paths, pre_buffer=False
        )
        number = unpacked = 0
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(4096, [group], names, use_threads=False):
                if (unpacked := unpacked + sum(map(_unpacked_size, batch.columns))) > MAX_BYTES:
                    raise too_large
                for row in batch.to_pylist():
                    number += 1
                    yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BadData(f"not a whole Parquet file ({cause})") from None


def _unpacked_size(array: Any) -> int:
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return lengths.sum().as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_unpacked_size, array.flatten()))
    if pyarrow.types.is_nested(array.type):
        return _unpacked_size(array.values)
    return int(array.nbytes)
