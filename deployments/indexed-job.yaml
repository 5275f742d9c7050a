# Measures the pods of a Kubernetes Indexed Job. Edit the image, the devices and the volume, and once:
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic opledger-job --from-file=secret=/dev/stdin
#
# Then `kubectl create -f` this file, or name it as a cluster's `job: {kubectl: ...}`, and a night submits it.
apiVersion: v1
kind: Service
metadata:
  name: opledger
spec:
  # It gives pod 0 the name opledger-0.opledger.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: opledger}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: opledger
spec:
  completionMode: Indexed
  # WORLD_SIZE below must be the same number.
  completions: 2
  parallelism: 2
  # A pod that fails is not replaced, and does not end the others. One that is preempted is. This needs Kubernetes 1.29.
  backoffLimitPerIndex: 0
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]
  activeDeadlineSeconds: 21600
  template:
    spec:
      restartPolicy: Never
      subdomain: opledger
      containers:
        - name: opledger
          # Your vllm-ascend image, with opledger in an environment of its own.
          image: YOUR_IMAGE
          command: [/opt/opledger/bin/opledger]
          args: [run, --join, --config=/shared/opledger.yaml, --store=/shared/opledger-store]
          env:
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: opledger-0.opledger}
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
