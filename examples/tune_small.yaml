# A reduced tune_beta that takes minutes on two cores. It demonstrates `offsweep tune`, but is
# weak evidence about β: the networks are small, and the critics are far from converged.
environments: [hopper, walker2d]
datasets:
  - {ref: "det:{env}-medium", transitions: 100_000}
seeds: 3
steps: 4_000
hidden: [128, 128]
evaluation: {episodes: 10, curve_episodes: 0}
algorithms:
  phased_gp:
    alpha: [0.25, 2.5]
    beta: {low: 0.01, high: 100, log: true}
tune:
  budget: 6
  round_size: 3
  confirmation_seeds: 5
