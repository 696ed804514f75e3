# A nightly experiment, with Kubernetes in place of `fedkin schedule serve`.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: fedkin-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Europe/Berlin
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2  # a retry has the same job name, so it resumes
      template:
        spec:
          restartPolicy: Never
          securityContext: {fsGroup: 1000}
          containers:
            - name: fedkin
              image: fedkin:0.2.0
              workingDir: /work
              command: [fedkin, run, experiment.yaml, --out, "results/$(JOB)"]
              env:
                - name: JOB
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
              resources:
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: work, mountPath: /work}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: fedkin}
            - name: shm
              emptyDir: {medium: Memory}
