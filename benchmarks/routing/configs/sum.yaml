# Needs the plugins in ../rules.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: sum-scorer
