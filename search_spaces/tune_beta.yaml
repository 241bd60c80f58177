# For `offsweep tune`: tests whether the gradient penalty helps, at the paper's full size.
#
# The paper says only that β is small and was tuned, so the range is ours. α = 2.5 is the default of
# TD3+BC's authors, and 0.25 stays closer to the BC policy. α is tuned separately for the
# baseline, β = 0.
environments: [hopper, walker2d, halfcheetah]
datasets: ["det:{env}-medium"]
seeds: 5
steps: 1_000_000
precision: auto
algorithms:
  phased_gp:
    alpha: [0.25, 2.5]
    beta: {low: 0.01, high: 100, log: true}
tune:
  budget: 12
  confirmation_seeds: 10
