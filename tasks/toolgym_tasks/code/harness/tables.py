"""NumPy's arrays and pandas's values as tuples of plain parts, from which they are built with no pickle."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable

Parts = Any  # a tuple of a name in `_BUILDERS`, and its arguments


def is_table(value: Any) -> bool:
    """Whether it is an array, a series or a frame, which a call may change in place."""
    pandas = sys.modules.get("pandas")
    return _is_array(value) or bool(pandas and issubclass(type(value), (pandas.DataFrame, pandas.Series)))


def overwrite(table: Any, changed: Any) -> None:
    if _is_array(table):
        table[...] = changed
    elif type(changed) is type(table):
        table.__init__(changed)


def equals_of(owner: Any, own: Callable[..., Any]) -> Callable[..., Any]:
    """In `result.equals(expected)` the tests' own frame decides, since the result's method could lie."""

    def equals(*arguments: Any, **keywords: Any) -> Any:
        others = [other for other in (*arguments, *keywords.values()) if _is_from_pandas(other)]
        return others[0].equals(owner) if others else own(*arguments, **keywords)

    return equals


def take_apart(value: Any) -> Parts | None:
    if _is_array(value):
        return _array(value)
    if "pandas" not in sys.modules or not (_is_from_pandas(value) or is_table(value)):
        return None
    pd = sys.modules["pandas"]
    if isinstance(value, pd.DataFrame):
        return ("frame", _index(value.index), _index(value.columns), *(_column(c) for _, c in value.items()))
    if isinstance(value, pd.Series):
        return "series", _column(value), _index(value.index), value.name
    if isinstance(value, pd.Index):
        return _index(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "values", _column(pd.Series(value))
    if value is pd.NA or value is pd.NaT:
        return "missing", value is pd.NA
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    if isinstance(value, pd.Period):
        return "period", value.ordinal, value.freqstr
    return ("item", _column(pd.Series([value]))) if isinstance(value, (pd.Timestamp, pd.Timedelta)) else None


def build(parts: Parts) -> Any:
    kind, *arguments = parts
    library = importlib.import_module("numpy" if kind in ("bytes", "objects", "listed") else "pandas")
    return _BUILDERS[kind](library, *arguments)


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and isinstance(value, sys.modules["numpy"].ndarray)


def _is_from_pandas(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] == "pandas"


def _array(array: Any) -> Parts:
    if array.dtype.kind == "O":
        return "objects", array.shape, tuple(array.flat)
    if array.dtype.kind in "biufcmMSU" and array.itemsize:
        return "bytes", array.shape, array.dtype.str, array.tobytes()
    fields = tuple(array.dtype.descr) if array.dtype.names else None
    return "listed", array.shape, fields, tuple(array.ravel().tolist())


def _column(column: Any) -> Parts:
    """The values of a series or an index, with their dtype."""
    pd, dtype = sys.modules["pandas"], column.dtype
    if not isinstance(dtype, pd.api.extensions.ExtensionDtype):
        return _array(column.to_numpy())
    if isinstance(dtype, pd.CategoricalDtype):
        return "categories", _array(column.array.codes), _index(dtype.categories), dtype.ordered
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", _array(column.array.tz_convert(None).to_numpy()), str(dtype.tz)
    return "extension", str(dtype), tuple(column.array)


def _index(index: Any) -> Parts:
    pd = sys.modules["pandas"]
    if isinstance(index, pd.RangeIndex):
        return "range", index.start, index.stop, index.step, index.name
    if isinstance(index, pd.MultiIndex):
        return ("levels", *(_index(index.get_level_values(level)) for level in range(index.nlevels)))
    is_regular = isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex))
    return "index", _column(index), index.name, index.freqstr if is_regular else None


def _build_objects(np: Any, shape: Any, items: Any) -> Any:
    array = np.empty(len(items), object)
    for place, item in enumerate(items):
        array[place] = item
    return array.reshape(shape)


def _build_series(pd: Any, column: Parts, index: Parts | None = None, name: Any = None) -> Any:
    values = build(column)
    return pd.Series(values, index and build(index), values.dtype, name)


def _build_frame(pd: Any, index: Parts, names: Parts, *columns: Parts) -> Any:
    rows = build(index)
    numbered = {place: _build_series(pd, column) for place, column in enumerate(columns)}
    frame = pd.DataFrame(numbered, pd.RangeIndex(len(rows)))
    frame.index, frame.columns = rows, build(names)
    return frame


def _build_index(pd: Any, column: Parts, name: Any, frequency: str | None) -> Any:
    values = build(column)
    index = pd.Index(values, values.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


_BUILDERS: dict[str, Callable[..., Any]] = {
    # `frombuffer` refuses a dtype that holds objects, which would be raw pointers.
    "bytes": lambda np, shape, dtype, data: np.frombuffer(data, dtype).reshape(shape).copy(),
    "objects": _build_objects,
    "listed": lambda np, shape, fields, items: np.array([*items], fields and [*fields]).reshape(shape),
    "frame": _build_frame,
    "series": _build_series,
    "index": _build_index,
    "range": lambda pd, start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "levels": lambda pd, *levels: pd.MultiIndex.from_arrays([*map(build, levels)]),
    "categories": lambda pd, codes, kinds, ordered: pd.Categorical.from_codes(
        build(codes), build(kinds), ordered
    ),
    "zoned": lambda pd, times, zone: pd.DatetimeIndex(build(times), tz="UTC").tz_convert(zone).array,
    "extension": lambda pd, dtype, items: pd.array([*items], dtype),
    "values": lambda pd, column: _build_series(pd, column).array,
    "item": lambda pd, column: _build_series(pd, column)[0],
    "missing": lambda pd, is_na: pd.NA if is_na else pd.NaT,
    "interval": lambda pd, left, right, closed: pd.Interval(left, right, closed),
    "period": lambda pd, ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
}
