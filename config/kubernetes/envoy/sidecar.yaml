apiVersion: apps/v1
kind: Deployment
metadata:
  name: kv-picker
spec:
  template:
    spec:
      containers:
        - name: epp
          args:
            - --endpoint-selector=app=vllm
            - --endpoint-target-ports=8000
            - --secure-serving=false
            - --zap-encoder=json
        - name: envoy
          image: envoyproxy/envoy:v1.40.2
          command: [envoy]
          args: [--config-path, /etc/envoy/envoy.yaml, --disable-hot-restart, --concurrency, "2"]
          ports:
            - {name: http, containerPort: 8081}
          readinessProbe:
            tcpSocket: {port: 8081}
            periodSeconds: 2
          lifecycle:
            preStop:  # Envoy drops open replies on SIGTERM, so it has to outlast the picker's drain
              exec: {command: [/bin/sleep, "40"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
      volumes:
        - name: envoy
          configMap: {name: kv-picker-envoy}
