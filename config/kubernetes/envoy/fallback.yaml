# Envoy resolves this name to the ready model servers, and uses them directly while the picker is down.
apiVersion: v1
kind: Service
metadata:
  name: kv-picker-fallback
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
