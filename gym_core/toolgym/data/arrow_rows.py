"""Rows that stay in an Arrow table until they are used: Parquet files, and data sets."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from toolgym.errors import InputError, describe

_BATCH_ROWS = 256


class ArrowRows(Sequence[dict[str, Any]]):
    def __init__(self, source: Any) -> None:
        table = pa.table(source)
        for place, field in enumerate(table.schema):
            if pa.types.is_float32(field.type):  # so that 0.1 does not become 0.10000000149
                table = table.set_column(place, field.name, table[place].cast(pa.string()).cast(pa.float64()))
        self._table = table

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, index: Any) -> Any:
        return self._table.slice(range(len(self))[index], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._table.to_batches(_BATCH_ROWS):
            yield from batch.to_pylist()


def read_parquet(file: BinaryIO, name: str) -> ArrowRows:
    try:
        return ArrowRows(pyarrow.parquet.ParquetFile(file).read(use_threads=False))
    except pa.ArrowException as error:
        raise InputError(f"{name} cannot be read as Parquet: {describe(error)}") from error
