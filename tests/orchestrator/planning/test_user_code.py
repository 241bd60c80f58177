"""A user-defined algorithm and environment, each in one file in the spec's directory."""

from pathlib import Path

import numpy as np
import pytest

import offsweep
from offsweep import InputError
from tests.support import read_commit_records, run_in_process, save_spec, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

ENVIRONMENT_SOURCE = """
import gymnasium as gym
import numpy as np

class Tank(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(np.float32([10]), np.float32([30]))

    def __init__(self, leak=0.5):
        self.leak = leak

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(-1, 1, 1)
        return self.level, {}

    def step(self, action):
        assert 10 <= action[0] <= 30
        self.level = self.leak * self.level
        return self.level, float(action[0]) * 1, False, False, {}

gym.register("Tank-v0", "tank_env:Tank", max_episode_steps=5)
"""

ALGORITHM_SOURCE = """
from offsweep.algorithms.learner import Learner
from offsweep.algorithms.networks import act
from offsweep.algorithms.optim import descend, trainable
from offsweep.algorithms.stages import Algorithm

class Squared(Algorithm):
    lr: float = 0.01

    def stages(self):
        return self.stage("squared", "squared:build_learner", uses=["lr"], metrics=["loss"])

def build_learner(task):
    return Learner(trainable("actor", task.new_actor()), task.data, [(1, update)])

def update(state, batch, noise, hyper):
    def compute_loss(actor):
        error = (act(actor, batch["obs"]) - batch["action"]).pow(2).mean()
        return error, {"loss": error}

    return descend(state, "actor", compute_loss, hyper["lr"])
"""


def write_project(env, algorithm_source=ALGORITHM_SOURCE):
    Path("mine").mkdir(exist_ok=True)
    Path("mine/tank_env.py").write_text(ENVIRONMENT_SOURCE)
    Path("mine/squared.py").write_text(algorithm_source)
    np.savez(
        "mine/log.npz", obs=np.linspace(-1, 1, 50), action=np.full(50, 25), reward=np.zeros(50)
    )
    algorithms = {"custom": {"use": "squared.py:Squared"}}
    spec = tiny(steps=300, datasets=[{"path": "log.npz", "env": env}], algorithms=algorithms)
    return save_spec(spec, "mine/spec.yaml")


def list_missing_stages(spec):
    return [stage.node.name for stage in offsweep.dry_run(spec, "store").missing]


@pytest.mark.parametrize(
    "env",
    ["tank_env:Tank-v0", {"id": "tank_env.py:Tank", "max_episode_steps": 5, "kwargs": {"leak": 1}}],
)
def test_user_code_trains_and_evaluates_and_an_edit_recomputes_its_stages(env):
    spec = write_project(env)
    run_in_process(spec)
    # The reward equals the action, which is 25 in the dataset, and an episode has 5 steps.
    assert offsweep.report("store").runs["return"][0] == pytest.approx(5 * 25, abs=1)
    assert list_missing_stages(spec) == []
    Path("mine/tank_env.py").write_text(ENVIRONMENT_SOURCE.replace("* 1,", "* 20,"))  # the reward
    assert list_missing_stages(spec) == ["evaluation"]
    edited_spec = write_project(env, ALGORITHM_SOURCE.replace("pow(2)", "abs()"))
    assert list_missing_stages(edited_spec) == ["squared", "evaluation"]


def test_a_metric_that_was_not_declared_is_an_error():
    with pytest.raises(ValueError, match=r"logs \['loss'\], which are not in its metrics"):
        run_in_process(
            write_project(
                "tank_env:Tank-v0", ALGORITHM_SOURCE.replace('metrics=["loss"]', "metrics=[]")
            )
        )
    assert len(read_commit_records("store")) == 1  # only the dataset


def test_an_environment_that_workers_cannot_import_is_rejected():
    offsweep.dry_run(
        write_project("tank_env:Tank-v0"), "store"
    )  # registers Tank-v0 in this process
    with pytest.raises(InputError, match="registered only in this process"):
        offsweep.dry_run(write_project("Tank-v0"), "store")
