# One NVIDIA GPU for each worker. It needs the device plugin, and an image that is built for CUDA.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
patches:
  - path: worker.yaml
