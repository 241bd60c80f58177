# Selects β for Figure 5 by the highest IQM, on seeds that the figures do not use.
environments: [hopper, walker2d, halfcheetah]
datasets: ["det:{env}-medium", "det:{env}-expert"]
seeds: [100, 101]
steps: 60_000
snapshots: 0
clone_loss: norm  # the paper's unsquared BC loss
algorithms:
  phased_gp: {alpha: 2.5, beta: [0.01, 0.1, 1.0, 10.0]}
