"""Sampling a population's row indices and noise, for a block of consecutive steps at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from offsweep.algorithms.trainer import Trainer

MAX_BLOCK_STEPS = 100
MAX_BLOCK_ELEMENTS = 2**21
"""The limit on the number of batch and noise values in one member's block."""


def get_block_steps(trainer: Trainer) -> int:
    """Return the largest divisor of `MAX_BLOCK_STEPS` that `MAX_BLOCK_ELEMENTS` allows.

    It does not depend on the population, so neither do a member's random numbers.
    """
    learner = trainer.learner
    row_size = learner.noise + sum(math.prod(column.shape[1:]) for column in learner.data.values())
    max_steps = min(MAX_BLOCK_ELEMENTS // (row_size * trainer.hyper["batch_size"]), MAX_BLOCK_STEPS)
    divisors = (steps for steps in range(1, max_steps + 1) if MAX_BLOCK_STEPS % steps == 0)
    return max(divisors, default=1)


class BlockSampler(ABC):
    """Fills two buffers on `device`, which keep their addresses, as a CUDA graph requires.

    Block b consists of the steps from b · `block_steps` + 1 to (b + 1) · `block_steps`.
    """

    def __init__(
        self, trainers: Sequence[Trainer], rngs: Sequence[np.random.Generator], device: str
    ) -> None:
        self.device = device
        self.block_steps = get_block_steps(trainers[0])
        shape = len(trainers), self.block_steps, trainers[0].hyper["batch_size"]
        self.indices = torch.empty(shape, dtype=torch.int64, device=device)
        """Shape (members, block_steps, batch_size)."""
        self.noise = torch.empty((*shape, trainers[0].learner.noise), device=device)
        self._members = list(zip(trainers, rngs, strict=True))

    @abstractmethod
    def sample_block(self, block_index: int, offsets: range) -> None:
        """Fill at least the positions `offsets` of the buffers' second axis."""


class HostSampler(BlockSampler):
    """Gives each member the random numbers that `Trainer.run_steps` draws from its generator."""

    def sample_block(self, block_index: int, offsets: range) -> None:
        positions = slice(offsets.start, offsets.stop)
        for member_index, (trainer, rng) in enumerate(self._members):
            indices, noise = trainer.sample_indices_and_noise(rng, len(offsets))
            self.indices[member_index, positions] = indices
            self.noise[member_index, positions] = noise


class DeviceSampler(BlockSampler):
    """Draws each member's whole block on the device, from a seed that depends on the block's index.

    It uses only the seeds of `rngs`, and has no state that a checkpoint would need.
    """

    def __init__(
        self, trainers: Sequence[Trainer], rngs: Sequence[np.random.Generator], device: str
    ) -> None:
        super().__init__(trainers, rngs, device)
        self._generator = torch.Generator(device)
        self._destinations = [
            (_get_seed(rng), trainer.row_count, indices, noise)
            for (trainer, rng), indices, noise in zip(
                self._members, self.indices, self.noise, strict=True
            )
        ]

    def sample_block(self, block_index: int, offsets: range) -> None:
        for seed, row_count, indices, noise in self._destinations:
            self._generator.manual_seed((seed + block_index) % 2**64)
            indices.random_(row_count, generator=self._generator)
            noise.normal_(generator=self._generator)


def _get_seed(rng: np.random.Generator) -> int:
    """Return 64 bits that depend on how `rng` was seeded, and not on what it has drawn."""
    return int(rng.bit_generator.seed_seq.generate_state(1, np.uint64)[0])
