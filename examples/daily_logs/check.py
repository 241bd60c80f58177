"""Compare an exported policy with the PID controller on the plant: `check.py POLICY`."""

import sys
from pathlib import Path

from plant import PidController, compute_rms_error

from offsweep.policy import Policy

policy = Policy.from_bytes(Path(sys.argv[1]).read_bytes())
print(f"PID controller: {compute_rms_error(PidController):.3f} m")
print(f"Policy: {compute_rms_error(policy.start_episode):.3f} m")
