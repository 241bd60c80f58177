# Five baselines on D4RL's nine locomotion datasets, each with its published settings.
# These are 225 runs of up to three million updates, for a cluster or a GPU.
environments: [halfcheetah, hopper, walker2d]
datasets:
  - {ref: "{env}-medium-v2", group: medium}
  - {ref: "{env}-medium-replay-v2", group: medium-replay}
  - {ref: "{env}-medium-expert-v2", group: medium-expert}
seeds: 5
steps: 1_000_000
algorithms:
  # The authors' settings, which are the same on every dataset.
  td3_bc: {}
  iql: {normalise: false}
  # CORL's settings. CQL's authors give only a range for the weight.
  cql:
    conservative_weight: 10
    actor_lr: 3.0e-5
    warmup_steps: 0
    per_dataset:
      hopper-medium-v2: {reward_scale: return_range}
  # The authors' settings.
  rebrac:
    normalise: false
    per_dataset:
      halfcheetah-medium-v2: {actor_beta: 0.001, critic_beta: 0.01}
      halfcheetah-medium-replay-v2: {actor_beta: 0.01, critic_beta: 0.001}
      halfcheetah-medium-expert-v2: {actor_beta: 0.01, critic_beta: 0.1}
      hopper-medium-v2: {actor_beta: 0.01, critic_beta: 0.01}
      hopper-medium-replay-v2: {actor_beta: 0.05, critic_beta: 0.5}
      hopper-medium-expert-v2: {actor_beta: 0.1, critic_beta: 0.01}
      walker2d-medium-v2: {actor_beta: 0.05, critic_beta: 0.1}
      walker2d-medium-replay-v2: {actor_beta: 0.05, critic_beta: 0.01}
      walker2d-medium-expert-v2: {actor_beta: 0.01, critic_beta: 0.01}
  # CORL's settings. The repository of EDAC's authors has none per dataset.
  edac:
    steps: 3_000_000
    normalise: false
    per_dataset:
      hopper-medium-v2: {members: 50}
      hopper-medium-replay-v2: {members: 50}
      hopper-medium-expert-v2: {members: 50}
      halfcheetah-medium-expert-v2: {eta: 5}
      walker2d-medium-expert-v2: {eta: 5}
