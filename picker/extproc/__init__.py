"""The ext-proc conversation with Envoy, as a state machine."""
