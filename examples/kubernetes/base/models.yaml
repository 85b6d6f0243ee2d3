# What the head applies when it starts.
device: cuda
host: 0.0.0.0
port: 8000
cluster-timeout: 1800  # for a new pod, which may need a new machine
deployments:
  chat:
    model: Qwen/Qwen3-8B
    dp: 2
    fronts: 3  # one on the head, and one on each worker
