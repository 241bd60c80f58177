"""Validating spec sections and function arguments, with errors that name the invalid key."""

import reprlib
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import signature
from os import PathLike
from typing import Any, ParamSpec, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError, validate_call

from offsweep.core.errors import InputError, format_suggestion

Model = TypeVar("Model", bound=BaseModel)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OneOrMore = BeforeValidator(
    lambda value: [value] if isinstance(value, str | dict | PathLike) else value
)
"""Makes a list field accept a single string, mapping or path, as a list of one."""


def validate_model(
    model: type[Model], content: Any, format_key_path: Callable[[str], str], key_description: str
) -> Model:
    """Build `model` from the mapping `content`, or raise InputError for its first invalid key.

    Args:
        model: The pydantic model to build.
        content: The parsed section of a spec.
        format_key_path: Returns a key's full dotted path in the spec.
        key_description: Completes the message "KEY is not ...", such as "a setting of ope".
    """
    if not isinstance(content, dict):
        section_path = format_key_path("").rstrip(".")
        raise InputError(f"{section_path} should be a mapping, not {format_value(content)}")
    for key in content:
        if key not in model.model_fields:
            suggestion = format_suggestion(key, model.model_fields)
            raise InputError(f"{format_key_path(str(key))} is not {key_description}; {suggestion}")
    try:
        return model.model_validate(content)
    except ValidationError as validation_error:
        error, *other_errors = validation_error.errors(include_url=False)
    key, *nested_location = error["loc"] or [""]
    index_suffix = "".join(f".{part}" for part in nested_location if isinstance(part, int))
    key_path = format_key_path(str(key)).rstrip(".") + index_suffix
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    for other_error in other_errors:  # a union type has one error for each of its members
        if other_error["type"] == "literal_error" and other_error["loc"][:-1] == (key,):
            reason = f"{reason.partition(', unable')[0]}, or {other_error['ctx']['expected']}"
    if error["type"] == "missing":
        raise InputError(f"{key_path} is missing")
    if error["type"] == "too_short":
        raise InputError(f"{key_path} is empty; give at least one value")
    if not error["loc"]:  # the error concerns the whole model, not one key
        raise InputError(f"{key_path}: {reason}")
    raise InputError(
        f"{key_path} is {format_value(error['input'])}, but {reason[0].lower()}{reason[1:]}"
    )


def validate_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` to raise InputError for an argument that violates its annotation."""
    validated_function = validate_call(function)

    @wraps(function)
    def call_validated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return validated_function(*args, **kwargs)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            parameter = error["loc"][0] if error["loc"] else validation_error.title
            if isinstance(parameter, int):  # pydantic gives a positional argument's index
                parameter = list(signature(function).parameters)[parameter]
            raise InputError(f"{parameter}: {error['msg']}") from None

    return call_validated


def check_no_duplicates(values: Sequence[Any], key_path: str) -> None:
    """Raise InputError if `values`, the list at `key_path` in the spec, has a duplicate."""
    unique_reprs = set()
    for value in values:
        value_repr = repr(value)  # the value itself may be unhashable
        if value_repr in unique_reprs:
            raise InputError(f"{key_path} has {value} twice, which would count its runs twice")
        unique_reprs.add(value_repr)


def format_value(value: Any) -> str:
    """Format `value` for an error message, truncated if it is long."""
    return "empty" if value is None else reprlib.repr(value)
