datasets: [{ref: "det:hopper-medium", transitions: 100_000, noise: 0.1}]
seeds: 3
steps: 5_000
algorithms:
  bc: {}
  crr: {use: "crr.py:CRR", margin: [0.0, 0.1]}
