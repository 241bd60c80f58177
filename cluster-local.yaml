# A Ray cluster on machines that you already have. See docs/cluster-setup.md.
# Edit the lines marked EDIT, then run `ray up cluster-local.yaml` in this directory.

metadata:
  # IP addresses, not hostnames, by which the machines reach each other.
  head: &head 192.0.2.10  # EDIT
  workers: &workers [192.0.2.11, 192.0.2.12]  # EDIT
  # One account and SSH key for every machine. Ray copies the key to the head.
  user: &user ubuntu  # EDIT
  key: &key ~/.ssh/offsweep  # EDIT
  # Creates the virtual environment into which this checkout is installed. To use one that already
  # exists on every machine, and install nothing: ln -sfT /path/to/venv ~/offsweep-venv
  environment: &environment python3.11 -m venv ~/offsweep-venv  # EDIT

cluster_name: offsweep-local
auth_mode: token

provider:
  type: local
  head_ip: *head
  worker_ips: *workers

auth:
  ssh_user: *user
  ssh_private_key: *key

# Not the whole repository: Ray hashes every file of a mount, even those that rsync excludes.
file_mounts:
  ~/offsweep-source/pyproject.toml: pyproject.toml
  ~/offsweep-source/constraints.txt: constraints.txt
  ~/offsweep-source/README.md: README.md
  ~/offsweep-source/orchestrator: orchestrator
  ~/offsweep-source/algorithms: algorithms
  ~/offsweep-source/search_spaces: search_spaces
rsync_exclude: [__pycache__]

setup_commands:
  - *environment
  - >-
    test -L ~/offsweep-venv || (cd ~/offsweep-source && rm -rf build offsweep.egg-info &&
    ~/offsweep-venv/bin/pip install --quiet -c constraints.txt '.[aws]')
  # `ray down` and `ray exec` find `ray`, and a job finds `python`, through the PATH in ~/.bashrc.
  - >-
    line='export PATH="$HOME/offsweep-venv/bin:$PATH"';
    grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >> ~/.bashrc

# The third field of SSH_CONNECTION is the address listed above. The autoscaler identifies a node
# by it, and Ray might select another on a machine that has several.
head_start_ray_commands:
  - ray stop
  # A state file from an earlier start lists the workers as running, which delays their start.
  - rm -f "${RAY_TMPDIR:-${TMPDIR:-/tmp}}"/ray/cluster-offsweep-local.state
  # With this provider, autoscaler v2 can take minutes to start a worker.
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --node-ip-address="$(echo $SSH_CONNECTION | cut -d' ' -f3)"
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  # `ray down` stops only the head. A worker exits once the head is unreachable for this long.
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_gcs_rpc_server_reconnect_timeout_s=20
    ray start --address="$RAY_HEAD_IP:6379"
    --node-ip-address="$(echo $SSH_CONNECTION | cut -d' ' -f3)"
  # Only the raylet exits then, so the agents in the raylet's process group are killed after it.
  - >-
    pid=$(pgrep -nxu "$(id -u)" raylet) && group=$(ps -o pgid= -p "$pid" | tr -d ' ') &&
    nohup setsid -f bash -c "tail --pid=$pid -f /dev/null; kill -KILL -- -$group" &> /dev/null
