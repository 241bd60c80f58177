# The table of docs/baselines.md: each baseline at its defaults, within a budget for two CPU cores.
environments: [hopper, walker2d, halfcheetah]
datasets: [{ref: "det:{env}-medium", name: "{env}", noise: 0.1, transitions: 100_000}]
seeds: 3
steps: 5_000
hidden: [128, 128]
batch_size: 128
snapshots: 0
algorithms:
  bc: {}
  td3_bc: {}
  iql: {}
  rebrac: {}
  cql: {}
  edac: {}
  awac: {}
  percent_bc: {}
  divergence: {f: [kl, tv]}
  awr: {}
  abm: {}
  bear: {}
  ensemble: {}
  pg_weighted: {}
  pg_approximate: {}
