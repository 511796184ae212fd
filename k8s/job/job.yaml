apiVersion: batch/v1
kind: Job
metadata:
  name: opmesh-train
  labels: &labels
    app.kubernetes.io/name: opmesh
    # This puts it inside the NetworkPolicy's fence, so that a GPU of its own can join collectives.
    app.kubernetes.io/component: client
spec:
  # The script keeps no checkpoint, so each try starts from the beginning.
  backoffLimit: 2
  template:
    metadata:
      labels: *labels
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      # As process 1, the script would ignore SIGTERM.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: opmesh
          image: opmesh
          imagePullPolicy: IfNotPresent
          command: [python, /etc/opmesh/job/train.py, /etc/opmesh/job/epochs]
          env:
            - {name: OPMESH_ADDRESS, value: "opmesh-coordinator:7470"}
            - name: OPMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: opmesh-token, key: token}
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu, divisor: "1"}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: job, mountPath: /etc/opmesh/job, readOnly: true}
            - {name: home, mountPath: /home/opmesh}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: job, configMap: {name: opmesh-train}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}
