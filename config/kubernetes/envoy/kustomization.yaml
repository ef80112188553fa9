# The picker with its own Envoy, for a cluster with no gateway and no CRDs. Clients call kv-picker:8081.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default  # must be the model servers' namespace
resources:
  - ../base
  - fallback.yaml
configMapGenerator:
  - name: kv-picker-envoy
    files: [envoy.yaml]
patches:
  - path: sidecar.yaml
  - patch: |
      $patch: delete
      apiVersion: inference.networking.k8s.io/v1
      kind: InferencePool
      metadata: {name: vllm}
  # The gateway's port takes the place of ext-proc, which now stays inside the pod.
  - target: {kind: Service, name: kv-picker}
    patch: |
      - {op: replace, path: /spec/ports/0, value: {name: http, port: 8081}}
  - target: {kind: NetworkPolicy, name: kv-picker}
    patch: |
      - {op: replace, path: /spec/ingress/1/ports/0/port, value: 8081}
  # With a selector, no custom resource is read.
  - target: {kind: Role, name: kv-picker}
    patch: |
      - {op: remove, path: /rules/2}
      - {op: remove, path: /rules/1}
