# DeepSeek-V3.2 on two pods of eight GPUs, under a head with none. Needs KubeRay 1.5.1 or later.
# It serves for as long as the job runs; kubernetes/ has a cluster that stays up, and what RDMA needs.
# An API server has validated this file. No pod has run from it.
#
#   kubectl create secret generic muster --from-literal=api-key=KEY
#   kubectl apply -f examples/kuberay-rayjob.yaml
#   kubectl port-forward HEAD_POD 8000
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: muster
spec:
  # Inside a Ray job, muster uses that job's cluster. KubeRay submits the job once every pod is ready.
  entrypoint: muster launch deepseek-ai/DeepSeek-V3.2 --tp 8 --pp 2 --host 0.0.0.0 --port 8000
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: &image YOUR_REGISTRY/muster:TAG  # built from the Dockerfile
              env:
                - name: MUSTER_API_KEY
                  valueFrom:
                    secretKeyRef: {name: muster, key: api-key}
                # Ray's default gives open requests 3 s between SIGTERM and SIGKILL.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "70"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: http, containerPort: 8000}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}  # so that its user can write /models
            containers:
              - name: ray-worker
                image: *image
                env:
                  - {name: HF_HOME, value: /models}
                resources:
                  # NCCL uses TCP between these pods.
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: models, mountPath: /models}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              # A ReadWriteMany claim of 700 GB or more, so that the pods download the weights once between them.
              - name: models
                persistentVolumeClaim: {claimName: models}
              # NCCL needs more than a container's default 64 MiB.
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 32Gi}
