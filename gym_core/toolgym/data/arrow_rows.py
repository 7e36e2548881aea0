"""Rows that stay in an Arrow table until they are used: Parquet files, and data sets."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from toolgym.errors import InputError, describe

_BATCH_ROWS = 256
_FILE_FIELDS = ("bytes", "path")
_OPEN_ENDED_FIELDS = ("arguments", "parameters")
_OPEN_ENDED = re.compile(rf"\b(?:{'|'.join(_OPEN_ENDED_FIELDS)}): struct")


class StoredFile(Mapping[str, Any]):
    """A data set's `{"bytes": ..., "path": ...}`, whose bytes stay in the table until they are asked for."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __getitem__(self, name: str) -> Any:
        if name not in _FILE_FIELDS:
            raise KeyError(name)
        return self._cell[name].as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(_FILE_FIELDS)

    def __len__(self) -> int:
        return len(_FILE_FIELDS)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self["bytes"] or b"").hexdigest()[:24]
        return f"StoredFile({self['path']!r}, sha256={digest})"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ArrowRows(Sequence[dict[str, Any]]):
    def __init__(self, source: Any) -> None:
        table = pa.table(source)
        for place, field in enumerate(table.schema):
            if pa.types.is_float32(field.type):  # so that 0.1 does not become 0.10000000149
                table = table.set_column(place, field.name, table[place].cast(pa.string()).cast(pa.float64()))
        self._table = table
        self._files = [field.name for field in table.schema if _holds_files(field.type)]
        self._padded = [field.name for field in table.schema if _OPEN_ENDED.search(str(field.type))]

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, index: Any) -> Any:
        row = self._table.slice(range(len(self))[index], 1)
        if not self._files:
            return self._unpadded(row.to_pylist()[0])
        cells = ((name, row[name][0]) for name in row.column_names)
        return self._unpadded(
            {name: _unread(cell) if name in self._files else cell.as_py() for name, cell in cells}
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._files:
            yield from map(self.__getitem__, range(len(self)))
            return
        for batch in self._table.to_batches(_BATCH_ROWS):
            yield from map(self._unpadded, batch.to_pylist()) if self._padded else batch.to_pylist()

    def _unpadded(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | {name: _without_padding(row[name], False) for name in self._padded}


def _holds_files(kind: Any) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _holds_files(kind.value_type)
    if not pa.types.is_struct(kind) or {field.name for field in kind} != {*_FILE_FIELDS}:
        return False
    return kind.field("bytes").type in (pa.binary(), pa.large_binary())


def _unread(cell: Any) -> Any:
    if not cell.is_valid:
        return None
    if not pa.types.is_struct(cell.type):
        return [*map(_unread, cell)]
    return StoredFile(cell) if cell["bytes"].is_valid else cell.as_py()


def _without_padding(value: Any, is_inside: bool) -> Any:
    """Arrow gives each call's arguments, and each tool's schema, the keys of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_padding(item, is_inside) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ((key, item) for key, item in value.items() if item is not None or not is_inside)
    return {key: _without_padding(item, is_inside or key in _OPEN_ENDED_FIELDS) for key, item in kept}


def read_parquet(file: BinaryIO, name: str) -> ArrowRows:
    try:
        return ArrowRows(pyarrow.parquet.ParquetFile(file).read(use_threads=False))
    except pa.ArrowException as error:
        raise InputError(f"{name} cannot be read as Parquet: {describe(error)}") from error
