"""Running stored policies on observations, without importing torch into this process.

A ReLU MLP runs on NumPy. Any other network needs torch, so those run in one child process.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from offsweep.core.errors import RunError
from offsweep.core.import_paths import format_python_path
from offsweep.policy import Array, Policy


def compute_actions(policy_files: Sequence[bytes], observations: Array) -> list[Array]:
    """Return each policy's actions on `observations`."""
    actions: dict[str, Array] = {}
    torch_policies = {}
    for index, content in enumerate(policy_files):
        policy = Policy.from_bytes(content)
        if policy.architecture:
            torch_policies[str(index)] = np.frombuffer(content, np.uint8)
        else:
            actions[str(index)] = policy(observations)
    if torch_policies:
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=safetensors.numpy.save({"observations": observations, **torch_policies}),
            env=os.environ | {"PYTHONPATH": format_python_path()},
            capture_output=True,
        )
        if result.returncode:
            raise RunError(f"a policy could not be run: {result.stderr.decode()[-500:]}")
        actions |= safetensors.numpy.load(result.stdout)
    return [actions[str(index)] for index in range(len(policy_files))]


def main() -> None:
    tensors = safetensors.numpy.load(sys.stdin.buffer.read())
    observations = tensors.pop("observations")
    actions = {
        name: np.ascontiguousarray(Policy.from_bytes(content.tobytes())(observations))
        for name, content in tensors.items()
    }
    sys.stdout.buffer.write(safetensors.numpy.save(actions))


if __name__ == "__main__":
    main()
