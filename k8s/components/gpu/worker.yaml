# One pod for each node, with all its GPUs: NCCL cannot use NVLink, PCIe or shared memory between
# pods, and falls back to TCP. Set `nvidia.com/gpu` to the number that a node has.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: opmesh-worker
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: opmesh
                    app.kubernetes.io/component: worker
      containers:
        - name: opmesh
          envFrom:
            # For NCCL_* settings.
            - configMapRef: {name: opmesh-nccl, optional: true}
          env:
            # A worker that cannot offer its GPU stops, instead of training on its CPU.
            - {name: OPMESH_DEVICES, value: gpu}
          resources:
            requests: {cpu: "3", memory: 12Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
