# Chooses the defaults of clone_loss and clone_averaging, on datasets and seeds that
# confirmation.yaml does not use. The default is the variant whose worst run is closest to
# its dataset's score.
datasets:
  - {ref: "det:hopper-medium", transitions: 200_000}
  - {ref: "det:hopper-expert", transitions: 200_000}
  - {ref: "det:halfcheetah-medium", transitions: 200_000}
  - {ref: "det:halfcheetah-expert", transitions: 200_000}
  - {ref: "det:walker2d-medium", transitions: 200_000}
  - {ref: "det:walker2d-expert", transitions: 200_000, physics: d4rl, name: walker2d-expert-d4rl-physics}
seeds: [100, 101, 102]
steps: 20_000
snapshots: 0
algorithms:
  norm: {use: bc, clone_loss: norm}
  squared: {use: bc, clone_loss: squared, clone_averaging: false}
  squared_averaged: {use: bc, clone_loss: squared, clone_averaging: true}
