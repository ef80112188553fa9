# What the picker runs when it is given no config. Nothing here needs calibrating; see docs/routing.md.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  # Listens on tcp://*:5557 for pods that dial us, and dials pods that listen.
  - type: precise-prefix-cache-producer
  # Weighs each pod's backlog, cache, decodes, free KV and prefill speed.
  - type: cost-scorer
  - type: max-score-picker
schedulingProfiles:
  - name: default
    plugins:
      - pluginRef: cost-scorer
      - pluginRef: max-score-picker
