"""The one place that wires the layers together, and the server around them."""
