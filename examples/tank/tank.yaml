# Improves on the PI controller from its log alone. Run plant.py first to write the log.
datasets:
  - path: tank.csv
    action_bounds: [0, 10]
    columns: {observation: [error, heater, integral], action: power, reward: reward, episode: batch, time: minute}
seeds: 1
steps: 2_000
hidden: [64, 64]
actor_lr: 0.002
compile: false  # compiling would take longer than this training
algorithms:
  bc: {}
  model_based: {dynamics_hidden: [32, 32]}
