"""Rendering a policy's episode without a display, and encoding it as a video."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError, create_missing_extra_error
from offsweep.policy import Policy
from offsweep.simulation import robotics
from offsweep.simulation.environment import Env, Environment
from offsweep.simulation.simulator import EPISODES_PER_BATCH, create_episode_rng, draw_reset_seed
from offsweep.simulation.vector_env import update_success

MAX_FRAME_RATE = 34  # per second; a faster environment is rendered on every n-th step
DEFAULT_STEP_RATE = 30  # per second, for an environment that states no `render_fps`

Frame = NDArray[np.uint8]
"""Shape (height, width, 3)."""


@dataclass
class Recording:
    """The episode that a video shows."""

    episode_return: float = 0.0
    steps: int = 0
    success: bool | None = None
    """None unless the environment has a goal."""
    frames: int = 0
    frame_rate: float = 0.0
    """In frames per second, at which the video plays in real time."""


def record_episode(
    environment: Environment, policy: Policy, rng_seed: int, index: int, path: Path, suffix: str
) -> Recording:
    """Write the episode `index` of `Simulator.generate_episodes` to `path`, in format `suffix`."""
    recording = Recording()
    with _open_rendering_env(environment) as env:
        step_rate = env.metadata.get("render_fps") or DEFAULT_STEP_RATE
        stride = math.ceil(step_rate / MAX_FRAME_RATE)
        recording.frame_rate = step_rate / stride

        def generate_frames() -> Iterator[Frame]:
            # The simulator's batch shape and row give the same rounding, and so the same episode.
            obs, row = (
                np.zeros((EPISODES_PER_BATCH, policy.obs_dim), "f4"),
                index % EPISODES_PER_BATCH,
            )
            obs[row], _ = env.reset(seed=draw_reset_seed(create_episode_rng(rng_seed, index)))
            is_done = False
            while True:
                if is_done or recording.steps % stride == 0:
                    recording.frames += 1
                    yield _render_frame(env, environment.id)
                if is_done:
                    return
                obs[row], reward, terminated, truncated, info = env.step(policy(obs)[row])
                recording.episode_return += float(reward)
                recording.steps += 1
                recording.success = update_success(recording.success, info)
                is_done = terminated or truncated

        WRITERS_BY_EXTENSION[suffix](generate_frames(), recording.frame_rate, path)
    return recording


@contextmanager
def _open_rendering_env(environment: Environment) -> Iterator[Env]:
    with environment.make() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise InputError(
                f"{environment.id} has no renderer; a video needs the render mode rgb_array"
            )
    # Gymnasium reads MUJOCO_GL at the first frame. Its default, GLFW, needs a display.
    uses_egl = sys.platform == "linux" and "MUJOCO_GL" not in os.environ
    with environment.make(render_mode="rgb_array") as env, ExitStack() as stack:
        if uses_egl:
            os.environ["MUJOCO_GL"] = "egl"
            stack.callback(os.environ.pop, "MUJOCO_GL")
        if robotics.is_robotics_spec(environment.get_spec()):
            robotics.set_overhead_camera(env.unwrapped)
        yield env


def _render_frame(env: Env, env_id: str) -> Frame:
    try:
        return np.asarray(env.render(), np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"{env_id} cannot be rendered: {error}") from None
    except Exception as error:  # each OpenGL backend raises its own types
        raise InputError(
            f"{env_id} cannot be rendered: {type(error).__name__}: {error}. Without a display, "
            "MuJoCo needs EGL, which Debian and Ubuntu have in the packages libegl1 and "
            "libgl1-mesa-dri"
        ) from None


def _write_gif(frames: Iterable[Frame], frame_rate: float, path: Path) -> None:
    from PIL import Image

    images = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    duration = 10 * round(100 / frame_rate)  # ms; the format counts hundredths of a second
    next(images).save(path, "GIF", save_all=True, append_images=images, duration=duration, loop=0)


def _write_mp4(frames: Iterable[Frame], frame_rate: float, path: Path) -> None:
    if not find_spec("imageio_ffmpeg"):
        raise create_missing_extra_error("imageio-ffmpeg", "video")
    import imageio_ffmpeg

    writer: Any = None
    try:
        for frame in frames:
            if not writer:
                height, width, _ = frame.shape
                writer = imageio_ffmpeg.write_frames(
                    str(path),
                    (width, height),
                    fps=frame_rate,
                    macro_block_size=2,  # H.264 needs even dimensions
                    output_params=["-f", "mp4"],
                )
                writer.send(None)  # starts the encoder
            writer.send(np.ascontiguousarray(frame))
    finally:
        if writer:
            writer.close()


WRITERS_BY_EXTENSION: Mapping[str, Callable[[Iterable[Frame], float, Path], None]] = {
    ".mp4": _write_mp4,
    ".gif": _write_gif,
}
