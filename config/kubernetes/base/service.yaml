apiVersion: v1
kind: Service
metadata:
  name: kv-picker
  labels: {app: kv-picker}
spec:
  selector: {app: kv-picker}
  ports:
    - {name: grpc, port: 9002, appProtocol: http2}
    - {name: metrics, port: 9090}
    - {name: zmq, port: 5557}
