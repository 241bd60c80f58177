# The first table of docs/model-based.md. The defaults were chosen with other random seeds.
environments: [hopper, walker2d, halfcheetah]
datasets: [{ref: "det:{env}-medium", name: "{env}-medium", transitions: 200_000}]
seeds: [10, 11, 12, 13, 14]
steps: 8_000
snapshots: 0
algorithms:
  bc: {}
  model_based: {}
