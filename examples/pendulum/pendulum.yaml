# A sweep on a CSV dataset. Run record.py first to write it. The values of α are not tuned.
datasets:
  - path: pendulum.csv
    env: Pendulum-v1
    action_bounds: [-2, 2]
    columns: {observation: [cos, sin, speed], action: torque, reward: reward, episode: trial, time: t}
    reference: {random: -1200, expert: -150}
seeds: 3
steps: 4_000
snapshots: 8
hidden: [64, 64]
algorithms:
  bc: {}
  phased: {alpha: [0.25, 2.5]}
