"""Arithmetic expressions over a table's columns, for `reward_expression`.

The text is parsed with Python's grammar, and its syntax tree is interpreted here. It is never
compiled or executed, so it can reach only the operators and functions that this module lists.
"""

import ast
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError, format_suggestion

MAX_EXPRESSION_LENGTH = 10_000  # characters
MAX_DEPTH = 200  # nested operations

Values = NDArray[np.float64]
Columns = Mapping[str, Values]
"""Column name → its values, of shape (row_count,) or (row_count, width)."""
Evaluator = Callable[[Columns], Any]

OPERATORS: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
}
UNARY_FUNCTIONS = "abs", "sign", "sqrt", "exp", "log", "sin", "cos", "tanh"
FUNCTIONS: Mapping[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), 1) for name in UNARY_FUNCTIONS},
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "atan2": (np.arctan2, 2),
    "clip": (np.clip, 3),
    "where": (np.where, 3),
}
"""Name → (the elementwise function, its number of arguments)."""
CONSTANTS = {"pi": np.pi}
QUOTED_NAME = re.compile(r"`([^`]+)`")


class Expression:
    """A parsed expression. The constructor raises InputError unless `text` is arithmetic."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise InputError(f"it is longer than the limit of {MAX_EXPRESSION_LENGTH:,} characters")
        self.column_names: list[str] = []
        """The columns that it reads."""
        self._quoted_names: dict[str, str] = {}  # by the identifier that replaces each
        source = QUOTED_NAME.sub(self._replace_quoted_name, text).replace("−", "-")
        if "^" in source:
            raise InputError("^ is not an operator; write a power as x ** 2")
        try:
            tree = ast.parse(" ".join(source.split()), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(
                f"it is not an expression ({getattr(error, 'msg', error)}); put a column name that "
                "has spaces or symbols in backticks, as in `Level (m)`"
            ) from None
        self._evaluate = self._build_evaluator(tree.body, depth=0)

    def compute_values(self, columns: Columns, row_count: int) -> Values:
        """Return one value per row. An undefined operation gives NaN or infinity."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._evaluate(columns), row_count).astype(np.float64)

    def _replace_quoted_name(self, match: re.Match[str]) -> str:
        identifier = f"_quoted_name_{len(self._quoted_names)}_"
        self._quoted_names[identifier] = match[1]
        return identifier

    def _build_evaluator(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise InputError(f"it nests more than the limit of {MAX_DEPTH} operations")

        def apply_function(function: Callable[..., Any], *operands: ast.expr) -> Evaluator:
            evaluators = [self._build_evaluator(operand, depth + 1) for operand in operands]
            # A comparison's result becomes 0 or 1, so that it can be negated and summed.
            return lambda columns: np.asarray(
                function(*[evaluate(columns) for evaluate in evaluators]), np.float64
            )

        match node:
            case ast.Constant(value=int() | float() as number):
                constant = np.float64(str(number + 0))  # a huge integer becomes infinity
                return lambda _: constant
            case ast.Name(id=name) if name in CONSTANTS:
                return lambda _: CONSTANTS[name]
            case ast.Name(id=name):
                return self._build_column_reader(name, component=None)
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int() as index)):
                return self._build_column_reader(name, index)
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in OPERATORS:
                return apply_function(OPERATORS[type(operator)], operand)
            case ast.BinOp(op=operator, left=left, right=right) if type(operator) in OPERATORS:
                return apply_function(OPERATORS[type(operator)], left, right)
            case ast.BoolOp(op=operator, values=operands):
                combine = OPERATORS[type(operator)]
                return apply_function(lambda *values: reduce(combine, values), *operands)
            case ast.Compare(left=left, ops=operators, comparators=operands) if all(
                type(operator) in OPERATORS for operator in operators
            ):
                return apply_function(_chain_comparisons(operators), left, *operands)
            case ast.IfExp(test=condition, body=if_true, orelse=if_false):
                return apply_function(np.where, condition, if_true, if_false)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return apply_function(_get_function(name, len(arguments)), *arguments)
        raise InputError(
            f"{ast.unparse(node)[:60]} is not arithmetic; use numbers, columns, + - * / ** %, "
            f"comparisons, and the functions {', '.join(FUNCTIONS)}"
        )

    def _build_column_reader(self, identifier: str, component: int | None) -> Evaluator:
        name = self._quoted_names.get(identifier, identifier)
        if name not in self.column_names:
            self.column_names.append(name)

        def read_component(columns: Columns) -> Values:
            matrix = columns[name].reshape(len(columns[name]), -1)
            width = matrix.shape[1]
            if (component is None and width > 1) or (component or 0) >= width:
                raise InputError(
                    f"{name} has {width} number(s) in each row; select one, from {name}[0] to "
                    f"{name}[{width - 1}]"
                )
            return matrix[:, component or 0]

        return read_component


def _get_function(name: str, argument_count: int) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise InputError(f"{name} is not a function; {format_suggestion(name, FUNCTIONS)}")
    function, expected_count = FUNCTIONS[name]
    if argument_count != expected_count:
        raise InputError(f"{name} takes {expected_count} argument(s), not {argument_count}")
    return function


def _chain_comparisons(operators: list[ast.cmpop]) -> Callable[..., Any]:
    """Return the function of (a, b, c) that computes, for example, a < b <= c."""

    def compare_values(*values: Values) -> Any:
        pairs = zip(operators, values, values[1:], strict=False)
        results = [OPERATORS[type(operator)](left, right) for operator, left, right in pairs]
        return reduce(np.logical_and, results)

    return compare_values
