# The policies of `baselines`, briefly trained, on which docs/ope.md measures `model_rollout`.
environments: [hopper, walker2d, halfcheetah]
datasets: [{ref: "det:{env}-medium", name: "{env}-medium", transitions: 200_000}]
seeds: [10]
steps: 1_000
hidden: [64, 64]
batch_size: 64
actor_lr: 0.002
compile: false
snapshots: 0
algorithms:
  bc: {}
  td3_bc: {}
  phased: {}
  divergence: {f: [kl, chi2, tv]}
  awr: {}
  abm: {}
  bear: {}
  ensemble: {}
  pg_approximate: {}
  iql: {}
  rebrac: {}
  cql: {}
  edac: {}
  awac: {}
  percent_bc: {}
