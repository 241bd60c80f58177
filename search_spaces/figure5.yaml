# The paper's Figure 5 at full size: the phased algorithm with and without the gradient penalty.
# In a store that already holds figure4, only phased_gp's critics and actors are trained.
#
# α = 2.5 is the default of TD3+BC's authors. β = 0.1 is offsweep's default, and has not been tuned.
# The paper states neither value; of β it says only that it is small, and was tuned.
environments: [hopper, walker2d, halfcheetah]
datasets: ["det:{env}-medium", "det:{env}-expert"]
seeds: 5
steps: 1_000_000
precision: auto
clone_loss: norm  # the paper's unsquared BC loss
algorithms:
  phased_gp: {alpha: 2.5, beta: 0.1}
  phased: {alpha: 2.5}
  bc: {}
