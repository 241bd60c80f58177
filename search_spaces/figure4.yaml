# The paper's Figure 4 at full size: TD3+BC against TD3+BC-Phased, on deterministic data.
# The BC policy is one of phased's stages, so including `bc` adds only its evaluation.
#
# α = 2.5 is the default of TD3+BC's authors. The paper does not state its α.
environments: [hopper, walker2d, halfcheetah]
datasets: ["det:{env}-medium", "det:{env}-expert"]
seeds: 5
steps: 1_000_000
precision: auto
clone_loss: norm  # the paper's unsquared BC loss
algorithms:
  td3_bc: {alpha: 2.5}
  phased: {alpha: 2.5}
  bc: {}
