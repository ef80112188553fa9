# The default policy for an offline batch: requests wait in the picker, for as long as it takes.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: precise-prefix-cache-producer
  - type: kv-headroom-gate
    parameters:
      minFreePercent: 20
  - type: cost-scorer
flowControl:
  defaultRequestTTL: 0s
  defaultPriorityBand:
    maxRequests: 100000
