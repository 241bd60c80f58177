r"""An entry's `display_name`: text with mathematics between dollar signs, as in `BC ($\alpha$)`.

The mathematics reaches LaTeX, Markdown and Matplotlib as it is written. So it is limited to
characters and commands that all three typeset, and that can do nothing else.
"""

import re
from typing import NamedTuple

from offsweep.core.errors import InputError, format_suggestion

MAX_LENGTH = 200  # characters
GREEK_LETTERS = (
    "alpha beta gamma delta epsilon varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
    "sigma tau upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
OTHER_COMMANDS = (
    "mathrm mathbf mathit mathcal hat bar tilde frac sqrt times cdot pm infty leq geq approx sim "
    "to nabla partial ell star ast dagger min max log , %"
)
MATH_COMMANDS = [f"\\{name}" for name in f"{GREEK_LETTERS} {OTHER_COMMANDS}".split()]
MATH_CHARACTERS = r"A-Za-z0-9 +\-=(),./*'^_{}"


class Segment(NamedTuple):
    text: str
    is_math: bool


def split_math(display_name: str) -> list[Segment]:
    """Split `display_name` into text and mathematics. Raise InputError if either is invalid."""
    if len(display_name) > MAX_LENGTH or not display_name.strip():
        raise InputError(f"it should have 1 to {MAX_LENGTH} characters")
    parts = re.split(r"(?<!\\)\$", " ".join(display_name.split()))
    if len(parts) % 2 == 0:
        raise InputError(r"a $ has no closing $; write a dollar sign as \$")
    for formula in parts[1::2]:
        _check_formula(formula)
    return [
        Segment(part.strip(), is_math=True)
        if index % 2
        else Segment(part.replace(r"\$", "$"), False)
        for index, part in enumerate(parts)
        if part
    ]


def _check_formula(formula: str) -> None:
    from matplotlib.mathtext import MathTextParser  # slow to import

    command_pattern = r"\\(?:[A-Za-z]+|.?)"
    for command in re.findall(command_pattern, formula):
        if command not in MATH_COMMANDS:
            suggestion = format_suggestion(command, MATH_COMMANDS)
            raise InputError(f"{command} is not a supported command; {suggestion}")
    if match := re.search(f"[^{MATH_CHARACTERS}]", re.sub(command_pattern, "", formula)):
        raise InputError(
            rf"{match[0]} is not supported between dollar signs; move it outside them, or use a "
            r"command such as \alpha or \leq"
        )
    try:
        MathTextParser("path").parse(f"${formula.strip()}$")
    except ValueError:
        raise InputError(f"${formula}$ is not a valid formula") from None
