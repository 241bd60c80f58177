"""Device parameters for population tests: the CPU, and CUDA if it is available."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device is available")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
