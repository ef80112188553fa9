apiVersion: apps/v1
kind: Deployment
metadata:
  name: kv-picker
spec:
  replicas: 1
  selector:
    matchLabels: {app: kv-picker}
  template:
    metadata:
      labels: {app: kv-picker}
    spec:
      serviceAccountName: kv-picker
      terminationGracePeriodSeconds: 60  # the preStop sleep, then --drain-timeout (30 s)
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: epp
          image: kv-picker
          args:  # with no --config-file, the recommended config runs
            - --pool-name=vllm
            - --zap-encoder=json
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
            - {name: zmq, containerPort: 5557}
          startupProbe:
            grpc: {port: 9003, service: liveness}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:  # time for the gateway to learn that this pod is going
              exec: {command: [/bin/sleep, "5"]}
          resources:  # no CPU limit: throttling would delay every request
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
