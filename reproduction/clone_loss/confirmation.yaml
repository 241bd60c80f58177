# bc at its defaults, on the dataset where `clone_loss: norm` is least reliable.
datasets: [det:walker2d-expert]
seeds: 10
steps: 60_000
snapshots: 0
algorithms:
  bc: {}
