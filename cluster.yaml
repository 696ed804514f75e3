# An autoscaling fedkin cluster on AWS. See docs/cluster.md. From the root of a clone:
#     pip wheel --no-deps --wheel-dir dist . && ray up cluster.yaml
cluster_name: fedkin
max_workers: 12
idle_timeout_minutes: 3
upscaling_speed: 4.0

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # It runs the driver. With no CPUs to offer, it gets no client actor.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # AWS's current image with Docker and NVIDIA's driver. PyPI's torch 2.13 needs driver 580 or later.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    docker: {worker_image: "rayproject/ray:2.61.0-py311-gpu"}
    worker_setup_commands:
      - &install pip install -c ~/fedkin/constraints.txt ~/fedkin/dist/fedkin-*.whl
      - &renew pip install --force-reinstall --no-deps ~/fedkin/dist/fedkin-*.whl
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# Ray's images bring Python 3.11. The launcher gives the container a GPU where the node has one.
docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: fedkin
  run_options: ["--ulimit nofile=65536:65536"]

file_mounts:
  ~/fedkin/dist: ./dist
  ~/fedkin/constraints.txt: ./constraints.txt

# Nodes without a GPU take torch without CUDA. The GPU nodes' own commands replace these.
setup_commands:
  - pip install -c ~/fedkin/constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
  - *install
  - *renew

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
