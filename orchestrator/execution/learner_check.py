"""Checking a plan's user-defined learners, so that an invalid one stops a sweep at once."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from offsweep.core.errors import InputError
from offsweep.core.import_paths import format_python_path
from offsweep.planning.fingerprint import is_built_in
from offsweep.planning.planner import Plan

CHECK_MODULE = "offsweep.runners.learner_preflight"


class LearnerChecker:
    """Checks one stage of each `population_key`, the first time that a plan has it."""

    def __init__(self) -> None:
        self._checked_population_keys: set[str] = set()

    def check_plan(self, plan: Plan) -> None:
        """Raise InputError if a user's learner has an invalid network or forward pass.

        Stored stages are checked too, since a release without this check may have trained them.
        The learners run in a child process, so one that crashes fails only its own runs, later.
        """
        nodes = {key: node for key, node in plan.nodes.items() if node.kind == "train"}
        new_keys = {
            node.population_key: key
            for key, node in nodes.items()
            if not is_built_in(node.code.stage_id)
            and node.population_key not in self._checked_population_keys
        }
        if not new_keys:
            return
        with tempfile.TemporaryDirectory() as directory:
            error_path = Path(directory, "error.txt")
            subprocess.run(
                [sys.executable, "-P", "-m", CHECK_MODULE, error_path],
                input=pickle.dumps((nodes, list(new_keys.values()))),
                env=os.environ | {"PYTHONPATH": format_python_path()},
                capture_output=True,
            )
            if error_path.exists():
                raise InputError(error_path.read_text("utf-8"))
        self._checked_population_keys.update(new_keys)
