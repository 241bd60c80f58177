# Four algorithms on two MuJoCo tasks. Its ten runs per algorithm are enough for a significant
# difference; its networks are small, so that it takes minutes on two cores.
#
# α = 2.5 is the default of TD3+BC's authors. β = 0.1 is offsweep's default: it has not been tuned,
# and the paper does not state its β.
environments: [hopper, walker2d]
datasets:
  - {ref: "det:{env}-medium", transitions: 50_000}
seeds: 5
steps: 3_000
hidden: [128, 128]
batch_size: 128
actor_lr: 0.002
snapshots: 3
evaluation: {episodes: 10, curve_episodes: 2}
algorithms:
  bc: {}
  td3_bc: {alpha: 2.5}
  phased: {alpha: 2.5}
  phased_gp: {alpha: 2.5, beta: 0.1}
