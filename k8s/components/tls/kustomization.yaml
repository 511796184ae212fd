# Mutual TLS with your own certificates, from the Secret opmesh-tls, instead of the token's.
# List it last: it changes only the pods that come before it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: pods.yaml
    target: {kind: StatefulSet, labelSelector: app.kubernetes.io/name=opmesh}
  - path: pods.yaml
    target: {kind: Job, labelSelector: app.kubernetes.io/name=opmesh}
