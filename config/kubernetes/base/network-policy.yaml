apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kv-picker
spec:
  podSelector:
    matchLabels: {app: kv-picker}
  policyTypes: [Ingress]
  ingress:
    # KV events are unauthenticated, and whoever can send them can steer requests: model servers only.
    - from:
        - podSelector:
            matchLabels: {app: vllm}
      ports:
        - {port: 5557}
    # ext-proc. Add a `from` for your gateway's namespace.
    - ports:
        - {port: 9002}
    # Health, and metrics, which need a token.
    - ports:
        - {port: 9003}
        - {port: 9090}
