# The image of the Dockerfile beside this file, on 1 to 8 GPUs as the load demands. This file has not been run.
# Scaling by concurrency needs KServe's Knative deployment mode.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: my-models
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 8
    scaleMetric: concurrency
    scaleTarget: 32 # requests in flight for each replica. About twice max_batch_size keeps the batches full
    containers:
      - name: kserve-container
        image: registry.example.com/my-models:1
        ports:
          - containerPort: 8000 # HTTP. For gRPC, use port 8001 and add `name: h2c`
            protocol: TCP
        readinessProbe:
          httpGet:
            path: /v2/health/ready
            port: 8000
        resources:
          requests:
            cpu: "4"
            memory: 8Gi
          limits:
            cpu: "4"
            memory: 8Gi
            nvidia.com/gpu: "1"
