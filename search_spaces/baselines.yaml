# The baselines, TD3+BC and TD3+BC-Phased, on deterministic datasets and their noisy variants.
# `offsweep ope` on the same store then shows how well each estimator ranks these policies.
environments: [hopper, walker2d, halfcheetah]
datasets:
  - {ref: "det:{env}-medium", name: "{env}-exact", group: exact}
  - {ref: "det:{env}-medium", name: "{env}-noisy", group: noisy, noise: 0.1}
seeds: 5
steps: 1_000_000
algorithms:
  bc: {}
  td3_bc: {}
  phased: {}
  divergence: {f: [kl, chi2, tv], apply_as: [constraint, penalty]}
  awr: {}
  abm: {}
  bear: {}
  ensemble: {caution: [std, worst]}
  pg_approximate: {}
  pg_weighted: {datasets: ["{env}-noisy"]}
  iql: {}
  rebrac: {}
  cql: {}
  edac: {}
  awac: {}
  percent_bc: {}
  model_based: {}
