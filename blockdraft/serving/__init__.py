"""HTTP and Ray. They need the `serve` and `ray` extras."""
