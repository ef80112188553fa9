apiVersion: v1
kind: ServiceAccount
metadata:
  name: kv-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kv-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [inference.networking.k8s.io, inference.networking.x-k8s.io]
    resources: [inferencepools]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  # Only for --ha-enable-leader-election.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kv-picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kv-picker}
subjects:
  - {kind: ServiceAccount, name: kv-picker}
---
# Checks the tokens of those who scrape /metrics. Not needed with --metrics-endpoint-auth=false.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kv-picker-token-review
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kv-picker-token-review
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kv-picker-token-review}
subjects:
  - {kind: ServiceAccount, name: kv-picker}
---
# Bind this to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kv-picker-metrics-reader
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
