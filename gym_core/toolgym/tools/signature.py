"""A function's signature and docstring, as a JSON schema and a validator."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from toolgym.chat.messages import ToolSchema
from toolgym.errors import InputError, describe

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what OpenAI-compatible servers accept
_CONFIG = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the parameters' names, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@dataclass(frozen=True)
class ToolSignature:
    name: str
    schema: ToolSchema
    model: type[pydantic.BaseModel]
    returns_images: bool

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as the types that the function declares, or raise `ValueError`."""
        try:
            parsed = self.model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:3]]
            raise ValueError("; ".join(faults)) from None
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"they are not JSON ({describe(error)})") from None
        fields = self.model.model_fields
        return {str(fields[key].alias): getattr(parsed, key) for key in fields}


def signature_of(function: Callable[..., Any]) -> ToolSignature:
    # Every slot of a vector env has the same tools, so they are described once.
    if inspect.ismethod(function):
        return _cached_signature(function.__func__, bound=True)
    return _cached_signature(function) if inspect.isfunction(function) else _signature(function)


def _signature(function: Callable[..., Any], bound: bool = False) -> ToolSignature:
    if not callable(function):
        raise InputError(f"a tool must be a function, not {function!r}")
    named = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    if not _NAME.fullmatch(name):
        raise InputError(f"a tool's name takes 1 to 64 ASCII letters, digits, _ or -, unlike {name!r}")
    doc = docstring_parser.parse(inspect.getdoc(named) or "")
    notes = {entry.arg_name: entry.description for entry in doc.params}
    try:
        signature = inspect.signature(function, eval_str=True)
        parameters = list(signature.parameters.values())[bound:]
        preset = function.keywords if isinstance(function, functools.partial) else {}
        # Fields go by alias, as a parameter may have a name that pydantic reserves.
        fields: dict[str, Any] = {
            f"field_{number}": _field(name, parameter, notes.get(parameter.name))
            for number, parameter in enumerate(parameters)
            if parameter.name not in preset
        }
        model = pydantic.create_model(name, __config__=_CONFIG, **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except (NameError, pydantic.PydanticUserError) as error:
        raise InputError(f"tool {name} has a type with no JSON schema: {describe(error, 160)}") from error
    del schema["title"]
    description = "\n\n".join(filter(None, [doc.short_description, doc.long_description]))
    declared = {"name": name, "description": description, "parameters": {"type": "object", **schema}}
    returns_images = "PIL." in repr(signature.return_annotation)  # alone, or in a union or a list
    return ToolSignature(name, {"type": "function", "function": declared}, model, returns_images)


_cached_signature = functools.lru_cache(maxsize=1024)(_signature)


def _field(tool: str, parameter: inspect.Parameter, note: str | None) -> tuple[Any, Any]:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise InputError(f"tool {tool}: parameter {parameter} cannot be passed by name")
    if parameter.annotation is parameter.empty:
        raise InputError(f"tool {tool}: parameter {parameter.name} needs a type annotation")
    details: dict[str, Any] = {"description": note} if note else {}
    annotation = Annotated[parameter.annotation, pydantic.Field(alias=parameter.name, **details)]  # type: ignore[name-defined]
    return annotation, ... if parameter.default is parameter.empty else parameter.default
