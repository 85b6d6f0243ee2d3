apiVersion: v1
kind: Service
metadata:
  name: muster
spec:
  selector: {ray.io/cluster: muster, ray.io/node-type: worker}
  ports:
    - {name: http, port: 8000, targetPort: http}
