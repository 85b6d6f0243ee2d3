model: demo
device: cpu
port: 0
max-total-tokens: 2048
deployments:
  writer: {served-model-name: writer, enable-memory-saver: true}
