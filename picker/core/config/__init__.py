"""From the text of an EndpointPickerConfig to a chain of plugins."""
