# Measures the pods of a Volcano job. Edit the image, the devices and the volume, and once:
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic opledger-job --from-file=secret=/dev/stdin
#
# Then `kubectl create -f` this file, or name it as a cluster's `job: {kubectl: ...}`, and a night submits it.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: opledger
spec:
  schedulerName: volcano
  # The pods start together, or not at all. It is the task's number of replicas.
  minAvailable: 2
  # These tell each pod its index and the others' names.
  plugins: {env: [], svc: []}
  # A preempted job starts again and resumes.
  maxRetry: 3
  policies:
    - {event: PodEvicted, action: RestartJob}
  tasks:
    - name: node
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: opledger
              # Your vllm-ascend image, with opledger in an environment of its own.
              image: YOUR_IMAGE
              command: [/opt/opledger/bin/opledger]
              args: [run, --join, --config=/shared/opledger.yaml, --store=/shared/opledger-store]
              env:
                - name: OPLEDGER_JOB_SECRET
                  valueFrom: {secretKeyRef: {name: opledger-job, key: secret}}
                # With an s3:// store, this holds the journals from which a job resumes.
                - {name: XDG_STATE_HOME, value: /shared/state}
              resources:
                limits: {huawei.com/Ascend910: 16}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: memory, mountPath: /dev/shm}
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: opledger}}
            - {name: memory, emptyDir: {medium: Memory}}
