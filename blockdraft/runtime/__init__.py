"""The runtime decodes sources. It knows ids and features, and no text."""
