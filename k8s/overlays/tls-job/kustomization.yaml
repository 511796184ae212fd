# The example Job, for a cluster with certificates of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../job
components:
  - ../../components/tls
