# One experiment on a KubeRay cluster that grows for it and goes afterwards.
# It needs the image from the Dockerfile here, and a volume claim `fedkin` that holds experiment.yaml.
# The GPU nodes need NVIDIA's driver 580 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fedkin
spec:
  # KubeRay has no launcher file that says what it can grow to, so the actors are named here.
  entrypoint: >-
    fedkin run /work/experiment.yaml cluster.address=auto cluster.actors=8 cluster.cpus_per_actor=1
    cluster.gpus_per_actor=0.25 tracking.uri=sqlite:////work/mlflow.db --out /work/results
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token. This needs KubeRay 1.5.1 or later.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: head
              image: fedkin:0.2.0
              workingDir: /work
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: work, mountPath: /work}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: fedkin}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: fedkin:0.2.0
                resources:
                  limits: {cpu: "4", memory: 14Gi, nvidia.com/gpu: "1"}
