# Name this pool in an HTTPRoute's backendRefs.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: kv-picker
    port: {number: 9002}
    failureMode: FailOpen
