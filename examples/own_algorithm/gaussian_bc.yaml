datasets: [{ref: "det:hopper-medium", transitions: 100_000, noise: 0.1}]
seeds: 2
steps: 5_000
algorithms:
  bc: {}
  gaussian_bc: {use: "gaussian_bc.py:GaussianBC"}
