# Ten daily files with no reward, from a PID controller. Run plant.py first to write them.
datasets:
  - path: logs
    action_bounds: [0, 100]
    columns: {observation: [level, target], action: valve}
    reward_expression: -(level - target) ** 2
    history: 3
seeds: 1
steps: 4_000
hidden: [64, 64]
actor_lr: 0.002
compile: false  # compiling would take longer than this training
algorithms:
  bc: {}
  model_based: {dynamics_hidden: [32, 32]}
