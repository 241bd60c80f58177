# Figures 4 and 5. run.py sets β from choice.yaml's results. Both take about ten hours in total
# on two cores.
environments: [hopper, walker2d, halfcheetah]
datasets: ["det:{env}-medium", "det:{env}-expert"]
seeds: [0, 1, 2, 3, 4]
steps: 60_000
snapshots: 0
clone_loss: norm  # the paper's unsquared BC loss
algorithms:
  bc: {}
  td3_bc: {alpha: [2.5, 0.25]}
  phased: {alpha: [2.5, 0.25]}
  phased_gp: {alpha: [2.5, 0.25]}
  # The paper's equations exactly as printed, with a randomly initialised actor.
  td3_bc_literal: {use: td3_bc, actor_loss: printed}
  phased_literal: {use: phased, actor_loss: printed, actor_init: random}
  phased_gp_literal: {use: phased_gp, actor_loss: printed, actor_init: random}
