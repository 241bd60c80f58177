# For `offsweep diagnose`: critics with an effective horizon of ten steps, with and without
# action noise in the dataset.
environments: [hopper]
datasets:
  - {ref: "det:{env}-medium", transitions: 100_000, name: "{env}-exact"}
  - {ref: "det:{env}-medium", transitions: 100_000, name: "{env}-noisy", noise: 0.3}
seeds: [100, 101, 102]
steps: 10_000
snapshots: 0
clone_loss: norm  # the paper's unsquared BC loss
algorithms:
  phased: {gamma: 0.9}
