apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: muster
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    rayStartParams:
      num-gpus: "0"
    template:
      spec:
        securityContext: &pod-security
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: muster
            env:
              - {name: HF_HOME, value: /models}
              - name: MUSTER_API_KEY
                valueFrom:
                  secretKeyRef: {name: muster-api-key, key: key}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: http, containerPort: 8000}
            lifecycle:
              # A new head knows no deployment, so each start applies the file. The output goes to the pod's log.
              postStart:
                exec:
                  command:
                    - bash
                    - -c
                    - (until muster apply /etc/muster/models.yaml; do sleep 20; done) </dev/null &>/proc/1/fd/1 &
            livenessProbe: &ray-is-healthy
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              timeoutSeconds: 5
              failureThreshold: 30
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              timeoutSeconds: 5
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: settings, mountPath: /etc/muster}
        volumes:
          - &models
            name: models
            persistentVolumeClaim: {claimName: models}
          - name: settings
            configMap: {name: muster}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 0
      maxReplicas: 3  # one more than the replicas need, so that a pod can be drained
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never  # a drained name takes no replica again, so the autoscaler replaces the pod
          terminationGracePeriodSeconds: 2700  # --cluster-timeout, and then a start
          securityContext: *pod-security
          containers:
            - name: ray-worker
              image: muster
              env:
                - {name: HF_HOME, value: /models}
                # Ray would end this node a minute after it has lost the head.
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
              ports:
                - {name: http, containerPort: 8000}
              lifecycle:
                # The replicas move first. Then the requests that this pod's front has open get a minute.
                preStop:
                  exec:
                    command: [bash, -c, 'muster drain "$HOSTNAME" &>/proc/1/fd/1; sleep 60']
              livenessProbe: *ray-is-healthy
              # Not /health: while no replica serves, a front still holds requests, and then answers 503.
              readinessProbe:
                httpGet: {path: /live, port: http}
                periodSeconds: 5
                timeoutSeconds: 5
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: models, mountPath: /models}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - *models
            # NCCL needs more than a container's default 64 MiB.
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 32Gi}
