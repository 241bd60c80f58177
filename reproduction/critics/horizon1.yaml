# For `offsweep diagnose`: critics of little more than the next reward, with and without noise.
environments: [hopper]
datasets:
  - {ref: "det:{env}-medium", transitions: 100_000, name: "{env}-exact"}
  - {ref: "det:{env}-medium", transitions: 100_000, name: "{env}-noisy", noise: 0.3}
seeds: [100, 101, 102]
steps: 10_000
snapshots: 0
clone_loss: norm  # the paper's unsquared loss
algorithms:
  phased: {gamma: 0.01}
