"""Pydantic field types for numeric settings, with their valid ranges."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field


def _reject_bool(value: object) -> object:
    """Raise `ValueError` for a bool, which pydantic would otherwise coerce to 0 or 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


FiniteFloat = Annotated[float, BeforeValidator(_reject_bool), Field(allow_inf_nan=False)]
Positive = Annotated[FiniteFloat, Field(gt=0)]
NonNegative = Annotated[FiniteFloat, Field(ge=0)]
UnitInterval = Annotated[NonNegative, Field(le=1)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_bool), Field(ge=0, le=10**10)]
Count = Annotated[NonNegativeInt, Field(ge=1)]
BatchSize = Annotated[Count, Field(le=2**20)]
HiddenSizes = Annotated[
    tuple[Annotated[Count, Field(le=2**14)], ...], Field(min_length=1, max_length=64)
]
Precision = Literal["fp32", "tf32", "bf16"]
Activation = Literal["relu", "elu", "gelu", "silu", "mish", "tanh"]
LayerNormScope = bool | Literal["actor", "critic"]
"""Which networks have LayerNorm: all, none, or one kind. A value network counts as a critic."""
Schedule = Literal["constant", "cosine"]
RewardScale = Positive | Literal["return_range"]
"""`return_range` is 1000 / (best − worst episode return), as in IQL's authors' code."""
