# Held-out datasets for docs/model-based.md: none of them was used to choose a default.
environments: [hopper, walker2d, halfcheetah]
datasets: [{ref: "det:{env}-expert", name: "{env}-expert", transitions: 200_000}]
seeds: [10]
steps: 8_000
snapshots: 0
algorithms:
  bc: {}
  model_based: {}
