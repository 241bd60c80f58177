"""Compare an exported policy with the PI controller on the plant: `check.py POLICY.safetensors`."""

import sys
from pathlib import Path

from plant import compute_mean_cost, compute_pi_power

from offsweep.policy import Policy

policy = Policy.from_bytes(Path(sys.argv[1]).read_bytes())
print(f"PI controller: {compute_mean_cost(compute_pi_power):.0f}")
print(f"Policy: {compute_mean_cost(policy):.0f}")
