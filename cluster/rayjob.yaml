# One job on a cluster of its own, through KubeRay. Not tested on Kubernetes; only the job inside it is validated.
# It needs the image from cluster/Dockerfile, and a ReadWriteMany claim `distinfer-data` that holds the input.
apiVersion: v1
kind: ConfigMap
metadata:
  name: distinfer-job
data:
  job.yaml: |
    model: hf://Xenova/all-MiniLM-L6-v2
    input: /data/reviews/
    output: /data/embeddings/
    feed:
      - text: review
    fetch:
      embedding: {apply: [mean_pool, normalize]}
    device: gpu
    precision: fp16
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distinfer
spec:
  entrypoint: distinfer submit /job/job.yaml
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # another try resumes the job
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the head only drives
      template:
        spec:
          containers:
            - name: head
              image: distinfer:0.1.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: job, mountPath: /job}
          volumes:
            - &data {name: data, persistentVolumeClaim: {claimName: distinfer-data}}
            - {name: job, configMap: {name: distinfer-job}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: distinfer:0.1.0
                resources:
                  limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: data, mountPath: /data}
            volumes:
              - *data
