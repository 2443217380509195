# A cluster that Ray's own launcher grows, for `ray up deploy/ray-up.yaml`. See docs/operators/deployment.md.
cluster_name: kernels
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

# The launcher sizes the container's /dev/shm for the object store, so give no --shm-size.
docker:
  image: registry.example.org/raykernels-worker:1
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/ray/auth_token

# Make it first, with `ray get-auth-token --generate`.
file_mounts:
  /etc/ray/auth_token: ~/.ray/auth_token

# With each type's resources stated, a request that can never fit fails at once.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: {InstanceType: m6i.xlarge}
  cpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 8}
    node_config: {InstanceType: m6i.2xlarge}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config: {InstanceType: g5.2xlarge}

setup_commands: []
head_setup_commands:
  - pip install --user boto3
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - raykernels up --address 127.0.0.1:6379
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
