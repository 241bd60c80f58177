# For `offsweep diagnose`: critics with no gradient penalty and with choice.yaml's largest β,
# on a deterministic dataset and its noisy variant.
environments: [hopper]
datasets:
  - "det:{env}-medium"
  - {ref: "det:{env}-medium", name: "{env}-noisy", noise: 0.1}
seeds: [100]
steps: 60_000
snapshots: 0
clone_loss: norm  # the paper's unsquared BC loss
algorithms:
  phased: {alpha: 2.5}
  phased_gp: {alpha: 2.5, beta: 10.0}
