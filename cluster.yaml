# A Ray cluster on AWS: a small head node, and spot workers that autoscale from zero.
# It has not been run on AWS. docs/cluster-setup.md says what to create there first.
# Edit the lines marked EDIT, then run `ray up cluster.yaml` in this directory.

metadata:
  region: &region us-west-2  # EDIT
  # It must allow SSH from your address, and all traffic between its members. Without one, Ray
  # creates a group that allows SSH from any address.
  security_group: &security_group sg-REPLACE  # EDIT
  # Instance profiles. Both can access the store; the head's can also launch and terminate workers.
  head_profile: &head_profile offsweep-head  # EDIT
  worker_profile: &worker_profile offsweep-worker  # EDIT
  cpu_instance: &cpu_instance m6a.2xlarge  # EDIT
  gpu_instance: &gpu_instance g5.xlarge  # EDIT
  # The maximum number of workers, and how many of them may have a GPU.
  max_workers: &max_workers 10  # EDIT
  max_gpu_workers: &max_gpu_workers 0  # EDIT

cluster_name: offsweep
auth_mode: token
max_workers: *max_workers
upscaling_speed: 10
idle_timeout_minutes: 5

provider:
  type: aws
  region: *region
  cache_stopped_nodes: false  # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver, and no trials
    node_config: &node
      InstanceType: r6a.large  # 16 GiB, since the driver reads the datasets
      # EC2 resolves this to the region's current image.
      ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      IamInstanceProfile: {Name: *head_profile}
      SecurityGroupIds: [*security_group]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  cpu:
    min_workers: 0
    max_workers: *max_workers
    resources: {}  # Ray queries EC2 for the instance type's resources
    node_config: &worker
      <<: *node
      InstanceType: *cpu_instance
      IamInstanceProfile: {Name: *worker_profile}
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    min_workers: 0
    max_workers: *max_gpu_workers
    resources: {}
    node_config:
      <<: *worker
      InstanceType: *gpu_instance
      # The same Ubuntu, with NVIDIA's driver.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id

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
  - cloud-init status --wait > /dev/null || true  # until then, apt is locked
  - >-
    sudo apt-get -qq update && sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    apt-get -qq -o DPkg::Lock::Timeout=300 install g++ python3-venv
  # uv installs Python 3.11 with its headers, and selects torch's CPU build where there is no GPU.
  - python3 -m venv ~/uv && ~/uv/bin/pip install --quiet uv==0.14.0
  - test -d ~/offsweep-venv || ~/uv/bin/uv venv --managed-python --python 3.11.7 ~/offsweep-venv
  - >-
    cd ~/offsweep-source && rm -rf build offsweep.egg-info &&
    ~/uv/bin/uv pip install --python ~/offsweep-venv --torch-backend auto
    --reinstall-package offsweep -c constraints.txt '.[aws]'
  # `ray down` and `ray exec` find `ray`, and a job finds `python`, through the PATH in ~/.bashrc.
  - >-
    line='export PATH="$HOME/offsweep-venv/bin:$PATH"';
    grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >> ~/.bashrc
head_setup_commands: []  # Ray's default installs boto3 at an unpinned version
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # Autoscaler v1, as in cluster-local.yaml. It reinstalls running workers after an edit.
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379"
